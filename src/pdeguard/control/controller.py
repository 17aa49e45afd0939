"""Model predictive control on a planner's model, and a guard for any other controller."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from pdeguard.control.certify.certificate import Certificate
from pdeguard.control.data.cases import Cases
from pdeguard.control.data.live import Signals, Upcoming
from pdeguard.control.data.series import interpolated
from pdeguard.control.loop import Loop
from pdeguard.control.models.disturbance import Disturbance
from pdeguard.control.models.observer import Track
from pdeguard.control.optimize.quadratic import Instance, Solution
from pdeguard.control.optimize.receding import TOLERATED, Present
from pdeguard.control.planner import Planner
from pdeguard.control.safety.adaptive import Adaptation
from pdeguard.errors import InputError
from pdeguard.io.arrays import as_array, read_arrays, write_arrays
from pdeguard.io.atomic import PathLike
from pdeguard.io.store import digest

Array = np.ndarray


@dataclass(frozen=True)
class Action:
    """One step's decision, in physical units.

    Attributes:
        control: What to apply, or NaN where the step is not `accepted`.
        best_effort: Always finite and in range: the control, or else a recovery toward the limits, or the
            next move of the last safe plan.
        reason: Why the step was not accepted.
        plan: The best effort for all the steps ahead, (steps, ...).
        predicted_state: Under that plan, (steps + 1, ...).
        margin, slack: The tightest limit's margin, and how far inside that the plan is predicted to stay.
        note: Says when a margin holds the plan back, a reading was lost, or a proposed control was changed.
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


@dataclass(frozen=True)
class _Memory:
    """All that a controller carries from one step to the next."""

    track: Track
    adapted: Adaptation
    upcoming: Upcoming
    plan: Array  # (steps, actuators), whose first move was given last
    nominal: Array  # (frames, r), the codes that it was expected to give; none at first
    safe_plan: Array  # what is left of the last plan that was accepted
    taken: int = 0
    lost: int = 0  # steps since the last reading


