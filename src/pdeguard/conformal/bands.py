"""Conformal bands: prediction ± width · std, with the width calibrated on validation cases.

Let eᵢⱼ be the absolute error of case i in cell j, over the model's standard deviation if it gives one.

Pointwise, widthⱼ is the conformal quantile of eᵢⱼ over the cases.

Simultaneously, widthⱼ = Q √Sⱼ, where Sⱼ = Σᵢ gᵢⱼ sums the squared errors, each blended with its row's mean
so that no cell has a scale of zero. Q is the conformal quantile of maxⱼ eᵢⱼ / √(Sⱼ − gᵢⱼ). Scoring each of
the n + 1 cases against the other n would be exchangeable, and omitting the new case only raises the scores.
So the same cases give both the band's shape and its size, and the coverage still holds.

An asymmetric band does this for the errors above and below, each with half of the risk.

By group, one width serves all the cells of a group. It is the conformal quantile of their errors, weighted so
that each case counts once in all, since the cells of a case are not independent. Groups of the truth are not
known in advance: the band then spans each true value that its own group's width would allow.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from pdeguard.conformal.cases import as_double, check_field, paired
from pdeguard.conformal.quantile import conformal_quantile, runs_needed
from pdeguard.errors import InputError

__all__ = ["Band"]

ROW_SHARE = 0.1  # of the mean squared error along the last axis, added to each cell's own


@dataclass(frozen=True, eq=False)
class Band:
    """Error bars for any model, from `Band.fit`. Calling it on a prediction gives `lower, upper`.

    If new cases come from the same source as the validation cases, and the model saw none of those in
    training, the band is guaranteed to hold the truth with at least the requested probability.

    Attributes:
        width: The half-width of each cell, which is NaN over land. By group, it has a first axis of groups.
        relative: Whether the width is in units of the model's standard deviation.
        below: In an asymmetric band, the reach downward. `width` is then the reach upward.
        lower, upper: Physical bounds, which the edges never pass.
        by: What the groups are of: "groups" that are given, or bins of the "prediction" or of the "truth".
        bins: The edges between those bins.
    """

    width: Tensor
    relative: bool = False
    below: Tensor | None = None
    lower: Tensor | None = None
    upper: Tensor | None = None
    by: str | None = None
    bins: Tensor | None = None

    @classmethod
    def fit(
        cls,
        predictions: Any,
        truths: Any,
        *,
        coverage: float = 0.9,
        std: Any = None,
        simultaneous: bool = False,
        symmetric: bool = True,
        lower: Any = None,
        upper: Any = None,
        groups: Any = None,
        bins: Sequence[float] | None = None,
        by: str = "prediction",
    ) -> Self:
        """Calibrate a band.

        Arguments:
            predictions: The model's predictions, with shape (cases, *field). A NaN counts as a miss.
            truths: The true fields, with the same shape. A NaN is left out.
            coverage: The probability that the band holds the truth.
            std: The model's standard deviations, or any measure of how unsure it is. The band follows it.
            simultaneous: Cover every cell of a case at once, rather than each cell on its own.
            symmetric: If false, the band reaches up and down by different amounts, and misses each way alike.
            lower, upper: Bounds that no truth passes, in the field's unit. They broadcast to `field`.
            groups: A group for each value, as whole numbers from 0 that broadcast to `predictions`. Each
                group gets the coverage on its own.
            bins: Rising edges in the field's unit, which make such groups: (1, 10) gives three.
            by: Whether `bins` divide the "prediction" or the "truth".
        """
        predicted, true, observed = paired(predictions, truths)
        floor, ceiling = _bounds(lower, upper, true, observed)
        errors = true - predicted
        if std is not None:
            errors = torch.where(errors == 0, 0.0, errors / _checked(std, predicted).detach())
        edges = _edges(bins, groups, by, predicted)
        labels = None if groups is None else _labels(groups, predicted)
        if edges is not None:
            labels = torch.bucketize((true if by == "truth" else predicted).contiguous(), edges, right=True)

        sea, least = observed.any(dim=0), runs_needed(coverage)
        count = 1 if labels is None else int(labels.max()) + 1 if edges is None else len(edges) + 1
        sides = [errors.abs()] if symmetric else [errors, -errors]
        risk = (1 - coverage) / len(sides) / (count if simultaneous else 1)
        level = coverage if len(sides) == count == 1 else 1 - risk
        needed, widths = max(least, runs_needed(level)), []
        for side in sides:
            scores = torch.where(observed, side.nan_to_num(math.inf, math.inf, -math.inf), 0.0)
            if labels is None:
                width = _by_cell(scores, observed, coverage, level, needed, simultaneous)
            else:
                members = (observed & (labels == group) for group in range(count))
                found = [
                    _pooled(scores, one, k, level, needed, simultaneous) for k, one in enumerate(members)
                ]
                width = torch.stack(found).reshape(-1, *(1,) * sea.ndim)
            widths.append(torch.where(sea, width, math.nan))
        kind = None if labels is None else "groups" if edges is None else by
        return cls(widths[0], std is not None, None if symmetric else widths[1], floor, ceiling, kind, edges)

    def __call__(self, prediction: Any, std: Any = None, groups: Any = None) -> tuple[Any, Any]:
        """The lower and upper edges around a prediction of shape (*batch, *field), as its kind of array.

        `std` and `groups` are as for `fit`, and are given here if they were given there.
        """
        centre = as_double(prediction, "prediction")
        check_field(centre, self.width.shape[bool(self.by) :])
        for name, fitted, given in (("std", self.relative, std), ("groups", self.by == "groups", groups)):
            if fitted != (given is not None):
                how = "with" if fitted else "without"
                raise InputError(f"This band was fitted {how} `{name}`, so call it {how} `{name}` too.")
        scale = 1.0 if std is None else _checked(std, centre)
        up, down = (
            side.to(centre.device) for side in (self.width, self.width if self.below is None else self.below)
        )

        def edges(down: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
            low, high = (torch.where(side.isinf(), side, side * scale) for side in (down, up))
            return centre - low, centre + high

        low, high = self._by_group(map(edges, down, up), centre, groups) if self.by else edges(down, up)
        for bound, limit in ((self.lower, torch.maximum), (self.upper, torch.minimum)):
            if bound is not None:
                low, high = limit(low, bound.to(low.device)), limit(high, bound.to(low.device))
        return _like(prediction, low), _like(prediction, high)

    def _by_group(
        self, edges: Iterable[tuple[Tensor, Tensor]], centre: Tensor, groups: Any
    ) -> tuple[Tensor, Tensor]:
        """The edges of each value's own group, from those that every group would give it."""
        low = high = torch.full_like(centre, math.nan)
        if self.bins is None:
            if (labels := _labels(groups, centre)).max() >= len(self.width):
                raise InputError(
                    f"This band knows groups 0 to {len(self.width) - 1}, and not {labels.max()}."
                )
        else:
            labels = torch.bucketize(centre.detach().contiguous(), self.bins.to(centre.device), right=True)
        ends = [-math.inf, *([] if self.bins is None else self.bins.tolist()), math.inf]
        for group, (start, end) in enumerate(edges):
            if self.by == "truth":
                start, end = start.clamp(min=ends[group]), end.clamp(max=ends[group + 1])
                low, high = (
                    low.fmin(start.where(start <= end, math.nan)),
                    high.fmax(end.where(start <= end, math.nan)),
                )
            else:
                low, high = start.where(labels == group, low), end.where(labels == group, high)
        on_sea = centre + 0 * self.width[0].to(centre.device).nan_to_num(math.nan, 0.0)
        return low.where(~low.isnan(), on_sea), high.where(~high.isnan(), on_sea)


