"""Find exact measurements that explain noisy ones.

A neural process that learned from exact values reads much into small differences, so noise does not average
out: it biases the prediction. But whatever the network is shown, it answers with something like a solution,
and the noisy values tell which of its answers is likeliest. So a random search varies the values that it is
shown, and keeps those whose answer fits best. It starts from the noisy values, which stay if none do better.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from pdeguard.fields.model import FieldModel

__all__ = ["denoised"]

ROUNDS = 6
SMALLEST = 0.03  # of the search's steps, as a share of the noise
DEGREES = 8.0  # of Student's t, whose tails forgive a point on the wrong side of a front


class Guesses(NamedTuple):
    """Values shown at the measured points, and the model's answer there. Each is (candidates, cases, m)."""

    shown: Tensor
    answer: Tensor
    variance: Tensor


def denoised(model: FieldModel, copies: Tensor, noise: Tensor) -> Tensor:
    """New values for `copies` (copies, cases, m, 3) of some cases, each with a `noise` level of its own.

    The copies share their points and their candidates, and each takes the one that fits its own values.
    """
    where, measured, noise = copies[..., :2], copies[..., 2], noise[:, None]
    random = torch.Generator().manual_seed(1)  # the same steps for every case, whatever its batch

    def tried(values: Tensor) -> Guesses:
        context = torch.cat([where, values[..., None]], -1).flatten(0, 1)
        belief = model.belief(context, context[:, None, :, :2])
        level = torch.where(belief.logit > 0, belief.mean[1], belief.mean[0])
        return Guesses(values, *(part.cpu().view_as(values) for part in (level, belief.moments()[1])))

    best = tried(measured)
    for _ in range(ROUNDS):
        sizes = noise * SMALLEST ** torch.rand(len(copies), 1, 1, generator=random)
        steps = sizes * torch.randn(len(copies), 1, copies.shape[2], generator=random)
        nearby = tried(best.answer + steps).answer
        opposite = 2 * best.answer - nearby  # since noise tends to push the answer one way
        pool = Guesses(*map(torch.cat, zip(best, tried(nearby), tried(opposite), strict=True)))
        spread = noise.square() + pool.variance
        misses = (measured[:, None] - pool.answer).square() / spread
        misfit = ((DEGREES + 1) * (misses / DEGREES).log1p() + spread.log()).sum(-1, keepdim=True)
        chosen = misfit.nan_to_num(torch.inf).argmin(1)  # values far out can overflow a network
        best = Guesses(*(part.take_along_dim(chosen, 0) for part in pool))
    return torch.cat([where, best.shown[..., None]], -1)
