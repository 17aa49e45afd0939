"""One step of a closed loop: improve the last plan, or keep a proposed move if that leaves a safe one."""

import time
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
from pdeguard.control.optimize.quadratic import Instance, Program, Solution
from pdeguard.control.optimize.switching import settle
from pdeguard.control.safety.support import STRAYS

Array = np.ndarray

ITERATIONS = 3
SETTLED = 0.25  # a step under this share of the range is the last: the next sample takes another
DESCENT_STEPS, HARDENING = 6, 3.0
TOLERATED = 0.5  # of the margin, which is there to be used up by what feedback then corrects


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

    @cached_property
    def program(self) -> Program | None:
        return (
            Program(self.problem, self.reach)
            if fits_program(self.problem.criteria, self.problem.plant.coding)
            else None
        )

    @cached_property
    def counts(self) -> list[int]:
        """The limited values of each side. A Python score's count as one."""
        return [scale.error.shape[1] for scale in self.problem.margin.scales]

    def solve(
        self,
        case: Instance,
        present: Present,
        start: Array,
        thorough: bool,
        random: np.random.Generator,
        deadline: float,
    ) -> tuple[Solution, bool]:
        """A plan from `start` (steps, actuators), and whether it stays within the logs."""
        if self.program is not None:
            solution = self._programmed(self.program, case, start, thorough, random, deadline)
            if self.problem.plant.dynamics.compiled:
                return solution, bool(self.program.novelty(solution.z) <= STRAYS)
            if (checked := self._checked(self._estimate(case, present), case, solution.control))[1]:
                return checked
        return self._descended(case, present, start, deadline)

    def _programmed(
        self,
        program: Program,
        case: Instance,
        start: Array,
        thorough: bool,
        random: np.random.Generator,
        deadline: float,
    ) -> Solution:
        def solve(start: Array, first: Array | None = None) -> Solution:
            return program.solve(
                case,
                start,
                10 if thorough else ITERATIONS,
                tolerance=SETTLED,
                first=first,
                random=random,
                deadline=deadline,
            )

        kept = None
        if case.proposed is not None:
            kept = solve(start, self.nearest(case.proposed[None], case.in_force)[0])
            if kept.slack.min() >= 0:
                return kept
        solution = solve(start)
        # Where no move restores the margin, one that does as well as any is left alone.
        if kept is not None and (kept.slack >= np.minimum(solution.slack, 0) - 0.05 * case.margin).all():
            return kept
        for _ in range(4 * thorough * (not program.dynamics.affine)):
            solution = solve(solution.control)
        if not self.problem.actuators.stepped:
            return solution
        # Only the first move need be a setting, since the later ones will be planned again.
        increment = self.problem.actuators.increment.cpu().numpy()
        nearest, relaxed = self.nearest(solution.control[:1], case.in_force)[0], solution.control
        other = self.nearest((nearest + increment * np.sign(relaxed[0] - nearest))[None], case.in_force)[0]
        solution = solve(relaxed, np.where(increment > 0, nearest, np.nan))
        if solution.slack.min() < 0 and (other != nearest).any():
            return max(
                solution,
                solve(relaxed, np.where(increment > 0, other, np.nan)),
                key=lambda one: one.slack.min(),
            )
        return solution

    def nearest(self, control: Array, in_force: Array | None) -> Array:
        """Controls (steps, actuators) near these that the actuators can take."""
        actuators = self.problem.actuators
        if not (actuators.stepped or len(actuators.rate)):
            return control.clip(*self._range)
        now = None if in_force is None else torch.from_numpy(in_force)[None].to(actuators.low)
        return actuators.project(torch.from_numpy(control)[None].to(actuators.low), now)[0].cpu().numpy()

    def out_of_reach(self, in_force: Array | None) -> bool:
        """Whether no move from this control keeps both the rate and the range."""
        actuators = self.problem.actuators
        if in_force is None or not len(actuators.rate):
            return False
        return bool(actuators.out_of_reach(torch.from_numpy(in_force)[None].to(actuators.low)).any())

    @cached_property
    def _range(self) -> tuple[Array, Array]:
        return self.problem.actuators.low.cpu().numpy(), self.problem.actuators.high.cpu().numpy()

    @torch.no_grad()
    def _descended(
        self, case: Instance, present: Present, start: Array, deadline: float
    ) -> tuple[Solution, bool]:
        estimate, codec = self._estimate(case, present), self.problem.plant.coding.control
        problem, cost = self._with_margin(case), None
        if case.proposed is not None:
            first = self.nearest(case.proposed[None], case.in_force)
            kept = self._checked(estimate, case, np.r_[first, start[1:]])
            if kept[1] and kept[0].slack.min() >= 0:
                return kept
            wanted = codec.encode(torch.from_numpy(first).to(codec.mean))

            def cost(forecast: Forecast) -> Tensor:
                return (forecast.codes["control"][:, 0] - wanted).square().sum(1)

        code = codec.encode(torch.from_numpy(start)[None].to(codec.mean))
        for hardening in (HARDENING, HARDENING**3):
            code = descend(problem, estimate, code, DESCENT_STEPS, hardening, cost=cost).nan_to_num(
                0.0, 0.0, 0.0
            )
            control = codec.decode(settle(problem, estimate, code), torch.float64)[0].cpu().numpy()
            if (
                case.proposed is not None
                and (kept := self._checked(estimate, case, np.r_[first, control[1:]]))[1]
                and kept[0].slack.min() >= 0
            ):
                return kept
            if (found := self._checked(estimate, case, control))[0].slack.min() >= 0:
                break
            if time.perf_counter() > deadline:
                break
        return found

    @torch.no_grad()
    def _checked(self, estimate: Estimate, case: Instance, control: Array) -> tuple[Solution, bool]:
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
        return Solution(
            control, z, np.nan_to_num(slack, nan=-np.inf, posinf=np.inf)
        ), not problem.support.strays(forecast)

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
