"""What an axis stands for, from its name and its coordinate's attributes."""

import re
from itertools import permutations
from typing import Literal

from pdeguard.io.gridded.variable import Variable, Variables, lookup

Role = Literal["lead", "time", "latitude", "longitude", "plane", "index", "vertical", "level", "batch"]

HORIZONTAL = ("latitude", "longitude", "plane", "index")
TEMPORAL = ("lead", "time")

_NAMES: dict[Role, str] = {
    "lead": "lead leadtime step predictiontimedelta forecastperiod forecasthour fhour",
    "time": "t time timestep timestamp timecounter validtime oceantime frame snapshot date datetime day "
    "month year hour",
    "latitude": "lat latitude rlat navlat gridlatitude",
    "longitude": "lon long longitude rlon navlon gridlongitude",
    "plane": "x y xc yc position pos space easting northing",
    "index": "i j cell node point face element row col column southnorth westeast",
    "vertical": "z zc depth height altitude",
    "level": "lev level plev layer pressurelevel isobaricinhpa hybrid bottomtop deptht",
    "batch": "member ensemble ens ensemblemember realization realisation number sample run case batch "
    "trajectory traj seed sim simulation channel component species variable",
}
_ROLES = {name: role for role, names in _NAMES.items() for name in names.split()}
_STANDARD_NAMES: dict[str, Role] = {
    "forecast_period": "lead",
    "time": "time",
    "latitude": "latitude",
    "grid_latitude": "latitude",
    "longitude": "longitude",
    "grid_longitude": "longitude",
    "realization": "batch",
}
_IMAGES = (("h", "w"), ("height", "width"))  # only together are these the two axes of a plane
_AXES: dict[str, Role] = {"T": "time", "X": "plane", "Y": "plane", "Z": "level"}
_DECORATION = re.compile(
    r"\s*[(\[].*|^grid_|[-_ ](coord\w*|grid|index|idx|id|values?|cent\w+|edges?|s|m|km)$"
)


def role_of_name(name: str) -> Role | None:
    """The role that a name suggests, with or without a unit or plural: `Time (s)`, `x_grid`, `nCells`."""
    word = re.sub(r"[^a-z]+(?=[a-z])", "", _DECORATION.sub("", name.strip().lower()))
    if (numbered := _ROLES.get(word.rstrip("0123456789_"))) in ("plane", "batch"):  # x1, but not z500
        return numbered
    spellings = (word, word.removesuffix("s"), word.removeprefix("n").removesuffix("s"))
    return next((_ROLES[spelling] for spelling in spellings if spelling in _ROLES), None)


def role_of(variable: Variable) -> Role | None:
    """The role of a coordinate variable. CF attributes outrank its name."""
    units = variable.text("units").lower()
    if re.fullmatch(r"degrees?_?n(orth)?", units):
        return "latitude"
    if re.fullmatch(r"degrees?_?e(ast)?", units):
        return "longitude"
    return (
        _STANDARD_NAMES.get(variable.text("standard_name"))
        or role_of_name(variable.short_name)
        or ("time" if " since " in units else _AXES.get(variable.text("axis").upper()))
    )


def coordinate(variables: Variables, field: Variable, dim: str) -> Variable | None:
    """The positions along one axis of a field. There may be one more of them than there are values."""
    size = field.sizes[dim]
    on_axis = [other for other in auxiliaries(variables, field) if other.dims == (dim,)]
    on_axis = [other for other in on_axis if role_of(other) != "index"]
    if len(on_axis) == 1 and (
        role_of(on_axis[0]) in ("latitude", "longitude") or role_of_name(dim) == "index"
    ):
        return on_axis[0]  # lat(y) says more than y, and x(node) more than the nodes' numbers
    named = lookup(variables, dim, field)
    if named and named.shape in ((size,), (size + 1,)):
        return named
    return on_axis[0] if len(on_axis) == 1 else None


def auxiliaries(variables: Variables, field: Variable) -> list[Variable]:
    """Coordinates on a field's axes that are not named after one, such as lat(y, x) or time(record)."""
    stated = [lookup(variables, name, field) for name in field.text("coordinates").split()]
    beside = [other for other in variables.values() if other.dims and set(other.dims) <= set(field.axes)]
    found = {
        other.name: other
        for other in beside
        if other.name != field.name
        and (len(other.shape) < max(len(field.shape), 2) or role_of(other) != "plane" or other in stated)
        and other.short_name not in field.axes
        and role_of(other) in (*HORIZONTAL, "time")
        and lookup(variables, other.short_name, field) is other
    }
    first = [other.name for other in stated if other and other.name in found]
    return [found[name] for name in dict.fromkeys([*first, *found])]


def roles(variables: Variables, field: Variable) -> dict[str, Role | None]:
    """The role of each axis of a field."""
    found: dict[str, Role | None] = {}
    for dim in field.axes:
        positions = coordinate(variables, field, dim)
        by_name, by_coordinate = role_of_name(dim), role_of(positions) if positions else None
        found[dim] = by_name if by_name in ("lead", "batch") else by_coordinate or by_name
    for image in _IMAGES:
        if len(sides := [dim for dim in field.axes if dim.lower() in image]) == 2:
            found |= dict.fromkeys(sides, "plane")
    if pair := mesh(variables, field):
        found |= {dim: "plane" for dim in pair[0].axes if found[dim] in (None, *HORIZONTAL)}
    return found


def mesh(variables: Variables, field: Variable) -> tuple[Variable, Variable] | None:
    """Latitude and longitude, or else x and y, given for every cell of a curvilinear or unstructured grid."""
    if {"latitude", "longitude"} <= set(map(role_of_name, field.axes)):  # a rotated grid is still regular
        return None
    others = auxiliaries(variables, field)
    pairs = [(first, second) for first, second in permutations(others, 2) if first.dims == second.dims]
    for wanted in (("latitude", "longitude"), ("plane", "plane")):
        for first, second in pairs:
            if (role_of(first), role_of(second)) == wanted:
                return first, second
    return None
