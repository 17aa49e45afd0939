"""Measures and corrects a stored field block by block, here or on a cluster, without holding it whole.

A block is made of whole chunks of the file. Where those allow it, it holds whole slices and is corrected at
once. Otherwise its sums are joined with those of the other blocks first.
"""

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from pdeguard.conservation import Bounds, Gaussian, Integral, conserve, pieces
from pdeguard.conservation.arrays import as_real
from pdeguard.errors import InputError
from pdeguard.io.gridded.blocks import blocks, can_hold
from pdeguard.io.gridded.domain import Domain
from pdeguard.io.gridded.layouts import is_shared, require_shared
from pdeguard.io.gridded.variable import Index, Variable
from pdeguard.progress import announce
from pdeguard.report.drift import Tally
from pdeguard.training.device import choose_device
from pdeguard.workflows.cluster import fan_out

Matrices = tuple[np.ndarray, np.ndarray, np.ndarray | None]  # a block's values, weights and variances


@dataclass(frozen=True)
class Stored:
    """A field in a file, whose blocks are read as matrices (slices, cells)."""

    domain: Domain
    variance: Variable | None = None
    _last_weights: list[tuple[Index, np.ndarray]] = dataclasses.field(default_factory=list)

    @property
    def totals_shape(self) -> tuple[int, ...]:
        return tuple(self.domain.field.sizes[dim] for dim in self.domain.batch)

    @property
    def holds_slices(self) -> bool:
        field = self.domain.field
        return can_hold(field.shape, [*map(field.axes.index, self.domain.space)], field.chunks)

    def indexes(self) -> list[Index]:
        field = self.domain.field
        whole = [*map(field.axes.index, self.domain.space)] if self.holds_slices else []
        return [*blocks(field.shape, whole, field.chunks)]

    def along(self, index: Index, dims: Sequence[str]) -> Index:
        return tuple(index[self.domain.field.axes.index(dim)] for dim in dims)

    def place(self, index: Index) -> Index:
        """Where a block's slices lie among the totals."""
        return self.along(index, self.domain.batch)

    def read(self, index: Index) -> Matrices:
        variance = None if self.variance is None else self._matrix(self.variance, index)
        return self._matrix(self.domain.field, index), self._weights(index), variance

    def write(self, output: Any, index: Index, matrix: np.ndarray) -> None:
        field, dims = self.domain.field, self.domain.batch + self.domain.space
        values = matrix.reshape(_extent(self.along(index, dims))).transpose([*map(dims.index, field.axes)])
        output[index] = field.encode(values, index)

    def _weights(self, index: Index) -> np.ndarray:
        """Blocks of whole slices mostly share their weights, so the last are kept."""
        sizes, space = self.domain.weights.sizes, self.domain.space
        cuts = self.along(index, space) if set(sizes.axes) <= set(space) else index
        for known, weights in self._last_weights:
            if known == cuts:
                return weights
        weights = self._matrix(sizes, index).astype(np.float64)
        weights[np.isnan(weights)] = 0  # a cell that has no size is outside the domain
        if weights.min() < 0 or np.isinf(weights.max()):
            raise InputError(f"The weights `{sizes.name}` have negative or infinite values. Give cell sizes.")
        self._last_weights[:] = [(cuts, weights)]
        return weights

    def _matrix(self, variable: Variable, index: Index) -> np.ndarray:
        """A variable on the field's axes, with a single row if the slices share it."""
        batch, space = self.domain.batch, self.domain.space
        cuts = self.along(index, batch + space)
        values, shape = variable.read_along(batch + space, cuts), _extent(cuts)
        if variable is not self.domain.field and not set(variable.axes) & set(batch):
            shape = (1,) * len(batch) + shape[len(batch) :]
        values = values if values.shape == shape else np.broadcast_to(values, shape).copy()
        return np.ascontiguousarray(values).reshape(-1, math.prod(shape[len(batch) :]))


def measure(domain: Domain, job: str, scheduler: str | None = None) -> Tally:
    """The totals of a field, summed in float64."""
    stored, name = Stored(domain), domain.field.name
    sums, lowest, highest = np.zeros((*stored.totals_shape, 3)), math.inf, -math.inf
    for index, (part, low, high) in _each(stored, _tally, stored.indexes(), job, scheduler):
        sums[stored.place(index)] += part.reshape(*_extent(stored.place(index)), 3)
        lowest, highest = np.fmin(lowest, low), np.fmax(highest, high)
        if lowest == -math.inf or highest == math.inf:
            raise InputError(f"`{name}` has infinite values, so it has no total. Repair or mask them.")
    total, magnitude, present = np.moveaxis(sums, -1, 0)
    if not present.any():
        raise InputError(f"Every value of `{name}` is missing. Choose another variable with --var.")
    missing = math.prod(domain.field.shape) - int(present.sum())
    total = np.where(present > 0, total, np.nan)
    return Tally(total, np.asarray(magnitude), float(lowest), float(highest), missing)


