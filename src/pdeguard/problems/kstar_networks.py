"""The layers of the KSTAR networks, read from their Keras files. Vectors are rows."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

Layer = dict[str, np.ndarray]
WINDOW, UNITS = 10, 100


def read_layers(path: Path) -> dict[str, Layer]:
    """The tensors of each layer that has any, in float64."""
    import h5py

    with h5py.File(path, "r") as file:
        return {
            name: {key.removesuffix(":0"): tensor[()].astype(float) for key, tensor in group[name].items()}
            for name, group in file["model_weights"].items()
            if name in group
        }


def folded(norm: Layer, layer: Layer) -> tuple[np.ndarray, np.ndarray]:
    """The kernel and bias of a batch norm followed by a linear map."""
    scale, shift = _affine(norm)
    return scale[:, None] * layer["kernel"], shift @ layer["kernel"] + layer["bias"]


def _affine(norm: Layer) -> tuple[np.ndarray, np.ndarray]:
    scale = norm["gamma"] / np.sqrt(norm["moving_variance"] + 0.001)
    return scale, norm["beta"] - scale * norm["moving_mean"]


class Perceptron:
    """Pairs of batch norm and dense layer, with logistic sigmoids between, and output in physical units."""

    def __init__(
        self, pairs: Sequence[tuple[Layer, Layer]], offset: Sequence[float], scale: Sequence[float]
    ) -> None:
        *self.hidden, (kernel, bias) = (folded(*pair) for pair in pairs)
        self.kernel, self.bias = kernel * scale, bias * scale + offset

    def __call__(self, x: np.ndarray) -> np.ndarray:
        for kernel, bias in self.hidden:
            x = 0.5 + 0.5 * np.tanh(0.5 * (x @ kernel + bias))
        return x @ self.kernel + self.bias


class SlidingLSTM:
    """Two LSTM layers that read the last ten rows, starting from rest in every window.

    A row belongs to ten windows. They advance together, each at its own age, so a new row costs one large
    matrix product for each layer instead of ten small ones in turn. The gates are logistic sigmoids, as
    in the author's code, although the file names `hard_sigmoid`.
    """

    def __init__(self, layers: dict[str, Layer], first: np.ndarray) -> None:
        """Begin with windows that are full of the rows `first`, one for each run."""
        runs, self.inputs = first.shape
        # This norm is not folded: the year is an input, and float32 would lose its digits.
        self.scale, self.shift = _affine(layers["batch_normalization"])
        lower, upper = layers["lstm"], layers["lstm_1"]
        kernel, bias = folded(layers["batch_normalization_1"], upper)
        half = np.repeat([0.5, 0.5, 1, 0.5], UNITS)  # σ(z) = (1 + tanh(z / 2)) / 2
        self.weights = [
            np.ascontiguousarray((np.vstack(parts) * half).T, np.float32)
            for parts in (
                [lower["kernel"], lower["recurrent_kernel"], lower["bias"]],
                [kernel, bias, upper["recurrent_kernel"]],
            )
        ]
        # [x, h₁, 1, h₂]: each layer reads one unbroken range of it.
        self.stack = np.zeros((self.inputs + 2 * UNITS + 1, WINDOW, runs), np.float32)
        self.stack[-UNITS - 1] = 1
        self.hidden = self.stack[self.inputs : -UNITS - 1], self.stack[-UNITS:]
        self.cells = np.zeros((2, UNITS, WINDOW, runs), np.float32)
        self.gates = np.empty((4, UNITS, WINDOW, runs), np.float32)
        self.oldest = 0
        for _ in range(WINDOW - 1):
            self.push(first)

    def push(self, row: np.ndarray) -> np.ndarray:
        """The last output, (runs, 100), of the window that ends with this row."""
        self.stack[: self.inputs] = (row * self.scale + self.shift).T.astype(np.float32)[:, None]
        self._advance(0, self.stack[:-UNITS])
        self._advance(1, self.stack[self.inputs :])
        output = self.hidden[1][:, self.oldest].T.astype(float)
        for memory in (*self.hidden, *self.cells):
            memory[:, self.oldest] = 0
        self.oldest = (self.oldest + 1) % WINDOW
        return output

    def _advance(self, layer: int, inputs: np.ndarray) -> None:
        z, c, h = self.gates, self.cells[layer], self.hidden[layer]
        np.matmul(self.weights[layer], inputs.reshape(len(inputs), -1), out=z.reshape(4 * UNITS, -1))
        i, f, g, o = np.tanh(z, out=z)
        for gate in (i, f, o):
            gate *= 0.5
            gate += 0.5
        c *= f
        c += np.multiply(i, g, out=g)
        np.multiply(o, np.tanh(c, out=h), out=h)
