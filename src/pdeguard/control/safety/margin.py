"""The safety margin: a weighted conformal quantile of how far the model under-predicts the watched values.

The error of a held-out run is r = max (u − û) / σ over every limit, step and watched value, where σ grows
with the ensemble's doubt about that run. The score's own error s − ŝ is at most that, and would not do: a
logged run peaks once, while a plan leans on the limit at many steps and values, and any of them can break it.

A run's weight is exp(−Ŵ), with W = (max(ŝ + margin − s₀, 0) + γ J) / τ, so it reads no outcome.
A first split fixes σ and the margin inside Ŵ; the final quantile Q comes from a second.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from statistics import NormalDist

import torch
from torch import Tensor

from pdeguard.conformal.quantile import conformal_quantile, effective_size, runs_needed
from pdeguard.control.data.cases import Cases
from pdeguard.control.data.runs import Batch, Runs
from pdeguard.control.models.codec import Fitted
from pdeguard.control.models.surrogate import Surrogate
from pdeguard.control.safety.frontier import WITNESSES
from pdeguard.control.task.criteria import Criteria
from pdeguard.errors import InputError

# The search aims further inside than acceptance asks: by a share of the margin, or of the values' spread.
AIM, CUSHION = 1.3, 0.004
ROOM = 1.3  # where that is nearly free, it aims this many times as far
ROUNDS = 3
COST_WEIGHT = 0.2  # γ
TILTS = [0.1 * 1.5**power for power in range(20)] + [torch.inf]  # τ, in units of the watched values' spread


@dataclass(frozen=True)
class Hindcast(Batch):
    """Logged runs, predicted again from their cases and controls."""

    score: Tensor  # (runs, sides), true
    predicted_score: Tensor
    understated: Tensor  # (runs, sides), the most by which any watched value is under-predicted
    cost: Tensor  # (runs,), predicted; with a target, that of another run
    cost_error: Tensor  # of the predicted J, with the run's own target
    doubt: Tensor
    novelty: Tensor
    lost: Tensor
    error: Tensor  # (runs, sides), the mean square error of the watched values
    variation: Tensor  # (runs, sides), their mean square difference from another run's

    @classmethod
    @torch.no_grad()
    def of(cls, chunks: Iterable[Runs], surrogate: Surrogate, criteria: Criteria) -> "Hindcast":
        pieces = []
        for chunk in chunks:
            situation = surrogate.situate(Cases.from_logs(chunk, criteria))
            true = criteria.with_own_target(chunk.between(surrogate.history).to(surrogate.device))
            prediction = surrogate.predict(situation, true.control)
            other = true.map(lambda value: value.roll(1, 0))
            predicted = replace(prediction, start=replace(prediction.start, target=other.target))
            missed, varied = (
                [side.excess(true).double() - side.excess(runs).double() for side in criteria.sides]
                for runs in (predicted, other)
            )
            pieces.append(
                cls(
                    score=criteria.scores(true).double(),
                    predicted_score=criteria.scores(predicted).double(),
                    understated=torch.stack([gap.amax((1, 2)) for gap in missed], -1),
                    cost=criteria.cost(predicted).double(),
                    cost_error=(criteria.cost(prediction) - criteria.cost(true)).abs().double(),
                    doubt=prediction.doubt,
                    novelty=prediction.novelty,
                    lost=situation.lost,
                    error=torch.stack([gap.square().mean((1, 2)) for gap in missed], -1),
                    variation=torch.stack([gap.square().mean((1, 2)) for gap in varied], -1),
                )
            )
        return cls.join(pieces)


class Margin(Fitted):
    size: Tensor  # (sides,), the spread of the watched values
    error: Tensor  # (sides,), σ at a typical doubt
    doubt: Tensor  # that typical doubt
    least_doubt: Tensor  # the share of it below which σ falls no further
    cost_floor: Tensor  # about the best J that the logs show, and its spread
    cost_size: Tensor
    cost_error: Tensor  # how wrong its predictions tend to be
    steering: Tensor  # the first split's quantile, frozen inside the weights
    tilt: Tensor  # τ
    quantile: Tensor  # Q
    effective_size: Tensor
    cushion: Tensor  # (sides,), what the search adds to AIM times a narrow margin
    room: Tensor  # ROOM, as it was at calibration

    @classmethod
    def restore(cls, tensors: dict[str, Tensor]) -> "Margin":
        """A margin of format 1 plans as it did. What it lacks is not stored, so its fingerprint holds too."""
        margin = cls(**tensors)
        if "cushion" not in tensors:
            margin.least_doubt = torch.zeros_like(margin.doubt)
            margin.cushion = CUSHION * margin.size
            margin.room = torch.full_like(margin.quantile, 2.5)
        return margin

    @property
    def outdated(self) -> bool:
        """Whether it was calibrated for format 1."""
        return bool(self.least_doubt == 0)

    @classmethod
    def calibrate(cls, first: Hindcast, second: Hindcast, criteria: Criteria) -> "Margin":
        coverage = criteria.task.margin.coverage
        check_calibration_size(len(second), coverage)
        if not (
            first.cost.isfinite().all() and first.score.isfinite().all() and second.score.isfinite().all()
        ):
            raise InputError("The task's objective or score is NaN or infinite on some logged runs. Mend it.")
        follows = criteria.objective.follows in ("final", "track") and not criteria.objective.function
        floor = first.cost.new_zeros(()) if follows else first.cost.quantile(0.02)
        zero = first.cost.new_zeros(())
        size = (first.variation.mean(0) / 2).sqrt()
        margin = cls(
            size=size.where(size > 0, 1.0),
            **dict.fromkeys(("error", "cushion"), torch.zeros_like(size)),
            doubt=first.doubt.median(),
            least_doubt=first.doubt.new_ones(()),
            room=zero + ROOM,
            cost_floor=floor,
            cost_size=(first.cost.median() - floor).clamp_min(0.1 * first.cost.std()).clamp_min(1e-100),
            **dict.fromkeys(("cost_error", "steering", "tilt", "quantile", "effective_size"), zero),
        )
        enough = min(1.5 * runs_needed(coverage), len(second))
        for round_ in range(ROUNDS + 1):
            # The sharpest tilt that leaves enough weight for a finite quantile. It reads predictions only.
            for tilt in TILTS:
                margin.tilt = zero + tilt
                if margin.weights(second, criteria).sum() >= enough:
                    break
            if round_ < ROUNDS:
                margin._steer(first, margin.weights(first, criteria), coverage)
        weights = margin.weights(second, criteria)
        least = margin._least_quantile(Hindcast.join([first, second]), coverage)
        margin.quantile = conformal_quantile(margin.errors(second), coverage, weights).clamp_min(least)
        margin.effective_size = zero + effective_size(weights)
        margin.cushion = margin.cushion_at(1.0)
        return margin

    def _steer(self, runs: Hindcast, weights: Tensor, coverage: float) -> None:
        share = (weights + 1e-6) / (weights + 1e-6).sum()
        variance = share @ (runs.understated.square() + runs.error)
        self.error = variance.sqrt() + 1e-6 * self.size
        self.doubt = (share.float() @ runs.doubt.log()).exp()
        self.cost_error = share @ runs.cost_error
        self.steering = conformal_quantile(self.errors(runs), coverage, share, new_weight=0).clamp_min(0)

    def cushion_at(self, scale: float) -> Tensor:
        """What brings the search's aim to at least CUSHION inside a margin of this scale."""
        return (CUSHION * self.size - (AIM - 1) * scale * self.typical).relu()

    def _least_quantile(self, runs: Hindcast, coverage: float) -> Tensor:
        """Enough for the runs that peak nearest a limit, which may be too rare to sway the quantile of all.

        A model that over-predicts the logged runs has Q near 0, which would leave its doubt no say.
        So this is also at least half of what Gaussian errors would need.
        """
        nearest = (runs.score / self.size).amax(-1).abs().argsort(stable=True)[:WITNESSES]
        local = conformal_quantile(self.errors(runs[nearest]), coverage, new_weight=0)
        return local.clamp_min(max(NormalDist().inv_cdf(coverage) / 2, 0))

    def sigma(self, doubt: Tensor) -> Tensor:
        """σ for each run and side, in physical units.

        The search seeks out runs on which the members agree, right or wrong, so agreement earns no discount.
        """
        ratio = (doubt / self.doubt).clamp_min(self.least_doubt)
        return self.error * ((1 + ratio.square()) / 2).sqrt()[:, None]

    def errors(self, runs: Hindcast) -> Tensor:
        return (runs.understated / self.sigma(runs.doubt)).amax(-1)

    def weights(self, runs: Hindcast, criteria: Criteria) -> Tensor:
        """exp(−Ŵ) of held-out runs."""
        return self._tilted(
            runs.predicted_score + self.steering * self.sigma(runs.doubt), runs.cost, criteria
        )

    def post_training_weights(self, scores: Tensor, cost: Tensor, criteria: Criteria) -> Tensor:
        """exp(−W) of training runs, from their true scores and costs."""
        return self._tilted(scores + self.steering * self.error, cost, criteria).nan_to_num().clamp_min(1e-12)

    def _tilted(self, upper: Tensor, cost: Tensor, criteria: Criteria) -> Tensor:
        """At most 1. J is left out where a run's target is its own outcome."""
        penalty = (upper / self.size).amax(-1).relu()
        if not criteria.objective.follows:
            penalty = penalty + COST_WEIGHT * self.shortfall(cost).relu()
        return (-penalty / self.tilt).exp()

    def width(self, doubt: Tensor) -> Tensor:
        """The margin of each run and side, in physical units."""
        return self.quantile * self.sigma(doubt)

    @property
    def typical(self) -> Tensor:
        """The margin of each side at a typical doubt."""
        return self.quantile * self.error

    def shortfall(self, cost: Tensor) -> Tensor:
        """J on a scale where the best logged runs have about 0, and a typical one 1."""
        return (cost - self.cost_floor) / self.cost_size


def check_calibration_size(runs: int, coverage: float) -> None:
    if runs < (needed := runs_needed(coverage)):
        raise InputError(
            f"A {100 * coverage:g}% margin needs at least {needed} calibration runs, and there are {runs}. "
            f"Add {needed - runs} more, or lower the coverage."
        )
