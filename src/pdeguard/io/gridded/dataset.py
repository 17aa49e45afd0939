"""A field of a file, with all that it can refer to, as one lazy xarray dataset.

A file may have groups, and a dataset has none. Names are resolved as in section 2.7 of the CF conventions: a
path is absolute or relative, and a bare name means the nearest variable in the field's group or above it.
"""

import posixpath
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from pathlib import PurePosixPath
from typing import Any

import xarray as xr

from pdeguard.errors import InputError, unknown
from pdeguard.io.gridded.stored import ROOT, Contents, Stored

REFERENCES = ("coordinates", "bounds", "cell_measures", "formula_terms", "grid_mapping", "mesh")


def open_dataset(contents: Contents, field: Stored | None = None) -> xr.Dataset:
    """The variables of a file by the names under which `field` knows them. No values are read.

    With no field, it is seen from the top of the file.
    """
    near, alike = field.name if field else "", defaultdict(list)
    for stored in contents.values():
        alike[stored.short_name].append(stored)
    visible = {name: _nearest(others, near) for name, others in alike.items()}
    found = {name: stored for name, stored in visible.items() if stored and stored.name != ROOT}
    for stored in [*found.values()]:
        paths = [word for key in REFERENCES for word in str(stored.attrs.get(key, "")).split() if "/" in word]
        for path in paths:
            absolute = posixpath.normpath(posixpath.join("/", posixpath.dirname(stored.name), path))
            if target := contents.get(absolute[1:]):
                found[path] = target
    first = {field.short_name: field} if field else {}
    variables = {name: stored.variable for name, stored in (first | found | first).items()}
    return assemble(variables, contents[ROOT].attrs if ROOT in contents else {})


def assemble(variables: Mapping[Any, xr.Variable], attrs: Mapping[Any, Any]) -> xr.Dataset:
    """A dataset with no indexes, so that nothing is read or aligned.

    The first variable to have an axis sets its length. One of another length, such as edges, gets another
    name.
    """
    sizes: dict[Hashable, int] = {}
    fitted = {}
    for name, variable in variables.items():
        clashes = {dim: f"{dim}_{n}" for dim, n in variable.sizes.items() if sizes.setdefault(dim, n) != n}
        fitted[name] = renamed(variable, clashes)
    dims = {dim for variable in fitted.values() for dim in variable.dims}
    axes = {name: variable for name, variable in fitted.items() if name in dims and variable.ndim}
    others = {name: variable for name, variable in fitted.items() if name not in dims}
    return xr.Dataset(others, xr.Coordinates(axes, indexes={}), dict(attrs))


def renamed(variable: xr.Variable, dims: Mapping[Any, Any]) -> xr.Variable:
    """The same unread values, with other names for some axes."""
    variable = variable.to_base_variable()
    variable.dims = tuple(dims.get(dim, dim) for dim in variable.dims)
    return variable


def lookup(contents: Contents, name: str, near: Stored | None = None) -> Stored | None:
    """The array that a user's name or path means, in any letter case."""
    if "/" in name and name.strip("/") in contents:
        return contents[name.strip("/")]
    for case in (str, str.lower):
        if found := _nearest(_named(contents, case(name.strip("/")), case), near.name if near else ""):
            return found
    return None


def find(contents: Contents, name: str, near: Stored | None = None) -> Stored:
    """As `lookup`, with an error where there is no such array, or several."""
    if found := lookup(contents, name, near):
        return found
    if several := _named(contents, name.lower(), str.lower):
        paths = ", ".join(stored.name for stored in several[:5])
        raise InputError(f"{len(several)} groups hold a variable {name!r}. Give its path, such as {paths}.")
    raise unknown("variable", name, [path for path in contents if path != ROOT][:40])


def _named(contents: Contents, name: str, case: Any) -> list[Stored]:
    return [
        stored for path, stored in contents.items() if f"/{case(path)}".endswith(f"/{name}") and path != ROOT
    ]


def _nearest(alike: Sequence[Stored], near: str) -> Stored | None:
    """The one in the group of `near` or closest above it, and otherwise the only one."""
    groups = {stored.name.rpartition("/")[0] or ".": stored for stored in reversed(alike)}
    above = (groups[str(group)] for group in PurePosixPath(near or "_").parents if str(group) in groups)
    return next(above, alike[0] if len(alike) == 1 else None)
