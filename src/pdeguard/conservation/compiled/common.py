"""How loops are compiled, and how they read their arguments."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numba import types
from numba.extending import overload

from pdeguard.jit import compiled

# Sums may be reordered, so that they vectorise, but NaN and infinity keep their meaning.
_OPTIONS: dict[str, Any] = {"error_model": "numpy", "fastmath": {"reassoc", "nsz"}}
BLOCK = 4096  # cells summed at a time, which keeps the rounding of a long sum small

summing = compiled(**_OPTIONS)
inlined = compiled(inline="always", **_OPTIONS)


@inlined
def clip(y: float, lower: float, upper: float) -> float:
    return lower if y < lower else upper if y > upper else y


# An argument is None, or has one entry for all rows, for each row or for each cell. These two choose by type
# when a loop is compiled, so that it pays nothing for the kinds that it does not have.


def of_row(bound: np.ndarray | None, row: int, otherwise: float = 0.0) -> Any:
    return otherwise if bound is None else bound[min(row, len(bound) - 1)]


def of_cell(bound: Any, i: int | np.uint64) -> float:
    return bound[i] if np.ndim(bound) else bound


@overload(of_row, strict=False)
def _of_row(bound: Any, row: Any, otherwise: Any = 0.0) -> Callable:
    if isinstance(bound, types.Array):
        return lambda bound, row, otherwise=0.0: bound[min(row, len(bound) - 1)]
    return lambda bound, row, otherwise=0.0: otherwise


@overload(of_cell, inline="always", strict=False)
def _of_cell(bound: Any, i: Any) -> Callable:
    return (lambda bound, i: bound[i]) if isinstance(bound, types.Array) else (lambda bound, i: bound)