def correct(
    stored: Stored,
    target: np.ndarray,
    bounds: Bounds | None,
    output: Any,
    *,
    scheduler: str | None = None,
    device: str | None = None,
) -> None:
    """Assign every slice to `output` with its total at `target`. One that has no values stays as it is."""

    def summed(reduction: pieces.Reduction, step: np.ndarray, wanted: np.ndarray) -> np.ndarray:
        work, sums = partial(_on_piece, reduction, bounds, device), None
        chosen = [index for index in indexes if wanted[stored.place(index)].any()]
        for index, part in _each(stored, work, chosen, "Solving", scheduler, step):
            sums = np.zeros((*target.shape, part.shape[-1])) if sums is None else sums
            sums[stored.place(index)] += part.reshape(*_extent(stored.place(index)), -1)
        assert sums is not None
        return sums

    indexes = stored.indexes()
    if stored.holds_slices:
        work, given = partial(_on_slices, bounds, device), target[..., None]
    else:
        work = partial(_on_piece, pieces.apply, bounds, device)
        given = pieces.solve(target, summed, stored.domain.field.float_dtype)
    done = 0
    try:
        for _ in _each(stored, work, indexes, "Correcting", scheduler, given, output):
            done += 1
    except InputError as error:  # whose counts and indexes are those of its block
        cuts = zip(stored.domain.batch, stored.place(indexes[done]), strict=True)
        corner = ", ".join(f"{dim} {cut.start}" for dim, cut in cuts if cut.start)
        raise InputError(f"In the block that starts at {corner}: {error}" if corner else str(error)) from None


def _each(
    stored: Stored,
    work: Callable[..., Any],
    indexes: list[Index],
    job: str,
    scheduler: str | None,
    per_slice: np.ndarray | None = None,
    output: Any = None,
) -> Iterator[tuple[Index, Any]]:
    """`work(a block's matrices, its rows of per_slice)` for each block. The results go to any `output`.

    Workers read and write a Zarr store themselves. The blocks of other files pass through this process.
    """

    def rows(index: Index) -> np.ndarray | None:
        return None if per_slice is None else per_slice[stored.place(index)].reshape(-1, per_slice.shape[-1])

    field, others = stored.domain.field, (stored.domain.weights.sizes, stored.variance)
    arrays = [other.data for other in others if other and not isinstance(other.data, np.ndarray)]
    arrays += [field.data, *([] if output is None else [output])]
    direct = scheduler is not None and all(map(is_shared, arrays))
    if direct:
        tasks = ((index, rows(index)) for index in indexes)
        results = fan_out(partial(_in_store, stored, work, output, arrays), tasks, scheduler)
    else:
        results = fan_out(partial(_spread, work), ((stored.read(i), rows(i)) for i in indexes), scheduler)
    for done, (index, result) in enumerate(zip(indexes, results, strict=True), 1):
        if output is not None and not direct:
            stored.write(output, index, result)
        yield index, result
        if len(indexes) > 1:  # one block needs no progress bar
            announce(job, done / len(indexes))


def _spread(work: Callable[..., Any], task: tuple) -> Any:
    return work(*task)


def _in_store(stored: Stored, work: Callable[..., Any], output: Any, arrays: list, task: tuple) -> Any:
    index, rows = task
    for array in arrays:
        require_shared(array)
    result = work(stored.read(index), rows)
    return result if output is None else stored.write(output, index, result)


def _tally(matrices: Matrices, _: None) -> tuple[np.ndarray, float, float]:
    from pdeguard.conservation.compiled.quadrature import tally_rows

    values, weights = (np.require(matrix, requirements=["C", "W"]) for matrix in matrices[:2])
    tally_rows(values, weights, sums := np.zeros((len(values), 3)))
    return sums, np.fmin.reduce(values, None), np.fmax.reduce(values, None)


def _on_slices(
    bounds: Bounds | None, device: str | None, matrices: Matrices, total: np.ndarray
) -> np.ndarray:
    piece = _piece(matrices, bounds, device)
    values, variance = piece.values, piece.variance
    law = Integral(weights=piece.weights, total=total[:, 0], ndim=1)
    missing = values.isnan() if values.sum().isnan() else None
    if missing is not None:
        law = law.without(missing)
        variance = None if variance is None else variance.where(~missing, 0.0)
    laws = [law] if bounds is None else [law, bounds]
    result = conserve(values, *laws) if variance is None else conserve(Gaussian(values, variance), *laws).mean
    return result.numpy(force=True)


def _on_piece(
    function: pieces.Reduction, bounds: Bounds | None, device: str | None, matrices: Matrices, step: Any
) -> np.ndarray:
    return function(_piece(matrices, bounds, device), step)


def _piece(matrices: Matrices, bounds: Bounds | None, device: str | None) -> pieces.Piece:
    place = choose_device(device)
    values, weights, variance = matrices
    spread = None if variance is None else as_real(variance, "variance").to(place)
    return pieces.Piece(
        as_real(values, "field").to(place), as_real(weights, "weights").to(place), spread, bounds
    )


def _extent(index: Index) -> tuple[int, ...]:
    return tuple(cut.stop - cut.start for cut in index)
