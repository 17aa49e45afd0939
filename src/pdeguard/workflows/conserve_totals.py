"""The total that each slice of a stored field must have, in one file or across the files of a run."""

import math
from collections.abc import Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
import xarray as xr

from pdeguard.errors import InputError
from pdeguard.io.gridded.blockwise import read_whole
from pdeguard.io.gridded.dataset import find
from pdeguard.io.gridded.names import VERTICAL
from pdeguard.io.gridded.stored import Contents, Stored
from pdeguard.labelled.grid.axes import laid_on, listed
from pdeguard.labelled.grid.coordinates import Grid, is_numeric, role_of, text, title
from pdeguard.labelled.grid.domain import Domain
from pdeguard.labelled.grid.options import as_data_array
from pdeguard.labelled.lazy.tally import Tally

Total = xr.DataArray | float | None  # None stands for the total at the first time

GAPS = ("skip", "empty")

_SECOND = np.timedelta64(1, "s")


@dataclass(frozen=True)
class Slices:
    """The slices of a field, as they were measured.

    Attributes:
        name: the field, as a message shows it.
        dims: the axes of the tally.
        time: the one of them that is time, if any is.
        times: a number for each time that puts them in order. In a file with no such axis, that of the file.
        cells: the shape of a slice.
        target: the totals that the user gave, if any, and `source` says how.
    """

    name: str
    dims: tuple[Hashable, ...]
    time: Hashable | None
    times: np.ndarray | None
    cells: tuple[int, ...]
    tally: Tally
    target: np.ndarray | None
    source: str


def parse_total(total: str | float, contents: Contents, field: Stored) -> Total:
    """What `--total` means for a field of this file."""
    if isinstance(total, str) and total.strip().lower() == "first":
        return None
    try:
        number = float(total)
    except ValueError:
        try:
            return as_data_array(find(contents, str(total), field))
        except InputError as error:
            raise InputError(f"--total must be 'first', a number or a variable. {error}") from None
    if not math.isfinite(number):
        raise InputError(f"--total must be finite, but is {total}.")
    return number


def given_totals(total: Total, domain: Domain) -> tuple[np.ndarray | None, str]:
    """The user's total for each slice, if there is one, and in words where it came from."""
    if total is None:
        return None, ""
    grid, source = domain.grid, f"`{title(total)}`" if isinstance(total, xr.DataArray) else f"{total:.12g}"
    values = _per_slice(total, domain) if isinstance(total, xr.DataArray) else xr.Variable((), total)
    for dim in () if domain.stated else grid.dims_of(*VERTICAL):
        if dim in domain.batch and grid.field.sizes[dim] > 1 and dim not in values.dims:
            space = ",".join(map(str, domain.space))
            raise InputError(
                f"Is the total for each `{dim}` of {grid}, or for all of them together? "
                f"Say --over {space} for each, or --over {dim},{space} for all."
            )
    target = values.set_dims({dim: grid.field.sizes[dim] for dim in domain.batch}).values
    return target.astype(np.float64), source


def times_of(grid: Grid, time: Hashable | None) -> np.ndarray | None:
    """Numbers that put the times in order, also among files. Months, days and hours may wrap around."""
    scalars = (
        name for name, one in grid.dataset.variables.items() if one.size == 1 and role_of(name, one) == "time"
    )
    times = grid.get(*scalars) if time is None else grid.coordinate(time)
    if times is None or not (is_numeric(times) or times.dtype.kind in "Mm"):
        return None
    values = read_whole(times) if is_numeric(times) else (times.values - times.dtype.type(0, "s")) / _SECOND
    values = values.ravel()[: grid.field.sizes.get(time, 1)].astype(np.float64)
    cyclic = str(time).lower().removesuffix("s") in ("month", "day", "hour") and (np.diff(values) > 0).any()
    if np.isnan(values).any() or (cyclic and (np.diff(values) < 0).any()):
        return None
    with suppress(ImportError, ValueError, OverflowError):  # each file may count from its own date
        if " since " in (units := text(times, "units")):
            import cftime

            calendar = text(times, "calendar") or "standard"
            ends = cftime.date2num(
                cftime.num2date([0, 1], units, calendar), "seconds since 2000-01-01", calendar
            )
            values = ends[0] + values * (ends[1] - ends[0])
    return values


