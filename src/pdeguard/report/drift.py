"""How far a field's totals were from their target, before and after a correction."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from pdeguard.labelled.lazy.tally import Tally

_EXTENTS = {"m": "length", "m²": "area", "km²": "area", "cm²": "area", "m³": "volume", "kg": "mass"}


@dataclass(frozen=True)
class Maps:
    """One slice of a field as seen from above, thinned out if it is large.

    Attributes:
        weights: the weights, summed over any levels.
        change: the correction, as their weighted mean.
        positions: where each of those lies: one array for a line, and two for a map. They broadcast together.
        labels: the names of those positions.
        where: which slice it is, in words.
    """

    weights: np.ndarray
    change: np.ndarray
    positions: tuple[np.ndarray, ...]
    labels: tuple[str, ...]
    where: str


@dataclass(frozen=True)
class Drift:
    """What `conserve_file` did to one variable.

    Attributes:
        over: the axes that were integrated.
        dims: the other axes, which are those of `target` and of the tallies.
        time: the time axis, if there is one.
        weights: where the cell weights came from, in words.
        total: where the target came from, in words.
        before: the input.
        after: the output, as read back from the file.
        notes: what else a user should know, such as cells that were masked or mended.
        unit: that of the weights, or None where the file does not say.
        maps: the weights and the correction, if a report was asked for.
    """

    variable: str
    over: tuple[str, ...]
    dims: tuple[str, ...]
    time: str | None
    weights: str
    total: str
    target: np.ndarray
    before: Tally
    after: Tally
    notes: tuple[str, ...] = ()
    unit: str | None = None
    maps: Maps | None = None

    @property
    def extent(self) -> tuple[float, float]:
        """The least and greatest area, volume or mass of a slice: Σ wᵢ over the cells that have values."""
        extents = self.before.extent[~np.isnan(self.before.total)]
        return float(extents.min()), float(extents.max())

    @property
    def drift_before(self) -> float:
        """The largest relative drift of the input."""
        return _largest(self.before.drift(self.target))

    @property
    def drift_after(self) -> float:
        """The largest relative drift of the output."""
        return _largest(self.after.drift(self.target))

    def rows(self) -> list[tuple[str, str]]:
        """Headings and values, for a reader."""
        each = f", for each {', '.join(self.dims)}" if self.dims else ""
        extent = " to ".join(dict.fromkeys(f"{size:.6g}" for size in self.extent))
        return [
            ("variable", self.variable),
            ("integrated over", ", ".join(self.over) + each),
            ("weights", self.weights),
            (_EXTENTS.get(self.unit or "", "sum of weights"), f"{extent} {self.unit or ''}".strip()),
            ("total", self.total),
            ("drift before", f"{self.drift_before:.3e}"),
            ("drift after", f"{self.drift_after:.3e}"),
            ("values before", f"{self.before.lowest:.6g} to {self.before.highest:.6g}"),
            ("values after", f"{self.after.lowest:.6g} to {self.after.highest:.6g}"),
            *(("note", note) for note in self.notes),
        ]

    def as_dict(self) -> dict[str, Any]:
        """A summary that JSON can hold."""
        names = (
            "variable",
            "over",
            "dims",
            "time",
            "weights",
            "total",
            "drift_before",
            "drift_after",
            "notes",
        )
        return {name: getattr(self, name) for name in names} | {
            "range_before": [self.before.lowest, self.before.highest],
            "range_after": [self.after.lowest, self.after.highest],
            "missing": self.before.missing,
            "extent": self.extent,
            "unit": self.unit,
        }


def _largest(drift: np.ndarray) -> float:
    return float(np.nanmax(np.abs(drift), initial=0))
