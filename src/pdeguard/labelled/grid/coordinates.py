"""What each variable and axis of a dataset stands for. CF attributes outrank names."""

import re
from collections.abc import Hashable, Iterator
from functools import cached_property
from itertools import permutations
from typing import Any

import numpy as np
import xarray as xr
from cf_xarray.criteria import coordinate_criteria

from pdeguard.io.gridded.blockwise import read_whole
from pdeguard.io.gridded.names import HORIZONTAL, TEMPORAL, VERTICAL, Role, is_made_up, role_of_name

from .units import LENGTHS, PRESSURES

Pair = tuple[xr.DataArray, xr.DataArray]

_STANDARD_NAMES: dict[str, Role] = {
    "forecast_period": "lead",
    "forecast_reference_time": "time",
    "grid_latitude": "latitude",
    "grid_longitude": "longitude",
    "realization": "batch",
}
_KINDS: dict[str, Role] = {  # cf-xarray's kinds of coordinate, in the order in which they are tried
    "latitude": "latitude",
    "longitude": "longitude",
    "T": "time",
    "X": "plane",
    "Y": "plane",
    "vertical": "vertical",
    "Z": "level",
}
_CRITERIA = {
    kind: {(key, value) for key, values in coordinate_criteria[kind].items() for value in values}
    for kind in _KINDS
}
_LEVELS = re.compile("p$|pres|isobaric|p?lev|sigma")  # as names of variables, these may be fields
_IMAGES = (("h", "w"), ("height", "width"))  # only together are these the two axes of a plane


def text(array: Any, attribute: str) -> str:
    """An attribute as text, which is empty if there is none. xarray moves some of them to the encoding."""
    value = array.attrs.get(attribute, getattr(array, "encoding", {}).get(attribute))
    return (
        ""
        if value is None
        else (value.decode(errors="replace") if isinstance(value, bytes) else str(value)).strip()
    )


def title(array: xr.DataArray) -> str:
    """What to call a variable in a message: its path in the file."""
    return str(array.encoding.get("path", array.name))


def terms(array: Any, attribute: str) -> dict[str, str]:
    """An attribute of the form `key: name key: name`, such as `cell_measures`."""
    return {key.lower(): name for key, name in re.findall(r"(\w+)\s*:\s*(\S+)", text(array, attribute))}


def is_numeric(array: Any) -> bool:
    return getattr(array.dtype, "kind", "O") in "biuf"


def role_of(name: Hashable, variable: Any) -> Role | None:
    """The role of a coordinate variable."""
    named, units = role_of_name(str(name).rpartition("/")[2]), text(variable, "units").lower()
    if compass := re.fullmatch(r"deg(?:ree)?s?[_ ]?(?:(n|north|latitude)|e|east|longitude)", units):
        return "latitude" if compass[1] else "longitude"
    if stated := _STANDARD_NAMES.get(text(variable, "standard_name")):
        return stated
    if "compress" in variable.attrs:
        return "index"
    said = {(key, text(variable, key)) for key in variable.attrs if key != "long_name"}
    stated = next((role for kind, role in _KINDS.items() if said & _CRITERIA[kind]), None)
    if " since " in units or variable.dtype.kind in "Mm" or stated == "time":
        return named if named in ("lead", "batch") else "time"
    if units in PRESSURES or text(variable, "formula_terms"):
        return "level"
    if stated in VERTICAL:  # levels in a box are integrated if they are heights
        height = text(variable, "standard_name") in coordinate_criteria["vertical"]["standard_name"]
        return named if named in VERTICAL else "vertical" if height else "level"
    if named in ("latitude", "longitude") and stated not in ("latitude", "longitude"):
        if units in LENGTHS or "projection" in text(variable, "standard_name"):
            return "plane" if len(variable.shape) == 1 else None
        return named
    if stated == "plane" and units.startswith("deg") and text(variable, "axis") in ("X", "Y"):
        return "latitude" if text(variable, "axis") == "Y" else "longitude"
    return named if stated == "plane" and named == "index" else stated or named


