"""Dynamics with a hidden state, for a plant whose logged state does not determine its future.

An LSTM starts from the known past and then reads the inputs alone, so its errors never feed back.
"""

from typing import cast

import torch
from torch import Tensor, nn

from pdeguard.control.data.series import interpolated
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
        members, width, _ = self.launch.shape
        inputs, device = self.whiten_inputs.shape[1], self.exit.device
        fresh = len(self.state_dict()) == len(tensors)
        with torch.random.fork_rng(devices=[], enabled=not fresh):
            self.cells = nn.ModuleList(nn.LSTM(inputs, width, batch_first=True) for _ in range(members))
        self.cells.to(device).requires_grad_(fresh)
        if not fresh:
            self.load_state_dict(tensors)

    @classmethod
    def start(cls, runs: Coded, lags: int, delay: tuple[int, ...]) -> "Recurrent":
        features, ends = transitions(aligned(runs, delay), lags)[0], cls.ends(aligned(runs, delay))
        # The floor is high, since the faint differences between lags are mostly noise.
        past = whitening(features[:, : -runs.v.shape[-1]], 48, floor=0.01)
        model = cls(
            **cls.shared(runs, features, lags, delay),
            **ends,
            whiten_past=past,
            entry=layer(MEMBERS, past.shape[1], 2 * WIDTH, gain=0.5),
            entry_bias=layer(MEMBERS, 1, 2 * WIDTH, gain=0.5),
            launch=layer(MEMBERS, WIDTH, 2 * WIDTH, gain=1.0),
            head=layer(MEMBERS, WIDTH + ends["whiten_inputs"].shape[1], 2 * WIDTH, gain=1.0),
            head_bias=layer(MEMBERS, 1, 2 * WIDTH, gain=0.5),
        )
        for cell in model.cells:  # forget gates that start open, each for a time of its own
            cell.get_parameter("bias_hh_l0").data[WIDTH : 2 * WIDTH] = torch.linspace(0, 3, WIDTH)
        return model.to(runs.z.device)

    @staticmethod
    def ends(runs: Coded) -> dict[str, Tensor]:
        """What brings values to the cells and back."""
        (features, following), m = transitions(runs, 1), runs.v.shape[-1]
        return {
            "whiten_inputs": whitening(features[:, -m:], m, floor=0.01),
            "exit": layer(MEMBERS, WIDTH, following.shape[1], gain=0.1),
            "centre": following.mean(0),
            "scale": following.std(0) + 1e-8,
        }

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
        inputs = affine(v, self.whiten_inputs).expand(self.members, *v.shape[-3:])
        z = (self.run(past, inputs) @ self.exit).unflatten(1, inputs.shape[1:3]) * self.scale + self.centre
        return z if drift is None else z + drift[:, None]

    def followed(self, x: Tensor, v: Tensor, z: Tensor) -> Tensor:
        return self.fitted(*self.felt(self.past_of(x, v.shape[2]), v), interpolated(z)).mean(0)

    def launched(self, past: Coded) -> tuple[Tensor, Tensor]:
        """The cells' first output and memory."""
        known = affine(torch.cat([past.z.flatten(-2), past.v.flatten(-2)], -1), self.whiten_past)
        first, memory = (gate(known @ self.entry + self.entry_bias) @ self.launch).chunk(2, -1)
        return first.tanh(), memory.contiguous()

    def run(self, past: Coded, inputs: Tensor) -> Tensor:
        """What the last layer reads at every step: (members, batch · steps, width)."""
        runs = zip(self.cells, inputs, *self.launched(past), strict=True)
        hidden = torch.stack([cell(x, (h[None], c[None]))[0] for cell, x, h, c in runs]).flatten(1, 2)
        return self.headed(hidden, inputs.flatten(1, 2))

    def headed(self, hidden: Tensor, inputs: Tensor) -> Tensor:
        return hidden + gate(torch.baddbmm(self.head_bias, torch.cat([hidden, inputs], -1), self.head))
