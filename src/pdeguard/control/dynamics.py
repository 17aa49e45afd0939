"""An ensemble of learned dynamics, on compressed states z and inputs v (controls, then disturbances).

Each member predicts z[k+1] = A x + f(W x) from the features x = (z[k−p+1..k], v[k−p+1..k]). The linear
part A is a least-squares fit, W whitens the features, and f is a small gated network for what A misses.
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from pdeguard.control.batches import Batch
from pdeguard.control.codec import Fitted, affine, components, layer, regress
from pdeguard.training.device import low_precision

MEMBERS = 3
FEATURES = 160  # at most this many whitened features reach the network
SAMPLE_ROWS = 40_000


@dataclass(frozen=True)
class Coded(Batch):
    """Compressed runs, or the part of them up to now: `z` has one more step than `v`."""

    z: Tensor
    v: Tensor


class Dynamics(Fitted):
    linear: Tensor  # (features + 1, r + whitened): A and W side by side
    scale: Tensor  # (r,), the size of what A misses
    reach: Tensor  # (r,), a bound on |z| that keeps a wild rollout finite
    opening: Tensor  # (r + 1, p − 1, r + m): the steps before a run's first, as a map of its first state
    entry: Tensor  # the layers, each (members, inputs, outputs), and their biases
    entry_bias: Tensor
    inner: Tensor
    inner_bias: Tensor
    exit: Tensor
    exit_bias: Tensor
    bypass: Tensor

    @classmethod
    def start(cls, runs: Coded, lags: int, width: int) -> "Dynamics":
        """The least-squares model of `runs`, with networks that add nothing yet."""
        features, following = transitions(runs, lags)
        r, m = runs.z.shape[-1], runs.v.shape[-1]
        linear = regress(features, following, ridge=1e-9)
        missed = (following - affine(features, linear)).square().mean(0)
        centre = features.mean(0)
        variance, basis = components((features - centre).double(), FEATURES)
        whiten = (basis / (variance + 1e-4 * variance[0] + 1e-20).sqrt())[:, :FEATURES].float()
        seen = whiten.shape[1]

        return cls(
            linear=torch.cat([linear, torch.cat([whiten, -centre[None] @ whiten])], 1),
            scale=(missed + 0.1 * missed.mean() + 1e-16).sqrt(),
            reach=3 * runs.z.abs().amax((0, 1)) + 0.1,
            opening=nn.Parameter(torch.zeros(r + 1, lags - 1, r + m)),
            entry=layer(MEMBERS, seen, 2 * width, gain=0.5),
            entry_bias=layer(MEMBERS, 1, 2 * width, gain=0.5),
            inner=layer(MEMBERS, width, 2 * width, gain=0.5),
            inner_bias=layer(MEMBERS, 1, 2 * width, gain=0.5),
            exit=layer(MEMBERS, width, r, gain=0.0),
            exit_bias=layer(MEMBERS, 1, r, gain=0.0),
            bypass=layer(MEMBERS, seen, r, gain=0.0),
        ).to(runs.z.device)

    @property
    def lags(self) -> int:
        return self.opening.shape[1] + 1

    def recall(self, runs: Coded, which: Tensor, now: Tensor) -> Coded:
        """The last p states and p − 1 inputs of the runs `which` at the steps `now`.

        Steps before a run's first were never logged, so they are estimated from its first state.
        """
        r, before = runs.z.shape[-1], self.lags - 1
        steps = now[:, None] + torch.arange(-before, 1, device=now.device)
        z = runs.z[which[:, None], steps.clamp_min(0)]
        if not before:
            return Coded(z, runs.v[which, :0])
        earlier = affine(runs.z[which, 0], self.opening.flatten(1)).unflatten(1, (before, -1))
        earlier = earlier.take_along_dim((steps[:, :-1] + before).clamp_max(before - 1)[..., None], 1)
        unlogged = steps[:, :-1, None] < 0
        v = earlier[..., r:]
        if runs.v.shape[1]:
            v = v.where(unlogged, runs.v[which[:, None], steps[:, :-1].clamp_min(0)])
        return Coded(torch.cat([z[:, :-1] + unlogged * earlier[..., :r], z[:, -1:]], 1), v)

    def forward(self, past: Coded, v: Tensor, drift: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Roll out from `past` under the inputs `v`. Both are (members, batch, steps, ...), or lack the first axis.

        Returns the states (members, batch, steps, r), and the novelty of each run: the mean square of its
        whitened features, which is large where the logs hold nothing like it.
        """
        r, lags = len(self.scale), self.lags
        inputs = torch.cat([past.v, v], -2).unfold(-2, lags, 1).mT.flatten(-2)
        driven = affine(inputs, self.linear[lags * r :])
        if drift is not None:
            driven[..., :r] += drift[:, None]
        feedback = self.linear[: lags * r]
        states, whitened = list(past.z.expand(len(self.entry), *past.z.shape[-3:]).unbind(-2)), []
        for drive in driven.unbind(-2):
            recent = torch.cat(states[-lags:], -1) if lags > 1 else states[-1]
            guess, x = (recent @ feedback + drive).split([r, feedback.shape[1] - r], -1)
            states.append(torch.addcmul(guess, self._network(x), self.scale).clamp(-self.reach, self.reach))
            whitened.append(x)
        return torch.stack(states[lags:], -2), torch.stack(whitened, -2).square().mean((0, 2, 3))

    def _network(self, x: Tensor) -> Tensor:
        if self.training:
            with low_precision(x.device):
                return self._layers(x).float()
        return self._layers(x)

    def _layers(self, x: Tensor) -> Tensor:
        hidden = gate(torch.baddbmm(self.entry_bias, x, self.entry))
        hidden = hidden + gate(torch.baddbmm(self.inner_bias, hidden, self.inner))
        return torch.baddbmm(torch.baddbmm(self.exit_bias, x, self.bypass), hidden, self.exit)


def gate(values: Tensor) -> Tensor:
    """Products near zero, as in the quadratic terms of physical laws, but only linear growth far from it."""
    switch, signal = values.chunk(2, -1)
    return switch.tanh() * signal


def transitions(runs: Coded, lags: int, first: int | None = None) -> tuple[Tensor, Tensor]:
    """Features and next states for a sample of the logged steps from `first` on, each with `lags` behind it."""
    first = lags - 1 if first is None else first
    runs = runs[: max(1, SAMPLE_ROWS // (runs.v.shape[1] - first))]
    windows = [
        part[:, first - lags + 1 :].unfold(1, lags, 1).mT.flatten(2) for part in (runs.z[:, :-1], runs.v)
    ]
    return torch.cat(windows, -1).flatten(0, 1), runs.z[:, first + 1 :].flatten(0, 1)
