"""A network's rollout and its adjoint as compiled loops. In torch, a plan's time would go on calls alone.

    guess, x = driven + recent states · feedback
    h = gate(x · entry), or an LSTM cell on (h, x)
    z = guess + scale · (h + gate((h, x) · inner), x) · exit

See `stepper.py`, whose inner layer reads h alone, and `predictor.py`. Each case is worked out on its own, so
its batch does not even change its rounding.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pdeguard.conservation.compiled.threads import side_by_side
from pdeguard.jit import compiled

Array = np.ndarray
OPTIONS = {"fastmath": {"reassoc", "contract"}, "error_model": "numpy"}  # NaN keeps its meaning
BLOCK = 16  # cases that are worth handing to a thread
HALF, ONE, EDGE = np.float32(0.5), np.float32(1), np.float32(9)


class Layers(NamedTuple):
    """(feedback, entry, entry_bias, inner, inner_bias, exit, exit_bias, scale, reach), for each direction."""

    plain: tuple[Array, ...]
    transposed: tuple[Array, ...]

    @classmethod
    def of(cls, *layers: Tensor) -> "Layers":
        turned = [part.mT if part.ndim > 1 else part for part in layers]
        return cls(
            *(tuple(part.detach().contiguous().numpy() for part in parts) for parts in (layers, turned))
        )


class Rolled(torch.autograd.Function):
    """States (members, cases, steps, r), with gradients for `driven`.

    `start` (members or 1, cases, ·) holds any cell's output and memory, and then the recent states.
    """

    @staticmethod
    def forward(ctx: Any, driven: Tensor, start: Tensor, layers: Layers) -> Tensor:
        inputs, first = driven.detach().numpy(), start.detach().transpose(0, 1).numpy()
        members, _, outputs = layers.plain[1].shape
        steps, r, (fresh, source) = inputs.shape[1], len(layers.plain[-1]), _distinct(inputs, first)
        z = np.empty((len(fresh), members, first.shape[2] + steps * r), np.float32)
        z[..., : first.shape[2]] = first[fresh]
        kept = np.empty((len(z), members, steps if ctx.needs_input_grad[0] else 1, 2 * outputs), np.float32)
        _in_blocks(roll, (layers.plain,), z, kept, inputs[fresh])
        ctx.found, ctx.source, ctx.shape = (layers.transposed, z, kept), source, inputs.shape[1:]
        return torch.from_numpy(z[source, :, first.shape[2] :]).unflatten(2, (steps, r)).transpose(0, 1)

    @staticmethod
    def backward(ctx: Any, slopes: Tensor) -> tuple[Tensor, None, None]:
        given = slopes.transpose(0, 1).flatten(2).numpy()
        fresh, source = _distinct(given, ctx.source)
        in_z = np.zeros((len(fresh), *ctx.found[1].shape[1:]), np.float32)
        in_z[..., -given.shape[2] :] = given[fresh]
        in_driven = np.zeros((len(fresh), *ctx.shape), np.float32)
        _in_blocks(pull, ctx.found, ctx.source[fresh], in_z, in_driven)
        return torch.from_numpy(in_driven[source]), None, None


def _distinct(*arrays: Array) -> tuple[Array, Array]:
    """The cases that do not repeat the one before, as padding does, and each case's place among them."""
    differs = np.ones(len(arrays[0]), bool)
    differs[1:] = np.logical_or(*((part[1:] != part[:-1]).any(tuple(range(1, part.ndim))) for part in arrays))
    return np.flatnonzero(differs), differs.cumsum() - 1


def _in_blocks(loop: Callable, shared: tuple, *arrays: Array) -> None:
    starts = range(0, max(len(arrays[0]), 1), BLOCK)
    side_by_side(loop, [(*shared, *(array[i : i + BLOCK] for array in arrays)) for i in starts])


def _lambert(depth: int) -> Array:
    """P and Q, highest power first, where tanh x = x P(x²) / Q(x²) by Lambert's continued fraction."""
    below, above = np.array([2.0 * depth + 1]), np.ones(1)
    for odd in range(2 * depth - 1, 0, -2):
        below, above = np.polyadd(odd * below, np.r_[above, 0]), below
    return (np.stack([np.polyadd(0 * below, above), below]) / below[-1]).astype(np.float32)


