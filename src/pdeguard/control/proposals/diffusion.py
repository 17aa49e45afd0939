"""A joint diffusion model of a run's controls and states, given what its case fixes.

A run's code is a linear function of the context plus a remainder, and the model is of that remainder's
whitened principal components x. Noising follows the straight path x_t = t x + (1 − t) ε.

A run is a row of tokens. It is a single token, unless it tracks a long target: then each step is a token and
the network is a convolution over them, so that what it learns at one step serves at all.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import layer_norm, pad

from pdeguard.control.data.runs import Batch, Fitted
from pdeguard.control.models.codec import Codec, affine, layer, regress, sample_rows
from pdeguard.control.models.neural.network import gate
from pdeguard.control.models.plant import Estimate
from pdeguard.control.task.criteria import Criteria
from pdeguard.training.budget import Budget
from pdeguard.training.device import low_precision
from pdeguard.training.loop import fit

WAVES = 8  # cosines that tell the denoiser the diffusion time
STEPWISE_FROM = 24  # steps. A longer target to track is too varied for the code of one token
STATE_WEIGHT = 0.3  # of the states when components are chosen: under 1, since a plan takes only the controls
MOST_EPOCHS = 150  # further passes only learn the logs by heart


@dataclass(frozen=True)
class Examples(Batch):
    """Logged runs as the diffusion model sees them."""

    x: Tensor  # (runs, ·), the hidden state at the start
    given: Tensor  # (runs, tokens, ·), from `given_of`
    target: Tensor  # (runs, tokens, ·), its code
    control: Tensor  # (runs, steps, m)
    z: Tensor


class Denoiser(Fitted):
    trend: Tensor  # the linear function of the context
    entry: Tensor
    widen: Tensor  # (blocks, taps · width, 2 · width)
    narrow: Tensor
    exit: Tensor

    def forward(self, noisy: Tensor, t: Tensor, context: Tensor, adapter: Tensor | None = None) -> Tensor:
        """E[x | x_t] for x_t (batch, tokens, n). The network corrects its value for a Gaussian x.

        `adapter` (batch, blocks, tokens, width) holds extra hidden biases for each sample.
        """
        spread = (t.square() + (1 - t).square()).sqrt()
        waves = torch.cos(torch.pi * t * torch.arange(WAVES, device=t.device)).expand(*noisy.shape[:2], -1)
        hidden = torch.cat([noisy / spread, context, waves], -1) @ self.entry
        for block, (widen, narrow) in enumerate(zip(self.widen, self.narrow, strict=True)):
            seen = layer_norm(hidden, hidden.shape[-1:])
            seen = seen if adapter is None else seen + adapter[:, block]
            if len(widen) > seen.shape[-1]:  # with its neighbours, at a distance that doubles
                reach = 2 ** (block % 5)
                padded = pad(seen, (0, 0, reach, reach))
                seen = torch.cat([padded[:, : -2 * reach], seen, padded[:, 2 * reach :]], -1)
            hidden = hidden + gate(seen @ widen) @ narrow
        return (t * noisy / spread + (1 - t) * (hidden @ self.exit).float()) / spread


@dataclass(frozen=True)
class Diffusion:
    known: Codec
    target: Codec
    remainder: Codec
    denoiser: Denoiser
    pretrained: Denoiser  # as it was before post-training

    @classmethod
    def start(cls, examples: Examples, target: Codec) -> "Diffusion":
        """The Gaussian model of the examples, with a network that adds nothing yet."""
        x, given, count = examples.x, examples.given.flatten(0, 1), examples.given.shape[1]
        rows = torch.randperm(len(given))[: sample_rows(x.shape[1] + given.shape[1])]
        # A proposal is refined afterwards, so coarser codes do, and keep the denoiser small.
        known = Codec.fit(
            torch.cat([x[rows // count], given[rows]], 1), unexplained=1e-4, most=64, units=False
        )
        sample = examples[: 200_000 // count]
        context = _context(known, target, sample.x, sample.given, sample.target).flatten(0, 1)
        joint = _joint(sample.control, sample.z, count).flatten(0, 1)
        trend = regress(context, joint, ridge=0.02 / len(joint))
        remainder = Codec.fit(joint - affine(context, trend), unexplained=1e-4, most=160, units=False)
        # Width follows the data. Tokens need depth, to reach far steps, and pay for width at every step.
        taps, blocks, width = 1, 3, 256 if len(examples) >= 10_000 else 128
        if count > 1:
            taps, blocks, width = 3, 6, 64
        denoiser = Denoiser(
            trend=trend,
            entry=layer(remainder.rank + context.shape[1] + WAVES, width, gain=1.0),
            widen=layer(blocks, taps * width, 2 * width, gain=1.0),
            narrow=layer(blocks, width, width, gain=0.5),
            exit=layer(width, remainder.rank, gain=0.0),
        )
        return cls(known, target, remainder, denoiser.to(joint.device), denoiser)

    def context_of(self, estimate: Estimate, criteria: Criteria) -> Tensor:
        """What the model is given of each case."""
        x, given = estimate.x.float(), given_of(estimate.given, criteria)
        target = self.target.encode(target_of(estimate.target, x, criteria))
        return _context(self.known, self.target, x, given, target)

    def encode(self, control: Tensor, z: Tensor, context: Tensor) -> Tensor:
        """x for runs with these codes."""
        remainder = _joint(control, z, context.shape[1]) - affine(context, self.denoiser.trend)
        return self.remainder.encode(remainder) / self.remainder.spread

    def control(self, x: Tensor, context: Tensor, shape: tuple[int, int]) -> Tensor:
        """The control's code (batch, steps, m) in a sample."""
        size = shape[0] * shape[1] // x.shape[1]
        remainder = (x * self.remainder.spread) @ self.remainder.synthesis[:, :size]
        trend = affine(context, self.denoiser.trend[:, :size]) + self.remainder.mean[:size].float()
        return (trend + remainder).view(-1, *shape)

    def train(self, examples: Examples, weights: Tensor, budget: Budget, *, job: str, rate: float) -> None:
        """Lower the denoising loss, with each run's share multiplied by its weight.

        Drawing runs in proportion to their weights has that expectation, and wastes no work on tiny ones.
        """
        context = _context(self.known, self.target, examples.x, examples.given, examples.target)
        clean = self.encode(examples.control, examples.z, context)
        emphasis = self.remainder.spread / self.remainder.spread.sum()
        cumulative, batch = weights.double().cumsum(0), max(384 // clean.shape[1], 16)

        def loss(_: float) -> Tensor:
            which = torch.searchsorted(cumulative, cumulative[-1] * torch.rand(batch).to(cumulative))
            x, t = clean[which], torch.randn(batch, 1, 1).to(clean).sigmoid()
            noise = torch.randn_like(x, device="cpu").to(x)
            with low_precision(x.device):
                denoised = self.denoiser(t * x + (1 - t) * noise, t, context[which])
            return (((denoised - x) / (1 - t)).square() @ emphasis).mean()

        runs = float(weights.sum() / weights.max())
        self.denoiser.requires_grad_(True)
        fit(self.denoiser, loss, budget.at_most(int(MOST_EPOCHS * runs / batch) + 1), job=job, rate=rate)
        self.denoiser.requires_grad_(False)


def tokens(criteria: Criteria) -> int:
    steps = criteria.layout.steps
    return steps if criteria.objective.follows == "track" and steps >= STEPWISE_FROM else 1


def given_of(given: Tensor, criteria: Criteria) -> Tensor:
    """For each token: its own given inputs and, for a step, how near the start it is."""
    runs, count = len(given), tokens(criteria)
    # The start fades at several rates, so that a step can weigh it by any mix of them.
    nearness = torch.exp(-torch.arange(count)[:, None] / torch.tensor([0.7, 3.0, 10.0])).to(given)
    return torch.cat(
        [given.reshape(runs, count, given[0].numel() // count), nearness.expand(runs, -1, -1)], -1
    )


def target_of(target: Tensor | None, batch: Tensor, criteria: Criteria) -> Tensor:
    """For each token, the values of the target that the objective reads; none where there is no target."""
    shape = (len(batch), tokens(criteria))
    return (
        batch.new_empty(*shape, 0)
        if target is None
        else criteria.read(target).reshape(*shape, -1).nan_to_num()
    )


def _joint(control: Tensor, z: Tensor, count: int) -> Tensor:
    return torch.cat([part.reshape(len(z), count, -1) for part in (control, STATE_WEIGHT * z)], -1)


def _context(known_codec: Codec, target_codec: Codec, x: Tensor, given: Tensor, target: Tensor) -> Tensor:
    """Whitened codes, clamped so that a target far from any logged one still gives a sane proposal.

    The code is linear, so x, which may be thousands of values, is read once and not for every token.
    """
    slopes = (known_codec.basis * known_codec.gain / known_codec.scale[:, None].float())[x.shape[1] :]
    known = known_codec.encode(torch.cat([x, given[:, 0]], 1))[:, None] + (given - given[:, :1]) @ slopes
    spread = torch.cat([known_codec.spread, target_codec.spread])
    return (torch.cat([known, target], -1) / (spread + 0.003)).nan_to_num().clamp(-12, 12)
