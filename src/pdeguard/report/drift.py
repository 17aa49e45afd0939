"""How far a field's totals were from their target, before and after a correction."""

from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Tally:
    """A field as measured in a file. The arrays have the field's axes that are not integrated.

    Attributes:
        total: Σ wᵢuᵢ over the cells that have a value, or NaN where none has.
        magnitude: Σ |wᵢuᵢ|.
        lowest, highest: the extremes of the values.
        missing: how many cells have no value.
    """

    total: np.ndarray
    magnitude: np.ndarray
    lowest: float
    highest: float
    missing: int

    def drift(self, target: np.ndarray) -> np.ndarray:
        """The excess over `target`, as a share of Σ |wᵢuᵢ| or of the target if that is larger."""
        scale = np.maximum(self.magnitude, np.abs(target))
        return (self.total - target) / np.where(scale > 0, scale, 1)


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
        return [
            ("variable", self.variable),
            ("integrated over", ", ".join(self.over) + each),
            ("weights", self.weights),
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
            "missing": self.after.missing,
        }


def _largest(drift: np.ndarray) -> float:
    return float(np.nanmax(np.abs(drift), initial=0))
