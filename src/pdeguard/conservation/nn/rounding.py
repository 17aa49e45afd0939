"""Rounding to the model's precision that loses neither a total nor a bound."""

import math

import torch
from torch import Tensor


def inside(bound: Tensor, side: int, mean: Tensor | None, std: Tensor | None, dtype: torch.dtype) -> Tensor:
    """A lower (`side` 1) or upper (−1) bound on z, such that mean + std · z keeps `bound` in `dtype`."""
    if mean is None and std is None:
        return bound
    centre = bound.new_zeros(()) if mean is None else mean
    margin = 2 * torch.finfo(dtype).eps * (bound.nan_to_num(0.0, 0.0, 0.0).abs() + centre.abs())
    return (bound + side * margin - centre) / (1.0 if std is None else std)


def rounded(field: Tensor, weights: Tensor, summed: int, dtype: torch.dtype) -> Tensor:
    """`field` in `dtype`, with each cell rounded up or down so that Σ wᵢzᵢ moves by under one cell's step.

    The sums are over the last `summed` axes. Rounding to the nearest would drop any correction below half a
    step, and a rollout would add those up.
    """
    result = field.to(dtype)
    if dtype == field.dtype:
        return result
    near, weights = result.detach(), weights.detach()
    remainder = (field.detach() - near).nan_to_num_(0.0, 0.0, 0.0)
    step = near.nextafter((remainder * math.inf).to(dtype)).sub_(near).nan_to_num_(0.0, 0.0, 0.0)
    debt = (weights * remainder).flatten(-summed).sum(dim=-1, keepdim=True)
    paid = (weights * step).flatten(-summed).mul_(debt.sign()).relu_()  # by the cells whose step helps
    flipped = (paid > 0) & (paid.cumsum(dim=-1).sub_(paid, alpha=0.5) < debt.abs())
    return result + step * flipped.reshape(field.shape)
