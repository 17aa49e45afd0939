"""What a value says of its cell: a sum over it, a mean over all or part of it, or a point (CF 7.3)."""

import re
from collections.abc import Hashable, Sequence

from pdeguard.io.gridded.names import HORIZONTAL, VERTICAL

from .coordinates import Grid, text
from .units import is_amount, length_power

_CLAUSE = re.compile(r"((?:\w+:\s*)+)(\w+)(?:\s+where\s+(\w+)(?:\s+over\s+(\w+)\b(?!:))?)?")


def method_along(grid: Grid, dim: Hashable) -> str | None:
    """The word of `cell_methods` for an axis, such as `mean`, `sum` or `point`."""
    role, positions = grid.roles[dim], grid.coordinate(dim)
    meant = {str(dim).lower(), role, "volume", None if role in VERTICAL else "area"}
    meant |= set() if positions is None else {text(positions, "standard_name"), str(positions.name).lower()}
    return next((method for names, method, _, _ in _clauses(grid) if meant & names), None)


def summed_axes(grid: Grid, space: Sequence[Hashable]) -> dict[Hashable, str]:
    """The axes over which each value is already a sum, each with what says so. Time does not count."""
    units, found = text(grid.field, "units"), {}
    surface = [dim for dim in space if grid.roles[dim] in HORIZONTAL]
    per_area = length_power(units) == -2 and (len(surface) == 2 or grid.on_globe)
    for dim in space:
        if (method := method_along(grid, dim)) == "sum":
            found[dim] = "cell_methods says that the values are sums over cells"
        elif method in (None, "point") and (is_amount(units) or (per_area and grid.roles[dim] in VERTICAL)):
            found[dim] = f"values in {units} are amounts in each {'cell' if is_amount(units) else 'layer'}"
    return found


def portion(grid: Grid) -> str | None:
    """The kind of surface, such as `land`, over whose area the values are means. None for whole cells."""
    for _, method, where, over in _clauses(grid):
        if method == "mean" and where:
            kind = over if over and over not in ("days", "years") else where
            return None if kind == "all_area_types" else kind
    return None


def _clauses(grid: Grid) -> list[tuple[set[str], str, str, str]]:
    methods = re.sub(r"\(.*?\)", "", text(grid.field, "cell_methods").lower())
    return [
        (set(re.findall(r"\w+", found[0])), found[1], found[2], found[3])
        for found in _CLAUSE.findall(methods)
    ]