def _by_cell(
    scores: Tensor, observed: Tensor, coverage: float, level: float, needed: int, simultaneous: bool
) -> Tensor:
    kept = observed.unsqueeze(-1).flatten(1).any(dim=1)
    scores, observed, sea = scores[kept], observed[kept], observed.any(dim=0)
    if len(scores) < needed:
        raise InputError(
            f"A {100 * coverage:g}% band needs at least {needed} validation cases along the first axis, "
            f"but this set has {len(scores)}. Add cases or lower `coverage`."
        )
    if simultaneous:
        width = _simultaneous(scores.clamp_min(0), level)
    else:
        width = conformal_quantile(scores, level, None if (observed == sea).all() else observed)
    if not width[sea].isfinite().any():
        raise InputError(
            f"The {100 * coverage:g}% band is infinite everywhere. Of {len(scores)} cases, "
            f"{_count(scores.isinf())} have a NaN prediction or an error where `std` is zero, and "
            f"{_count(observed != sea)} have gaps in the truth. Add cases, add a floor to `std`, "
            "or lower `coverage`."
        )
    return width


def _pooled(
    scores: Tensor, member: Tensor, group: int, level: float, needed: int, simultaneous: bool
) -> Tensor:
    """The one width of a group."""
    scores, member = scores.reshape(len(scores), -1), member.reshape(len(scores), -1)
    counts = member.sum(dim=1, keepdim=True)
    if (cases := int((counts > 0).sum())) < needed:
        raise InputError(
            f"Group {group} has values in {cases} validation cases, and needs at least {needed}. "
            "Join it to another group, add cases, or lower `coverage`."
        )
    if simultaneous:
        return conformal_quantile(scores.where(member, -math.inf).amax(dim=1)[counts[:, 0] > 0], level)
    return conformal_quantile(scores[member], level, (1 / counts.double()).expand_as(member)[member])


