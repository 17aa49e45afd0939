"""A joint diffusion model of a run's controls and states, given what its case fixes.

A whole run's code is a linear function of the context plus a remainder, and the model is of that
remainder's whitened principal components x. Noising follows the straight path x_t = t x + (1 − t) ε.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import layer_norm

from pdeguard.control.batches import Batch
from pdeguard.control.codec import Codec, Fitted, affine, layer, regress
from pdeguard.control.dynamics import Coded, gate
from pdeguard.training.budget import Budget
from pdeguard.training.device import low_precision
from pdeguard.training.loop import fit

BLOCKS, WAVES = 3, 8
BATCH = 384
STATE_WEIGHT = 0.3  # of the states beside the controls, when the components are chosen
MOST_EPOCHS = 150  # further passes only learn the logs by heart


@dataclass(frozen=True)
class Examples(Batch):
    """Logged runs as the diffusion model sees them."""

    known: Tensor  # the past and the disturbances, from `known_of`
    target: Tensor  # its code
    control: Tensor  # (runs, steps, m)
    z: Tensor


class Denoiser(Fitted):
    trend: Tensor  # the linear function of the context
    entry: Tensor
    widen: Tensor
    narrow: Tensor
    exit: Tensor

    def forward(self, noisy: Tensor, t: Tensor, context: Tensor, adapter: Tensor | None = None) -> Tensor:
        """E[x | x_t]. The network only corrects what that would be if x were Gaussian.

        `adapter` (batch, blocks, width) holds extra hidden biases for each sample.
        """
        spread = (t.square() + (1 - t).square()).sqrt()
        waves = torch.cos(torch.pi * t * torch.arange(WAVES, device=t.device))
        hidden = torch.cat([noisy / spread, context, waves.expand(len(noisy), -1)], -1) @ self.entry
        for block, (widen, narrow) in enumerate(zip(self.widen, self.narrow, strict=True)):
            normal = layer_norm(hidden, hidden.shape[-1:])
            hidden = (
                hidden + gate((normal if adapter is None else normal + adapter[:, block]) @ widen) @ narrow
            )
        return (t * noisy / spread + (1 - t) * (hidden @ self.exit).float()) / spread


@dataclass(frozen=True)
class Diffusion:
    known: Codec
    target: Codec
    remainder: Codec
    denoiser: Denoiser

    @classmethod
    def start(cls, examples: Examples, target: Codec) -> "Diffusion":
        """The Gaussian model of the examples, with a network that adds nothing yet."""
        known = Codec.fit(examples.known, lost=1e-4, most=64, units=False)
        context, whole = _context(known, target, examples.known, examples.target), _whole(examples)
        trend = regress(context, whole, ridge=0.02 / len(whole))
        remainder = Codec.fit(whole - affine(context, trend), lost=1e-4, most=160, units=False)
        width = 256 if len(examples) >= 10_000 else 128
        denoiser = Denoiser(
            trend=trend,
            entry=layer(remainder.rank + context.shape[1] + WAVES, width, gain=1.0),
            widen=layer(BLOCKS, width, 2 * width, gain=1.0),
            narrow=layer(BLOCKS, width, width, gain=0.5),
            exit=layer(width, remainder.rank, gain=0.0),
        )
        return cls(known, target, remainder, denoiser.to(whole.device))

    def context(self, past: Coded, given: Tensor, target: Tensor) -> Tensor:
        return _context(self.known, self.target, known_of(past, given), target)

    def control(self, x: Tensor, context: Tensor, shape: tuple[int, int]) -> Tensor:
        """The control's code (batch, steps, m) in a sample."""
        size = shape[0] * shape[1]
        remainder = (x * self.remainder.spread) @ self.remainder.basis[:size].T
        remainder = remainder * self.remainder.scale[:size].float() + self.remainder.mean[:size].float()
        return (affine(context, self.denoiser.trend[:, :size]) + remainder).unflatten(1, shape)

    def train(self, examples: Examples, weights: Tensor, budget: Budget, *, job: str, rate: float) -> None:
        """Lower the denoising loss, with each run's share multiplied by its weight.

        Drawing runs in proportion to their weights has that expectation, and wastes no work on tiny ones.
        """
        context = _context(self.known, self.target, examples.known, examples.target)
        clean = self.remainder.encode(_whole(examples) - affine(context, self.denoiser.trend))
        clean = clean / self.remainder.spread
        emphasis = self.remainder.spread / self.remainder.spread.sum()
        cumulative = weights.double().cumsum(0)

        def loss(_: float) -> Tensor:
            which = torch.searchsorted(cumulative, cumulative[-1] * torch.rand(BATCH).to(cumulative))
            x, t = clean[which], torch.randn(BATCH, 1, device=clean.device).sigmoid()
            with low_precision(x.device):
                denoised = self.denoiser(t * x + (1 - t) * torch.randn_like(x), t, context[which])
            return (((denoised - x) / (1 - t)).square() @ emphasis).mean()

        runs = float(weights.sum() / weights.max())
        self.denoiser.requires_grad_(True)
        fit(self.denoiser, loss, budget.at_most(int(MOST_EPOCHS * runs / BATCH) + 1), job=job, rate=rate)
        self.denoiser.requires_grad_(False)


def known_of(past: Coded, given: Tensor) -> Tensor:
    return torch.cat([part.flatten(1) for part in (past.z, past.v, given)], 1)


def _context(known_codec: Codec, target_codec: Codec, known: Tensor, target: Tensor) -> Tensor:
    """Whitened codes, clamped so that a target far from any logged one still gives a sane proposal."""
    spread = torch.cat([known_codec.spread, target_codec.spread])
    return (torch.cat([known_codec.encode(known), target], -1) / (spread + 0.003)).nan_to_num().clamp(-6, 6)


def _whole(examples: Examples) -> Tensor:
    return torch.cat([examples.control.flatten(1), STATE_WEIGHT * examples.z.flatten(1)], 1)
