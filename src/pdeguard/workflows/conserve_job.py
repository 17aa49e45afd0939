"""One field of one open file: measured, corrected into a copy, and checked there."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from pdeguard.conservation import Bounds, Integral
from pdeguard.errors import InputError
from pdeguard.io.gridded.blocks import MOST_CELLS, Index, check_count
from pdeguard.io.gridded.blockwise import blockwise
from pdeguard.io.gridded.dataset import find, renamed
from pdeguard.io.gridded.layouts import is_shared, is_zarr, open_file, set_attribute
from pdeguard.io.gridded.stored import Stored
from pdeguard.labelled.grid.axes import laid_on
from pdeguard.labelled.grid.domain import Domain
from pdeguard.labelled.grid.options import GridOptions, as_data_array
from pdeguard.labelled.lazy.block import FIELD, VARIANCE
from pdeguard.labelled.lazy.file_stream import WEIGHTS, Stream
from pdeguard.labelled.lazy.tally import measure
from pdeguard.report.drift import Drift
from pdeguard.training.device import choose_device
from pdeguard.workflows import conserve_totals as totals
from pdeguard.workflows.cluster import fan_out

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

    def stream(self, stored: Stored, target: np.ndarray | None = None, output: Any = None) -> Stream:
        """The field or its copy, with NaN in every cell that takes no part, such as those with no target."""
        domain, request = self.domain, self.request
        field = renamed(stored.variable, dict(zip(stored.variable.dims, domain.grid.dims, strict=True)))
        counted = [domain.mask.inside] if domain.mask else []
        if target is not None and np.isnan(target).any():
            counted.append(xr.Variable(domain.batch, ~np.isnan(target)))
        if counted or (request.marker is not None and not math.isnan(request.marker)):
            field = blockwise(partial(_taking_part, request.marker), field, *counted, dtype=field.dtype)
        arrays = {FIELD: field, WEIGHTS: domain.weights.sizes}
        arrays |= {} if self.variance is None or output is None else {VARIANCE: self.variance}
        direct = request.scheduler and is_shared(stored.data) and all(map(is_zarr, request.options.opened))
        shared = [stored.data, *([] if output is None else [output])] if direct else []
        return Stream(
            arrays, domain.space, self.stored.chunks, partial(fan_out, scheduler=request.scheduler), shared
        )

    def survey(self) -> totals.Slices:
        """Read the field once, for the totals that its slices have."""
        domain, grid = self.domain, self.domain.grid
        given = totals.given_totals(self.total, domain)
        tally = measure(self.stream(self.stored), self.stored.name, "Measuring")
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
        laws: list = [Integral(weights=1.0, total=0.0, ndim=len(self.domain.space))]
        laws += [] if lower is None and upper is None else [Bounds(lower=lower, upper=upper)]
        write = partial(_write, self.stored, output, math.inf if upper is None else upper)
        try:
            stream = self.stream(self.stored, target, output)
            extremes = stream.correct(
                laws, np.nan_to_num(target), write, partial(choose_device, self.request.device)
            )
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
        after = measure(new := self.stream(written, target), stored.name, "Checking")
        notes = [*domain.notes]
        if stored.valid_range != (None, None):
            notes.append("values were kept within the file's valid range; any outside it count as missing")
        if not stored.keeps_encoding:
            notes.append(
                f"stored as {stored.corrected_dtype}, since {stored.dtype} would round the correction away"
            )
        if mapped:
            from pdeguard.report.drift_maps import maps_of

            maps = maps_of(domain, self.stream(stored, target).field, new.field, part.tally.drift(target))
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


def _write(
    stored: Stored, output: Any, upper: float, index: Index, values: np.ndarray
) -> tuple[float, float]:
    """Store a block. Where the file states the field's range, the block's extremes are returned."""
    output[index] = encoded = stored.encode(values, index, upper)
    if "actual_range" not in stored.attrs:
        return math.nan, math.nan
    read_back = Stored(stored.name, encoded, attrs=stored.corrected_attrs).variable.values
    return np.fmin.reduce(read_back, None), np.fmax.reduce(read_back, None)
