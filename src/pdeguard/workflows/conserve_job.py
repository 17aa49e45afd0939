"""One field of one open file: measured, corrected into a copy, and checked there."""

import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from pdeguard.conservation import Bounds, Integral
from pdeguard.errors import InputError
from pdeguard.io.gridded.blocks import MOST_CELLS, check_count
from pdeguard.io.gridded.blockwise import blockwise
from pdeguard.io.gridded.dataset import find, renamed
from pdeguard.io.gridded.layouts import is_shared, is_zarr, open_file, require_shared, set_attribute
from pdeguard.io.gridded.stored import Stored
from pdeguard.labelled.grid.axes import laid_on
from pdeguard.labelled.grid.domain import Domain
from pdeguard.labelled.grid.options import GridOptions, as_data_array
from pdeguard.labelled.lazy.block import FIELD, TOTAL, VARIANCE, WEIGHTS, Block, BlockUpdate
from pdeguard.labelled.lazy.chunks import Chunks, Runner
from pdeguard.labelled.lazy.dask_graph import LazyUpdate
from pdeguard.labelled.lazy.tally import Tally, measure
from pdeguard.report.drift import Drift
from pdeguard.training.device import choose_device
from pdeguard.workflows import conserve_totals as totals
from pdeguard.workflows.cluster import runner_at

_ROUNDING = 1e-5  # of Σ|wᵢuᵢ|: more drift than this is not the rounding of float32


@dataclass(frozen=True)
class Request:
    """What was asked. `marker` is NaN where the user says that there is none."""

    options: GridOptions
    var: str | Sequence[str] | None
    total: str | float
    limits: tuple[float | None, float | None]
    variance: str | None
    marker: float | None
    scheduler: str | None
    device: str | None

    @contextmanager
    def open(self, source: Path, *, timed: bool) -> Iterator[list["FieldJob"]]:
        """A job for each field of a file, which can be read inside the block."""
        with ExitStack() as files:
            contents, jobs = files.enter_context(open_file(source)), []
            fields = self.options.choose_fields(contents, self.var, self.total, self.variance)
            for stored in fields:
                check_count(stored.name, math.prod(stored.chunks or ()), MOST_CELLS, "values in a chunk")
                stored.variable.encoding["source"] = source
                total = totals.parse_total(self.total, contents, stored)
                array = total if isinstance(total, xr.DataArray) else None
                domain = self.options.domain(contents, stored, files, array, timed=timed and total is None)
                if both := {other.name for other in fields} & set(domain.weights.inputs):
                    raise InputError(
                        f"The weights of `{stored.name}` depend on `{min(both)}`, which would change too. "
                        f"Correct `{min(both)}` first, and then run again on that output."
                    )
                spread = None
                if self.variance:
                    grid = domain.grid
                    spread = laid_on(
                        as_data_array(find(contents, self.variance, stored)), grid, grid.dims, "--variance"
                    )
                jobs.append(FieldJob(self, stored, domain, total, spread))
            yield jobs


