"""The prior of a plain array, which comes with no variance: vᵢ = (μᵢ - lowerᵢ)₊ / sizeᵢ.

One total is then met by an even shift or, above a lower bound, by clipping and rescaling.
"""

import math
from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from ..arrays import settled
from ..laws.equations import Equations
from ..layout import FieldLayout


def even_variance(sizes: Iterable[Tensor | None], layout: FieldLayout) -> Tensor:
    """1 / cell size, under which a total is corrected by the same amount in every cell."""
    size = torch.zeros([1] * len(layout.batch) + [layout.n], dtype=torch.float64, device=layout.device)
    for weights in sizes:
        if weights is not None:
            own = layout.flatten(weights, "weights").nan_to_num(0.0, 0.0, 0.0).abs()
            size = torch.maximum(size, own / own.amax(-1, keepdim=True).clamp(min=1e-300))
    return 1 / torch.where(size > 0, size.clamp(min=1e-20), 1.0)


def height(mean: Tensor, lower: Tensor, rising: Callable[[Tensor], Tensor]) -> Tensor:
    """How far each cell is above its lower bound. A cell with none counts as the highest.

    `rising` raises the heights until they are in any order that the field must keep.
    """
    bounded = lower > -math.inf
    if settled(bounded):
        return rising((mean - lower).relu())
    above = rising((mean - lower.nan_to_num(neginf=0.0)).relu() * bounded)
    highest = above.amax(-1, keepdim=True)
    return torch.where(bounded, above, torch.where(highest > 0, highest, 1.0))


def in_own_units(variance: Tensor, mean: Tensor, equations: Equations) -> Tensor:
    """`variance`, scaled so that the units of a field do not decide how far a noisy law moves it.

    Its mean becomes the mean square of the field, plus the square of the level that the totals imply.
    """
    exact = (equations.noise == 0).all(-1, keepdim=True)
    if settled(exact):
        return variance
    extent = equations.power(1).apply(torch.ones_like(mean))
    level = (equations.total / torch.where(extent > 0, extent, math.inf)).square()
    square = mean.square().mean(-1, keepdim=True) + level.amax(-1, keepdim=True)
    typical = variance.mean(-1, keepdim=True)
    scaled = torch.where(typical > 0, variance / torch.where(typical > 0, typical, 1.0), 1.0) * square
    return torch.where(exact, variance, scaled)