class Grid:
    """A field, seen together with the other variables of its dataset."""

    def __init__(self, dataset: xr.Dataset, name: Hashable) -> None:
        self.dataset, self.name = dataset, name
        self.field: xr.DataArray = self.array(name)
        self.dims: tuple[Any, ...] = self.field.dims

    def __str__(self) -> str:
        return f"`{title(self.field)}`"

    def array(self, name: Hashable) -> xr.DataArray:
        """A variable with its name, and without coordinates, so that arithmetic aligns nothing."""
        variable = self.dataset.variables[name]
        array = xr.DataArray(variable, name=name)
        array.encoding = variable.encoding
        return array

    def get(self, *names: Hashable) -> xr.DataArray | None:
        """The first of these variables that is there, in any letter case. It is never the field."""
        for name in names:
            key = name if name in self.dataset.variables else self._by_lower_case.get(str(name).lower())
            if key is not None and key != self.name:
                return self.array(key)
        return None

    def having(self, attribute: str, *values: str) -> Iterator[xr.DataArray]:
        """The other variables that have an attribute, with one of these values if any are given."""
        for name, variable in self.dataset.variables.items():
            if name != self.name and (found := text(variable, attribute)) and (not values or found in values):
                yield self.array(name)

    def covers(self, array: xr.DataArray) -> bool:
        """Whether a variable holds numbers on some of the field's axes, and on no other."""
        return is_numeric(array) and bool(array.dims) and set(array.dims) <= set(self.dims)

    def coordinate(self, dim: Hashable) -> xr.DataArray | None:
        """The positions along one axis of the field. There may be one more of them than there are values."""
        size, named = self.field.sizes[dim], self.get(dim)
        on_axis = [
            (other, role) for other, role in self.auxiliaries if other.dims == (dim,) and role != "index"
        ]
        if named is not None and named.shape not in ((size,), (size + 1,)):
            named = None
        if len(on_axis) == 1 and (named is None or not text(named, "compress")):
            other, role = on_axis[0]  # lat(y) says more than y, and x(node) more than the nodes' numbers
            if named is None or role in ("latitude", "longitude") or role_of_name(str(dim)) == "index":
                return other
        return named

    def bounds(self, positions: xr.DataArray) -> np.ndarray | None:
        """The bounds or corners of a coordinate's cells, along a last axis."""
        stored = self.bounds_of(positions)
        if stored is None:
            return None
        values = read_whole(stored).astype(np.float64)
        if set(positions.dims) < set(stored.dims):
            values = np.moveaxis(values, stored.get_axis_num(positions.dims), range(values.ndim - 1))
        return values if values.shape[:-1] == positions.shape else None

    def bounds_of(self, positions: xr.DataArray) -> xr.DataArray | None:
        """The variable that holds them."""
        name = str(positions.name)
        usual = ("{}_bnds", "{}_bounds", "{}_vertices", "bounds_{}", "vertices_{}")
        stored = self.get(text(positions, "bounds"), *(form.format(name) for form in usual))
        return (
            stored
            if stored is not None and is_numeric(stored) and stored.ndim == positions.ndim + 1
            else None
        )

    def first(self, dims: tuple[Hashable, ...]) -> xr.Variable:
        """The field along `dims`, at the start of its other axes."""
        return self.field.variable[{dim: 0 for dim in self.dims if dim not in dims}]

    @cached_property
    def auxiliaries(self) -> list[tuple[xr.DataArray, Role]]:
        """Coordinates that are not named after an axis, such as lat(y, x), and their roles.

        Those that the field's `coordinates` lists come first.
        """
        listed = [
            other.name
            for name in text(self.field, "coordinates").split()
            if (other := self.get(name)) is not None
        ]
        found = []
        for name in dict.fromkeys([*listed, *self.dataset.variables]):
            variable = self.dataset.variables[name]
            if (
                name == self.name
                or name in self.dims
                or not variable.dims
                or set(variable.dims) - set(self.dims)
            ):
                continue
            role = role_of(name, variable)
            another_field = (
                role in ("plane", "time") and variable.ndim >= max(len(self.dims), 2) and name not in listed
            )
            if role in (*HORIZONTAL, "time") and role and not another_field:
                found.append((self.array(name), role))
        return found

    @cached_property
    def centres(self) -> Pair | None:
        """Latitude and longitude, or else x and y, given for every cell of a curved or unstructured grid."""
        for wanted in (("latitude", "longitude"), ("plane", "plane")):
            for (first, one), (second, other) in permutations(self.auxiliaries, 2):
                if (one, other) == wanted and set(first.dims) == set(second.dims):
                    return first, second.transpose(*first.dims)
        return None

    @cached_property
    def mapping(self) -> xr.DataArray | None:
        """The variable that describes the map projection (CF 5.6), in the short or the long form."""
        return self.get(*re.findall(r"[^\s:]+", text(self.field, "grid_mapping"))[:1])

    @cached_property
    def roles(self) -> dict[Any, Role | None]:
        """The role of each axis of the field."""
        found: dict[Any, Role | None] = {}
        for dim in self.dims:
            positions, named = self.coordinate(dim), role_of_name(str(dim))
            stated = None if positions is None else role_of(positions.name, positions)
            found[dim] = (
                named if named in ("lead", "batch") and stated in (None, *TEMPORAL) else stated or named
            )
        for image in _IMAGES:
            if len(sides := [dim for dim in self.dims if str(dim).lower() in image]) == 2:
                found |= dict.fromkeys(sides, "plane")
        angular = self.mapping is not None and "latitude_longitude" in text(self.mapping, "grid_mapping_name")
        if angular and self.centres is None and found.get("x") == found.get("y") == "plane":
            found |= {"x": "longitude", "y": "latitude"}
        for dim in self.centres[0].dims if self.centres else ():
            found[dim] = found[dim] or "plane"
        found |= {dim: "level" for dim in self.dims if found[dim] is None and _LEVELS.match(str(dim).lower())}
        return found

    @property
    def on_globe(self) -> bool:
        first = self.centres[0] if self.centres else None
        return "latitude" in (*self.roles.values(), None if first is None else role_of(first.name, first))

    def dims_of(self, *roles: str | None) -> tuple[Any, ...]:
        """The field's axes that have one of these roles."""
        return tuple(dim for dim in self.dims if self.roles[dim] in roles)

    @cached_property
    def _by_lower_case(self) -> dict[str, Hashable]:
        return {str(name).lower(): name for name in reversed([*self.dataset.variables])}


def is_unnamed(array: Any) -> bool:
    """Whether the axes have no names, or only ones that a library made up."""
    return all(is_made_up(str(dim)) for dim in array.dims)
