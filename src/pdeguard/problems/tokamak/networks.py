"""The layers of the KSTAR networks, read from their Keras files. Vectors are rows."""

from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

Layer = dict[str, Tensor]
WINDOW, UNITS = 10, 100


def read_layers(path: Path) -> dict[str, Layer]:
    """The tensors of each layer that has any, in float64."""
    import h5py

    with h5py.File(path, "r") as file:
        return {
            name: {
                key.removesuffix(":0"): torch.from_numpy(tensor[()]).double()
                for key, tensor in group[name].items()
            }
            for name, group in file["model_weights"].items()
            if name in group
        }


def folded(norm: Layer, layer: Layer) -> tuple[Tensor, Tensor]:
    """The kernel and bias of a batch norm followed by a linear map."""
    scale, shift = _affine(norm)
    return scale[:, None] * layer["kernel"], shift @ layer["kernel"] + layer["bias"]


def _affine(norm: Layer) -> tuple[Tensor, Tensor]:
    scale = norm["gamma"] / torch.sqrt(norm["moving_variance"] + 0.001)
    return scale, norm["beta"] - scale * norm["moving_mean"]


class Perceptron:
    """Pairs of batch norm and dense layer, with logistic sigmoids between, and output in physical units."""

    def __init__(
        self, pairs: Sequence[tuple[Layer, Layer]], offset: Sequence[float], scale: Sequence[float]
    ) -> None:
        *self.hidden, (kernel, bias) = (folded(*pair) for pair in pairs)
        self.kernel = kernel * bias.new_tensor(scale)
        self.bias = bias * bias.new_tensor(scale) + bias.new_tensor(offset)

    def __call__(self, x: Tensor) -> Tensor:
        for kernel, bias in self.hidden:
            x = torch.addmm(bias, x, kernel).sigmoid_()
        return torch.addmm(self.bias, x, self.kernel)


class SlidingLSTM:
    """Two LSTM layers that read the last ten rows, starting from rest in every window.

    A row belongs to ten windows. They advance together, each at its own age, so a new row costs one large
    matrix product for each layer instead of ten small ones in turn. The gates are logistic sigmoids, as
    in the author's code, although the file names `hard_sigmoid`.
    """

    def __init__(self, layers: dict[str, Layer], first: Tensor) -> None:
        """Begin with windows that are full of the rows `first`, one for each run."""
        runs, self.inputs = first.shape
        # This norm is not folded: the year is an input, and float32 would lose its digits.
        self.scale, self.shift = _affine(layers["batch_normalization"])
        lower, upper = layers["lstm"], layers["lstm_1"]
        kernel, bias = folded(layers["batch_normalization_1"], upper)
        doubled = torch.tensor([1, 1, 2, 1]).repeat_interleave(UNITS)  # tanh z = 2 σ(2z) − 1, and σ is faster
        self.weights = [
            (torch.vstack(parts) * doubled).T.float().contiguous()
            for parts in (
                [lower["kernel"], lower["recurrent_kernel"], lower["bias"]],
                [kernel, bias, upper["recurrent_kernel"]],
            )
        ]
        # [x, h₁, 1, h₂]: each layer reads one unbroken range of it.
        self.stack = self.weights[0].new_zeros(self.inputs + 2 * UNITS + 1, WINDOW, runs)
        self.stack[-UNITS - 1] = 1
        self.hidden = self.stack[self.inputs : -UNITS - 1], self.stack[-UNITS:]
        self.cells = self.stack.new_zeros(2, UNITS, WINDOW, runs)
        self.gates = self.stack.new_empty(4, UNITS, WINDOW, runs)
        self.oldest = 0
        for _ in range(WINDOW - 1):
            self.push(first)

    def push(self, row: Tensor) -> Tensor:
        """The last output, (runs, 100), of the window that ends with this row."""
        self.stack[: self.inputs] = (row * self.scale + self.shift).T.float().contiguous()[:, None]
        self._advance(0, self.stack[:-UNITS])
        self._advance(1, self.stack[self.inputs :])
        output = self.hidden[1][:, self.oldest].double().T
        for memory in (*self.hidden, self.cells):
            memory[..., self.oldest, :] = 0
        self.oldest = (self.oldest + 1) % WINDOW
        return output

    def _advance(self, layer: int, inputs: Tensor) -> None:
        z, c, h = self.gates, self.cells[layer], self.hidden[layer]
        torch.mm(self.weights[layer], inputs.flatten(1), out=z.view(4 * UNITS, -1))
        i, f, g, o = z.sigmoid_()
        c.mul_(f).addcmul_(i, g, value=2).sub_(i)
        torch.mul(c, 2, out=h).sigmoid_().mul_(2).sub_(1).mul_(o)
