"""A CONTEXTS file: a few measured points of each case, where to predict, and the totals if they are known."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from pdeguard.errors import InputError
from pdeguard.io.arrays import numeric, read_arrays, require
from pdeguard.io.atomic import PathLike

__all__ = ["Contexts", "read_contexts"]


@dataclass(frozen=True)
class Contexts:
    """`points` (cases, points, 3) holds (t, x, u), and `total` is (cases, *query_t.shape). All are float64.

    A point with a NaN is absent. `dtype` is the precision in which u came.
    """

    points: np.ndarray
    query_t: np.ndarray
    query_x: np.ndarray
    total: np.ndarray | None
    dtype: np.dtype


def read_contexts(source: PathLike | Mapping[str, ArrayLike]) -> Contexts:
    """Check the arrays of a file or a mapping. Cases that share their points may give `t` and `x` once."""
    arrays = source if isinstance(source, Mapping) else read_arrays(source)
    names = ("t", "x", "u", "query_t", "query_x")
    require(arrays, names, "The mapping" if isinstance(source, Mapping) else source)
    t, x, u, query_t, query_x = (numeric(arrays[name], name, allow_nan=name in names[:3]) for name in names)

    t, x, u = np.atleast_2d(t, x, u)
    if u.ndim != 2 or not u.size or not {t.shape, x.shape} <= {u.shape, (1, u.shape[1])}:
        raise InputError(
            f"`t`, `x` and `u` have shapes {t.shape}, {x.shape} and {u.shape}. Each must be (cases, points), "
            "with at least one of each."
        )
    if query_t.ndim > 1 or not query_t.size:
        raise InputError(
            f"`query_t` has shape {query_t.shape}. Give one time or a list, the same for all cases."
        )
    if query_x.ndim != 1 or not 0 < len(np.unique(query_x)) == len(query_x):
        raise InputError(
            f"`query_x` has shape {query_x.shape} and {len(np.unique(query_x))} distinct values. Give one "
            "list of distinct positions, the same for all cases."
        )
    total = _total(arrays["total"], (len(u), *query_t.shape)) if "total" in arrays else None
    points = np.stack(np.broadcast_arrays(t, x, u), -1).astype(np.float64)
    if (empty := np.isnan(points).any(-1).all(-1)).any():
        raise InputError(
            f"{empty.sum():,} of {len(u):,} cases have NaN at every point, first case {empty.argmax()}. "
            "Remove them."
        )
    return Contexts(points, query_t.astype(np.float64), query_x.astype(np.float64), total, u.dtype)


def _total(values: ArrayLike, shape: tuple[int, ...]) -> np.ndarray:
    """Totals are never repeated over cases or times: a missing axis may well be a slip."""
    total = numeric(values, "total").astype(np.float64)
    if total.squeeze().shape != tuple(size for size in shape if size != 1):
        each = "case and query time" if len(shape) == 2 else "case"
        raise InputError(f"`total` has shape {total.shape}, and must be {shape}: one for each {each}.")
    return total.reshape(shape)
