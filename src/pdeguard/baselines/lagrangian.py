"""Descent on the control through the learned dynamics, with Lagrange multipliers on the limits.

With c = (s − s₀) / size + cushion for every watched value, each round lowers the augmented Lagrangian
J + Σ max(λ + ρ c, 0)² / 2ρ over the control, and then sets λ ← max(λ + ρ c, 0).
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from pdeguard.baselines.baseline import Baseline, Course
from pdeguard.control.data.cases import Cases
from pdeguard.control.model import Model
from pdeguard.control.models.forecast import Forecast
from pdeguard.control.models.plant import Estimate
from pdeguard.control.optimize.lbfgs import minimise

RHO = 3.0
HORIZON = 8  # steps, where the objective does not lie at the run's end


@dataclass(frozen=True)
class Lagrangian:
    model: Model
    cushion: float  # how far inside the limits to aim, beside the spread of the watched values
    effort: float  # the price of controls that are unlike the mean logged one

    def constraints(self, forecast: Forecast) -> Tensor:
        """c, as (cases, frames, values)."""
        sides = zip(self.model.criteria.sides, self.model.margin.size, strict=True)
        return torch.cat([side.excess(forecast) / size for side, size in sides], -1) + self.cushion

    def round(
        self, estimate: Estimate, code: Tensor, prices: Tensor, iterations: int
    ) -> tuple[Tensor, Tensor]:
        """A better control code, and its multipliers λ."""
        model, steps = self.model, code.shape[1]
        spread = model.plant.coding.control.spread
        in_time, spread = model.prior.in_time[-steps:, -steps:], (spread * spread.max()).sqrt()

        def moved(x: Tensor) -> Tensor:
            return code + in_time @ x.view_as(code) * spread

        def cost(x: Tensor) -> Tensor:
            forecast = model.plant.predict_code(estimate, moved(x))
            limits = (prices + RHO * self.constraints(forecast)).relu().square().mean(2).sum(1) / (2 * RHO)
            unusual = self.effort * model.prior.distance(forecast.codes["control"])
            shortfall = model.scale(model.criteria.cost(forecast))
            return shortfall + limits + unusual + model.actuators.penalty(forecast, None)

        start = torch.zeros_like(code).flatten(1)
        code = moved(minimise(cost, start, iterations, longest=0.3 * start.shape[1] ** 0.5))
        return code, (prices + RHO * self.constraints(model.plant.predict_code(estimate, code))).relu()


class SupervisedLagrangian(Baseline):
    """SL-Lag: the whole control at once, from the mean logged control."""

    feedback = False
    search: ClassVar[Mapping[str, Sequence[float]]] = {
        "cushion": (0.03, 0.1, 0.3, 0.6),
        "effort": (1e-5, 1e-2),
    }

    def steer(self, course: Course, cushion: float, effort: float) -> Iterator[Tensor]:
        plant, problem = self.model.plant, Lagrangian(self.model, cushion, effort)
        estimate = plant.estimate(course.cases)
        code = estimate.given.new_zeros(len(estimate), plant.layout.steps, plant.coding.control.rank)
        prices = code.new_zeros(())
        for iterations in (15, 15, 15, 40):
            code, prices = problem.round(estimate, code, prices, self.at_most(iterations))
        yield from map(self.decode, code.unbind(1))


class PredictiveLagrangian(Baseline):
    """MPC-Lag: one round from each observed state, which starts from the last control and multipliers."""

    search: ClassVar[Mapping[str, Sequence[float]]] = {"cushion": (0.03, 0.3, 0.8), "effort": (1e-5, 0.3)}

    def steer(self, course: Course, cushion: float, effort: float) -> Iterator[Tensor]:
        plant, problem = self.model.plant, Lagrangian(self.model, cushion, effort)
        steps, tracks = plant.layout.steps, self.model.criteria.objective.follows == "track"
        horizon = min(HORIZON, steps) if tracks else steps
        code = course.features[0].new_zeros(len(course.cases), horizon, plant.coding.control.rank)
        prices = code.new_zeros(len(code), horizon, 1)
        for step in range(steps):
            ahead = min(horizon, steps - step)
            estimate = plant.estimate(self._case(course, step, ahead, tracks), step)
            iterations = 30 if not step else max(4, 120 // steps)
            code, prices = problem.round(
                estimate, code[:, :ahead], prices[:, :ahead], self.at_most(iterations)
            )
            yield self.decode(code[:, 0])
            code, prices = (torch.cat([part[:, 1:], part[:, -1:]], 1) for part in (code, prices))

    def _case(self, course: Course, step: int, ahead: int, tracks: bool) -> Cases:
        """The case as it stands now, with as much of its past as the dynamics remember."""
        case, past = course.cases, min(step, self.model.plant.memory + 1)
        state = torch.stack(course.states[step - past :], 1)
        return Cases(
            state=state,
            control=torch.stack(course.controls[-past:], 1) if past else case.control,
            output=case.output.expand(-1, past + 1, -1),
            disturbance=case.forecast[:, :past],
            forecast=case.forecast[:, :ahead],
            target=case.target[:, step : step + ahead + 1]
            if tracks and case.target is not None
            else case.target,
        )
