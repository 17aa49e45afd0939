"""The total that each slice of a stored field must have."""

import math

import numpy as np

from pdeguard.errors import InputError
from pdeguard.io.arrays import check_size
from pdeguard.io.gridded.axes import laid_on
from pdeguard.io.gridded.domain import Domain
from pdeguard.io.gridded.roles import coordinate, roles
from pdeguard.io.gridded.variable import Variable, Variables, find
from pdeguard.report.drift import Tally

Total = Variable | float | None  # None stands for the total at the first time


def parse_total(total: str | float, variables: Variables, field: Variable) -> Total:
    """What `--total` means for a field of this file."""
    if isinstance(total, str) and total.strip().lower() == "first":
        return None
    try:
        number = float(total)
    except ValueError:
        try:
            return find(variables, str(total), field)
        except InputError as error:
            raise InputError(f"--total must be 'first', a number or a variable. {error}") from None
    if not math.isfinite(number):
        raise InputError(f"--total must be finite, but is {total}.")
    return number


def targets(total: Total, variables: Variables, domain: Domain, before: Tally) -> tuple[np.ndarray, str]:
    """The target of each slice, and in words where it came from."""
    field, batch = domain.field, domain.batch
    if isinstance(total, Variable):
        total = _per_slice(total, domain)
        target, source = total.read_along(batch, (slice(None),) * len(batch)), f"`{total.name}`"
    elif total is None:
        assert domain.time is not None
        first = _first_time(variables, domain.field, domain.time)
        target = np.take(before.total, [first], batch.index(domain.time))
        source = f"that at the first {domain.time}"
    else:
        target, source = np.array(total), f"{total:.12g}"
    target = np.broadcast_to(target.astype(np.float64), before.total.shape)
    if (lacking := ~np.isfinite(target) & ~np.isnan(before.total)).any():
        raise InputError(
            f"The total ({source}) is missing for {lacking.sum():,} slices of `{field.name}` that have "
            "values. Give --total a number, or a variable with no gaps."
        )
    if total is None and np.nanmin(target) == np.nanmax(target):
        source += f", {np.nanmin(target):.12g}"
    return target, source


def check_levels(total: Total, variables: Variables, domain: Domain) -> None:
    """Refuse a total that could be meant for each level or for all levels together."""
    field, role = domain.field, roles(variables, domain.field)
    given = _per_slice(total, domain).axes if isinstance(total, Variable) else ()
    for dim in domain.batch:
        if (
            total is not None
            and role[dim] in ("level", "vertical")
            and field.sizes[dim] > 1
            and dim not in given
        ):
            space = ",".join(domain.space)
            raise InputError(
                f"Is the total for each `{dim}` of `{field.name}`, or for all of them together? "
                f"Say --over {space} for each, or --over {dim},{space} for all."
            )


def _per_slice(total: Variable, domain: Domain) -> Variable:
    """Stored totals on the field's other axes. A table repeats each one along the rows of its slice."""
    if repeats := tuple(axis for axis, dim in enumerate(total.axes) if dim in domain.space):
        check_size(f"`{total.name}`", 8 * math.prod(total.shape))
        values = total.read()
        lowest, highest = np.fmin.reduce(values, repeats), np.fmax.reduce(values, repeats)
        if (lowest < highest).any():
            raise InputError(
                f"--total `{total.name}` varies along {', '.join(domain.space)}, which the total is taken "
                "over. Name a variable with one value for each slice."
            )
        dims = tuple(dim for dim in total.axes if dim not in domain.space)
        total = Variable(total.name, np.asarray(lowest), dims)
    return laid_on(total, domain.field, domain.batch, "--total")


def _first_time(variables: Variables, field: Variable, time: str) -> int:
    """The index of the earliest time. Months, days and hours may wrap around, as in 11, 12, 1."""
    times = coordinate(variables, field, time)
    if times is None or not (times.numeric or times.data.dtype.kind in "Mm"):
        return 0
    values = (times.read() if times.numeric else times.data[...])[: field.sizes[time]]
    cyclic = time.lower().removesuffix("s") in ("month", "day", "hour") and (values[1:] > values[:-1]).any()
    return 0 if cyclic or np.isnan(values).any() else int(values.argmin())
