"""How loops are compiled, and how they read bounds."""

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
def aim_for(field: np.ndarray) -> float:
    """The residual at which a loop stops, relative to Σ|wᵢuᵢ|."""
    return 1e-13 if field.itemsize == 8 else 1e-8


@inlined
def clip(y: float, lower: float, upper: float) -> float:
    return lower if y < lower else upper if y > upper else y


# Bounds are None, one for each row or one for each cell. These two choose by type when a loop is compiled, so
# that it pays nothing for the kinds that it does not have.


def of_row(bound: np.ndarray | None, row: int, otherwise: float) -> Any:
    return otherwise if bound is None else bound[min(row, len(bound) - 1)]


def of_cell(bound: Any, i: int | np.uint64) -> float:
    return bound[i] if np.ndim(bound) else bound


@overload(of_row, strict=False)
def _of_row(bound: Any, row: Any, otherwise: Any) -> Callable:
    if isinstance(bound, types.Array):
        return lambda bound, row, otherwise: bound[min(row, len(bound) - 1)]
    return lambda bound, row, otherwise: otherwise


@overload(of_cell, inline="always", strict=False)
def _of_cell(bound: Any, i: Any) -> Callable:
    return (lambda bound, i: bound[i]) if isinstance(bound, types.Array) else (lambda bound, i: bound)
