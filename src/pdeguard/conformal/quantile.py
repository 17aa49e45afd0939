"""The weighted split-conformal quantile (Tibshirani, Barber, Candès and Ramdas, 2019).

Put mass ωᵢ on each calibration error rᵢ, and the new case's mass ω on +∞. Then

    Q = min { r : Σ_{rᵢ ≤ r} ωᵢ ≥ coverage · (Σ ωᵢ + ω) }.

If new cases are distributed as the calibration cases tilted by the weights, a new error is at most Q with
probability at least `coverage`.
"""

import math

import torch
from torch import Tensor

from pdeguard.errors import InputError

__all__ = ["conformal_quantile", "effective_size", "runs_needed"]

ROUNDING = 1e-12  # in floating point 0.55 × 100 is above 55, which must not cost a rank


def conformal_quantile(
    errors: Tensor, coverage: float, weights: Tensor | None = None, new_weight: float = 1.0
) -> Tensor:
    """The margin Q, which is infinite where the calibration set is too small for the coverage.

    Arguments:
        errors: The calibration errors r, with shape (n, *). A NaN counts as +∞.
        coverage: The probability 1 − α, between 0 and 1.
        weights: The weights ωᵢ, with shape (n,) or (n, *). All are 1 by default.
        new_weight: The new case's weight ω, on the same scale. An upper bound on it is conservative.

    Returns:
        Q, with shape (*).
    """
    level = _level(coverage)
    if errors.ndim == 0:
        raise InputError("The errors need a first axis, with one entry for each calibration case.")
    if not 0 <= new_weight < math.inf:
        raise InputError(f"`new_weight` must be finite and not negative, but it is {new_weight}.")
    if weights is not None and weights.shape not in (errors.shape[:1], errors.shape):
        raise InputError(
            f"There are {len(errors)} errors, but the weights have shape {tuple(weights.shape)}. "
            "Give one weight for each case."
        )
    errors = errors if errors.is_floating_point() else errors.double()
    infinity = errors.new_full((1, *errors.shape[1:]), math.inf)
    errors = torch.cat([torch.where(errors.isnan(), math.inf, errors), infinity])
    if weights is None:
        n = len(errors) - 1
        rank = min(max(math.ceil(level * (n + new_weight)), 1), n + 1)
        return errors.kthvalue(rank, dim=0).values

    mass = _checked(weights).to(errors.device)
    mass = torch.cat([mass, mass.new_full((1, *mass.shape[1:]), float(new_weight))])
    mass = (mass / mass.amax(dim=0)).nan_to_num()
    ordered, order = errors.sort(dim=0)
    below = (mass[order] if mass.ndim == 1 else mass.gather(0, order)).cumsum(dim=0)
    index = (below < level * below[-1]).sum(dim=0, keepdim=True)
    return torch.where(below[-1] > 0, ordered.gather(0, index)[0], math.inf)


def effective_size(weights: Tensor) -> float:
    """(Σω)² / Σω²: how many equally weighted cases the set is worth."""
    mass = _checked(weights)
    if not mass.any():
        return 0.0
    mass = mass / mass.max()
    return float(mass.sum() ** 2 / mass.square().sum())


def runs_needed(coverage: float) -> int:
    """The fewest equally weighted cases that give a finite margin: the least n ≥ coverage · (n + 1)."""
    level = _level(coverage)
    return math.ceil(level / (1 - level))


def _level(coverage: float) -> float:
    if not 0 < coverage < 1:
        raise InputError(f"`coverage` must lie between 0 and 1, such as 0.9 for 90%, but it is {coverage}.")
    return float(coverage) * (1 - ROUNDING)


def _checked(weights: Tensor) -> Tensor:
    mass = weights.detach().double()
    if bad := int((~mass.isfinite() | (mass < 0)).sum()):
        raise InputError(f"Weights must be finite and not negative, but {bad} of {mass.numel()} are not.")
    return mass
