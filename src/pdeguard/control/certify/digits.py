"""How finely a number was written down."""

import numpy as np

SINGLE = float(np.finfo(np.float32).eps)
DIGITS = 6  # the fewest significant digits that a saved plan may keep: a spreadsheet's, or C's `%g`


def last_place(values: np.ndarray, coarsest: np.ndarray) -> np.ndarray:
    """The largest power of ten, up to `coarsest` > 0, of which each value is a multiple.

    Rounding moved the value by at most half of that. It is never finer than single precision.
    """
    precision = SINGLE * np.abs(values)
    found, top = np.zeros_like(values), 10 ** np.floor(np.log10(coarsest))
    for unit in (top / 10**decade for decade in range(7, -1, -1)):
        found = np.where(np.abs(values - unit * np.round(values / unit)) <= precision / 2, unit, found)
    return np.maximum(found, precision)


def saving_unit(values: np.ndarray, span: np.ndarray) -> np.ndarray:
    """The unit to which saving may have rounded each value: down to `DIGITS` of it, or of its `span`."""
    return last_place(values, 10.0 ** (1 - DIGITS) * np.maximum(np.abs(values), span))


def least_gap(readings: np.ndarray) -> np.ndarray:
    """A sensor's resolution at best, for each value of (runs, frames, values). It is 0 if none differ."""
    gaps = np.diff(np.sort(readings.reshape(-1, readings.shape[2]), 0), axis=0)
    return np.nan_to_num(np.where(gaps > 0, gaps, np.inf).min(0, initial=np.inf), posinf=0.0)


def span_of(logged: np.ndarray) -> np.ndarray:
    """The width of each range (2, values). A value that never moved has its size instead, or 1."""
    low, high = logged
    return np.where(high > low, high - low, np.where(high != 0, np.abs(high), 1.0))
