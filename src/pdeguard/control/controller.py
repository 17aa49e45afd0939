"""Model predictive control on a planner's model, and a guard for any other controller."""

from collections.abc import Callable, Mapping
from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property, partial
from numbers import Integral, Real
from typing import Any

import numpy as np
from torch import Tensor

from pdeguard.control.certify.certificate import Certificate
from pdeguard.control.loop import Loop
from pdeguard.control.memory import Memory
from pdeguard.control.optimize import verdict
from pdeguard.control.optimize.quadratic import Instance, Planned
from pdeguard.control.optimize.receding import TOLERATED, Pace, Present
from pdeguard.control.planner import Planner
from pdeguard.errors import InputError
from pdeguard.io.arrays import HDF5_SUFFIXES, check_suffix, read_arrays, write_arrays
from pdeguard.io.atomic import PathLike
from pdeguard.io.store import digest

Array = np.ndarray

LOOP = "loop 5"  # changing it, as any change to a controller's moves must, voids every loop's certificate


@dataclass(frozen=True)
class Action:
    """One step's decision, in physical units.

    Attributes:
        control: What to apply, or NaN where the step is not `accepted`.
        best_effort: Always finite and in range: the control, or else a recovery toward the limits, or the
            next move of the last safe plan while that is still safe.
        reason: Why the step was not accepted.
        plan: The best effort for all the steps ahead, (steps, ...).
        predicted_state: Under that plan, (steps + 1, ...).
        margin, slack: The tightest limit's margin, and how far inside that the plan is predicted to stay.
        note: Says when a margin holds the plan back, a reading was lost, a proposed control was changed, or
            the deadline cut the search short.
    """

    control: Array
    best_effort: Array
    accepted: bool
    reason: str
    plan: Array
    predicted_state: Array
    margin: float
    slack: float
    note: str