def _bounds(lower: Any, upper: Any, true: Tensor, observed: Tensor) -> tuple[Tensor | None, Tensor | None]:
    found: list[Tensor | None] = []
    for name, bound, beyond in (("lower", lower, torch.lt), ("upper", upper, torch.gt)):
        side = None if bound is None else _broadcast(bound, name, true[0]).detach().clone()
        if side is not None and (count := int((beyond(true, side) & observed).sum())):
            raise InputError(
                f"{count:,} of the truths lie beyond `{name}`, so no band within it could hold them."
            )
        found.append(side)
    return found[0], found[1]


def _edges(bins: Sequence[float] | None, groups: Any, by: str, like: Tensor) -> Tensor | None:
    if by not in ("prediction", "truth") or (bins is None and by == "truth"):
        raise InputError(
            f"`by` says whether `bins` divide the 'prediction' or the 'truth', but is {by!r} with {bins}."
        )
    if bins is None:
        return None
    edges = as_double(bins, "bins").to(like.device).flatten()
    if groups is not None or not (edges.isfinite().all() and (edges.diff() > 0).all()):
        raise InputError(
            "`bins` must be finite, rising edges, such as (1, 10), and takes the place of `groups`."
        )
    return edges


def _labels(groups: Any, like: Tensor) -> Tensor:
    labels = _broadcast(groups, "groups", like).detach().nan_to_num(0.0)
    if ((labels < 0) | (labels % 1 != 0)).any():
        raise InputError("`groups` must be whole numbers from 0, or booleans.")
    return labels.long()


def _simultaneous(errors: Tensor, coverage: float) -> Tensor:
    if errors.ndim == 1:
        return conformal_quantile(errors, coverage)
    squares = errors.nan_to_num(posinf=0.0).square()
    squares += ROW_SHARE * squares.mean(dim=-1, keepdim=True)
    total = squares.sum(dim=0)
    scores = torch.where(errors == 0, 0.0, errors / (total - squares).clamp_min(0).sqrt())
    return conformal_quantile(scores.flatten(1).amax(dim=1), coverage) * total.sqrt()


def _checked(std: Any, prediction: Tensor) -> Tensor:
    scale = as_double(std, "std")
    if negative := int((scale < 0).sum()):
        raise InputError(f"`std` has {negative} negative values among its {scale.numel()}.")
    return _broadcast(scale, "std", prediction)


def _broadcast(array: Any, name: str, like: Tensor) -> Tensor:
    tensor = as_double(array, name).to(like.device)
    try:
        return tensor.expand_as(like)
    except RuntimeError:
        raise InputError(
            f"`{name}` has shape {tuple(tensor.shape)}, which does not broadcast to the predictions' shape "
            f"{tuple(like.shape)}."
        ) from None


def _count(cells: Tensor) -> int:
    """The number of cases with any true cell."""
    return int(cells.reshape(len(cells), -1).any(dim=1).sum())


def _like(prediction: Any, edge: Tensor) -> Any:
    if isinstance(prediction, Tensor):
        return edge.to(prediction.dtype) if prediction.is_floating_point() else edge
    single = getattr(prediction, "dtype", None) == np.float32
    values = (edge.float() if single else edge).numpy(force=True)
    return np.ma.masked_where(np.isnan(values), values) if np.ma.isMaskedArray(prediction) else values
