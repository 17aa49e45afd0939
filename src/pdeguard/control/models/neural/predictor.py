"""Dynamics with a hidden state, for logs made under feedback: an LSTM that also reads the readings.

A controller's moves betray the state. A network that reads the inputs alone learns to take the state from
them, and is wrong for any other controls. Given the last reading, and fitted to the next alone, it gains
nothing by that. In a plan, its own predictions stand in for the readings.
"""

from functools import cached_property

import torch
from torch import Tensor

from pdeguard.control.models.codec import affine, layer, whitening
from pdeguard.control.models.dynamics import Coded
from pdeguard.control.models.neural.kernels import Layers, Rolled
from pdeguard.control.models.neural.network import least_squares, transitions
from pdeguard.control.models.neural.recurrent import MEMBERS, WIDTH, Recurrent


class Predictor(Recurrent):
    """z[k+1] = A x + f(h, W x), with x = (z[k], v[k]) and h the LSTM's state. A is a least-squares fit."""

    linear: Tensor
    reach: Tensor

    @staticmethod
    def ends(runs: Coded) -> dict[str, Tensor]:
        whiten = whitening(transitions(runs, 1)[0], runs.z.shape[-1] + runs.v.shape[-1], floor=1e-3)
        exit_ = layer(MEMBERS, WIDTH + whiten.shape[1], runs.z.shape[-1], gain=0.1)
        return least_squares(runs, 1) | {"whiten_inputs": whiten, "exit": exit_}

    @property
    def description(self) -> str:
        return "ensemble of recurrent one-step predictors"

    def fitted(self, past: Coded, v: Tensor, z: Tensor) -> Tensor:
        """Each step from the true reading before it."""
        features = torch.cat([torch.cat([past.z[..., -1:, :], z[..., :-1, :]], -2), v], -1)
        x = affine(features, self.whiten_inputs).expand(self.members, *features.shape[-3:-1], -1)
        hidden = torch.cat([self.run(past, x), x.flatten(1, 2)], -1)
        return affine(features, self.linear) + (hidden @ self.exit).unflatten(1, x.shape[1:3]) * self.scale

    def forward(self, past: Coded, v: Tensor, drift: Tensor | None = None) -> Tensor:
        r, (h, c) = len(self.scale), self.launched(past)
        feedback, feed = torch.cat([self.linear, self.whiten_inputs], 1).tensor_split([r])
        driven = affine(v, feed)
        if drift is not None:
            driven[..., :r] += drift[:, None]
        if self.compiles(v):
            start = torch.cat([h, c, past.z[:, -1].expand(self.members, -1, -1)], -1)
            return Rolled.apply(driven, start, self._compiled)
        weight, bias = self._cells()
        states, floor = [past.z[..., -1, :].expand(self.members, -1, -1)], -self.reach
        for drive in driven.unbind(-2):
            guess, x = (states[-1] @ feedback + drive).tensor_split([r], -1)
            admit, keep, new, emit = torch.baddbmm(bias, torch.cat([h, x], -1), weight).chunk(4, -1)
            c = torch.addcmul(keep.sigmoid() * c, admit.sigmoid(), new.tanh())
            h = emit.sigmoid() * c.tanh()
            rest = torch.cat([self.headed(h, x), x], -1) @ self.exit
            states.append(torch.addcmul(guess, rest, self.scale).clamp(floor, self.reach))
        return torch.stack(states[1:], -2)

    def _cells(self) -> tuple[Tensor, Tensor]:
        """The members' weights on (h, x), and their biases."""
        of_x, of_h, *biases = map(torch.stack, zip(*(cell.parameters() for cell in self.cells), strict=True))
        return torch.cat([of_h, of_x], 2).mT, torch.add(*biases)[:, None]

    @cached_property
    def _compiled(self) -> Layers:
        feedback = torch.cat([self.linear, self.whiten_inputs], 1)[: len(self.scale)]
        ends = self.exit, torch.zeros_like(self.exit[:, :1]), self.scale, self.reach
        return Layers.of(feedback, *self._cells(), self.head, self.head_bias, *ends)
