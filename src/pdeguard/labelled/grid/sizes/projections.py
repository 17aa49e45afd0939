"""True areas on a map projection (CF 5.6 and appendix F): the area on the map over its areal scale there."""

import math
from typing import Any

import numpy as np
import xarray as xr

from pdeguard.errors import InputError
from pdeguard.io.gridded.blockwise import read_whole
from pdeguard.labelled.grid.coordinates import Grid, text, title
from pdeguard.labelled.grid.units import LENGTHS

from . import EARTH_RADIUS, Weights
from .widths import along


def from_projection(grid: Grid) -> Weights | None:
    """The areas of the field's cells, if it has coordinates on the projection of its `grid_mapping`."""
    mapping, dims = grid.mapping, grid.dims_of("plane", "index")
    if mapping is None:
        return None
    if text(mapping, "grid_mapping_name") == "healpix" and (
        pixel := grid.dims_of("index", "plane", None)[-1:]
    ):
        side = mapping.attrs.get("healpix_nside") or 2 ** int(mapping.attrs["refinement_level"])
        area = 4 * math.pi * EARTH_RADIUS**2 / (12 * int(side) ** 2)
        return Weights(
            xr.Variable(pixel, np.full(grid.field.sizes[pixel[0]], area)), "HEALPix: equal areas", "m²"
        )
    axes = [axis for dim in dims if (axis := grid.coordinate(dim)) is not None and axis.dims == (dim,)]
    if len(axes) != 2 or any(text(axis, "units") == "1" for axis in axes):
        return None
    if (crs := _crs(grid, mapping)) is None or not crs.is_projected:
        return None
    y, x = sorted(axes, key=_is_x)
    metre = crs.axis_info[0].unit_conversion_factor
    scales = [_metres(axis, mapping, metre) for axis in (y, x)]
    on_map = math.prod(
        along(grid, axis.dims[0], "cells").sizes * s for axis, s in zip((y, x), scales, strict=True)
    )
    projection = _pyproj().Proj(crs)
    places = np.meshgrid(read_whole(x) * scales[1] / metre, read_whole(y) * scales[0] / metre)
    scale = areal_scale(projection, *projection(*places, inverse=True))
    name = text(mapping, "grid_mapping_name") or crs.name
    source = f"{title(y)}, {title(x)}: areas in m², on the map projection `{title(mapping)}` ({name})"
    return Weights(on_map / xr.Variable(y.dims + x.dims, scale), source, "m²")


def from_wrf_attributes(grid: Grid) -> Weights | None:
    """WRF states its projection in the attributes of the file, and the spacing on it as DX and DY."""
    attrs, kind = grid.dataset.attrs, str(grid.dataset.attrs.get("MAP_PROJ"))
    if (
        not grid.centres
        or kind not in ("1", "2", "3")
        or not {"DX", "DY", "TRUELAT1", "TRUELAT2"} <= attrs.keys()
    ):
        return None
    first, second = float(attrs["TRUELAT1"]), float(attrs["TRUELAT2"])
    options = {
        "1": {"proj": "lcc", "lat_1": first, "lat_2": second if abs(second) <= 90 else first},
        "2": {"proj": "stere", "lat_0": math.copysign(90, first), "lat_ts": first},
        "3": {"proj": "merc", "lat_ts": first},
    }[kind]
    latitude = grid.centres[0][(0,) * (grid.centres[0].ndim - 2)]
    scale = areal_scale(_pyproj().Proj(**options, R=1), np.zeros(latitude.shape), read_whole(latitude))
    areas = xr.Variable(latitude.dims, float(attrs["DX"]) * float(attrs["DY"]) / scale)
    return Weights(areas, "areas in m², from DX, DY and the map factors of MAP_PROJ", "m²")


def areal_scale(projection: Any, longitude: np.ndarray, latitude: np.ndarray) -> np.ndarray:
    """Area on the map over area on the ground, which is NaN off the globe."""
    scale = np.asarray(projection.get_factors(longitude, latitude).areal_scale)
    return np.where(np.isfinite(scale) & (scale > 0), scale, np.nan)


def _crs(grid: Grid, mapping: xr.DataArray) -> Any:
    """None if the description cannot be used, but the cells' latitudes and longitudes can."""
    pyproj = _pyproj()
    try:
        return pyproj.CRS.from_cf(dict(mapping.attrs))
    except (pyproj.exceptions.CRSError, KeyError) as error:
        if grid.on_globe:
            return None
        raise InputError(
            f"The map projection `{title(mapping)}` cannot be used ({str(error)[:80]}). Give the areas with "
            "--weights, or a file that has the latitude and longitude of each cell."
        ) from None


def _is_x(axis: xr.DataArray) -> bool:
    stated = text(axis, "axis") == "X" or "_x_" in text(axis, "standard_name")
    return stated or str(axis.name).lower().startswith(("x", "east"))


def _metres(axis: xr.DataArray, mapping: xr.DataArray, default: float) -> float:
    """The length of a coordinate's unit. A geostationary satellite's are angles, as seen from its height."""
    units = text(axis, "units").lower()
    if units.startswith("rad") and "perspective_point_height" in mapping.attrs:
        return float(mapping.attrs["perspective_point_height"])
    return LENGTHS.get(units, default)


def _pyproj() -> Any:
    try:
        import pyproj
    except ModuleNotFoundError:
        raise InputError("A map projection needs pyproj. Run: pip install 'pdeguard[files]'") from None
    return pyproj
