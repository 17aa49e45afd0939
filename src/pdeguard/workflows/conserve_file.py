"""Corrects the fields of a file, or of the files of a run, and writes a copy in the same layout.

Every file is measured first, so that all that can be refused is refused before a byte is written. Each is
then corrected into a draft, which is read back and checked, and the drafts take the output's place together.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from pdeguard.conservation import Bounds, Integral
from pdeguard.errors import InputError
from pdeguard.io.atomic import PathLike, replacing
from pdeguard.io.gridded.blocks import MOST_CELLS, Index, check_count
from pdeguard.io.gridded.blockwise import blockwise
from pdeguard.io.gridded.dataset import find, renamed
from pdeguard.io.gridded.layouts import is_shared, is_zarr, open_file, rewriting, set_attribute
from pdeguard.io.gridded.paths import check_copy, check_spares, input_files
from pdeguard.io.gridded.stored import Stored
from pdeguard.labelled.grid.axes import laid_on
from pdeguard.labelled.grid.domain import Domain
from pdeguard.labelled.grid.options import GridOptions, as_array
from pdeguard.labelled.lazy.block import FIELD, VARIANCE
from pdeguard.labelled.lazy.file_stream import WEIGHTS, Stream
from pdeguard.labelled.lazy.tally import Tally, measure
from pdeguard.report.drift import Drift
from pdeguard.training.device import choose_device
from pdeguard.workflows import totals
from pdeguard.workflows.cluster import fan_out

_ROUNDING = 1e-5  # of Σ|wᵢuᵢ|: more drift than this is not the rounding of float32


def conserve_file(
    path: PathLike | Sequence[PathLike],
    output: PathLike,
    *,
    var: str | Sequence[str] | None = None,
    total: str | float = "first",
    lower: float | None = None,
    upper: float | None = None,
    variance: str | None = None,
    weights: PathLike | None = None,
    density: PathLike | None = None,
    mask: PathLike | None = None,
    missing: float | str | None = None,
    gaps: str | None = None,
    over: str | Sequence[str] = (),
    time: str | None = None,
    dims: str | Sequence[str] = (),
    periodic: str | Sequence[str] = (),
    points: str | None = None,
    report: PathLike | None = None,
    scheduler: str | None = None,
    device: str | None = None,
) -> list[Drift]:
    """Copy a NetCDF, Zarr, HDF5, `.npz`, `.npy`, `.mat` or CSV file, with each slice of a field at its total.

    Args:
        path: the input, which is never changed. Several paths, or a pattern such as "run_*.nc", are one run.
        output: the copy, or for a run a folder of copies. It appears whole or not at all.
        var: the field or fields. It can be left out where the file has one.
        total: "first" for the total at the first time, a number, or the name of a variable of totals. Its
            unit is the field's times that of the weights.
        lower, upper: bounds that hold together with the total, in the field's unit.
        variance: a variable of the field's error variances. The correction goes where they are large.
        weights: cell sizes, as a variable or `FILE:VARIABLE`; a file of sizes, or of the mesh or grid; or
            "equal".
        density: a variable, `FILE` or `FILE:VARIABLE` that multiplies the cell sizes, such as a density for a
            velocity, or the share of land in each cell.
        mask: likewise, the cells that count: those where it is not 0, or with `~` in front those where it is.
            The others stay as they are. "none" leaves any mask in the file unused.
        missing: a number that marks missing values and that the file does not declare, or "none".
        gaps: what to do where values are missing at some times only: "skip" those slices, or take the cells
            as "empty".
        over: the axes to integrate. Each place on the others has its own total.
        time: the time axis.
        dims: a name for each of the field's axes, for a file that has none.
        periodic: the axes that wrap around.
        points: whether coordinates are "nodes" or the centres of "cells".
        report: where to write an HTML page of the drift, with maps of the weights and of the correction.
        scheduler: the address of a Dask scheduler, whose workers then share the blocks of the field.
        device: where blocks are corrected. By default a GPU where there is one.

    Returns:
        For each field, the weights that were used and its totals before and after.

    Raises:
        InputError: If the file does not say how large its cells are, or cannot be used. The message names the
            option that would settle it.
    """
    if scheduler is None:  # a cluster's devices are its own
        choose_device(device)
    if gaps not in (None, *totals.GAPS):
        raise InputError(f"--gaps is 'skip' or 'empty', and not {gaps!r}.")
    sources, is_run = input_files(path)
    check_copy(output, sources, report, folder=is_run)
    options = GridOptions(dims, over, time, periodic, points, weights, density, mask)
    request = _Request(options, var, total, (lower, upper), variance, _marker(missing), scheduler, device)
    opened: Callable[[Path], AbstractContextManager[list[_Job]]] = partial(
        request.open, timed=len(sources) == 1
    )

    with ExitStack() as stack:
        if len(sources) == 1:  # a run's files are opened twice, since they may be too many to hold open
            opened = partial(_already_open, stack.enter_context(opened(sources[0])))
        measured = []
        for source in sources:
            with opened(source) as jobs:
                check_spares(output, report, options.opened)
                measured.append([job.survey() for job in jobs])
        by_field = [*zip(*measured, strict=True)]
        runs = [totals.joined(parts) for parts in by_field]
        aims = [totals.targets(run, gaps) for run in runs]
        plans = [
            totals.apart(aim[0], run, parts) for aim, run, parts in zip(aims, runs, by_field, strict=True)
        ]

        outcomes = []
        with replacing(output) as draft:
            if is_run:
                draft.mkdir()
            for source, parts in zip(sources, zip(*plans, strict=True), strict=True):
                with opened(source) as jobs:
                    copy = draft / source.name if is_run else draft
                    outcomes.append(_rewrite(source, draft.parent, copy, jobs, parts, mapped=bool(report)))
    drifts = [*map(_as_one, runs, aims, zip(*outcomes, strict=True))]
    if report:
        from pdeguard.report.drift_page import write_drift_page

        others = f" and {len(sources) - 1:,} more files" if len(sources) > 1 else ""
        write_drift_page(report, sources[0].name + others, drifts)
    return drifts


@dataclass(frozen=True)
class _Request:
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
    def open(self, source: Path, *, timed: bool) -> Iterator[list["_Job"]]:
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
                        as_array(find(contents, self.variance, stored)), grid, grid.dims, "--variance"
                    )
                jobs.append(_Job(self, stored, domain, total, spread))
            yield jobs


@dataclass(frozen=True)
class _Job:
    """One field of one open file."""

    request: _Request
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


def _rewrite(
    source: Path, scratch: Path, copy: Path, jobs: list[_Job], parts: Sequence[totals.Slices], *, mapped: bool
) -> list[Drift]:
    """Write the corrected copy of one file, and check it."""
    draft = scratch / f"{copy.name}.draft{source.suffix}"
    with rewriting(source, draft, [job.stored for job in jobs]) as arrays:
        for job, part, array in zip(jobs, parts, arrays, strict=True):
            job.correct(np.asarray(part.target), array)
    with open_file(draft) as written:
        drifts = [
            job.verify(written[job.stored.name], part, mapped=mapped)
            for job, part in zip(jobs, parts, strict=True)
        ]
    draft.replace(copy)
    return drifts


def _as_one(run: totals.Slices, aim: tuple[np.ndarray, str], drifts: Sequence[Drift]) -> Drift:
    """The drift of a field over all the files, with the maps of the one that drifted most."""
    (target, source), worst = aim, max(drifts, key=lambda drift: drift.drift_before)
    notes, after = [*dict.fromkeys(note for drift in drifts for note in drift.notes)], worst.after
    if len(drifts) > 1:
        tallies = [drift.after if drift.time else drift.after.stacked() for drift in drifts]
        after = Tally.joined(tallies, run.dims.index(run.time))
    if skipped := int((np.isnan(target) & ~np.isnan(run.tally.total)).sum()):
        notes.append(f"{skipped:,} slices have gaps of their own, and stay as they are")
    if run.tally.missing:
        notes.append(f"{run.tally.missing:,} values are missing or masked, and were left out of the totals")
    return replace(
        worst,
        dims=tuple(map(str, run.dims)),
        time=None if run.time is None else str(run.time),
        total=source,
        target=target,
        before=run.tally,
        after=after,
        notes=tuple(notes),
    )


def _already_open(jobs: list[_Job], _: Path) -> AbstractContextManager[list[_Job]]:
    return nullcontext(jobs)


def _marker(missing: float | str | None) -> float | None:
    try:
        return None if missing is None else math.nan if missing == "none" else float(missing)
    except ValueError:
        raise InputError(f"--missing is a number, such as -9999, or 'none', and not {missing!r}.") from None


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
    read_back = Stored(stored.name, encoded, attrs=stored.corrected_attrs).variable.to_numpy()
    return np.fmin.reduce(read_back, None), np.fmax.reduce(read_back, None)
