"""Cells that have no value. They are left out of the total, so they must not pass for drift.

Land is missing at every time, and the total is that of the sea. A gap at one time takes its share of the
total with it, and correcting for that would spread it over good values. So would a -9999 that is read as a
value.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

from pdeguard.conservation import Law
from pdeguard.conservation.arrays import as_real
from pdeguard.errors import InputError
from pdeguard.io.sentinels import CODES, HUGE

_CODES = frozenset(np.r_[CODES, CODES.astype(np.float32)].tolist())


def on_present_values(laws: Sequence[Law], field: Tensor) -> Sequence[Law]:
    """The laws with no weight on the NaN of a labelled field."""
    if not field.sum().isnan():
        return laws
    missing = field.isnan()
    return [law.without(missing) if isinstance(law, Law) else law for law in laws]


def undeclared_code(values: np.ndarray, weights: np.ndarray, extremes: Sequence[float]) -> float | None:
    """An extreme of `values` that is a customary marker, has a weight, and stands far from all the others."""
    for code in map(float, extremes):
        if (code in _CODES or HUGE <= abs(code) < np.inf) and (
            (coded := values == code) & (weights != 0)
        ).any():
            with np.errstate(over="ignore"):
                nearest = np.fmin.reduce(np.abs(values - code), None, where=~coded, initial=np.inf)
            if nearest > abs(code) * (0.5 if abs(code) < 1e10 else 0.999):  # vast values are often far apart
                return code
    return None


def first_gaps(field: Any, weights: Any, times: Sequence[int]) -> Any:
    """The cells that have a weight but no value at the start of the axes `times`. It may be a Dask array."""
    start = tuple(slice(1) if axis in times else slice(None) for axis in range(field.ndim))
    return np.isnan(field[start]) & (np.abs(weights[start[field.ndim - weights.ndim :]]) > 0)


def check_values(field: np.ndarray, weights: np.ndarray, span: int, first: Any = None) -> bool:
    """Refuse a labelled field with an undeclared marker, or with other gaps than `first` in its last axes.

    `first` may be a function that gives those gaps, which is called only if some value is missing.
    Returns whether one is, which saves reading the field again.
    """
    if not field.size:
        return False
    extremes: Any = [end.item() for end in as_real(field.ravel("K"), "prediction").aminmax()]
    if has_gaps := math.isnan(extremes[0]):
        extremes = np.fmin.reduce(field, None), np.fmax.reduce(field, None)
    if (code := undeclared_code(field, weights, extremes)) is not None:
        raise InputError(
            f"The field holds {code:g}, which looks like a marker of missing values. If it is one, pass "
            f"`field.where(field != {code:g})`. If it is a true value, pass `field.values`."
        )
    if first is None or not (has_gaps or (not callable(first) and first.any())):
        return has_gaps
    counted, axes = np.abs(weights) > 0, tuple(range(-span, 0))
    gaps, first = np.isnan(field) & counted, first() if callable(first) else first
    filled = (counted & ~gaps).any(axes) & (counted & ~first).any(axes)
    if (moved := (gaps != first).any(axes) & filled).any():
        raise InputError(
            f"In {moved.sum():,} slices the field's NaN are not where they are at the first time, and what "
            "they hide would be spread over the other cells. Fill them, or if they hold nothing, as at the "
            "edge of ice, give the Integral `mask=field.notnull()`."
        )
    return has_gaps
