"""Dynamics that step from state to state: z[k+1] = A x + f(W x), with x the features of step k.

The linear part A is a least-squares fit, W whitens, and f is a small gated network for what A misses.
"""

import torch
from torch import Tensor

from pdeguard.control.models.codec import affine, layer
from pdeguard.control.models.dynamics import Coded
from pdeguard.control.models.neural.network import Network, aligned, gate, least_squares, transitions, windows
from pdeguard.training.device import low_precision

MEMBERS = 3  # the fewest whose spread says something; each adds to the time of training and plans
FEW_FEATURES = 24  # a network of so few is narrow, and bfloat16 would cost it digits and save no time


class Stepper(Network):
    linear: Tensor  # (features + 1, r)
    reach: Tensor  # (r,), a bound on |z|
    entry: Tensor  # the layers, each (members, inputs, outputs), and their biases
    entry_bias: Tensor
    inner: Tensor
    inner_bias: Tensor
    exit_bias: Tensor

    @classmethod
    def start(cls, runs: Coded, lags: int, delay: tuple[int, ...]) -> "Stepper":
        """The least-squares model of `runs`, with networks that add nothing yet."""
        shared = cls.shared(runs, transitions(aligned(runs, delay), lags)[0], lags, delay)
        seen, r = shared["whiten"].shape[1], runs.z.shape[-1]
        width = 128 if runs.v[..., 0].numel() >= 20_000 and seen > FEW_FEATURES else 64
        return cls(
            **shared,
            **least_squares(aligned(runs, delay), lags),
            entry=layer(MEMBERS, seen, 2 * width, gain=0.5),
            entry_bias=layer(MEMBERS, 1, 2 * width, gain=0.5),
            inner=layer(MEMBERS, width, 2 * width, gain=0.5),
            inner_bias=layer(MEMBERS, 1, 2 * width, gain=0.5),
            exit=layer(MEMBERS, width + seen, r, gain=0.0),
            exit_bias=layer(MEMBERS, 1, r, gain=0.0),
        ).to(runs.z.device)

    @property
    def description(self) -> str:
        return f"ensemble of networks with {self.lags} lag{'s' * (self.lags > 1)}"

    def forward(self, past: Coded, v: Tensor, drift: Tensor | None = None) -> Tensor:
        r, lags = len(self.scale), self.lags
        feedback, feed = torch.cat([self.linear, self.whiten], 1).tensor_split([lags * r])
        driven = affine(windows(torch.cat([past.v, v], -2), lags), feed)
        if drift is not None:
            driven[..., :r] += drift[:, None]
        states, floor = list(past.z.expand(self.members, *past.z.shape[-3:]).unbind(-2)), -self.reach
        for drive in driven.unbind(-2):
            recent = torch.cat(states[-lags:], -1) if lags > 1 else states[-1]
            guess, x = (recent @ feedback + drive).split([r, feedback.shape[1] - r], -1)
            states.append(torch.addcmul(guess, self._network(x), self.scale).clamp(floor, self.reach))
        return torch.stack(states[lags:], -2)

    def _network(self, x: Tensor) -> Tensor:
        if self.training and x.shape[-1] > FEW_FEATURES:
            with low_precision(x.device):
                return self._layers(x).float()
        return self._layers(x)

    def _layers(self, x: Tensor) -> Tensor:
        hidden = gate(torch.baddbmm(self.entry_bias, x, self.entry))
        hidden = hidden + gate(torch.baddbmm(self.inner_bias, hidden, self.inner))
        return torch.baddbmm(self.exit_bias, torch.cat([hidden, x.to(hidden.dtype)], -1), self.exit)
