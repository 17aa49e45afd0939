"""Numbers that loggers write in place of a reading, such as -9999.

A number is suspect if it is a customary code and stands apart from the other readings of its signal.
With d its distance from their range, and s the width of that range:

    d ≤ max(s, |code|) / 10                          it is a reading, as 999 is among pressures in hPa
    d > 10 s > 0, or code ≤ -999 and none is < 0     it is missing
    otherwise                                        the user is asked: a valve may well switch from 0 to 999
"""

from collections.abc import Sequence

import numpy as np

from pdeguard.errors import InputError
from pdeguard.io.columns import Columns

__all__ = ["declared_bad", "without_sentinels"]

_NINES = [10.0**digits - rest for digits in range(3, 11) for rest in (1, 0.1, 0.01)]
_INTEGER_ENDS = [32767, -32767, -32768, 65535, 2**31 - 1, 1 - 2**31, -(2**31), 2**32 - 1]
_OTHERS = [-99, -99.9, -99.99, -999.25, -6999, -7777, -7999, -8888, 1e20, -1e20]
CODES = np.array([*_NINES, *np.negative(_NINES), *_INTEGER_ENDS, *_OTHERS])
HUGE = 1e30  # from here on any number is a code, such as NetCDF's 9.97e36 and the largest float32


def without_sentinels(
    values: np.ndarray, name: str, columns: Columns | None = None, *, axes: int | None = None
) -> tuple[np.ndarray, list[str]]:
    """`values` with NaN for each number that is no reading, and notes on those that were not declared.

    Args:
        values: floating-point readings. They are not changed, and are copied only if some are replaced.
        name: a role such as "state", whose last axis has the role's columns, or the name of one column.
        columns: the task's `[table]`. Its `bad` numbers, and those outside `valid`, become NaN. A signal with
            a `valid` range is not searched for codes.
        axes: how many leading axes count the readings of one signal, such as 2 for (runs, steps, ...). By
            default all the values are of one signal.

    Raises:
        InputError: a code may be a reading or not. The message says how to declare either.
    """
    if not values.size:
        return values, []
    columns = columns or Columns()
    signals = values.reshape(-1, 1 if axes is None else int(np.prod(values.shape[axes:])))
    names: Sequence[str] = columns.signals().get(name, ())
    names = names if len(names) == signals.shape[1] else [name]
    unbounded = np.isinf([columns.valid_range(one) for one in names]).all(1)
    missing = np.isinf(signals) | declared_bad(signals, names, columns)

    notes = []
    coded = (np.abs(signals) >= np.abs(CODES).min()) & ~missing & unbounded
    coded[coded] = _among(signals[coded], CODES) | (np.abs(signals[coded]) >= HUGE)
    if coded.any():
        others = ~(coded | missing | np.isnan(signals))
        signal, codes = coded.nonzero()[1], signals[coded].astype(float)
        least = signals.min(0, where=others, initial=np.inf)[signal].astype(float)
        most = signals.max(0, where=others, initial=-np.inf)[signal].astype(float)
        distance, spread = np.maximum(least - codes, codes - most), (most - least).clip(0)
        apart = distance > np.maximum(spread, np.abs(codes)) / 10
        certain = (spread > 0) & ((distance > 10 * spread) | ((codes <= -999) & (least >= 0)))
        if (unclear := apart & ~certain & (np.abs(codes) < HUGE)).any():
            code, which = codes[unclear.argmax()], names[signal[unclear.argmax()] % len(names)]
            raise InputError(
                f"{which!r} holds {code:.10g} ({(codes == code).sum():,} times), which loggers write for a "
                f"failed reading. If it is one, set `bad = [{code:.10g}]` under [table]. If it is a true "
                f'value, give the range of those there, as `valid = {{"{which}" = [low, high]}}`.'
            )
        missing[coded] = apart
        if apart.any():
            listed = ", ".join(f"{code:.7g}" for code in np.unique(codes[apart])[:3])
            notes.append(f"Took {apart.sum():,} values of {name!r} as missing: {listed}, a logger's code.")
    return (np.where(missing.reshape(values.shape), np.nan, values) if missing.any() else values), notes


def declared_bad(values: np.ndarray, names: Sequence[str], columns: Columns) -> np.ndarray:
    """Which `values` are in `bad` or outside `valid`. Their last axis has the signals `names`, if several."""
    if not (columns.bad or columns.valid):
        return np.zeros(values.shape, bool)
    low, high = np.array([columns.valid_range(name) for name in names]).T
    return _among(values, np.array(columns.bad)) | (values < low) | (values > high)


def _among(values: np.ndarray, codes: np.ndarray) -> np.ndarray:
    """Which values equal a code, also after a trip through float32."""
    with np.errstate(over="ignore"):
        return np.isin(values, np.r_[codes, codes.astype(np.float32)])
