"""The margin. A plan is accepted where û + Q σ ≤ limit, at every step and watched value, with

    σ² = max(s², d²) · max(1, v / v̄) · max(1, a / ā) + (ε / L) · g².

s is that step and value's root-mean-square error out of fold, and L the value's spread in the logs.
d is how far the model's bias would move it by recurring at every step; see `bias.py`. Q is set without d.
v is the model's own variance for this plan, and v̄ its geometric mean. A search is drawn to where a model is
sure of itself, right or wrong, so a small v earns no discount.
a is how much this plan amplifies a usual error that recurs at every step, and ā likewise. Members that share
an error agree, so v misses it, and a plan that lingers at an unstable point multiplies it.
g is how far û lies past the peaks that the logs reach. The part ε of s that is the model's own, and not
noise, can have a slope of about √(ε / L) (Landau's inequality), and is taken to keep it where nothing was
measured.

Q is the quantile of max (u − û) / σ over a whole run, since a plan may lean on a limit anywhere. It is the
larger of the runs' weighted conformal quantile, and that of Gaussian errors with the same correlations. It is
widened by the optimism of errors by which the model was chosen.
A run's weight is SafeDiffCon's exp(−Ŵ), with Ŵ = max(ŝ − s₀, 0) / τ, so it reads no outcome.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from scipy.stats import norm, t
from torch import Tensor

from pdeguard.conformal.quantile import conformal_quantile, runs_needed
from pdeguard.control.data.runs import Fitted, Selection
from pdeguard.control.models.forecast import Forecast
from pdeguard.control.safety.hindcast import Hindcast, Watched, risks
from pdeguard.control.task.criteria import Side
from pdeguard.errors import InputError

TILTS = [0.1 * 1.5**power for power in range(20)] + [torch.inf]  # τ, in units of the watched values' spread
# Of a side's median s² that each value gets at least, since one that seldom moves has a poor estimate.
POOLED = 0.1
TAIL_DRAWS, TAIL_RUNS = 40, 400  # Gaussian runs past the quantile, and the logged runs that shape them


class ErrorScale(Fitted):
    """What gives σ for one side's values."""

    error: Tensor  # s, (frames, values)
    variance: Tensor  # v̄, the same or with axes of length 1
    amplification: Tensor  # ā, likewise
    spread: Tensor  # L, (values,)
    frontier: Tensor  # (values,), signed
    growth: Tensor  # ε / L, (frames, values)

    @classmethod
    def fit(
        cls, runs: Watched, weights: Tensor, coverage: float, own_share: float, pooled: bool
    ) -> "ErrorScale":
        """`pooled` gives all values one scale, as for a Python score, which changes with the horizon."""
        peaks = runs.true.nan_to_num(-torch.inf).amax(1)
        if pooled:
            peaks = peaks.amax(1, keepdim=True)
            runs, weights = (
                runs.map(lambda part: part.expand_as(runs.true).reshape(-1, 1, 1)),
                weights.repeat_interleave(runs.true[0].numel()),
            )
        variance, amplification = (
            torch.tensordot(weights / weights.sum(), part.double().log(), 1).exp().float()
            for part in (runs.variance, runs.amplification)
        )
        inflation = _inflation(runs.variance / variance, runs.amplification / amplification)
        squares = (runs.true - runs.predicted).square() / inflation
        counted = weights[:, None, None] * squares.isfinite()
        square = (counted * squares.nan_to_num()).sum(0) / counted.sum(0)
        spread = (runs.true - runs.true.nanmean((0, 1))).square().nanmean((0, 1)).sqrt()
        spread = (
            spread.maximum(1e-3 * spread.median()).where(spread.any(), 1.0).clamp_min(1e-9 * spread.max())
        )
        relative = square / spread.square()
        relative = relative.where(relative.isfinite(), relative.nan_to_num(0.0).max())
        relative = relative.maximum(POOLED * relative.median(1, keepdim=True).values + 1e-12).sqrt()
        frontier = peaks.kthvalue(max(int(coverage * len(peaks)), 1), 0).values.maximum(
            runs.true.nanmean((0, 1))
        )
        return cls(
            error=relative * spread,
            variance=variance,
            amplification=amplification,
            spread=spread,
            frontier=frontier,
            growth=own_share * relative,
        )

    def lingering(self, runs: Watched, weights: Tensor, pooled: bool) -> "ErrorScale":
        """With s raised to d, where that is more."""
        squares = runs.shift.nan_to_num().square() / self.inflation(runs.variance, runs.amplification)
        square = torch.tensordot(weights / weights.sum(), squares, 1)
        square = square.mean(dim=(0, 1), keepdim=True) if pooled else square
        return ErrorScale(**self.state_dict() | {"error": self.error.maximum(square.sqrt())})

    def inflation(self, variance: Tensor, amplification: Tensor) -> Tensor:
        """max(1, v / v̄) · max(1, a / ā)."""
        return _inflation(
            variance / _over(self.variance, variance),
            amplification / _over(self.amplification, amplification),
        )

    def sigma(self, predicted: Tensor, inflation: Tensor) -> Tensor:
        """For signed values (cases, frames, values)."""
        error, growth = _over(self.error, predicted), _over(self.growth, predicted)
        gap = (predicted - self.frontier.to(predicted)).relu() / error
        return error * (inflation + growth * gap.square()).sqrt()

    def of_logged(self, runs: Watched) -> Tensor:
        """σ for some logged runs."""
        return self.sigma(runs.predicted, self.inflation(runs.variance, runs.amplification))

    def at_limit(self, bound: Tensor, inflation: Tensor | float, quantile: float) -> Tensor:
        """Q σ for the û at which û + Q σ meets a signed bound: the root of a quadratic in g."""
        within = quantile * self.error * inflation**0.5
        room, slope = (bound - self.frontier).maximum(within), quantile**2 * self.growth
        root = (slope * (room.square() - within.square()) + within.square()).sqrt()
        return room - (room.square() - within.square()) / (room + root + 1e-300)