class Controller:
    """Feedback for one plant.

    It filters the readings, learns any lasting disturbance, and plans again at each step.

    Arguments:
        planner: Its model, task and margin are used. No certificate of its open-loop plans covers the loop.
        case: The arrays of CASES without the first axis. `target` and `disturbance` may be of any length, and
            their last values hold from then on.
        recede: Whether the horizon stays whole, to run without end, or shrinks toward the case's last step.
        deadline: Seconds for each step. The search starts no iteration that it expects to end later.
        seed: For the search's random numbers.
    """

    def __init__(
        self,
        planner: Planner,
        case: Mapping[str, Any],
        *,
        recede: bool = False,
        deadline: float | None = None,
        seed: int = 0,
    ) -> None:
        self._configure(planner, recede, deadline, seed)
        loop, upcoming = self._loop, self._loop.signals.upcoming(case)
        batch = loop.signals.batch(case, upcoming)
        memory = Memory.start(loop, batch, upcoming)
        if not (loop.solver.program and loop.observer.plant.dynamics.compiled):
            plan = planner.plan(batch, seed)["best_effort"]
            memory = replace(memory, plan=plan.reshape(memory.plan.shape).astype(np.float64))
        # Planning ahead of the first step makes that as quick as the others.
        ahead = self._instance(memory, loop.observer.state(memory.track), None)
        self._memory = replace(
            memory, plan=self._solve(memory, ahead, lambda: True, thorough=True)[0].control
        )
        self._rehearse()

    def _configure(self, planner: Planner, recede: bool, deadline: float | None, seed: int) -> None:
        if not isinstance(planner, Planner):
            raise InputError(
                f"A controller takes a planner, not {planner!r:.40}. See `pdeguard.load_planner`."
            )
        if recede and planner.model.plant.clock.numel():
            raise InputError(
                "This plant changes with time, so its model ends with its logs. Leave `recede` off."
            )
        timely = deadline is None or (isinstance(deadline, Real) and deadline > 0)
        whole: bool = isinstance(seed, Integral)
        if not (timely and whole and seed >= 0):
            raise InputError(
                "The deadline must be a positive number of seconds, and the seed a whole number from 0, not "
                f"{deadline!r} and {seed!r}."
            )
        self.planner, self.recede, self.seed = planner, bool(recede), int(seed)
        self.deadline = None if deadline is None else float(deadline)
        self._loop: Loop = planner.loop
        self._x: Tensor | None = None  # the hidden state, which follows from the memory

    def _rehearse(self) -> None:
        """Code is compiled or loaded on first use, which must not fall within a step that has a deadline."""
        if self.deadline is not None:
            spare = copy(self)
            spare.recede, spare.deadline = True, None
            for _ in range(2):  # a first step has no error to learn from
                spare.step(self._present(self._memory).state)

    @cached_property
    def identity(self) -> str:
        """A hash of all that decides its moves besides the plant. A certificate belongs to one identity."""
        return digest([self.planner.identity(self.seed), LOOP, self.recede, self.deadline])[:12]

    def certificate(self, guarding: str = "") -> Certificate | None:
        """That of its latest audit, alone or `guarding` the controller of that name, if it has had one."""
        return self.planner.ledger.latest(self.identity, guarding)

    def step(
        self,
        state: Any,
        *,
        output: Any = None,
        applied: Any = None,
        disturbance: Any = None,
        target: Any = None,
        proposed: Any = None,
    ) -> Action:
        """Decide the next control.

        Input that cannot be used raises nothing: it gets a `reason`, and the fallback.

        Arguments:
            state, output: The readings now, shaped as one frame. NaN stands for one that was lost.
            applied: The control that was used at the last step, if it was not that step's best effort.
            disturbance, target: New ones from now on, as the case takes them.
            proposed: Another controller's move. The result is then the nearest control that leaves a safe
                plan, which is this very one where it does.
        """
        pace, loop, signals = Pace(self.deadline), self._loop, self._loop.signals
        if self._memory.taken == (steps := loop.observer.plant.layout.steps) and not self.recede:
            raise InputError(f"The case's {steps} steps are over. Start a new controller, or use `recede`.")
        faults: list[str] = []
        readings = signals.readings(state, output, first=not self._memory.taken, faults=faults)
        applied = signals.applied(applied, faults)
        memory, objections = self._memory.observed(loop, self._x, readings, applied, self.recede, faults)
        memory.upcoming = signals.updated(memory.upcoming, target, disturbance, faults)
        wanted, in_force = signals.control(proposed, "proposed", faults), memory.upcoming.control
        if memory.unread > loop.longest_coast:
            faults.append(f"no reading: a value has been missing for {memory.unread} steps")
        if obstacles := self.planner.model.findings.obstacles:
            faults.append(verdict.unsupported(obstacles))
        if loop.solver.out_of_reach(in_force):
            objections.append(verdict.OUT_OF_REACH)

        case = self._instance(memory, loop.observer.state(memory.track), None if faults else wanted)
        if faults:  # The fallback is guarded, since it was made for what was known before.
            if len(memory.safe_plan) or not memory.taken:  # otherwise the last step's plan goes on
                memory.plan = memory.fallback(loop)
            case = replace(case, proposed=memory.plan[0], leeway=TOLERATED)
        found, supported = self._solve(memory, case, pace)
        side, slack, margin, pressed = loop.tightest(found)
        if not (slack >= 0 or loop.tolerates(found)):
            objections.append(verdict.missed_margin(side, slack, margin))
        elif not supported:
            objections.append(verdict.UNLIKE_LOGS)
        if obstacles or (not supported and (len(memory.safe_plan) or memory.unread)):
            found = loop.solver.judged(case, self._present(memory), memory.fallback(loop))
            side, slack, margin, pressed = loop.tightest(found)

        plan, z, accepted = loop.solver.nearest(found.control, in_force), found.z, not (faults or objections)
        if kept := case.proposed is not None and loop.solver.keeps(plan, case.proposed):
            plan[0] = case.proposed
        held_back = pressed and not kept
        self._memory, self._x = memory.decided(plan, z, accepted, held_back or slack < 0), case.x

        notes = [f"coasting over {memory.unread} lost readings"] if memory.unread else []
        if memory.taken and not notes and np.count_nonzero(lost := np.isnan(readings)):
            notes.append(f"coasting over a lost reading of {signals.names[lost.argmax()]}")
        if wanted is not None and (faults or not kept):
            notes.append("the proposed control was changed")
        if accepted and held_back:
            notes.append(f"the margin of {margin:.3g} on {side.label} holds the plan back")
        if pace.cut_short:
            notes.append("the deadline cut the search short")
        plan = plan.reshape(len(plan), *loop.observer.plant.layout.control).copy()
        return Action(
            control=plan[0].copy() if accepted else np.full_like(plan[0], np.nan),
            best_effort=plan[0].copy(),
            accepted=accepted,
            reason="; ".join(faults + objections),
            plan=plan,
            predicted_state=loop.states(memory.track.z[-1], z),
            margin=margin,
            slack=slack,
            note="; ".join(notes),
        )

    def _instance(self, memory: Memory, x: Tensor, proposed: Array | None) -> Instance:
        loop, observer, upcoming, steps = self._loop, self._loop.observer, memory.upcoming, len(memory.plan)
        substeps, (target, disturbance) = observer.plant.layout.substeps, upcoming.over(steps)
        margin, open_loop = loop.margin.widths(
            steps * substeps, len(memory.track.v), memory.unread, memory.adapted
        )
        if proposed is not None:
            margin, open_loop = (loop.margin.standoff(memory.adapted) * part for part in (margin, open_loop))
        return Instance(
            x,
            observer.given(disturbance, memory.taken).repeat(substeps, 0),
            observer.drift(observer.lasting(memory.track.disturbance)),
            margin,
            loop.signals.wanted(target),
            upcoming.control,
            upcoming.phase,
            proposed,
            memory.nominal if len(memory.nominal) else None,
            open_loop,
            held=self.recede,
            leeway=min(loop.margin.leeway(memory.adapted), TOLERATED),
        )

    def _solve(
        self, memory: Memory, case: Instance, proceed: Callable[[], bool], thorough: bool = False
    ) -> tuple[Planned, bool]:
        present, seed = partial(self._present, memory), (self.seed, memory.taken)
        return self._loop.solver.solve(case, present, memory.plan, thorough, seed, proceed)

    def _present(self, memory: Memory) -> Present:
        observer = self._loop.observer
        readings = observer.sensors.decode(memory.track.z[-1])
        state, output = np.split(readings, [observer.plant.layout.size("state")])
        target, disturbance = memory.upcoming.over(len(memory.plan))
        return Present(state, output, disturbance, target)

    def save(self, path: PathLike) -> None:
        """Write all that it remembers. `Controller.load` goes on from there, with the same moves.

        Arguments:
            path: An `.npz` file.
        """
        check_suffix(path, (".npz", *HDF5_SUFFIXES))
        settings = {
            "planner": self.planner.identity(self.seed),
            "recede": self.recede,
            "deadline": self.deadline or np.nan,
            "seed": self.seed,
        }
        write_arrays(
            path, {name: np.asarray(part) for name, part in (self._memory.parts() | settings).items()}
        )

    @classmethod
    def load(cls, planner: Planner, path: PathLike) -> "Controller":
        """The controller that `save` wrote.

        Arguments:
            planner: The one that it ran on, with the same task and settings.
            path: The `.npz` file.
        """
        saved: dict[str, Any] = {
            name: array if array.ndim else array.item() for name, array in read_arrays(path).items()
        }
        if "safe_plan" not in saved or saved["planner"] != planner.identity(saved["seed"]):
            raise InputError(
                f"{path} is not a controller of this planner as it now is. Load the planner that "
                "it was saved with."
            )
        controller, deadline = cls.__new__(cls), None if np.isnan(saved["deadline"]) else saved["deadline"]
        controller._configure(planner, saved["recede"], deadline, saved["seed"])
        controller._memory = Memory.restore(saved)
        controller._rehearse()
        return controller