P, Q = map(tuple, _lambert(13))  # to single precision, within ± EDGE


@compiled(inline="always")
def _clamped(x: np.float32, bound: np.float32) -> np.float32:
    return bound if x > bound else -bound if x < -bound else x


@compiled(inline="always")
def _tanh(x: np.float32) -> np.float32:
    """Unlike the C library's, it can be vectorised."""
    x = _clamped(x, EDGE)
    square, above, below = x * x, np.float32(0), np.float32(0)
    for i in range(len(P)):
        above, below = above * square + P[i], below * square + Q[i]
    return x * above / below


@compiled(**OPTIONS)
def _add_product(out: Array, x: Array, matrix: Array) -> None:
    """out += x · matrix, four rows at a time."""
    whole = len(x) - len(x) % 4
    for i in range(0, whole, 4):
        a, b, c, d = x[i], x[i + 1], x[i + 2], x[i + 3]
        for j in range(len(out)):
            out[j] += a * matrix[i, j] + b * matrix[i + 1, j] + c * matrix[i + 2, j] + d * matrix[i + 3, j]
    for i in range(whole, len(x)):
        a = x[i]
        for j in range(len(out)):
            out[j] += a * matrix[i, j]


@compiled(**OPTIONS)
def _add_gated(out: Array, x: Array, weights: Array, bias: Array, kept: Array) -> None:
    """out += gate(x · weights + bias). `kept` gets the tanh of the switches, and the signals."""
    for j in range(len(kept)):
        kept[j] = bias[j]
    _add_product(kept, x, weights)
    opened, signal = kept[: len(out)], kept[len(out) :]
    for j in range(len(out)):
        opened[j] = _tanh(opened[j])
    for j in range(len(out)):
        out[j] += opened[j] * signal[j]


@compiled(**OPTIONS)
def _add_ungated(out: Array, slope: Array, transposed: Array, kept: Array, work: Array) -> None:
    """The adjoint of `_add_gated`."""
    width = len(slope)
    for j in range(width):
        work[j] = slope[j] * (ONE - kept[j] * kept[j]) * kept[width + j]
    for j in range(width):
        work[width + j] = slope[j] * kept[j]
    _add_product(out, work, transposed)


@compiled(**OPTIONS)
def _cell(both: Array, memory: Array, weights: Array, bias: Array, kept: Array) -> None:
    """Advance an LSTM's output, which `both` holds before x, and its memory.

    `kept` gets the four gates, the earlier memory, and the tanh of the new.
    """
    width = len(memory)
    gates = kept[: 4 * width]
    for j in range(len(gates)):
        gates[j] = bias[j]
    _add_product(gates, both, weights)
    admit, keep, new, emit, before, squashed = _sixths(kept, width)
    for logistic in (admit, keep, emit):
        for j in range(width):
            logistic[j] = HALF + HALF * _tanh(HALF * logistic[j])
    for j in range(width):
        new[j] = _tanh(new[j])
    for j in range(width):
        before[j] = memory[j]
        memory[j] = keep[j] * memory[j] + admit[j] * new[j]
    for j in range(width):
        squashed[j] = _tanh(memory[j])
    for j in range(width):
        both[j] = emit[j] * squashed[j]


@compiled(**OPTIONS)
def _uncell(both: Array, carried: Array, transposed: Array, kept: Array, work: Array) -> None:
    """The adjoint of `_cell`. `carried` holds the slopes in its output and its memory from later steps."""
    width = carried.shape[1]
    admit, keep, new, emit, before, squashed = _sixths(kept, width)
    for j in range(width):
        output = both[j] + carried[0, j]
        memory = carried[1, j] + output * emit[j] * (ONE - squashed[j] * squashed[j])
        work[j] = memory * new[j] * admit[j] * (ONE - admit[j])
        work[width + j] = memory * before[j] * keep[j] * (ONE - keep[j])
        work[2 * width + j] = memory * admit[j] * (ONE - new[j] * new[j])
        work[3 * width + j] = output * squashed[j] * emit[j] * (ONE - emit[j])
        both[j], carried[1, j] = 0, memory * keep[j]
    _add_product(both, work, transposed)
    for j in range(width):
        carried[0, j] = both[j]


