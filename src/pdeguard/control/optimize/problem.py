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
from pdeguard.control.safety.hindcast import Totals, risks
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
        """SafeDiffCon's W = max(ŝ + margin − s₀, 0) + γ J, a price on leaving the actuators' limits or the
        logs, and at most λ for each limit that is near.
        """
        forecast = self.plant.predict_code(estimate, code)
        soft, hard = self.cost(forecast), self._straying(estimate, forecast)
        for excess, aim, near, size, _ in self._aims(forecast):
            hard = hard + (excess + self.caution * aim).amax((1, 2)).relu() / size
            soft = soft + self.lean * near.amax((1, 2)).clamp(0, 1).square()
        return soft + self.caution**2 * hard

    def best(self, estimate: Estimate, codes: Tensor) -> Tensor:
        """Of each case's codes (cases, options, steps, m), the one with the least W."""
        scores = self.guidance(estimate.repeat(codes.shape[1]), codes.flatten(0, 1)).nan_to_num(torch.inf)
        return codes[torch.arange(len(codes)), scores.view(len(codes), -1).argmin(1)].nan_to_num(
            0.0, 0.0, 0.0
        )

    def better(self, estimate: Estimate, code: Tensor, other: Tensor) -> Tensor:
        """Each case's `code`, unless only the `other` is accepted, or it is too and has a lower J."""
        forecasts = (self.realise(estimate, each) for each in (code, other))
        first, second = (self.cost(each).where(self.accepts(each), torch.inf) for each in forecasts)
        return other.where((second < first)[:, None, None], code)

    def penalty(self, estimate: Estimate, forecast: Forecast, hardening: float) -> Tensor:
        """The constraints as squared hinges, for descent.

        With a the aim, g = û + a − limit, and λ = LEAN errors of the predicted J, it is

        hardening · STIFFNESS · (Σ relu(g / L)² + straying) + λ Σ relu(1 + (g − a) / ρ)²

        The room ρ is ROOM a, or √(s L) if that is more. A plan may be unlike any log, and the model's error s
        can grow about so far there; see `safety/margin.py`.
        """
        hard = self._straying(estimate, forecast)
        soft = torch.zeros_like(hard)
        for past, near, _, _ in self.hinges(forecast):
            hard = hard + past.relu().square().sum((1, 2)) / past.shape[2]
            soft = soft + near.relu().square().sum((1, 2)) / past.shape[2]
        return hardening * STIFFNESS * hard + self.lean * soft

    @cached_property
    def lean(self) -> Tensor:
        """That λ."""
        return LEAN * self.scale.resolution

    def hinges(self, forecast: Forecast) -> Iterator[tuple[Tensor, Tensor, Tensor, Tensor]]:
        """For each side, the arguments of those two hinges, and their units L and ρ."""
        for excess, aim, near, size, room in self._aims(forecast):
            yield (excess + aim) / size, near, size, room

    def _aims(self, forecast: Forecast) -> Iterator[tuple[Tensor, ...]]:
        """For each side: û − limit, how far inside it to aim, the soft hinge's argument, L and ρ."""
        for side, scale, (slope, usual, size, room) in zip(
            self.criteria.sides, self.margin.scales, self._aim_terms, strict=True
        ):
            excess, inflation = side.excess(forecast), scale.inflation(*risks(side, forecast))
            frames = excess.shape[1]
            wider = slope[:frames] * (inflation.sqrt().to(excess) - 1)
            yield excess, usual[:frames] + wider, 1 + (excess + wider) / room[:frames], size, room[:frames]

    @cached_property
    def _aim_terms(self) -> list[tuple[Tensor, ...]]:
        """The part of the aim that grows with the inflation of s², the usual aim, L and ρ."""
        terms, quantile = [], self.margin_scale * self.margin.quantile
        for i, (side, scale, size) in enumerate(
            zip(self.criteria.sides, self.margin.scales, self.margin.size, strict=True)
        ):
            error = scale.error if self.fixed is None else 0 * self.fixed[i]
            width = (
                scale.at_limit((side.sign * side.schedule).max(), 1.0, quantile)
                if self.fixed is None
                else self.fixed[i]
            )
            usual = torch.maximum(AIM * width, width + CUSHION * size)
            room = torch.maximum(ROOM * usual, self.margin_scale * (error * size).sqrt())
            parts = AIM * quantile * error, usual, size, room
            terms.append(tuple(part.to(self.plant.decoder.precision) for part in parts))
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
