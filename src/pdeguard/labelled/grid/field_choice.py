"""Which variable of a file is meant, where the user names none."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import xarray as xr

from pdeguard.errors import InputError
from pdeguard.io.gridded.dataset import REFERENCES, assemble
from pdeguard.io.gridded.names import AREA_NAMES, MEASURE_NAMES
from pdeguard.io.gridded.stored import ALIAS, ROOT

from .coordinates import Grid, is_numeric, is_unnamed, role_of, text
from .masks import is_mask
from .sizes import measures
from .units import is_amount, length_power

_SIZE = re.compile("area|vol|size|weight|^w(gt)?s?$")


def only_field(variables: Mapping[Any, Any], others: Sequence[str] = ()) -> Any:
    """The name of the one variable that could be the field, leaving out the `others`."""
    fields = candidate_fields(variables, others)
    if len(fields) != 1:
        names = ", ".join(map(str, fields[:20])) or "none has numbers"
        raise InputError(f"The file has {len(fields)} fields ({names}). Choose with --var.")
    return fields[0]


def candidate_fields(variables: Mapping[Any, Any], others: Sequence[str] = ()) -> list[Any]:
    """The variables that have most axes, among those that describe no other."""
    described = {*others, *MEASURE_NAMES}
    for variable in variables.values():
        described.update(word for key in REFERENCES for word in text(variable, key).split())
    numeric = {
        name: variable
        for name, variable in variables.items()
        if name != ROOT and is_numeric(variable) and variable.shape and ALIAS not in variable.attrs
        if not {name, str(name).rpartition("/")[2]} & described
    }
    fields = {name: one for name, one in numeric.items() if not _describes(str(name), one)} or numeric
    rank = max(map(_rank, fields.values()), default=0)
    return [name for name, field in fields.items() if _rank(field) == rank]


def as_weights(other: xr.Dataset, field: Any) -> xr.DataArray | xr.Dataset:
    """What a whole file means as `--weights`: plain sizes, to be taken as they are, or a grid."""
    lookup = Grid(assemble({**other.variables, ROOT: xr.Variable((), 0)}, {}), ROOT)
    found = lookup.get(*measures.measure_names(field), *MEASURE_NAMES)
    if found is not None and is_numeric(found) and found.ndim:
        is_area = found.name in (*AREA_NAMES, *measures.measure_names(field)) and not is_unnamed(found)
        return other if is_area else found
    fields = [lookup.array(name) for name in candidate_fields(other.variables)]
    of_model = any(map(measures.is_of_model, other.variables)) or [*lookup.having("cf_role", "mesh_topology")]
    if len(fields) != 1 or of_model:
        return other
    unit = text(fields[0], "units")
    if unit not in ("", "1"):
        return fields[0] if length_power(unit) in (2, 3) or is_amount(unit) else other
    curved = any(one.ndim > 1 and role_of(name, one) == "latitude" for name, one in other.variables.items())
    return other if curved and not _SIZE.search(str(fields[0].name).lower()) else fields[0]


def _rank(variable: Any) -> int:
    """The number of axes. MATLAB keeps a vector or a number as a matrix."""
    return len(variable.shape) - (len(variable.shape) == 2 and 1 in variable.shape and not variable.dims)


def _describes(name: str, variable: Any) -> bool:
    """Whether a variable tells of the grid. A name alone does not: `t` may be a temperature."""
    if (
        name.endswith(("_bnds", "_bounds"))
        or not name
        or text(variable, "cf_role")
        or is_mask(name, variable)
    ):
        return True
    role = role_of(name, variable)
    return role is not None and (_rank(variable) == 1 or role in ("latitude", "longitude"))
