"""Dynamics that step from state to state: z[k+1] = A x + f(W x), with x the features of step k.

The linear part A is a least-squares fit, W whitens, and f is a small gated network for what A misses.
"""

from functools import cached_property

import torch
from torch import Tensor
from torch.nn.functional import pad

from pdeguard.control.models.codec import affine, layer
from pdeguard.control.models.dynamics import Coded, delayed
from pdeguard.control.models.neural.kernels import Layers, Rolled
from pdeguard.control.models.neural.network import Network, aligned, gate, least_squares, transitions, windows
from pdeguard.training.device import low_precision

MEMBERS = 3  # the fewest whose spread says something; each adds to the time of training and plans
FEW_FEATURES = 24  # a network of so few is narrow, and bfloat16 would cost it digits and save no time


class Stepper(Network):
    sloped = True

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
        # The wider network needs many logged steps, and features enough to use it.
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
        if self.compiles(v):
            return Rolled.apply(driven, past.z.flatten(1)[None], self._compiled)
        states, floor = list(past.z.expand(self.members, *past.z.shape[-3:]).unbind(-2)), -self.reach
        for drive in driven.unbind(-2):
            recent = torch.cat(states[-lags:], -1) if lags > 1 else states[-1]
            guess, x = (recent @ feedback + drive).split([r, feedback.shape[1] - r], -1)
            states.append(torch.addcmul(guess, self._network(x), self.scale).clamp(floor, self.reach))
        return torch.stack(states[lags:], -2)

    def pulled_back(self, x: Tensor, v: Tensor, z: Tensor, rows: Tensor) -> Tensor:
        """By the adjoint recursion, with the first member's slopes."""
        r, lags, (past, v) = len(self.scale), self.lags, self.felt(self.past_of(x, v.shape[2]), v)
        slopes, in_z = self._slopes(self.whitened(past, v, z)), pad(rows, (0, 0, lags, 0)).flatten(2)
        in_v, m = rows.new_zeros(*rows.shape[:2], (v.shape[1] + lags - 1) * v.shape[2]), v.shape[2]
        for t in reversed(range(v.shape[1])):
            features = in_z[..., (t + lags) * r : (t + lags + 1) * r] @ slopes[:, t]
            in_z[..., t * r : (t + lags) * r] += features[..., : lags * r]
            in_v[..., t * m : (t + lags) * m] += features[..., lags * r :]
        felt = in_v.unflatten(2, (-1, m))[:, :, lags - 1 :]
        if not self.delay:
            return felt
        return delayed(pad(felt, (0, 0, 0, max(self.delay))).flip(2), self.delay).flip(2)

    @cached_property
    def _compiled(self) -> Layers:
        feedback = torch.cat([self.linear, self.whiten], 1)[: self.lags * len(self.scale)]
        hidden = self.entry, self.entry_bias, self.inner, self.inner_bias
        return Layers.of(feedback, *hidden, self.exit, self.exit_bias, self.scale, self.reach)

    def _slopes(self, x: Tensor) -> Tensor:
        """The first member's ∂z' / ∂features (batch, steps, r, features), at whitened features x."""

        def back(slopes: Tensor, values: Tensor) -> Tensor:
            switch, signal = values.chunk(2, -1)
            opened = switch.tanh()
            both = torch.stack([(1 - opened.square()) * signal, opened], -2)
            return (slopes[..., None, :] * both[:, :, None]).flatten(-2)

        first = x @ self.entry[0] + self.entry_bias[0]
        second = gate(first) @ self.inner[0] + self.inner_bias[0]
        hidden, direct = (self.exit[0] * self.scale).T.tensor_split([len(self.inner[0])], 1)
        hidden, whiten = hidden + back(hidden, second) @ self.inner[0].T, self.whiten[:-1]
        return back(hidden, first) @ (whiten @ self.entry[0]).T + (direct @ whiten.T + self.linear[:-1].T)

    def _network(self, x: Tensor) -> Tensor:
        if self.training and x.shape[-1] > FEW_FEATURES:
            with low_precision(x.device):
                return self._layers(x).float()
        return self._layers(x)

    def _layers(self, x: Tensor) -> Tensor:
        hidden = gate(torch.baddbmm(self.entry_bias, x, self.entry))
        hidden = hidden + gate(torch.baddbmm(self.inner_bias, hidden, self.inner))
        return torch.baddbmm(self.exit_bias, torch.cat([hidden, x.to(hidden.dtype)], -1), self.exit)