@compiled(inline="always")
def _sixths(a: Array, n: int) -> tuple:
    return a[:n], a[n : 2 * n], a[2 * n : 3 * n], a[3 * n : 4 * n], a[4 * n : 5 * n], a[5 * n : 6 * n]


@compiled(**OPTIONS)
def roll(layers: tuple, z: Array, kept: Array, driven: Array) -> None:
    """Fill z (cases, members, ·) after its start. `kept` gets what `pull` needs, or has one step."""
    feedback, entry, entry_bias, inner, inner_bias, exit_, exit_bias, scale, reach = layers
    r, width, recent = len(scale), inner.shape[2] // 2, len(feedback)
    skipped = z.shape[2] - driven.shape[1] * r - recent  # what a cell starts from
    ahead, rest = np.empty(driven.shape[2], np.float32), np.empty(r, np.float32)
    both, hidden = np.empty(exit_.shape[1], np.float32), np.empty(width, np.float32)
    h, x, read = both[:width], both[width:], both[: inner.shape[1]]
    for member in range(z.shape[1]):
        for case in range(len(z)):
            run, memory = z[case, member, skipped:], z[case, member, width:skipped]
            for j in range(skipped // 2):
                h[j] = z[case, member, j]
            for t in range(driven.shape[1]):
                gates = kept[case, member, t % kept.shape[2]]
                for j in range(len(ahead)):
                    ahead[j] = driven[case, t, j]
                _add_product(ahead, run[t * r : t * r + recent], feedback)
                for j in range(len(x)):
                    x[j] = ahead[r + j]
                if skipped:
                    _cell(both, memory, entry[member], entry_bias[member, 0], gates[2 * width :])
                else:
                    h[:] = 0
                    _add_gated(h, x, entry[member], entry_bias[member, 0], gates[2 * width :])
                for j in range(width):
                    hidden[j] = h[j]
                _add_gated(hidden, read, inner[member], inner_bias[member, 0], gates[: 2 * width])
                for j in range(r):
                    rest[j] = exit_bias[member, 0, j]
                _add_product(rest, hidden, exit_[member, :width])
                _add_product(rest, x, exit_[member, width:])
                for j in range(r):
                    run[t * r + recent + j] = _clamped(ahead[j] + rest[j] * scale[j], reach[j])


@compiled(**OPTIONS)
def pull(layers: tuple, z: Array, kept: Array, source: Array, in_z: Array, in_driven: Array) -> None:
    """From slopes `in_z`, which it overwrites, add those in `driven`, along the rollouts `source`."""
    feedback, entry, _, inner, _, exit_, _, scale, reach = layers
    r, width, recent = len(scale), inner.shape[1] // 2, feedback.shape[1]
    skipped = z.shape[2] - in_driven.shape[1] * r - recent
    ahead, rest = np.empty(in_driven.shape[2], np.float32), np.empty(r, np.float32)
    both, work = np.empty(exit_.shape[2], np.float32), np.empty(entry.shape[1], np.float32)
    h, x, read = both[:width], both[width:], both[: inner.shape[2]]
    for member in range(z.shape[1]):
        for case in range(len(source)):
            run, slopes = z[source[case], member, skipped:], in_z[case, member, skipped:]
            if not slopes.any():  # as for padding
                continue
            carried = np.zeros((2, width), np.float32)
            for t in range(in_driven.shape[1] - 1, -1, -1):
                gates = kept[source[case], member, t]
                for j in range(r):
                    at = t * r + recent + j
                    ahead[j] = slopes[at] if abs(run[at]) < reach[j] else 0
                    rest[j] = ahead[j] * scale[j]
                both[:] = 0
                _add_product(both, rest, exit_[member])
                _add_ungated(read, h, inner[member], gates, work[: 2 * width])
                if skipped:
                    _uncell(both, carried, entry[member], gates[2 * width :], work)
                else:
                    _add_ungated(x, h, entry[member], gates[2 * width :], work)
                for j in range(len(x)):
                    ahead[r + j] = x[j]
                _add_product(slopes[t * r : t * r + recent], ahead, feedback)
                for j in range(len(ahead)):
                    in_driven[case, t, j] += ahead[j]
