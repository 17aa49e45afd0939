"""Hold a `Belief` to a known total b = ∫ u dx, and to bounds.

1. *Evidence.* As the shared U falls, points switch to level 1 in the order of their logits. So the belief is
   a mixture of n + 1 Gaussians, one for each place of the front, and each is reweighted by how likely it
   makes b. Running sums give all their totals at once.
2. *Projection.* The mixture is pooled into one Gaussian, which `conserve` then updates exactly.

The trapezoid rule misjudges the cell that holds a jump by up to half the jump, even for the true field.
Both steps allow for that, so the mismatch ends in that cell and not in the smooth parts.
"""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from pdeguard.conservation import Bounds, Gaussian, Integral, Law, conserve
from pdeguard.conservation.grids import trapezoid
from pdeguard.fields.belief import Belief

__all__ = ["conserved_moments", "conserved_samples", "reweight"]

SURPRISE = 1e-3  # the chance that a front lies far out
SURPRISE_WIDTH = 8.0  # and how much farther it then reaches
PLAUSIBLE = 4.0  # standard deviations


def conserved_moments(
    belief: Belief, x: Tensor, total: Tensor | None, bounds: Bounds | None = None
) -> tuple[Tensor, Tensor]:
    """The mean and variance at increasing points `x`, given the total and the bounds."""
    belief = belief if total is None else reweight(belief, x, total)
    mean, variance = belief.moments()
    if total is None and bounds is None:
        return mean, variance
    new_mean, new_variance, at_front = _project(mean, belief, x, total, bounds)
    # A cell that took up the rule's mismatch holds its average, which tells no more about its point value.
    moved = (new_mean - mean).square()
    new_variance = torch.lerp(new_variance, variance + moved, at_front)
    # A move far past the model's own spread shows that the spread was wrong.
    return new_mean, torch.maximum(new_variance, moved - PLAUSIBLE**2 * variance)


def conserved_samples(
    belief: Belief, x: Tensor, total: Tensor | None, bounds: Bounds | None = None, *, count: int
) -> Tensor:
    """Profiles along a new first axis, each of which meets the total and the bounds (Matheron's rule)."""
    belief = belief if total is None else reweight(belief, x, total)
    samples = belief.sample(count)
    return samples if total is None and bounds is None else _project(samples, belief, x, total, bounds)[0]


def reweight(belief: Belief, x: Tensor, total: Tensor) -> Belief:
    """The same levels, with each point's chance of level 1 conditioned on the total."""
    w = trapezoid(x)
    logit, order = belief.logit.sort(descending=True)

    def running(terms: Tensor) -> Tensor:
        """Σᵢ terms[cᵢ]ᵢ for each component: the k-th has its first k points at level 1."""
        switched = (terms[1] - terms[0]).gather(-1, order.expand_as(terms[0])).cumsum(-1)
        return terms[0].sum(-1, keepdim=True) + functional.pad(switched, (1, 0))

    jumps = functional.pad((w * (belief.mean[1] - belief.mean[0])).gather(-1, order).square(), (1, 1))
    spread = (
        running(w**2 * belief.variance).clamp_min(torch.finfo(w.dtype).tiny)
        + running(w * belief.factor.movedim(-1, 1)).square().sum(0)
        + (jumps[..., 1:] + jumps[..., :-1]) / 24
    )
    evidence = -((total[..., None] - running(w * belief.mean)).square() / spread + spread.log()) / 2
    surprise = _log_chances(logit / SURPRISE_WIDTH) + w.new_tensor(SURPRISE).log()
    chances = (torch.logaddexp(_log_chances(logit), surprise) + evidence).softmax(-1)
    upper, lower = chances.flip(-1).cumsum(-1).flip(-1)[..., 1:], chances.cumsum(-1)[..., :-1]
    return replace(belief, logit=logit.scatter(-1, order, upper.log() - lower.log()))


def _log_chances(logit: Tensor) -> Tensor:
    """log(σ(a) - σ(b)) for each pair a ≥ b of neighbours in (∞, *logit, -∞), with no cancellation."""
    a, b = functional.pad(logit, (1, 0), value=torch.inf), functional.pad(logit, (0, 1), value=-torch.inf)
    return functional.logsigmoid(a) + functional.logsigmoid(-b) + (-(b - a).expm1()).log()


def _project(
    profiles: Tensor, belief: Belief, x: Tensor, total: Tensor | None, bounds: Bounds | None
) -> tuple[Tensor, Tensor, Tensor]:
    """Update Gaussians centred on `profiles`. Gives means, variances, and the fronts' share of variance."""
    _, variance, factor = belief.pooled()
    factor, smooth = factor.expand(*profiles.shape, -1), variance + factor.square().sum(-1)
    play = front = belief.level_variance().expand_as(profiles)
    laws: list[Law] = [] if bounds is None else [bounds]
    if total is not None:
        laws.append(Integral(x, total=total))
        w = trapezoid(x)
        lack = (total - profiles @ w)[..., None]
        unresolved = _unresolved(lack.sign() * profiles, x)
        # Uncertainty between two levels is no reason to move past them.
        room = torch.maximum(*(lack.sign() * (level - profiles) for level in belief.mean)).clamp_min(0)
        play, front = torch.minimum(front, room.square()) + unresolved, front + unresolved
        # What the model cannot explain is spread evenly, or it would pile up in the least certain cell.
        spread = ((variance + play) @ w**2 + (w @ factor).square().sum(-1)).sqrt()[..., None]
        offset = (lack.abs() - PLAUSIBLE * spread).clamp_min(0) / w.sum()
        factor = torch.cat([factor, offset.expand_as(profiles)[..., None]], -1)
    posterior = conserve(Gaussian(profiles, variance + play, factor=factor), *laws)
    return posterior.mean, posterior.variance, front / (front + smooth)


def _unresolved(u: Tensor, x: Tensor) -> Tensor:
    """The variance of a cell's average about its point value: jump²/12, on the lower side of a jump."""
    left, middle, right = u[..., :-2], u[..., 1:-1], u[..., 2:]
    room = torch.maximum(left, right) - middle
    bend = 2 * (torch.lerp(left, right, (x[1:-1] - x[:-2]) / (x[2:] - x[:-2])) - middle)
    return functional.pad(torch.minimum(room, bend).clamp_min(0).square() / 12, (1, 1))