def _inflation(variance: Tensor, amplification: Tensor) -> Tensor:
    return variance.clamp_min(1) * amplification.clamp_min(1)


def _over(each: Tensor, like: Tensor) -> Tensor:
    """A figure for `each` frame, at the frames of `like`. Those past the horizon take its last."""
    if len(each) not in (1, frames := like.shape[1]):
        each = each[torch.arange(frames, device=each.device).clamp_max(len(each) - 1)]
    return each.to(like)


@dataclass(frozen=True)
class Margin:
    sides: Sequence[Side]
    scales: list[ErrorScale]
    quantile: float  # Q
    tilt: float  # τ
    effective_size: float  # the independent runs that the weighted windows are worth

    @classmethod
    @torch.no_grad()
    def calibrate(
        cls, hindcast: Hindcast, sides: Sequence[Side], coverage: float, tilted: bool = True
    ) -> "Margin":
        share = hindcast.totals.share.double()
        if (
            not all(runs.predicted.isfinite().all() for runs in hindcast.sides)
            or not hindcast.totals.cost.isfinite().all()
        ):
            raise InputError("The task's objective or score is NaN or infinite on some logged runs. Mend it.")

        pooled = [not isinstance(side.watched, Selection) for side in sides]

        def fitted(weights: Tensor) -> list[ErrorScale]:
            pairs = zip(hindcast.sides, pooled, strict=True)
            return [ErrorScale.fit(runs, weights, coverage, hindcast.own_share, one) for runs, one in pairs]

        weights, tilt = share, torch.inf
        if tilted:  # as sharply as leaves most of a short log, or enough of a long one for the quantile
            margin = cls(sides, fitted(share), 0.0, tilt, 0.0)
            scores = hindcast.scores(sides)
            # Half as many again as the fewest, so that the quantile is not simply the worst run.
            enough = min(1.5 * runs_needed(coverage), 0.9 * float(share.sum()))
            tilt = next(
                tilt for tilt in TILTS if (weights := share * margin.weights(scores, tilt)).sum() >= enough
            )
        scales = fitted(weights)
        errors = [
            (runs.true - runs.predicted) / scale.of_logged(runs)
            for runs, scale in zip(hindcast.sides, scales, strict=True)
        ]
        paths = torch.cat([error.flatten(1) for error in errors], 1).nan_to_num()
        size = float(weights.sum() ** 2 / (weights.square() / share).sum())
        conformal = _conformal(paths.amax(1), weights, share, coverage)
        gaussian = _gaussian_quantile(paths, weights, coverage, size * _looks(errors, share))
        parts = zip(scales, hindcast.sides, pooled, strict=True)
        scales = [scale.lingering(runs, weights, one) for scale, runs, one in parts]
        return cls(sides, scales, hindcast.optimism * max(conformal, gaussian, 0.0), tilt, size)

    @property
    def size(self) -> Tensor:
        """(sides,), the spread of each one's values."""
        return torch.stack(
            [
                (scale.spread / scale.spread.max()).square().mean().sqrt() * scale.spread.max()
                for scale in self.scales
            ]
        )

    @property
    def typical(self) -> Tensor:
        """(sides,), the margin of a usual plan, at its widest step."""
        return self.quantile * torch.stack([scale.error.mean(1).max() for scale in self.scales])

    def weights(self, scores: Tensor, tilt: float | None = None) -> Tensor:
        """exp(−W) for runs with these scores (runs, sides)."""
        return (-(scores / self.size).amax(-1).relu() / (tilt or self.tilt)).exp()

    def widths(self, forecast: Forecast) -> list[Tensor]:
        """Q σ for each side, (cases, frames, values)."""
        return [
            self.quantile
            * scale.sigma(side.sign * side.values(forecast), scale.inflation(*risks(side, forecast)))
            for side, scale in zip(self.sides, self.scales, strict=True)
        ]

    def parts(self) -> dict[str, Tensor]:
        numbers = {
            name: torch.tensor(getattr(self, name), dtype=torch.float64)
            for name in ("quantile", "tilt", "effective_size")
        }
        return numbers | {
            f"{i}.{name}": value
            for i, scale in enumerate(self.scales)
            for name, value in scale.state_dict().items()
        }

    @classmethod
    def restore(cls, tensors: dict[str, Tensor], sides: Sequence[Side]) -> "Margin":
        scales = [
            ErrorScale(**{name: tensors[f"{i}.{name}"] for name in ErrorScale.__annotations__})
            for i in range(len(sides))
        ]
        return cls(sides, scales, *(float(tensors[name]) for name in ("quantile", "tilt", "effective_size")))


