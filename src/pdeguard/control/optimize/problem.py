"""The planning problem. Over the control w, within the actuators' ranges, rates and settings:

    minimise J(û, w)   subject to   û + Q σ ≤ limit   and   novelty ≤ q,

with û the model's prediction, J from `task/criteria.py`, Q σ from `safety/margin.py`, and q from
`safety/support.py`. A plan is accepted on those constraints alone, whichever solver found it: `quadratic.py`
or `descent.py`.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from pdeguard.control.data.runs import Fitted, Selection
from pdeguard.control.models.forecast import Forecast
from pdeguard.control.models.plant import Estimate, PlantModel
from pdeguard.control.proposals.diffusion import Diffusion
from pdeguard.control.proposals.prior import ControlPrior
from pdeguard.control.safety.hindcast import Totals
from pdeguard.control.safety.margin import Margin
from pdeguard.control.safety.support import Support
from pdeguard.control.task.actuators import Actuators
from pdeguard.control.task.criteria import Criteria

# A penalty leaves its constraint a little broken, so descent aims further inside than acceptance asks:
# at this many margins, and by at least this share of the values' spread.
AIM, CUSHION = 1.3, 0.004
STIFFNESS = 10.0  # the weight of those penalties beside a typical J's 1
ROOM, LEAN = 1.3, 3.0  # it aims this many times as far where that costs under so many errors of predicted J


class CostScale(Fitted):
    """Puts J on a scale where the best logged runs have about 0, and a typical one 1."""

    floor: Tensor
    size: Tensor
    resolution: Tensor  # the usual error of a predicted J, on that scale

    @classmethod
    def fit(cls, held_out: Totals, weights: Tensor, criteria: Criteria) -> "CostScale":
        cost, distance = (
            held_out.cost,
            criteria.objective.kind in ("final", "track") and criteria.price is None,
        )
        # A J with no natural zero counts from the best logged runs: a low quantile, which ignores flukes.
        floor = cost.new_zeros(()) if distance else cost.quantile(0.02)
        size = (cost.median() - floor).clamp_min(0.1 * cost.std()).clamp_min(1e-100)
        return cls(floor=floor, size=size, resolution=weights @ held_out.cost_error / weights.sum() / size)

    def forward(self, cost: Tensor) -> Tensor:
        return (cost - self.floor) / self.size


@dataclass(frozen=True)
class PlanningProblem:
    criteria: Criteria
    plant: PlantModel
    actuators: Actuators
    margin: Margin
    support: Support
    scale: CostScale
    prior: ControlPrior
    diffusion: Diffusion | None
    margin_scale: float = 1.0
    caution: float = 1.0  # see `Settings`
    fixed: Sequence[Tensor] | None = None  # margins (frames, values) to use instead, as a closed loop does

    def cost(self, forecast: Forecast) -> Tensor:
        """J, scaled."""
        return self.scale(self.criteria.cost(forecast))

    def constraints(self, forecast: Forecast) -> tuple[list[Tensor], list[Tensor]]:
        """For each side, û − limit and Q σ: (cases, frames, values)."""
        read = self.plant.as_read(forecast)
        excesses = [side.excess(forecast) for side in self.criteria.sides]
        if read is not forecast:  # the limit must hold whether the plant stops or only its sensor does
            excesses = [
                e.maximum(side.excess(read)) for e, side in zip(excesses, self.criteria.sides, strict=True)
            ]
        if self.fixed is not None:
            return excesses, [
                width[: excess.shape[1]].to(excess).expand_as(excess)
                for width, excess in zip(self.fixed, excesses, strict=True)
            ]
        return excesses, [self.margin_scale * width for width in self.margin.widths(forecast)]

    def slack(self, forecast: Forecast) -> tuple[Tensor, Tensor]:
        """How far inside its margin each run stays where it is tightest, and that value's margin at its
        widest step: (cases, sides).
        """
        slacks, margins = [], []
        for excess, width in zip(*self.constraints(forecast), strict=True):
            worst, where = (excess + width).flatten(1).max(1, keepdim=True)
            slacks.append(-worst)
            margins.append(width.amax(1).gather(1, where % width.shape[2]))
        return torch.cat(slacks, 1), torch.cat(margins, 1)

    def accepts(self, forecast: Forecast) -> Tensor:
        return (self.slack(forecast)[0] >= 0).all(-1) & ~self.support.strays(forecast)

    def realise(self, estimate: Estimate, code: Tensor) -> Forecast:
        """The predicted response to a control's code, once it is brought within the actuators' limits."""
        control = self.actuators.project(self.plant.decoder.whole("control", code), estimate.in_force)
        return self.plant.predict(estimate, control)

    def guidance(self, estimate: Estimate, code: Tensor) -> Tensor:
        """SafeDiffCon's W = max(ŝ + margin − s₀, 0) + γ J, and a price on leaving the actuators' limits or
        the logs.
        """
        forecast = self.plant.predict_code(estimate, code)
        broken = sum(
            (excess + self.caution * aim).amax((1, 2)).relu() / size
            for excess, aim, _, size in self._aims(forecast)
        )
        return self.cost(forecast) + self.caution**2 * (broken + self._straying(estimate, forecast))

    def best(self, estimate: Estimate, codes: Tensor) -> Tensor:
        """Of each case's codes (cases, options, steps, m), the one with the least W."""
        scores = self.guidance(estimate.repeat(codes.shape[1]), codes.flatten(0, 1)).nan_to_num(torch.inf)
        return codes[torch.arange(len(codes)), scores.view(len(codes), -1).argmin(1)].nan_to_num(
            0.0, 0.0, 0.0
        )

    def penalty(self, estimate: Estimate, forecast: Forecast, hardening: float) -> Tensor:
        """The constraints as squared hinges, for descent.

        With a the aim, g = û + a − limit, and λ = LEAN errors of the predicted J, it is

        hardening · STIFFNESS · (Σ relu(g / L)² + straying) + λ Σ relu(1 + (g − a) / (ROOM a))²
        """
        hard = self._straying(estimate, forecast)
        soft = torch.zeros_like(hard)
        for past, near, _, _ in self.hinges(forecast):
            hard = hard + past.relu().square().sum((1, 2)) / past.shape[2]
            soft = soft + near.relu().square().sum((1, 2)) / past.shape[2]
        return hardening * STIFFNESS * hard + self.lean * soft

    @property
    def lean(self) -> Tensor:
        """That λ."""
        return LEAN * self.scale.resolution

    def hinges(self, forecast: Forecast) -> Iterator[tuple[Tensor, Tensor, Tensor, Tensor]]:
        """For each side, the arguments of those two hinges, and their units L and ROOM a."""
        for excess, aim, usual, size in self._aims(forecast):
            past, room = excess + aim, ROOM * usual
            yield past / size, 1 + (past - usual) / room, size, room

    def _aims(self, forecast: Forecast) -> Iterator[tuple[Tensor, Tensor, Tensor, Tensor]]:
        """For each side: û − limit, how far inside it to aim, the usual aim, and the values' spread."""
        for side, scale, (slope, rest, size) in zip(
            self.criteria.sides, self.margin.scales, self._aim_terms, strict=True
        ):
            excess, variance = side.excess(forecast), forecast.variance(side.watched, side.final)
            frames = excess.shape[1]
            ratio = (variance / scale.variance[:frames]).clamp_min(1).sqrt().to(excess)
            yield excess, rest[:frames].addcmul(slope[:frames], ratio), rest[:frames] + slope[:frames], size

    @cached_property
    def _aim_terms(self) -> list[tuple[Tensor, ...]]:
        """The part of the aim that grows with the model's variance, the rest, and the values' spread."""
        terms, quantile = [], self.margin_scale * self.margin.quantile
        for i, (side, scale, size) in enumerate(
            zip(self.criteria.sides, self.margin.scales, self.margin.size, strict=True)
        ):
            slope, width = (
                quantile * scale.error,
                scale.at_limit((side.sign * side.schedule).max(), scale.variance, quantile),
            )
            if self.fixed is not None:
                slope, width = 0 * self.fixed[i], self.fixed[i]
            rest = torch.maximum(AIM * width, width + CUSHION * size) - AIM * slope
            terms.append(tuple(part.to(self.plant.decoder.precision) for part in (AIM * slope, rest, size)))
        return terms

    def _straying(self, estimate: Estimate, forecast: Forecast) -> Tensor:
        """From the actuators' limits, from the logs, and from the bands that the task prefers."""
        criteria = self.criteria
        total = self.actuators.penalty(forecast, estimate.in_force) + self.support.penalty(forecast)
        if criteria.objective.kind in ("raise", "lower"):  # a prediction past anything logged earns nothing
            total = total + self.support.overshoot(forecast, criteria.wanted)
        for side in criteria.preferred:
            assert isinstance(side.watched, Selection)
            total = total + (
                side.excess(forecast).relu() / forecast.decoder.spread(side.watched)
            ).square().sum(1).mean(1)
        return total
