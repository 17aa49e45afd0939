"""Conformal bands: prediction ± width · std, with the width calibrated on validation cases.

Let eᵢⱼ be the absolute error of case i in cell j, over the model's standard deviation if it gives one.

Pointwise, widthⱼ is the conformal quantile of eᵢⱼ over the cases.

Simultaneously, widthⱼ = Q √Sⱼ, where Sⱼ = Σᵢ gᵢⱼ sums the squared errors, each blended with its row's mean
so that no cell has a scale of zero. Q is the conformal quantile of maxⱼ eᵢⱼ / √(Sⱼ − gᵢⱼ). Scoring each of
the n + 1 cases against the other n would be exchangeable, and omitting the new case only raises the scores.
So the same cases give both the band's shape and its size, and the coverage still holds.
"""

import math
from dataclasses import dataclass
from typing import Any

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
        width: The half-width of each cell, which is NaN over land.
        relative: Whether the width is in units of the model's standard deviation.
    """

    width: Tensor
    relative: bool = False

    @classmethod
    def fit(
        cls,
        predictions: Any,
        truths: Any,
        *,
        coverage: float = 0.9,
        std: Any = None,
        simultaneous: bool = False,
    ) -> "Band":
        """Calibrate a band.

        Arguments:
            predictions: The model's predictions, with shape (cases, *field). A NaN counts as a miss.
            truths: The true fields, with the same shape. A NaN is left out.
            coverage: The probability that the band holds the truth.
            std: The model's standard deviations, or any measure of how unsure it is. The band follows it.
            simultaneous: Cover every cell of a case at once, rather than each cell on its own.
        """
        predicted, true, observed = paired(predictions, truths)
        errors = (predicted - true).abs()
        if std is not None:
            errors = torch.where(errors == 0, 0.0, errors / _checked(std, predicted).detach())
        errors = torch.where(observed, errors.nan_to_num(math.inf, math.inf), 0.0)

        kept = observed.unsqueeze(-1).flatten(1).any(dim=1)
        errors, observed = errors[kept], observed[kept]
        if len(errors) < (needed := runs_needed(coverage)):
            raise InputError(
                f"A {100 * coverage:g}% band needs at least {needed} validation cases along the first axis, "
                f"but this set has {len(errors)}. Add cases or lower `coverage`."
            )
        sea = observed.any(dim=0)
        if simultaneous:
            width = _simultaneous(errors, coverage)
        else:
            width = conformal_quantile(errors, coverage, None if (observed == sea).all() else observed)
        if not width[sea].isfinite().any():
            raise InputError(
                f"The {100 * coverage:g}% band is infinite everywhere. Of {len(errors)} cases, "
                f"{_count(errors.isinf())} have a NaN prediction or an error where `std` is zero, and "
                f"{_count(observed != sea)} have gaps in the truth. Add cases, add a floor to `std`, "
                "or lower `coverage`."
            )
        return cls(torch.where(sea, width, math.nan), relative=std is not None)

    def __call__(self, prediction: Any, std: Any = None) -> tuple[Any, Any]:
        """The lower and upper edges around a prediction of shape (*batch, *field), as its kind of array."""
        centre = as_double(prediction, "prediction")
        check_field(centre, self.width.shape)
        if self.relative != (std is not None):
            how = "with" if self.relative else "without"
            raise InputError(f"This band was fitted {how} `std`, so call it {how} `std` too.")
        half = self.width.to(centre.device)
        if std is not None:
            half = torch.where(half.isinf(), half, half * _checked(std, centre))
        return _like(prediction, centre - half), _like(prediction, centre + half)


def _simultaneous(errors: Tensor, coverage: float) -> Tensor:
    if errors.ndim == 1:
        return conformal_quantile(errors, coverage)
    squares = errors.nan_to_num(posinf=0.0).square()
    squares += ROW_SHARE * squares.mean(dim=-1, keepdim=True)
    total = squares.sum(dim=0)
    scores = torch.where(errors == 0, 0.0, errors / (total - squares).clamp_min(0).sqrt())
    return conformal_quantile(scores.flatten(1).amax(dim=1), coverage) * total.sqrt()


def _checked(std: Any, prediction: Tensor) -> Tensor:
    scale = as_double(std, "std").to(prediction.device)
    if negative := int((scale < 0).sum()):
        raise InputError(f"`std` has {negative} negative values among its {scale.numel()}.")
    try:
        return scale.expand_as(prediction)
    except RuntimeError:
        raise InputError(
            f"`std` has shape {tuple(scale.shape)}, which does not broadcast to the predictions' shape "
            f"{tuple(prediction.shape)}."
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
