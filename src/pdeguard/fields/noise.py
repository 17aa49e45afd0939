"""Allow for measurements that are noisier than the solutions that a model learned from.

Half of a case's points are predicted from the other half. Misses far past the model's own spread give a noise
level σ. The prediction is then repeated with fresh noise of that size (a parametric bootstrap), and how far
it moves is added to its uncertainty. A case whose points agree with the model is left as it is.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional

from pdeguard.fields.belief import Belief
from pdeguard.fields.model import FieldModel

__all__ = ["cautious_belief", "noise_level"]

FEWEST = 8  # points, from which a noise level can be told
SHARE, REACH = 0.8, 1.2816  # that share of a normal's draws lies within so many standard deviations
TOLERANCE = 2.0  # misses up to this multiple of the model's spread are not put down to noise
REPEATS = 8
BIAS = 8.0  # times σ²/points: noise also biases a network, which the repeats do not show in full


def cautious_belief(model: FieldModel, context: Tensor, points: Tensor) -> Belief:
    """As `model.belief`, and less sure for each case whose measurements are noisy."""
    belief, noise = model.belief(context, points), noise_level(model, context)
    noisy, count = noise > 0, context.shape[1]
    if not noisy.any():
        return belief
    # The same draws for every case, so that a prediction does not depend on its batch.
    draws = torch.randn(REPEATS, 1, count, 1, generator=torch.Generator().manual_seed(0))
    shaken = _in_order(context[noisy]) + functional.pad(noise[noisy, None, None] * draws, (2, 0))
    repeats = [model.belief(copy, points[noisy]) for copy in shaken]

    noise, noisy = noise.to(model.device), noisy.to(model.device)
    logits = torch.stack([repeat.logit for repeat in repeats])
    logits = torch.cat([logits, 2 * belief.logit[noisy] - logits])  # the truth may lie the other way
    lower, upper = functional.logsigmoid(torch.stack([-logits, logits])).logsumexp(1)
    moves = belief.mean.new_zeros(*belief.mean.shape, REPEATS)
    moves[:, noisy] = torch.stack([repeat.mean - belief.mean[:, noisy] for repeat in repeats], -1)
    return Belief(
        belief.logit.index_put((noisy,), upper - lower),
        belief.mean,
        belief.variance + BIAS / count * noise[:, None, None].square(),
        torch.cat([belief.factor, moves / math.sqrt(REPEATS)], -1),
    )


def noise_level(model: FieldModel, context: Tensor) -> Tensor:
    """For each case of `context` (cases, m, 3), the noise that would explain the model's misses, or zero."""
    if context.shape[1] < FEWEST:
        return context.new_zeros(len(context))
    context = _in_order(context)
    shown, held = context[:, ::2], context[:, 1::2]
    mean, variance = (part[:, 0].cpu() for part in model.belief(shown, held[:, None, :, :2]).moments())
    needed = ((held[..., 2] - mean) / REACH).square()
    noisy = (needed - TOLERANCE**2 * variance).quantile(SHARE, -1) > 0
    return torch.where(noisy, (needed - variance).quantile(SHARE, -1), 0).sqrt()


def _in_order(context: Tensor) -> Tensor:
    """The points by time and then position, whatever order they came in."""
    for axis in (2, 1, 0):
        context = context.take_along_dim(context[..., axis, None].argsort(dim=1, stable=True), 1)
    return context
