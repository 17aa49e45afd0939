"""Measures and corrects a stored field a few slices at a time, so that it need not fit in memory."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from pdeguard.conservation import Bounds, Gaussian, Integral, conserve
from pdeguard.errors import InputError
from pdeguard.io.gridded.blocks import blocks
from pdeguard.io.gridded.domain import Domain
from pdeguard.io.gridded.variable import Index, Variable
from pdeguard.progress import announce
from pdeguard.report.drift import Tally


@dataclass(frozen=True)
class _Block:
    """Some whole slices of a field, seen as a matrix (slices, cells)."""

    domain: Domain
    index: Index

    @property
    def place(self) -> Index:
        """Where its slices lie among the totals."""
        return tuple(self.index[self.domain.field.axes.index(dim)] for dim in self.domain.batch)

    def extent(self, dims: tuple[str, ...]) -> tuple[int, ...]:
        cuts = dict(zip(self.domain.field.axes, self.index, strict=True))
        return tuple(cuts[dim].stop - cuts[dim].start for dim in dims)

    def read(self, variable: Variable) -> np.ndarray:
        """A variable on the field's axes as (slices, cells), or as (cells,) if the slices share it."""
        domain = self.domain
        dims = domain.batch + domain.space
        cuts = dict(zip(domain.field.axes, self.index, strict=True))
        values = variable.read_along(dims, tuple(cuts[dim] for dim in dims))
        cells = math.prod(self.extent(domain.space))
        if variable is not domain.field and not set(variable.axes) & set(domain.batch):
            return np.broadcast_to(values[(0,) * len(domain.batch)], self.extent(domain.space)).reshape(cells)
        return np.broadcast_to(values, self.extent(dims)).reshape(-1, cells)

    def weights(self) -> np.ndarray:
        """Cell sizes. A cell that has none is outside the domain, and counts for nothing."""
        sizes = self.domain.weights.sizes
        weights = self.read(sizes).astype(np.float64)
        weights[np.isnan(weights)] = 0
        if weights.min() < 0 or np.isinf(weights.max()):
            raise InputError(f"The weights `{sizes.name}` have negative or infinite values. Give cell sizes.")
        return weights

    def as_stored(self, matrix: np.ndarray) -> np.ndarray:
        dims = self.domain.batch + self.domain.space
        return matrix.reshape(self.extent(dims)).transpose([*map(dims.index, self.domain.field.axes)])


def measure(domain: Domain, job: str) -> Tally:
    """The totals of a field, summed in float64."""
    field, shape = domain.field, tuple(domain.field.sizes[dim] for dim in domain.batch)
    total, magnitude = np.empty(shape), np.empty(shape)
    lowest, highest, missing = math.inf, -math.inf, 0
    for block in _blocks(domain, job):
        values = block.read(field)
        lowest, highest = (
            np.fmin.reduce(values, None, initial=lowest),
            np.fmax.reduce(values, None, initial=highest),
        )
        if lowest == -math.inf or highest == math.inf:
            raise InputError(f"`{field.name}` has infinite values, so it has no total. Repair or mask them.")
        absent = np.isnan(values)
        parts = values * block.weights()
        parts[absent] = 0
        missing += int(np.count_nonzero(absent))
        total[block.place] = np.where(absent.all(-1), np.nan, parts.sum(-1)).reshape(
            block.extent(domain.batch)
        )
        magnitude[block.place] = np.abs(parts, out=parts).sum(-1).reshape(block.extent(domain.batch))
    if np.isnan(total).all():
        raise InputError(f"Every value of `{field.name}` is missing. Choose another variable with --var.")
    return Tally(total, magnitude, float(lowest), float(highest), missing)


def correct(
    domain: Domain, target: np.ndarray, bounds: list[Bounds], variance: Variable | None, output: Any
) -> None:
    """Assign every slice to `output` with its total at `target`. One that has no values stays as it is."""
    field = domain.field
    for block in _blocks(domain, "Correcting"):
        values, weights = block.read(field), block.weights()
        total = target[block.place].flatten()
        spread = None if variance is None else block.read(variance)
        absent = np.isnan(values)
        if gaps := absent.any():
            values, total = np.where(absent, 0, values), np.where(absent.all(-1), 0, total)
            weights = np.where(absent[0] if (absent == absent[0]).all() else absent, 0, weights)
        law = Integral(weights=weights, total=total, ndim=1)
        if spread is None:
            corrected = conserve(values, law, *bounds)
        else:
            corrected = conserve(Gaussian(values, np.where(absent, 0, spread)), law, *bounds).mean
        if gaps:
            corrected[absent] = np.nan
        output[block.index] = field.encode(block.as_stored(corrected), block.index)


def _blocks(domain: Domain, job: str) -> Iterator[_Block]:
    field = domain.field
    done, size = 0, math.prod(field.shape)
    for index in blocks(field.shape, [field.axes.index(dim) for dim in domain.space]):
        block = _Block(domain, index)
        yield block
        done += math.prod(block.extent(field.axes))
        if done < size or math.prod(block.extent(field.axes)) < size:  # one block needs no progress bar
            announce(job, done / size)
