"""A stepper's rollout and its adjoint as compiled loops. In torch, a plan's time would go on calls alone.

The layers are the tuple (feedback, entry, entry_bias, inner, inner_bias, exit, exit_bias, scale, reach); see
`stepper.py`. Each case is worked out alone, so its batch does not even change its rounding.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pdeguard.conservation.compiled.threads import side_by_side
from pdeguard.jit import compiled

Array = np.ndarray
OPTIONS = {"fastmath": {"reassoc", "contract"}, "error_model": "numpy"}  # NaN keeps its meaning
BLOCK = 16  # cases that are worth handing to a thread
ONE, EDGE = np.float32(1), np.float32(9)


class Rolled(torch.autograd.Function):
    """States (members, cases, steps, r) after the past z, with gradients for `driven`."""

    @staticmethod
    def forward(ctx: Any, driven: Tensor, past: Tensor, layers: tuple, transposed: tuple) -> Tensor:
        (cases, lags, r), steps, (members, width, _) = past.shape, driven.shape[1], layers[3].shape
        z = np.zeros((cases, members, (lags + steps) * r), np.float32)
        z[..., : lags * r] = past.detach().flatten(1).numpy()[:, None]
        kept = np.empty((cases * ctx.needs_input_grad[0], members, steps, 2, 2 * width), np.float32)
        ctx.found, ctx.shape = (transposed, z, kept, source := np.empty(cases, int)), driven.shape
        _in_blocks(roll, layers, z, kept, source, driven.detach().contiguous().numpy())
        return torch.from_numpy(z).unflatten(2, (-1, r))[:, :, lags:].transpose(0, 1)

    @staticmethod
    def backward(ctx: Any, slopes: Tensor) -> tuple[Tensor, None, None, None]:
        in_z, in_driven = np.zeros_like(ctx.found[1]), np.zeros(ctx.shape, np.float32)
        in_z[..., in_z.shape[2] - slopes[0, 0].numel() :] = slopes.transpose(0, 1).flatten(2).numpy()
        _in_blocks(pull, *ctx.found, in_z, in_driven)
        return torch.from_numpy(in_driven), None, None, None


def _in_blocks(loop: Callable, layers: tuple, *arrays: Array) -> None:
    starts = range(0, max(len(arrays[0]), 1), BLOCK)
    side_by_side(loop, [(layers, *(array[i : i + BLOCK] for array in arrays)) for i in starts])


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


@compiled
def _repeats(cases: Array, case: int) -> bool:
    """Whether a case is the one before it again, as padding is."""
    return case > 0 and np.array_equal(cases[case], cases[case - 1])


@compiled(**OPTIONS)
def roll(layers: tuple, z: Array, kept: Array, source: Array, driven: Array) -> None:
    """Fill z (cases, members, (lags + steps) · r) after its first lags.

    Unless empty, `kept` gets what `pull` needs, in each case's row `source`.
    """
    feedback, entry, entry_bias, inner, inner_bias, exit_, exit_bias, scale, reach = layers
    r, width, recent = len(scale), inner.shape[1], len(feedback)
    first, hidden = np.empty(width, np.float32), np.empty(width, np.float32)
    ahead, rest = np.empty(driven.shape[2], np.float32), np.empty(r, np.float32)
    guess, x, unwanted = ahead[:r], ahead[r:], np.empty((2, 2 * width), np.float32)
    for case in range(len(z)):
        source[case] = source[case - 1] if _repeats(driven, case) and _repeats(z, case) else case
    for member in range(z.shape[1]):
        for case in range(len(z)):
            run = z[case, member]
            if source[case] != case:
                for i in range(len(run)):
                    run[i] = z[case - 1, member, i]
                continue
            for t in range(driven.shape[1]):
                gates = kept[case, member, t] if len(kept) else unwanted
                for j in range(len(ahead)):
                    ahead[j] = driven[case, t, j]
                _add_product(ahead, run[t * r : t * r + recent], feedback)
                first[:] = 0
                _add_gated(first, x, entry[member], entry_bias[member, 0], gates[0])
                for j in range(width):
                    hidden[j] = first[j]
                _add_gated(hidden, first, inner[member], inner_bias[member, 0], gates[1])
                for j in range(r):
                    rest[j] = exit_bias[member, 0, j]
                _add_product(rest, hidden, exit_[member, :width])
                _add_product(rest, x, exit_[member, width:])
                for j in range(r):
                    value = guess[j] + rest[j] * scale[j]
                    run[t * r + recent + j] = _clamped(value, reach[j])


@compiled(**OPTIONS)
def pull(layers: tuple, z: Array, kept: Array, source: Array, in_z: Array, in_driven: Array) -> None:
    """From slopes `in_z`, which it overwrites, add those in `driven`. Here the matrices are transposed."""
    feedback, entry, _, inner, _, exit_, _, scale, reach = layers
    r, width, recent = len(scale), inner.shape[2], feedback.shape[1]
    ahead, both = np.empty(in_driven.shape[2], np.float32), np.empty(exit_.shape[2], np.float32)
    rest, first, work = np.empty(r, np.float32), np.empty(width, np.float32), np.empty(2 * width, np.float32)
    x, hidden = ahead[r:], both[:width]
    same = np.array([source[case] != case and _repeats(in_z, case) for case in range(len(z))])
    for member in range(z.shape[1]):
        for case in np.flatnonzero(~same):
            run, slopes = z[case, member], in_z[case, member]
            for t in range(in_driven.shape[1] - 1, -1, -1):
                gates = kept[source[case], member, t]
                for j in range(r):
                    at = t * r + recent + j
                    ahead[j] = slopes[at] if abs(run[at]) < reach[j] else 0
                    rest[j] = ahead[j] * scale[j]
                both[:] = 0
                _add_product(both, rest, exit_[member])
                for j in range(width):
                    first[j] = hidden[j]
                for j in range(len(x)):
                    x[j] = both[width + j]
                _add_ungated(first, hidden, inner[member], gates[1], work)
                _add_ungated(x, first, entry[member], gates[0], work)
                _add_product(slopes[t * r : t * r + recent], ahead, feedback)
                for j in range(len(ahead)):
                    in_driven[case, t, j] += ahead[j]
    for case in np.flatnonzero(same):
        for t in range(in_driven.shape[1]):
            for j in range(len(ahead)):
                in_driven[case, t, j] = in_driven[case - 1, t, j]
