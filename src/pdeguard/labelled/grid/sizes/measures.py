"""Cell sizes that a file stores: those that `cell_measures` names (CF 7.2), or that have a usual name."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import xarray as xr

from pdeguard.io.gridded.blockwise import blockwise
from pdeguard.io.gridded.names import MEASURE_NAMES, TEMPORAL, role_of_name
from pdeguard.labelled.grid.coordinates import Grid, is_numeric, is_unnamed, terms, text, title
from pdeguard.labelled.grid.model_conventions import at_cells

from . import Weights

# The variables in which a model keeps its areas in m², or their factors. The first entry that fits is used,
# and one with a word in front only for a field whose coordinates or axes have that word.
_METRICS: list[tuple[str, tuple[str, ...], Callable[..., Any]]] = [
    ("", ("pm", "pn"), lambda m, n: 1 / (m * n)),  # ROMS
    ("depthu", ("e1u", "e2u"), np.multiply),  # NEMO
    ("depthv", ("e1v", "e2v"), np.multiply),
    ("", ("e1t", "e2t"), np.multiply),
]
_AREAS = {
    "UAREA": "ULAT",  # POP and CICE
    "TAREA": "",
    **dict.fromkeys(("area_t", "area_u", "rA", "rAw", "rAs"), ""),  # MOM and MITgcm
    **dict.fromkeys(("nod_area", "elem_area", "art1", "areaTriangle"), ""),  # FESOM, FVCOM and MPAS
    **dict.fromkeys(("grid_area", "elementArea"), ""),  # SCRIP and ESMF
}


def measure_names(field: Any) -> list[str]:
    """What `cell_measures` names, with a volume before an area."""
    stated = terms(field, "cell_measures")
    return [stated[kind] for kind in sorted(stated, key=lambda kind: kind != "volume")]


def is_of_model(name: object) -> bool:
    """Whether a variable has the name that some model gives to its areas, or to a factor of them."""
    return any(name in names for _, names, _ in _METRICS) or name in _AREAS


def stated_measure(grid: Grid) -> xr.DataArray | None:
    """The variable that `cell_measures` names, or else one with a usual name for cell sizes."""
    field, stated = grid.field, measure_names(grid.field)
    usual = [name for name in MEASURE_NAMES if name != "dx" or grid.get("dy") is None]
    for found in map(grid.get, stated or usual):
        if found is None or not is_numeric(found) or (found.size < 2 and not grid.covers(found)):
            continue
        if is_unnamed(found) or is_unnamed(field):
            fits = set(found.shape) <= {1, *field.shape}
            steady = found.ndim < field.ndim and found.shape[-1] == field.shape[-1]
        else:
            fits = grid.covers(found)
            steady = not any(role_of_name(str(dim)) in TEMPORAL for dim in found.dims)
        # An `area` that changes with time is more likely a field, such as that of sea ice.
        if fits and (stated or steady or text(found, "standard_name") == "cell_area"):
            return found
    return None


def model_areas(grid: Grid) -> Weights | None:
    """Areas under their standard name, or as a well-known model keeps them."""
    words = f"{text(grid.field, 'coordinates')} {' '.join(map(str, grid.dims))}"
    named = (grid.get(name) for name, word in _AREAS.items() if word in words)
    for stored in (*grid.having("standard_name", "cell_area"), *named):
        if stored is not None and grid.covers(stored):
            unit = text(stored, "units") or ("m²" if stored.name in ("nod_area", "elem_area") else None)
            return Weights(stored.variable, f"`{title(stored)}`, the model's areas", unit)
    for word, names, area in (*_METRICS, *_map_factors(grid)):
        stored_factors = [grid.get(name) for name in names]
        factors = [
            laid for one in stored_factors if one is not None and (laid := at_cells(one, grid)) is not None
        ]
        if word in words and len(factors) == len(names) and factors[0].ndim:
            return Weights(blockwise(area, *factors), f"areas in m², from `{'` and `'.join(names)}`", "m²")
    return None


def _map_factors(grid: Grid) -> Iterator[tuple[str, tuple[str, ...], Callable[..., Any]]]:
    """WRF's distances on the map over those on the ground."""
    if {"DX", "DY"} <= (attrs := grid.dataset.attrs).keys():
        on_map = np.float64(attrs["DX"]) * np.float64(attrs["DY"])
        yield "", ("MAPFAC_MX", "MAPFAC_MY"), lambda x, y: on_map / x / y
        yield "", ("MAPFAC_M",), lambda factor: on_map / factor / factor