class Controller:
    """Feedback for one plant.

    It filters the readings, learns any lasting disturbance, and plans again at each step.

    Arguments:
        planner: Its model, task and margin are used. No certificate of its open-loop plans covers the loop.
        case: The arrays of CASES without the first axis. `target` and `disturbance` may be of any length, and
            their last values hold from then on.
        recede: Whether the horizon stays whole, to run without end, or shrinks toward the case's last step.
        deadline: Seconds for each step. The search stops in time, but always makes its first iteration.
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
        plant, criteria, observer = self._loop.observer.plant, planner.model.criteria, self._loop.observer
        arrays = {name: as_array(value) for name, value in case.items()}
        upcoming = self._signals.upcoming(arrays)
        batch = {name: array[None] for name, array in (arrays | self._signals.for_a_plan(upcoming)).items()}
        cases = Cases.of(batch, criteria)
        cases = cases.latest(min(int(cases.history), observer.window + 1))
        past = plant.coding.encode(cases.past.to(plant.device), plant.layout.history)
        z, v = (part[0].double().cpu().numpy() for part in (interpolated(past.z), past.v))
        v = np.c_[v, plant.times(-len(v), 0).cpu().numpy()]
        in_force = cases.control[0, -1:] if cases.in_force is None else cases.in_force
        upcoming = replace(
            upcoming, in_force=in_force.numpy().ravel(), phase=0 if cases.phase is None else int(cases.phase)
        )
        plan = np.tile(
            upcoming.in_force if upcoming.in_force.size else observer.codecs["control"].mean,
            (plant.layout.steps, 1),
        )
        if not (self._loop.solver.program and plant.dynamics.compiled):
            plan = planner.plan(batch, seed)["best_effort"].reshape(plan.shape).astype(np.float64)
        track = Track(z, v, Disturbance.none(z.shape[1]))
        self._memory = _Memory(track, Adaptation(), upcoming, plan, z[:0], plan[:0])
        # Planning ahead of the first step makes that as quick as the others.
        self._memory = replace(
            self._memory, plan=self._solve(self._memory, observer.state(track), None, np.inf, True)[0].control
        )

    def _configure(self, planner: Planner, recede: bool, deadline: float | None, seed: int) -> None:
        if recede and planner.model.plant.clock.numel():
            raise InputError(
                "This plant changes with time, so its model ends with its logs. Leave `recede` off."
            )
        if not (deadline is None or deadline > 0) or seed < 0:
            raise InputError(
                "The deadline must be a positive number of seconds, and the seed from 0, not "
                f"{deadline} and {seed}."
            )
        self.planner, self.recede, self.deadline, self.seed = planner, recede, deadline, seed
        self._loop: Loop = planner.loop
        self._signals: Signals = self._loop.signals
        self._x: Any = None  # the hidden state, which follows from the memory

    @cached_property
    def identity(self) -> str:
        """A hash of all that decides its moves besides the plant. A certificate belongs to one identity."""
        return digest([self.planner.identity(self.seed), "loop", self.recede, self.deadline])[:12]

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
            state, output: The readings now. NaN stands for one that was lost.
            applied: The control that was used at the last step, if it was not that step's best effort.
            disturbance, target: New ones from now on, as the case takes them.
            proposed: Another controller's move. The result is then the nearest control that leaves a safe
                plan, which is this very one where it does.
        """
        deadline = time.perf_counter() + (self.deadline or np.inf)
        loop, signals, layout = self._loop, self._signals, self.planner.model.plant.layout
        if self._memory.taken == layout.steps and not self.recede:
            raise InputError(
                f"The case's {layout.steps} steps are over. Start a new controller, or use `recede`."
            )
        faults: list[str] = []
        readings = signals.readings(state, output, first=not self._memory.taken, faults=faults)
        memory, readings = self._observe(readings, signals.control(applied, "applied", faults), faults)
        memory = replace(memory, upcoming=signals.updated(memory.upcoming, target, disturbance, faults))
        wanted = signals.control(proposed, "proposed", faults)
        if memory.lost > loop.longest_coast:
            faults.append(f"no reading: a value has been missing for {memory.lost} steps")
        if obstacles := self.planner.model.findings.obstacles:
            faults.append(f"the logs cannot support a plan: {obstacles[0].removesuffix('.')}")

        self._x, in_force = loop.observer.state(memory.track), memory.upcoming.control
        solution, supported, case = self._solve(memory, self._x, wanted, deadline)
        ratio = solution.slack / loop.spread
        frame, value = np.unravel_index(ratio.argmin(), ratio.shape)
        side, margin, slack = (
            loop.sides[value],
            float(case.margin[frame, value]),
            float(solution.slack[frame, value]),
        )
        objections = signals.objections(readings, memory.upcoming.phase)
        if loop.solver.out_of_reach(in_force):
            objections.append("the control now in force is more than one step's rate outside its range")
        if not (solution.slack >= -TOLERATED * case.margin).all():
            objections.append(
                f"no plan inside the margin: the best found misses {side.label} by {-slack:.3g}, counting "
                f"its margin of {margin:.3g}"
            )
        elif not supported:
            objections.append(
                "outside the logs: the best plan found needs states or controls unlike any logged"
            )

        plan, z = solution.control, solution.z
        if faults or (not supported and len(memory.safe_plan)):
            held = loop.observer.codecs["control"].mean if in_force is None else in_force
            rest = memory.safe_plan if len(memory.safe_plan) else held[None]
            plan = rest[np.arange(len(plan)).clip(max=len(rest) - 1)]
            z = loop.predicted(case, plan)
        plan, accepted = loop.solver.nearest(plan, in_force), not (faults or objections)
        kept = wanted is not None and not faults and np.allclose(plan[0], wanted, 0, 1e-9 * loop.span)
        if kept:
            plan[0] = wanted
        self._memory = replace(
            memory,
            plan=plan,
            nominal=z,
            safe_plan=plan if accepted else memory.safe_plan,
            taken=memory.taken + 1,
        )

        notes = [f"coasting over {memory.lost} lost readings"] if memory.lost else []
        if wanted is not None and not kept:
            notes.append("the proposed control was changed")
        if accepted and not kept and slack < 0.1 * margin + 1e-3 * loop.spread[value]:
            notes.append(f"the margin of {margin:.3g} on {side.label} holds the plan back")
        frames = np.concatenate([memory.track.z[-1:], z[layout.substeps - 1 :: layout.substeps]])
        plan = plan.reshape(len(plan), *layout.control).copy()
        return Action(
            control=plan[0].copy() if accepted else np.full_like(plan[0], np.nan),
            best_effort=plan[0].copy(),
            accepted=accepted,
            reason="; ".join(faults + objections),
            plan=plan,
            predicted_state=loop.observer.readings(frames)[:, : layout.size("state")].reshape(
                -1, *layout.state
            ),
            margin=margin,
            slack=slack,
            note="; ".join(notes),
        )

    def _observe(self, readings: Array, applied: Array | None, faults: list[str]) -> tuple[_Memory, Array]:
        """The memory moved on to the present step, and the readings that were believed."""
        memory, loop, observer = self._memory, self._loop, self._loop.observer
        track, upcoming = memory.track, memory.upcoming
        if not memory.taken:
            readings = self._signals.believed(readings, observer.readings(track.z[-1]), faults)
            z = np.concatenate([track.z[:-1], [observer.code(readings, track.z[-1])[0]]])
            return replace(memory, track=replace(track, z=z)), readings
        used = memory.plan[0] if applied is None else applied
        v = np.concatenate(
            [
                observer.codecs["control"].encode(used),
                observer.given(upcoming.forecast[:1], memory.taken - 1)[0],
            ]
        )
        predicted = observer.expect(observer.state(track) if self._x is None else self._x, v)
        expected = predicted + observer.lasting(track)
        readings = self._signals.believed(readings, observer.readings(expected), faults)
        z, read = observer.code(readings, expected)
        errors = np.where(~read @ (loop.watched != 0), np.nan, (z - expected) @ loop.watched)
        return _Memory(
            observer.advance(track, v, z, np.where(read, z - predicted, np.nan)),
            loop.margin.after(errors, memory.adapted) if not memory.lost else memory.adapted,
            upcoming.next(used),
            self._onward(memory.plan, 1),
            self._onward(memory.nominal, observer.plant.layout.substeps),
            memory.safe_plan[1:],
            memory.taken,
            memory.lost + 1 if np.isnan(errors).any() or not read.any() else 0,
        ), readings

    def _onward(self, rows: Array, step: int) -> Array:
        """Rows over a horizon, one step later."""
        return np.concatenate([rows[step:], rows[-1:].repeat(step, 0)]) if self.recede else rows[step:]

    def _solve(
        self, memory: _Memory, x: Any, proposed: Array | None, deadline: float, thorough: bool = False
    ) -> tuple[Solution, bool, Instance]:
        loop, observer, upcoming, steps = self._loop, self._loop.observer, memory.upcoming, len(memory.plan)
        substeps, count = observer.plant.layout.substeps, observer.plant.layout.size("state")
        target, disturbance = upcoming.over(steps)
        case = Instance(
            x,
            observer.given(disturbance, memory.taken).repeat(substeps, 0),
            observer.drift(memory.track),
            self.planner.settings.margin_scale
            * loop.margin.widths(steps * substeps, len(memory.track.v), memory.lost, memory.adapted),
            self._signals.wanted(target),
            upcoming.control,
            upcoming.phase,
            proposed,
            memory.nominal if len(memory.nominal) else None,
            # A guard's plan only begins at the last moment, so it must leave something to correct with.
            reserve=0.0 if proposed is None else loop.margin.reserve,
            held=self.recede,
        )
        now = observer.readings(memory.track.z[-1])
        random = np.random.default_rng([self.seed, memory.taken])
        return *loop.solver.solve(
            case,
            Present(now[:count], now[count:], disturbance, target),
            memory.plan,
            thorough,
            random,
            deadline,
        ), case

    def save(self, path: PathLike) -> None:
        """Write all that it remembers to an `.npz` file.

        `Controller.load` goes on from there, with the same moves.
        """
        memory = self._memory
        parts = (
            vars(memory)
            | vars(memory.track)
            | vars(memory.adapted)
            | vars(memory.track.disturbance)
            | vars(memory.upcoming)
        )
        settings = {
            "planner": self.planner.identity(self.seed),
            "recede": self.recede,
            "deadline": self.deadline or np.nan,
            "seed": self.seed,
        }
        write_arrays(
            path,
            {
                name: np.asarray(part)
                for name, part in (parts | settings).items()
                if name not in ("track", "adapted", "upcoming", "disturbance")
            },
        )

    @classmethod
    def load(cls, planner: Planner, path: PathLike) -> "Controller":
        """The controller that `save` wrote, which must be given the same planner."""
        saved: dict[str, Any] = {
            name: array if array.ndim else array.item() for name, array in read_arrays(path).items()
        }
        if "safe_plan" not in saved or saved["planner"] != planner.identity(saved["seed"]):
            raise InputError(
                f"{path} is not a controller of this planner as it now is. Load the planner that "
                "it was saved with."
            )

        def part(kind: Any, **known: Any) -> Any:
            return kind(**{name: saved.get(name) for name in kind.__dataclass_fields__} | known)

        controller = cls.__new__(cls)
        controller._configure(
            planner,
            saved["recede"],
            None if np.isnan(saved["deadline"]) else saved["deadline"],
            saved["seed"],
        )
        controller._memory = part(
            _Memory,
            track=part(Track, disturbance=part(Disturbance)),
            adapted=part(Adaptation),
            upcoming=part(Upcoming),
        )
        return controller