def _conformal(scores: Tensor, weights: Tensor, share: Tensor, coverage: float) -> float:
    """The conformal quantile, or the plain one where the runs are too few for that.

    Overlapping windows are dealt into sets that hardly overlap, and the median set counts. Pooled, they would
    give the worst set's quantile.
    """
    plain = conformal_quantile(scores, coverage, weights, 0.0)
    if weights.sum() < runs_needed(coverage):
        return float(plain)
    count, windows = round(1 / float(share.mean())), torch.arange(len(scores), device=scores.device)
    sets = weights[:, None] * (windows[:, None] % count == windows[:count])
    sets = sets * (weights.sum() / sets.sum(0).clamp_min(1e-300))
    quantiles = conformal_quantile(scores[:, None].expand_as(sets), coverage, sets)
    return float(quantiles.sort().values[count // 2].maximum(plain))


def _looks(errors: list[Tensor], share: Tensor) -> float:
    """The independent looks at s in one horizon of overlapping windows: more, the sooner errors fade."""
    if share.min() == 1:
        return 1.0
    paths = max(errors, key=lambda error: error.shape[1]).nan_to_num().mean(2)
    covariance = paths.T @ paths
    return float(covariance.trace() ** 2 / covariance.square().sum().clamp_min(1e-300)) or 1.0


def _gaussian_quantile(paths: Tensor, weights: Tensor, coverage: float, freedom: float) -> float:
    """By the multiplier bootstrap, and widened as Student's t is since s was itself estimated."""
    rows = torch.linspace(0, len(paths) - 1, min(TAIL_RUNS, len(paths))).long()
    paths = (paths[rows] * (weights[rows] / weights[rows].sum()).sqrt()[:, None]).float().cpu()
    generator, draws = (
        torch.Generator().manual_seed(0),
        int(min(TAIL_DRAWS / (1 - coverage), 20_000, 2**35 / paths.numel() + 200)),
    )
    noise = torch.randn(draws, len(paths), generator=generator).split(max(2**22 // paths.shape[1], 1))
    peaks = torch.cat([(part @ paths).amax(1) for part in noise]).double()
    # Past what the draws resolve, the peak's tail is a Gaussian's.
    level = min(coverage, 1 - 10 / draws)
    quantile = float(peaks.quantile(level)) + norm.ppf(coverage) - norm.ppf(level)
    return float(t.isf(norm.sf(min(quantile, 8)), max(freedom, 2))) + max(quantile - 8, 0)
