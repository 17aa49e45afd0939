"""Corrects the fields of a file, or of the files of a run, and writes a copy in the same layout.

Every file is measured first, so that all that can be refused is refused before a byte is written. Each is
then corrected into a draft, which is read back and checked, and the drafts take the output's place together.
"""

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import replace
from pathlib import Path

import numpy as np

from pdeguard.errors import InputError
from pdeguard.io.atomic import PathLike, replacing
from pdeguard.io.gridded.layouts import open_file, rewriting
from pdeguard.io.gridded.paths import check_copy, check_spares, input_files
from pdeguard.labelled.grid.options import GridOptions
from pdeguard.labelled.lazy.tally import Tally
from pdeguard.report.drift import Drift
from pdeguard.training.device import choose_device
from pdeguard.workflows import conserve_totals as totals
from pdeguard.workflows.conserve_job import FieldJob, Request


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
    request = Request(options, var, total, (lower, upper), variance, _marker(missing), scheduler, device)

    # The files of a run are opened twice, since they may be too many to hold open.
    with ExitStack() as stack:
        held = stack.enter_context(request.open(sources[0], timed=True)) if len(sources) == 1 else None

        def opened(source: Path) -> AbstractContextManager[list[FieldJob]]:
            return nullcontext(held) if held else request.open(source, timed=False)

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


def _rewrite(
    source: Path,
    scratch: Path,
    copy: Path,
    jobs: list[FieldJob],
    parts: Sequence[totals.Slices],
    *,
    mapped: bool,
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


def _marker(missing: float | str | None) -> float | None:
    try:
        return None if missing is None else math.nan if missing == "none" else float(missing)
    except ValueError:
        raise InputError(f"--missing is a number, such as -9999, or 'none', and not {missing!r}.") from None
