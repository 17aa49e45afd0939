"""Dynamics with a hidden state, for a plant whose logged state does not determine its future.

An LSTM starts from the known past and then reads the inputs alone, so its errors never feed back.
"""

from typing import cast

import torch
from torch import Tensor, nn

from pdeguard.control.models.codec import affine, layer, whitening
from pdeguard.control.models.dynamics import Coded
from pdeguard.control.models.neural.network import Network, aligned, gate, transitions

MEMBERS, WIDTH = 3, 64  # as few members as a stepper has, and hidden values that a long plan can afford


class Recurrent(Network):
    centre: Tensor  # (r,)
    whiten_past: Tensor
    whiten_inputs: Tensor
    entry: Tensor  # the layers, each (members, inputs, outputs), and their biases
    entry_bias: Tensor
    launch: Tensor
    head: Tensor
    head_bias: Tensor

    def __init__(self, **tensors: Tensor) -> None:
        super().__init__(**{name: value for name, value in tensors.items() if not name.startswith("cells.")})
        members, width, _ = self.exit.shape
        inputs, device = self.whiten_inputs.shape[1], self.exit.device
        fresh = len(self.state_dict()) == len(tensors)
        with torch.random.fork_rng(devices=[], enabled=not fresh):
            self.cells = nn.ModuleList(nn.LSTM(inputs, width, batch_first=True) for _ in range(members))
        self.cells.to(device).requires_grad_(fresh)
        if not fresh:
            self.load_state_dict(tensors)

    @classmethod
    def start(cls, runs: Coded, lags: int, delay: tuple[int, ...]) -> "Recurrent":
        features, following = transitions(aligned(runs, delay), lags)
        r, m = runs.z.shape[-1], runs.v.shape[-1]
        past, inputs = whitening(features[:, :-m], 48, floor=0.01), whitening(features[:, -m:], m, floor=0.01)
        model = cls(
            **cls.shared(runs, features, lags, delay),
            centre=following.mean(0),
            scale=following.std(0) + 1e-8,
            whiten_past=past,
            whiten_inputs=inputs,
            entry=layer(MEMBERS, past.shape[1], 2 * WIDTH, gain=0.5),
            entry_bias=layer(MEMBERS, 1, 2 * WIDTH, gain=0.5),
            launch=layer(MEMBERS, WIDTH, 2 * WIDTH, gain=1.0),
            head=layer(MEMBERS, WIDTH + m, 2 * WIDTH, gain=1.0),
            head_bias=layer(MEMBERS, 1, 2 * WIDTH, gain=0.5),
            exit=layer(MEMBERS, WIDTH, r, gain=0.1),
        )
        for cell in model.cells:  # forget gates that start open, each for a time of its own
            cell.get_parameter("bias_hh_l0").data[WIDTH : 2 * WIDTH] = torch.linspace(0, 3, WIDTH)
        return model.to(runs.z.device)

    @property
    def description(self) -> str:
        return "ensemble of recurrent networks"

    def train(self, mode: bool = True) -> "Recurrent":
        super().train(mode)
        self.cells.train()  # cuDNN gives gradients in no other mode, and the cells have no dropout
        for cell in self.cells:  # a copy's weights lie apart, which cuDNN would mend and warn of at each call
            cast(nn.LSTM, cell).flatten_parameters()
        return self

    def forward(self, past: Coded, v: Tensor, drift: Tensor | None = None) -> Tensor:
        known = affine(torch.cat([past.z.flatten(-2), past.v.flatten(-2)], -1), self.whiten_past)
        first, memory = (gate(known @ self.entry + self.entry_bias) @ self.launch).chunk(2, -1)
        inputs = affine(v, self.whiten_inputs).expand(self.members, *v.shape[-3:])
        runs = zip(self.cells, inputs, first.tanh(), memory.contiguous(), strict=True)
        hidden = torch.stack([cell(x, (h[None], c[None]))[0] for cell, x, h, c in runs]).flatten(1, 2)
        hidden = hidden + gate(
            torch.baddbmm(self.head_bias, torch.cat([hidden, inputs.flatten(1, 2)], -1), self.head)
        )
        z = (hidden @ self.exit).unflatten(1, inputs.shape[1:3]) * self.scale + self.centre
        return z if drift is None else z + drift[:, None]
