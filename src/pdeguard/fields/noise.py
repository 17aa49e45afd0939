"""Allow for measurements that are noisier than the solutions that a model learned from.

Half of a case's points are predicted from the other half. Misses far past the model's own spread give a noise
level σ. The prediction is then repeated with fresh noise of that size (a parametric bootstrap), and how far
it moves is added to its uncertainty. Noise that would bias a network is first taken out of every copy, by
`denoised`. A case whose points agree with the model is left as it is.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from pdeguard.fields.belief import Belief
from pdeguard.fields.denoise import denoised
from pdeguard.fields.model import FieldModel

__all__ = ["Measurements", "noise_level"]

FEWEST = 8  # points, from which a noise level can be told
SHARE, REACH = 0.8, 1.2816  # that share of a normal's draws lies within so many standard deviations
TOLERANCE = 2.0  # misses up to this multiple of the model's spread are not put down to noise
ABSURD_STD = 3.0  # a spread, in standard deviations of the field, that no model of it should give
REPEATS = 8
HARMLESS = 0.01  # noise that does not bias a network, as a share of the field's standard deviation
BIAS = 8.0  # times σ²/points: the error that all the repeats may share


@dataclass(frozen=True)
class Measurements:
    """Some cases' points, as they are shown to a model."""

    model: FieldModel
    context: Tensor  # (cases, m, 3)
    noise: Tensor  # σ of each case, or zero
    repeats: Tensor  # (REPEATS, noisy cases, m, 3)

    @classmethod
    def of(cls, model: FieldModel, context: Tensor) -> "Measurements":
        noise = noise_level(model, context)
        noisy = noise > 0
        # The same draws for every case, so that a prediction does not depend on its batch.
        draws = torch.randn(REPEATS, 1, context.shape[1], 1, generator=torch.Generator().manual_seed(0))
        draws = functional.pad(draws, (2, 0, 0, 0, 0, 0, 1, 0))  # to u alone, and none to the first copy
        copies = _in_order(context[noisy]) + noise[noisy, None, None] * draws
        biased = noise[noisy] > HARMLESS * model.units.scale[2]
        if biased.any() and model.kind != "gp":  # whose mean is linear in the values
            copies[:, biased] = denoised(model, copies[:, biased], noise[noisy][biased])
        return cls(model, context.index_put((noisy,), copies[0]), noise, copies[1:])

    def belief(self, points: Tensor) -> Belief:
        """As `model.belief`, and less sure for each case whose measurements are noisy."""
        belief, noisy = self.model.belief(self.context, points), self.noise > 0
        if not noisy.any():
            return belief
        repeats = [self.model.belief(copy, points[noisy]) for copy in self.repeats]

        noise, noisy = self.noise.to(self.model.device), noisy.to(self.model.device)
        logits = torch.stack([repeat.logit for repeat in repeats])
        logits = torch.cat([logits, 2 * belief.logit[noisy] - logits])  # the truth may lie the other way
        lower, upper = functional.logsigmoid(torch.stack([-logits, logits])).logsumexp(1)
        moves = belief.mean.new_zeros(*belief.mean.shape, REPEATS)
        moves[:, noisy] = torch.stack([repeat.mean - belief.mean[:, noisy] for repeat in repeats], -1)
        return Belief(
            belief.logit.index_put((noisy,), upper - lower),
            belief.mean,
            belief.variance + BIAS / self.context.shape[1] * noise[:, None, None].square(),
            torch.cat([belief.factor, moves / math.sqrt(REPEATS)], -1),
        )


def noise_level(model: FieldModel, context: Tensor) -> Tensor:
    """For each case of `context` (cases, m, 3), the noise that would explain the model's misses, or zero."""
    if context.shape[1] < FEWEST:
        return context.new_zeros(len(context))
    context = _in_order(context)
    shown, held = context[:, ::2], context[:, 1::2]
    belief = model.belief(shown, held[:, None, :, :2])
    mean, variance = (part[:, 0].cpu() for part in belief.moments())
    # Noise can throw a network so far that it claims to know less than nothing, which would excuse any miss.
    variance = variance.where(
        variance - belief.level_variance()[:, 0].cpu() < (ABSURD_STD * model.units.scale[2]) ** 2, 0
    )
    needed = ((held[..., 2] - mean) / REACH).square()
    noisy = (needed - TOLERANCE**2 * variance).quantile(SHARE, -1) > 0
    return torch.where(noisy, (needed - variance).quantile(SHARE, -1), 0).sqrt()


def _in_order(context: Tensor) -> Tensor:
    """The points by time and then position, whatever order they came in."""
    for axis in (2, 1, 0):
        context = context.take_along_dim(context[..., axis, None].argsort(dim=1, stable=True), 1)
    return context
