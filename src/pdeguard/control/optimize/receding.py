"""One step of a closed loop: improve the last plan, or keep a proposed move if that leaves a safe one."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from pdeguard.control.data.runs import Selection
from pdeguard.control.models.coding import fits_program
from pdeguard.control.models.forecast import Forecast
from pdeguard.control.models.plant import Estimate
from pdeguard.control.optimize.descent import descend
from pdeguard.control.optimize.problem import PlanningProblem
from pdeguard.control.optimize.quadratic import Instance, Planned, Program
from pdeguard.control.optimize.quadratic_cost import LATER_MOVES
from pdeguard.control.optimize.sqp import solve
from pdeguard.control.optimize.switching import settle
from pdeguard.control.safety.support import STRAYS

Array = np.ndarray

# A step needs few iterations, since it starts from the last plan and the next step goes on from its own.
ITERATIONS, DESCENT_STEPS = 3, 6
FIRST_ITERATIONS, FIRST_SEARCHES = 10, 5  # before the first step, where there is no plan yet
SETTLED = 0.25  # a step under this share of the range is the last: the next sample takes another
HARDENING = 3.0  # of descent's penalties, and then its cube if the plan still misses its margin
TOLERATED = 0.5  # of the margin, which is there to be used up by what feedback then corrects
UNCHANGED = 1e-6  # of a control's range: a move this near to a proposed one is that one
AS_GOOD = 0.05  # of the margin: where no move restores that, a proposed one this near the best is left alone


class Pace:
    """Allows another iteration if one as long as the last would end within so many `seconds` from now."""

    def __init__(self, seconds: float | None) -> None:
        self.deadline, self.began = time.perf_counter() + (seconds or np.inf), np.inf

    def __call__(self) -> bool:
        before, self.began = self.began, time.perf_counter()
        if self.began + max(self.began - before, 0) > self.deadline:
            self.deadline = -np.inf
        return not self.cut_short

    @property
    def cut_short(self) -> bool:
        return self.deadline == -np.inf


@dataclass(frozen=True)
class Present:
    """What a Python objective or score may read besides the prediction, flat and in physical units."""

    state: Array
    output: Array
    disturbance: Array  # (steps, values)
    target: Array | None  # (steps, values)


@dataclass(frozen=True)
class Receding:
    problem: PlanningProblem
    reach: Array  # see `Program`
    counts: list[int]  # the limited values of each side. A Python score's count as one
    move_error: Array  # see `Replay`

    @cached_property
    def program(self) -> Program | None:
        return (
            Program(self.problem, self.reach, self.move_error)
            if fits_program(self.problem.criteria, self.problem.plant.coding)
            else None
        )

    def solve(
        self,
        case: Instance,
        present: Callable[[], Present],
        start: Array,
        thorough: bool,
        seed: Sequence[int],
        proceed: Callable[[], bool],
    ) -> tuple[Planned, bool]:
        """A plan from `start` (steps, actuators), and whether it stays within the logs.

        `proceed` allows each iteration of the search.
        """
        if case.proposed is not None:  # or one far out of range would outweigh the limits
            case = replace(case, proposed=self._in_range(case.proposed))
        if self.program is not None:
            solution = self._programmed(self.program, case, start, thorough, seed, proceed)
            if self.problem.plant.dynamics.compiled:
                return solution, self.program.novelty(solution.z) <= STRAYS
            checked, supported = self._checked(self._estimate(case, present()), case, solution.control)
            if supported:
                # The program's slack counts where it is the recovery's.
                recovery = (solution.margin > case.margin) & (solution.slack < checked.slack)
                slack = np.where(recovery, solution.slack, checked.slack)
                return replace(
                    checked, slack=slack, margin=np.where(recovery, solution.margin, case.margin)
                ), True
        return self._descended(case, present(), start, proceed)

    def judged(self, case: Instance, present: Present, control: Array) -> Planned:
        """These controls (steps, actuators), with no search."""
        return self._checked(self._estimate(case, present), case, control)[0]

    def keeps(self, control: Array, proposed: Array, tolerance: float = UNCHANGED) -> bool:
        """Whether a plan starts with the proposed move."""
        low, high = self._range
        return bool((np.abs(control[0] - proposed) <= tolerance * (high - low)).all())

    def _programmed(
        self,
        program: Program,
        case: Instance,
        start: Array,
        thorough: bool,
        seed: Sequence[int],
        proceed: Callable[[], bool],
    ) -> Planned:
        iterations, random = (
            (FIRST_ITERATIONS, np.random.default_rng(seed)) if thorough else (ITERATIONS, seed)
        )

        def search(
            start: Array, first: Array | None = None, case: Instance = case, iterations: int = iterations
        ) -> Planned:
            return solve(
                program,
                case,
                start,
                iterations,
                tolerance=SETTLED,
                first=first,
                random=random,
                proceed=proceed,
            )

        solution = search(start)
        for _ in range((FIRST_SEARCHES - 1) * thorough * (not program.dynamics.affine)):
            solution = search(solution.control)
        if case.proposed is not None:
            first, least = self.nearest(case.proposed[None], case.in_force)[0], np.minimum(solution.slack, 0)
            if self.keeps(solution.control, first):
                return solution
            # A small change may only have spared the later moves.
            if (almost := self.keeps(solution.control, first, LATER_MOVES)) or least.any():
                rest = replace(case, nominal=solution.z)
                kept = search(solution.control, first, rest, iterations if almost else 0)
                if (kept.slack >= least - max(case.leeway, AS_GOOD * least.any()) * kept.margin).all():
                    return kept
        if not self.problem.actuators.stepped:
            return solution
        # Only the first move need be a setting, since the later ones will be planned again.
        increment = self.problem.actuators.increment.cpu().numpy()
        nearest, relaxed = self.nearest(solution.control[:1], case.in_force)[0], solution.control
        other = self.nearest((nearest + increment * np.sign(relaxed[0] - nearest))[None], case.in_force)[0]
        solution = search(relaxed, np.where(increment > 0, nearest, np.nan))
        if solution.slack.min() < 0 and (other != nearest).any():
            return max(
                solution,
                search(relaxed, np.where(increment > 0, other, np.nan)),
                key=lambda one: one.slack.min(),
            )
        return solution

    def nearest(self, control: Array, in_force: Array | None) -> Array:
        """Controls (steps, actuators) near these that the actuators can take."""
        actuators = self.problem.actuators
        if not (actuators.stepped or self._rated):
            return self._in_range(control)
        now = None if in_force is None else self._one_case(in_force)
        return actuators.project(self._one_case(control), now)[0].cpu().numpy()

    def out_of_reach(self, in_force: Array | None) -> bool:
        """Whether no move from this control keeps both the rate and the range."""
        if in_force is None or not self._rated:
            return False
        return bool(self.problem.actuators.out_of_reach(self._one_case(in_force)).any())

    def _in_range(self, control: Array) -> Array:
        return np.minimum(np.maximum(control, self._range[0]), self._range[1])

    def _one_case(self, control: Array) -> Tensor:
        return torch.from_numpy(control)[None].to(self.problem.actuators.low)

    @cached_property
    def _range(self) -> tuple[Array, Array]:
        return self.problem.actuators.low.cpu().numpy(), self.problem.actuators.high.cpu().numpy()

    @cached_property
    def _rated(self) -> bool:
        return bool(len(self.problem.actuators.rate))

    @cached_property
    def spread(self) -> Array:
        """Of each limited value."""
        return self.problem.margin.size.cpu().numpy().repeat(self.counts)

    @torch.no_grad()
    def _descended(
        self, case: Instance, present: Present, start: Array, proceed: Callable[[], bool]
    ) -> tuple[Planned, bool]:
        estimate, codec = self._estimate(case, present), self.problem.plant.coding.control
        problem, cost = self._with_margin(case), None
        if case.proposed is not None:
            if kept := self._after_proposed(estimate, case, start):
                return kept, True
            first = self.nearest(case.proposed[None], case.in_force)
            wanted = codec.encode(torch.from_numpy(first).to(codec.mean))

            def cost(forecast: Forecast) -> Tensor:
                return (forecast.codes["control"][:, 0] - wanted).square().sum(1)

        code = codec.encode(torch.from_numpy(start)[None].to(codec.mean))
        found = None
        for hardening in (HARDENING, HARDENING**3):
            if not proceed():
                break
            code = descend(problem, estimate, code, DESCENT_STEPS, hardening, cost=cost, proceed=proceed)
            code = code.nan_to_num(0.0, 0.0, 0.0)
            control = codec.decode(settle(problem, estimate, code, proceed), torch.float64)[0].cpu().numpy()
            if kept := self._after_proposed(estimate, case, control):
                return kept, True
            if (found := self._checked(estimate, case, control))[0].slack.min() >= 0:
                break
        return found or self._checked(estimate, case, start)

    def _after_proposed(self, estimate: Estimate, case: Instance, control: Array) -> Planned | None:
        """These controls with the proposed one first, if there is one and that is safe."""
        if case.proposed is None:
            return None
        kept, supported = self._checked(estimate, case, np.r_[case.proposed[None], control[1:]])
        return kept if supported and (kept.slack >= -case.leeway * kept.margin).all() else None

    @torch.no_grad()
    def _checked(self, estimate: Estimate, case: Instance, control: Array) -> tuple[Planned, bool]:
        problem, control = self._with_margin(case), self.nearest(control, case.in_force)
        plant = problem.plant
        forecast = plant.predict(
            estimate, torch.from_numpy(control).to(plant.device).view(1, -1, *plant.layout.control)
        )
        slack = np.full(case.margin.shape, np.inf)
        columns = np.split(slack, np.cumsum(self.counts)[:-1], 1)
        for side, column, excess, width in zip(
            problem.criteria.sides, columns, *problem.constraints(forecast), strict=True
        ):
            room = -(excess + width)[0].double().cpu().numpy()
            column[-len(room) :] = room if isinstance(side.watched, Selection) else room.min()
        z = torch.cat([forecast.codes[name][0] for name in ("state", "output")], 1).double().cpu().numpy()
        slack = np.nan_to_num(slack, nan=-np.inf, posinf=np.inf)
        return Planned(control, z, slack, case.margin), not problem.support.strays(forecast)

    def _with_margin(self, case: Instance) -> PlanningProblem:
        widths = torch.from_numpy(case.margin).to(self.problem.plant.device).split(self.counts, 1)
        whole = (
            isinstance(side.watched, Selection) and not side.final for side in self.problem.criteria.sides
        )
        return replace(
            self.problem,
            fixed=[width if every else width[-1:] for width, every in zip(widths, whole, strict=True)],
        )

    def _estimate(self, case: Instance, present: Present) -> Estimate:
        plant, objective = self.problem.plant, self.problem.criteria.objective

        def frames(values: Array, name: str) -> Tensor:
            shaped = torch.from_numpy(np.atleast_2d(values)).to(plant.device, plant.decoder.precision)
            return shaped.view(1, len(shaped), *getattr(plant.layout, name))

        target = None
        if present.target is not None:
            target = frames(np.r_[present.target[:1], present.target], objective.of)
            target = target[:, -1] if objective.follows == "final" else target
        given, drift = (
            torch.from_numpy(part)[None].to(plant.device, torch.float32) for part in (case.given, case.drift)
        )
        return Estimate(
            case.x,
            given,
            given.new_zeros(1),
            frames(present.state, "state"),
            frames(present.output, "output"),
            frames(present.disturbance, "disturbance"),
            None if case.in_force is None else frames(case.in_force, "control")[:, 0].double(),
            target,
            torch.tensor([case.phase], device=plant.device),
            drift,
        )