@dataclass(frozen=True)
class FieldJob:
    """One field of one open file."""

    request: Request
    stored: Stored
    domain: Domain
    total: totals.Total
    variance: xr.Variable | None

    def field(self, stored: Stored, target: np.ndarray | None = None) -> xr.Variable:
        """The field or its copy, with NaN in every cell that takes no part, such as those with no target."""
        domain, request = self.domain, self.request
        field = renamed(stored.variable, dict(zip(stored.variable.dims, domain.grid.dims, strict=True)))
        counted = [domain.mask.inside] if domain.mask else []
        if target is not None and np.isnan(target).any():
            counted.append(xr.Variable(domain.batch, ~np.isnan(target)))
        if counted or (request.marker is not None and not math.isnan(request.marker)):
            field = blockwise(partial(_taking_part, request.marker), field, *counted, dtype=field.dtype)
        return field

    def _chunks(self, field: xr.Variable, variance: xr.Variable | None = None) -> Chunks:
        arrays = {FIELD: field, WEIGHTS: self.domain.weights.sizes}
        arrays |= {} if variance is None else {VARIANCE: variance}
        return Chunks.stored(arrays, self.domain.space, self.stored.chunks)

    def _runner(self, *arrays: Any) -> AbstractContextManager[Runner]:
        """For work that reads or writes these stored arrays."""
        request = self.request
        shared = request.scheduler and is_shared(arrays[0]) and all(map(is_zarr, request.options.opened))
        return runner_at(request.scheduler, partial(require_shared, *arrays) if shared else None)

    def _measure(self, stored: Stored, target: np.ndarray | None, job: str) -> Tally:
        with self._runner(stored.data) as runner:
            return measure(self._chunks(self.field(stored, target)), runner, self.stored.name, job)

    def survey(self) -> totals.Slices:
        """Read the field once, for the totals that its slices have."""
        domain, grid = self.domain, self.domain.grid
        given = totals.given_totals(self.total, domain)
        tally = self._measure(self.stored, None, "Measuring")
        if tally.code is not None and self.request.marker is None:
            raise InputError(
                f"{grid} holds {tally.code:g}, which looks like a marker of missing values, but the file "
                f"does not say so. If it is one, say --missing {tally.code:.9g}. If it is a true value, say "
                "--missing none."
            )
        cells = tuple(grid.field.sizes[dim] for dim in domain.space)
        return totals.Slices(
            str(grid), domain.batch, domain.time, totals.times_of(grid, domain.time), cells, tally, *given
        )

    def correct(self, target: np.ndarray, output: Any) -> None:
        """Write the field to `output`, with each slice at its `target`. One whose target is NaN is copied."""
        # A value outside the file's valid range would read as missing, and so break the total.
        ends = zip((max, min), self.request.limits, self.stored.valid_range, strict=True)
        lower, upper = (tighter((x for x in pair if x is not None), default=None) for tighter, *pair in ends)
        dims, span = self.domain.batch + self.domain.space, len(self.domain.space)
        laws: list = [Integral(weights=1.0, total=0.0, ndim=span)]
        laws += [] if lower is None and upper is None else [Bounds(lower=lower, upper=upper)]
        update = BlockUpdate(laws, dims, span, partial(choose_device, self.request.device))
        chunks = self._chunks(field := self.field(self.stored, target), self.variance)
        lazy = LazyUpdate(
            update, chunks.arrays | {TOTAL: np.nan_to_num(target).reshape(target.shape + (1,) * span)}
        )
        axes = [dims.index(dim) for dim in field.dims]
        write = partial(_write, self.stored, output, math.inf if upper is None else upper, axes)
        try:
            with self._runner(self.stored.data, output) as runner:
                written = Chunks({FIELD: lazy.mean(runner)}, span).results(write)
                extremes = runner.compute(written, chunks.shown("Correcting")).tolist()
        except InputError as error:
            cause = (
                " Its valid range in the file acts as bounds."
                if self.stored.valid_range != (None, None)
                else ""
            )
            raise InputError(f"Cannot correct `{self.stored.name}`. {error}{cause}") from None
        if "actual_range" in self.stored.attrs:
            ends_now = np.fmin.reduce(extremes, None), np.fmax.reduce(extremes, None)
            set_attribute(output, "actual_range", np.array(ends_now, self.stored.variable.dtype))

    def verify(self, written: Stored, part: totals.Slices, *, mapped: bool) -> Drift:
        """The drift of the copy, as it reads back."""
        stored, domain, target, maps = self.stored, self.domain, part.target, None
        assert target is not None
        after = self._measure(written, target, "Checking")
        notes = [*domain.notes]
        if stored.valid_range != (None, None):
            notes.append("values were kept within the file's valid range; any outside it count as missing")
        if not stored.keeps_encoding:
            notes.append(
                f"stored as {stored.corrected_dtype}, since {stored.dtype} would round the correction away"
            )
        if mapped:
            from pdeguard.report.drift_maps import maps_of

            maps = maps_of(
                domain, self.field(stored, target), self.field(written, target), part.tally.drift(target)
            )
        drift = Drift(
            variable=stored.name,
            over=tuple(map(str, domain.space)),
            dims=tuple(map(str, domain.batch)),
            time=None if domain.time is None else str(domain.time),
            weights=domain.weights.source,
            total=part.source,
            target=target,
            before=part.tally,
            after=after,
            notes=tuple(notes),
            unit=domain.weights.unit,
            maps=maps,
        )
        if drift.drift_after > _ROUNDING:
            raise InputError(
                f"The file's encoding of `{stored.name}` loses the correction: it reads back with a drift of "
                f"{drift.drift_after:.1e}. Save the input without lossy compression."
            )
        return drift


def _taking_part(marker: float | None, values: np.ndarray, *counted: np.ndarray) -> np.ndarray:
    for inside in counted if marker is None else (*counted, values != values.dtype.type(marker)):
        values = np.where(inside, values, values.dtype.type(np.nan))
    return values


def _write(stored: Stored, output: Any, upper: float, axes: list[int], block: Block) -> tuple[float, float]:
    """Store a block, with its `axes` in turn. Where the file states a range, the extremes are returned."""
    index, values = tuple(block.cuts[k] for k in axes), block.arrays[FIELD].transpose(axes)
    output[index] = encoded = stored.encode(values, index, upper)
    if "actual_range" not in stored.attrs:
        return math.nan, math.nan
    read_back = Stored(stored.name, encoded, attrs=stored.corrected_attrs).variable.values
    return np.fmin.reduce(read_back, None), np.fmax.reduce(read_back, None)
