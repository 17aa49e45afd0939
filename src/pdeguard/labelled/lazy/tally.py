"""The totals of a stored field, and what else one reading of it shows."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from pdeguard.conservation.compiled.common import BLOCK, summing
from pdeguard.errors import InputError
from pdeguard.labelled.missing import undeclared_code

from .block import FIELD, WEIGHTS, Block
from .chunks import Chunks, Runner

_PER_SLICE = ("total", "magnitude", "extent", "gaps", "pattern")
_GOLDEN = (math.sqrt(5) - 1) / 2  # its multiples spread evenly, so they tell cells apart


@dataclass(frozen=True)
class Tally:
    """A field as measured in a file. The arrays have the field's axes that are not integrated.

    Attributes:
        total: Σ wᵢuᵢ over the cells that have a value, or NaN where none has.
        magnitude: Σ |wᵢuᵢ|.
        extent: Σ wᵢ over those cells: the area, volume or mass of the domain.
        gaps: how many cells have a weight but no value.
        pattern: a checksum of which cells those are.
        lowest, highest: the extremes of the values.
        missing: how many cells have no value, or are masked.
        code: an extreme value that looks like a marker of missing ones, if there is one.
    """

    total: np.ndarray
    magnitude: np.ndarray
    extent: np.ndarray
    gaps: np.ndarray
    pattern: np.ndarray
    lowest: float
    highest: float
    missing: int
    code: float | None = None

    @classmethod
    def joined(cls, parts: Sequence["Tally"], axis: int) -> "Tally":
        """The tallies of several files as one, along an axis that they have."""
        arrays: dict = {
            name: np.concatenate([getattr(part, name) for part in parts], axis) for name in _PER_SLICE
        }
        lowest, highest = min(part.lowest for part in parts), max(part.highest for part in parts)
        return cls(**arrays, lowest=lowest, highest=highest, missing=sum(part.missing for part in parts))

    def stacked(self) -> "Tally":
        """The same, with a new first axis."""
        return replace(self, **{name: getattr(self, name)[None] for name in _PER_SLICE})

    def drift(self, target: np.ndarray) -> np.ndarray:
        """The excess over `target`, as a share of Σ |wᵢuᵢ| or of the target if that is larger."""
        scale = np.maximum(self.magnitude, np.abs(target))
        return (self.total - target) / np.where(scale > 0, scale, 1)


@dataclass(frozen=True)
class _Part:
    """What some blocks show. `sums` is (*slices, 6)."""

    sums: np.ndarray
    lowest: float
    highest: float
    code: float | None

    def __add__(self, other: "_Part") -> "_Part":
        lowest, highest = np.fmin(self.lowest, other.lowest), np.fmax(self.highest, other.highest)
        return _Part(self.sums + other.sums, lowest, highest, self.code or other.code)


def measure(chunks: Chunks, runner: Runner, name: str, job: str) -> Tally:
    """The tally of the field `name`, summed in float64. `job` is the title of its progress bar."""
    shape, span = chunks.field.shape, chunks.span
    sums, lowest, highest, code = np.zeros((*shape[:-span], 6)), math.inf, -math.inf, None
    for index, part in chunks.sums(partial(_tally, name, shape[-span:]), runner, job):
        sums[index] = part.sums
        lowest, highest = np.fmin(lowest, part.lowest), np.fmax(highest, part.highest)
        code = code or part.code
    total, magnitude, present, extent, gaps, pattern = (sums[..., k] for k in range(6))
    missing = chunks.field.size - int(present.sum())
    total = np.where(present > 0, total, np.nan)
    return Tally(total, magnitude, extent, gaps, pattern, float(lowest), float(highest), missing, code)


def _tally(name: str, grid: tuple[int, ...], block: Block) -> _Part:
    field, sizes, span = block.arrays[FIELD], block.arrays[WEIGHTS], len(grid)
    slices, cells = field.shape[:-span], field.shape[-span:]
    shared = math.prod(sizes.shape[:-span]) == 1
    if sizes.shape != (shape := (1,) * len(slices) + cells if shared else field.shape):
        sizes = np.broadcast_to(sizes, shape)
    values, weights = (
        np.require(x, requirements=["C", "W"]).reshape(-1, math.prod(cells[:-1]), cells[-1])
        for x in (field, sizes)
    )
    *lines, along = block.cuts[-span:]
    starts = np.ravel_multi_index(np.ogrid[(*lines, slice(along.start, along.start + 1))], grid)
    _add_up(values, weights, starts.ravel().astype(np.float64), sums := np.zeros((len(values), 6)))
    low, high = np.fmin.reduce(values, None), np.fmax.reduce(values, None)
    if low == -math.inf or high == math.inf:
        raise InputError(f"`{name}` has infinite values, so it has no total. Repair or mask them.")
    return _Part(sums.reshape(*slices, -1), low, high, undeclared_code(values, weights, (low, high)))


@summing
def _add_up(values: np.ndarray, weights: np.ndarray, starts: np.ndarray, out: np.ndarray) -> None:
    """The sums of each slice of (slices, lines, cells). `starts` numbers the first cell of each line."""
    for row in range(len(values)):
        for line in range(len(starts)):
            for start in range(0, values.shape[2], BLOCK):
                u = values[row, line, start : start + BLOCK]
                w = weights[min(row, len(weights) - 1), line, start : start + BLOCK]
                total = magnitude = present = extent = gaps = pattern = 0.0
                for i in range(len(u)):
                    term, known = w[i] * u[i], u[i] == u[i]
                    total += term if known else 0.0
                    magnitude += abs(term) if known else 0.0
                    present += 1.0 if known else 0.0
                    extent += w[i] if known else 0.0
                for i in range(len(u) if present < len(u) else 0):
                    turns, gap = (starts[line] + start + i) * _GOLDEN, (u[i] != u[i]) & (w[i] > 0)
                    gaps += 1.0 if gap else 0.0
                    pattern += (turns - np.floor(turns)) ** 2 if gap else 0.0
                for k, part in enumerate((total, magnitude, present, extent, gaps, pattern)):
                    out[row, k] += part
