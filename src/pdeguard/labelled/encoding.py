"""What a corrected DataArray may keep of its attributes and encoding, if saving is not to spoil it."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from pdeguard.io.cf_decoding import LEAST_MARKER, MARKERS, PACKING, RANGES

from .deferred import is_deferred

_ROUNDING = ("least_significant_digit", "significant_digits", "quantize_mode", "filters", "serializer")


def lossless_encoding(encoding: Mapping[Any, Any], dtype: np.dtype) -> dict[Any, Any]:
    """Without packing, rounding, or a marker of missing values that a corrected one might equal."""
    stored, dropped = np.dtype(encoding.get("dtype", dtype)), {*PACKING, *_ROUNDING}
    if stored.kind != "f" or stored.itemsize < dtype.itemsize or encoding.keys() & PACKING:
        dropped |= {"dtype", *MARKERS}
    if any((np.abs(encoding[key]) < LEAST_MARKER).any() for key in MARKERS if encoding.get(key) is not None):
        dropped |= {*MARKERS}
    return {key: value for key, value in encoding.items() if key not in dropped}


def true_attributes(like: Any, array: Any) -> dict[Any, Any]:
    """With `actual_range` brought up to date, and a valid range only if `array` is known to keep it."""
    attrs = {key: value for key, value in like.attrs.items() if not str(key).startswith("_Quantize")}
    stated = {key: np.ravel(attrs.pop(key)) for key in ("actual_range", *RANGES) if key in attrs}
    if not stated or is_deferred(array) or not array.size:
        return attrs
    lowest, highest = ends = np.array([array.min(), array.max()], array.dtype)
    physical = "f" if like.encoding.keys() & PACKING else "iuf"  # the other limits are in packed units
    for key, limits in stated.items():
        if key == "actual_range":
            attrs[key] = ends
        elif limits.dtype.kind in physical:
            kept = (key == "valid_max" or limits[0] <= lowest) and (
                key == "valid_min" or highest <= limits[-1]
            )
            attrs |= {key: like.attrs[key]} if kept else {}
    return attrs
