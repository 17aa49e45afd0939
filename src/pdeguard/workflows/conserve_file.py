"""Corrects the fields of a file, and writes a copy of it in the same layout."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from pdeguard.conservation import Bounds
from pdeguard.errors import InputError
from pdeguard.io.atomic import PathLike
from pdeguard.io.gridded.axes import laid_on
from pdeguard.io.gridded.domain import EQUAL, Domain, Hints, choose_field, find_domain, names
from pdeguard.io.gridded.layouts import open_variables, rewriting
from pdeguard.io.gridded.layouts.output import check_apart, check_like, replacing_any
from pdeguard.io.gridded.roles import coordinate
from pdeguard.io.gridded.variable import Variable, Variables, find, lookup
from pdeguard.io.gridded.weights import stated_measure
from pdeguard.report.drift import Drift, Tally
from pdeguard.training.device import choose_device
from pdeguard.workflows.slices import Stored, correct, measure
from pdeguard.workflows.totals import Total, check_levels, parse_total, targets

_ROUNDING = 1e-5  # of Σ|wᵢuᵢ|: more drift than this is not the rounding of float32


@dataclass(frozen=True)
class _Job:
    domain: Domain
    before: Tally
    target: np.ndarray
    total: str
    bounds: Bounds | None
    variance: Variable | None


def conserve_file(
    path: PathLike,
    output: PathLike,
    *,
    var: str | Sequence[str] | None = None,
    total: str | float = "first",
    lower: float | None = None,
    upper: float | None = None,
    variance: str | None = None,
    weights: PathLike | None = None,
    over: str | Sequence[str] = (),
    time: str | None = None,
    dims: str | Sequence[str] = (),
    periodic: str | Sequence[str] = (),
    points: str | None = None,
    report: PathLike | None = None,
    scheduler: str | None = None,
    device: str | None = None,
) -> list[Drift]:
    """Copy a NetCDF, Zarr, HDF5, `.npz`, `.npy` or CSV file, with each slice of a field at its total.

    Args:
        path: the input, which is never changed.
        output: the copy. It appears whole or not at all.
        var: the field or fields. It can be left out where the file has one.
        total: "first" for the total at the first time, a number, or the name of a variable of totals.
        lower, upper: bounds that hold together with the total.
        variance: a variable of the field's error variances. The correction goes where they are large.
        weights: cell sizes, as a variable, another file, `FILE:VARIABLE`, or "equal".
        over: the axes to integrate. Each place on the others has its own total.
        time: the time axis.
        dims: a name for each of the field's axes, for a file that has none.
        periodic: the axes that wrap around.
        points: whether coordinates are "nodes" or the centres of "cells".
        report: where to write an HTML page of the drift.
        scheduler: the address of a Dask scheduler, whose workers then share the blocks of the field.
        device: where blocks are corrected. By default a GPU where there is one.

    Returns:
        For each field, the weights that were used and its totals before and after.
    """
    if scheduler is None:  # a cluster's devices are its own
        choose_device(device)
    with ExitStack() as inputs:
        variables = inputs.enter_context(open_variables(path))
        other_file, weights_name = _split_weights(weights, variables)
        _check_paths([path, *([other_file] if other_file else [])], output, report)
        others = inputs.enter_context(open_variables(other_file)) if other_file else variables

        fields = _choose(variables, var, [total, variance, weights_name])
        jobs = []
        for field in fields:
            sizes = _weights(variables, others, field, weights_name) if weights else None
            hints = Hints(names(dims), names(over), time, sizes, names(periodic), points)
            own = parse_total(total, variables, field)
            jobs.append(_prepare(variables, field, hints, own, (lower, upper), variance, scheduler))

        with replacing_any(output) as folder_or_file:
            draft = folder_or_file.with_name("draft" + Path(path).suffix)
            with rewriting(path, draft, fields) as arrays:
                for job, array in zip(jobs, arrays, strict=True):
                    _correct(job, array, scheduler, device)
            with open_variables(draft) as written:
                drifts = [_verify(job, written[job.domain.field.name], scheduler) for job in jobs]
            draft.replace(folder_or_file)
    if report:
        from pdeguard.report.drift_page import write_drift_page

        write_drift_page(report, Path(path).name, drifts)
    return drifts


def _check_paths(inputs: list[PathLike], output: PathLike, report: PathLike | None) -> None:
    check_apart(output, *inputs)
    check_like(output, inputs[0])
    if report:
        check_apart(report, output, *inputs)
        if Path(report).is_dir():
            raise InputError(f"{report} is a folder. Give the report a file name, such as drift.html.")


def _choose(
    variables: Variables, var: str | Sequence[str] | None, spoken_for: list[object]
) -> list[Variable]:
    others = [found for name in spoken_for if isinstance(name, str) and (found := lookup(variables, name))]
    wanted: Sequence[str | None] = [var] if isinstance(var, str) else var or [None]
    fields = [choose_field(variables, name, others) for name in wanted]
    return list({field.name: field for field in fields}.values())


def _split_weights(weights: PathLike | None, variables: Variables) -> tuple[Path | None, str | None]:
    """The file and the variable that `--weights` names."""
    if weights is None or lookup(variables, str(weights)):
        return None, None if weights is None else str(weights)
    if Path(weights).exists():
        return Path(weights), None
    file, _, name = str(weights).rpartition(":")
    return (Path(file), name) if file else (None, name)


def _weights(variables: Variables, others: Variables, field: Variable, name: str | None) -> Variable:
    if others is variables:
        equal = name == "equal" and not lookup(variables, name)
        return EQUAL.sizes if equal else find(variables, str(name), field)
    usual = None if name else stated_measure(others, replace(field, dims=None))
    sizes = usual or choose_field(others, name)
    for dim in set(sizes.axes) & set(field.axes):
        here, there = coordinate(variables, field, dim), coordinate(others, sizes, dim)
        if not (here and there and here.shape == there.shape and here.numeric and there.numeric):
            continue
        if not np.allclose(here.read(), there.read(), rtol=0, atol=1e-4 * np.ptp(here.read()) + 1e-6):
            raise InputError(f"The weights lie on other values of `{dim}` than the field. Use one grid.")
    return sizes


def _prepare(
    variables: Variables,
    field: Variable,
    hints: Hints,
    total: Total,
    limits: tuple[float | None, float | None],
    variance: str | None,
    scheduler: str | None,
) -> _Job:
    """Everything that can be checked before a byte is written."""
    stored = total if isinstance(total, Variable) else None
    domain = find_domain(variables, field, hints, stored, timed=total is None)
    if not (hints.over or hints.weights or stated_measure(variables, field)):
        check_levels(total, variables, domain)
    spread = find(variables, variance, field) if variance else None
    spread = spread and laid_on(spread, domain.field, domain.field.axes, "--variance")
    # A value outside the file's valid range would read as missing, and so break the total.
    ends = zip((max, min), limits, field.valid_range, strict=True)
    lower, upper = (tighter((x for x in pair if x is not None), default=None) for tighter, *pair in ends)
    bounds = None if lower is None and upper is None else Bounds(lower=lower, upper=upper)
    before = measure(domain, "Measuring", scheduler)
    return _Job(domain, before, *targets(total, variables, domain, before), bounds, spread)


def _correct(job: _Job, array: object, scheduler: str | None, device: str | None) -> None:
    field = job.domain.field
    try:
        correct(
            Stored(job.domain, job.variance),
            job.target,
            job.bounds,
            array,
            scheduler=scheduler,
            device=device,
        )
    except InputError as error:
        limited = field.valid_range != (None, None)
        cause = " Its valid range in the file acts as bounds." if limited else ""
        raise InputError(f"Cannot correct `{field.name}`. {error}{cause}") from None


def _verify(job: _Job, written: Variable, scheduler: str | None) -> Drift:
    """The drift of the output, as it reads back."""
    domain, field = job.domain, job.domain.field
    after = measure(replace(domain, field=replace(written, dims=field.dims)), "Checking", scheduler)
    notes = []
    if after.missing:
        notes.append(f"{after.missing:,} missing values were left out of the totals, and stay missing")
    if field.valid_range != (None, None):
        notes.append("values were kept within the file's valid range; any outside it count as missing")
    if not field.keeps_encoding:
        notes.append(
            f"stored as {field.float_dtype}, since {field.data.dtype} would round the correction away"
        )
    drift = Drift(
        *(field.name, domain.space, domain.batch, domain.time, domain.weights.source),
        *(job.total, job.target, job.before, after, tuple(notes)),
    )
    if drift.drift_after > _ROUNDING:
        raise InputError(
            f"The file's encoding of `{field.name}` loses the correction: it reads back with a drift of "
            f"{drift.drift_after:.1e}. Save the input without lossy compression."
        )
    return drift