def joined(parts: Sequence[Slices]) -> Slices:
    """The slices of several files as one run, along their time axis or else along a new first one."""
    first = parts[0]
    if len(parts) == 1:
        return first
    if first.time is None:
        parts = [_with_time_axis(part) for part in parts]
        first = parts[0]
    axis = first.dims.index(first.time)
    if len({(part.dims, part.cells, tuple(np.delete(part.tally.total.shape, axis))) for part in parts}) > 1:
        raise InputError(
            f"{first.name} has other axes in some files than in others. Give the files of one run."
        )
    times = [part.times for part in parts if part.times is not None]
    starts = sorted(one.min() for one in times)
    if len(times) == len(parts) and starts[0] == starts[1]:
        raise InputError(
            f"Two of the files start {first.name} at the same time, so they are not the parts of one run. "
            "Correct each of them on its own."
        )
    targets = [part.target for part in parts if part.target is not None]
    return replace(
        first,
        times=np.concatenate(times) if len(times) == len(parts) else None,
        tally=Tally.joined([part.tally for part in parts], axis),
        target=np.concatenate(targets, axis) if targets else None,
    )


def apart(target: np.ndarray, whole: Slices, parts: Sequence[Slices]) -> list[Slices]:
    """The files of a run, each with its share of the run's targets."""
    if len(parts) == 1:
        return [replace(whole, target=target)]
    axis = whole.dims.index(whole.time)
    ends = np.cumsum([1 if part.time is None else part.tally.total.shape[axis] for part in parts])
    pieces = np.split(target, ends[:-1], axis)
    return [
        replace(part, target=piece.reshape(part.tally.total.shape))
        for piece, part in zip(pieces, parts, strict=True)
    ]


def targets(slices: Slices, gaps: str | None) -> tuple[np.ndarray, str]:
    """The target of each slice, and in words where it came from. It is NaN for one that is skipped."""
    tally, target, source = slices.tally, slices.target, slices.source
    if np.isnan(tally.total).all():
        raise InputError(f"Every value of {slices.name} is missing. Choose another variable with --var.")
    skipped = np.zeros(tally.total.shape, bool) if gaps == "empty" else _has_own_gaps(slices)
    if skipped.any() and gaps is None:
        place = ", ".join(f"{dim} {k}" for dim, k in zip(slices.dims, np.argwhere(skipped)[0], strict=True))
        raise InputError(
            f"In {skipped.sum():,} slices, first at {place}, {slices.name} lacks values that it has at "
            "other times. Correcting those would spread the gaps over good values. Say --gaps skip to "
            "leave them as they are, or --gaps empty if a missing cell holds nothing, as at the edge of ice."
        )
    if target is None:
        first = 0 if slices.times is None else int(slices.times.argmin())
        target = np.take(np.where(skipped, np.nan, tally.total), [first], slices.dims.index(slices.time))
        source = f"that at the first {slices.time}"
        source += (
            f", {np.nanmin(target):.12g}"
            if np.fmin.reduce(target, None) == np.fmax.reduce(target, None)
            else ""
        )
    if (lacking := ~np.isfinite(target) & ~np.isnan(tally.total) & ~skipped).any():
        raise InputError(
            f"The total ({source}) is missing for {lacking.sum():,} slices of {slices.name} that have "
            "values. Give --total a number, or a variable with no gaps."
        )
    return np.where(skipped, np.nan, target), source


def _has_own_gaps(slices: Slices) -> np.ndarray:
    """The slices whose gaps are not those of the fullest one along time. Empty ones do not count."""
    tally = slices.tally
    if slices.time is None:
        return np.zeros(tally.total.shape, bool)
    axis, filled = slices.dims.index(slices.time), ~np.isnan(tally.total)
    fullest = np.where(filled, tally.gaps, np.inf).argmin(axis, keepdims=True)
    gaps, pattern = (np.take_along_axis(one, fullest, axis) for one in (tally.gaps, tally.pattern))
    return filled & ((tally.gaps != gaps) | ~np.isclose(tally.pattern, pattern, rtol=1e-12, atol=0))


def _with_time_axis(part: Slices) -> Slices:
    target = None if part.target is None else part.target[None]
    return replace(part, dims=("file", *part.dims), time="file", tally=part.tally.stacked(), target=target)


def _per_slice(total: xr.DataArray, domain: Domain) -> xr.Variable:
    """Stored totals on the field's other axes. A table repeats each one along the rows of its slice."""
    if not is_numeric(total):
        raise InputError(f"--total `{title(total)}` must hold numbers.")
    if repeats := tuple(axis for axis, dim in enumerate(total.dims) if dim in domain.space):
        values = read_whole(total)
        lowest, highest = np.fmin.reduce(values, repeats), np.fmax.reduce(values, repeats)
        if (lowest < highest).any():
            raise InputError(
                f"--total `{title(total)}` varies along {listed(domain.space)}, which the total is taken "
                "over. Name a variable with one value for each slice."
            )
        total = xr.DataArray(
            lowest, dims=[dim for dim in total.dims if dim not in domain.space], name=title(total)
        )
    return laid_on(total, domain.grid, domain.batch, "--total")
