"""Weights of axes that are too long for temporaries."""

from functools import partial

import numpy as np

from pdeguard.jit import compiled

from .threads import segments, side_by_side


def share_gaps(x: np.ndarray, out: np.ndarray) -> bool:
    """Writes the trapezoid weights of three or more nodes. False unless those are finite and in order."""
    half = 0.5 if x[1] > x[0] else -0.5
    out[0], out[-1] = (float(x[1]) - float(x[0])) * half, (float(x[-1]) - float(x[-2])) * half
    inner = side_by_side(partial(_share_inner_gaps, x, out, half), segments(len(x) - 2))
    return all(inner) and bool(0 < out[0] < np.inf and out[-1] < np.inf)


@compiled
def _share_inner_gaps(x: np.ndarray, out: np.ndarray, half: float, first: int, last: int) -> bool:
    x, out, ordered = x[first : last + 2], out[first:], True
    for i in range(len(x) - 2):
        before, after = np.float64(x[i + 1]) - x[i], np.float64(x[i + 2]) - x[i + 1]
        out[i + 1] = (before + after) * half
        ordered &= after * half > 0
    return ordered
