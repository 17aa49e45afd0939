"""Areas of cells that each have their own position, from their corners or else from their centres (CF 7.1).

Published corners are sometimes wrong, so they are tested. A cell is bad if its corners do not fit its centre
and its area does not fit its neighbours. A few bad cells take their area from those neighbours; many are
refused.
"""

import math

import numpy as np
import xarray as xr

from pdeguard.errors import InputError
from pdeguard.io.gridded.blockwise import read_whole
from pdeguard.labelled.grid.coordinates import Grid, Pair, role_of, text, title
from pdeguard.labelled.grid.units import product

from . import EARTH_RADIUS, Weights, polygons

_FEW = 0.05  # of the cells that have values
_UNLIKE = 1.5  # the ratio of two areas that cannot both be right
_NEIGHBOURS = 6


def from_positions(grid: Grid, pair: Pair, points: str | None) -> Weights | None:
    """The areas of the cells at a pair of coordinates, or None where those are scattered points."""
    sphere, corners = is_geographic(pair), corners_of(grid, pair)
    first, second = pair if corners is not None else _without_repeats(grid, pair)
    centres = vectors(pair, read_whole(first), read_whole(second))
    structured = first.ndim > 1 and min(first.shape[-2:]) > 1
    present = _has_values(grid, first)
    if corners is not None:
        areas, how = polygons.polygon_areas(corners, sphere=sphere), "from the corners of the cells"
        bad, better = _test_corners(areas, corners, centres, structured, sphere)
        fault = f"corners that do not fit their centres at `{title(first)}`, `{title(second)}`"
    elif structured:
        areas, how = polygons.areas_from_centres(centres), "estimated from the centres of the cells"
        bad, fault = np.isnan(areas), f"no position, or no neighbours, in `{title(first)}`"
        better = _from_neighbours(areas, centres, bad, bad & present)
        if points == "nodes":
            areas[..., [0, -1], :] /= 2
            areas[..., [0, -1]] /= 2
    else:
        return None
    notes = _report(bad & present, present, np.isnan(better), first.dims, fault)
    areas = np.nan_to_num(np.where(bad, better, areas))
    if structured and (repeats := _count_repeats(centres, present)).max() > 1:
        areas /= repeats
        notes += (f"{(repeats > 1).sum():,} cells repeat others, as in a halo, and share their areas",)
    return as_areas(areas, first.dims, pair, how, notes)


def as_areas(areas: np.ndarray, dims: tuple, pair: Pair, how: str, notes: tuple[str, ...] = ()) -> Weights:
    """Areas on the unit sphere, or in the plane of `pair`, with their unit and source."""
    sphere = is_geographic(pair)
    unit = "m²" if sphere else product(*(text(positions, "units") or None for positions in pair))
    source = f"{title(pair[0])}, {title(pair[1])}: areas{' in m²' if sphere else ''} {how}"
    return Weights(xr.Variable(dims, areas * (EARTH_RADIUS**2 if sphere else 1)), source, unit, notes)


def is_geographic(pair: Pair) -> bool:
    return role_of(pair[0].name, pair[0]) == "latitude"


def in_degrees(positions: xr.DataArray, values: np.ndarray) -> np.ndarray:
    """Latitudes or longitudes, or their bounds, which share their units."""
    return (
        values * np.float64(180 / math.pi) if text(positions, "units").lower().startswith("rad") else values
    )


def vectors(pair: Pair, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Values of a pair of coordinates, or of their corners, as vectors."""
    if is_geographic(pair):
        return polygons.on_sphere(in_degrees(pair[0], first), in_degrees(pair[1], second))
    return polygons.on_plane(first, second)


def corners_of(grid: Grid, pair: Pair) -> np.ndarray | None:
    """Corners as vectors, from bounds or from a lattice that is one larger each way, such as `lat_b`."""
    found = []
    for positions in pair:
        stem = str(positions.name).removesuffix("_rho")
        lattice, bounds = grid.get(f"{stem}_b", f"{stem}_vert"), grid.bounds(positions)
        if bounds is None and lattice is not None and lattice.shape == tuple(n + 1 for n in positions.shape):
            z = read_whole(lattice)
            bounds = np.stack([z[:-1, :-1], z[:-1, 1:], z[1:, 1:], z[1:, :-1]], -1) if z.ndim == 2 else None
        if bounds is None or bounds.shape[-1] < 3:
            return None
        found.append(bounds)
    return vectors(pair, *found)


def _without_repeats(grid: Grid, pair: Pair) -> Pair:
    """Positions that are stored anew for each time, as WRF does, unless they move."""
    for dim in pair[0].dims[:-2]:
        if dim in grid.dims_of("time", "lead", "batch") and all(
            x[{dim: 0}].equals(x[{dim: -1}]) for x in pair
        ):
            pair = pair[0][{dim: 0}], pair[1][{dim: 0}]
    return pair


def _has_values(grid: Grid, like: xr.DataArray) -> np.ndarray:
    """Where the field has values. Over land, positions are often junk and do no harm."""
    present = grid.first(like.dims).notnull().transpose(*like.dims).values
    return present if present.any() else ~present


def _test_corners(
    areas: np.ndarray, corners: np.ndarray, centres: np.ndarray, structured: bool, sphere: bool
) -> tuple[np.ndarray, np.ndarray]:
    """The bad cells, and the areas that their neighbours give them."""
    placed = np.isfinite(centres).all(-1)
    outside = (placed & ~polygons.holds_centre(corners, centres, sphere=sphere)) | (areas == 0)
    lopsided = polygons.is_lopsided(corners, centres)
    suspect, better = outside | lopsided | ~placed, np.full_like(areas, np.nan)
    if structured and suspect.any():
        better = polygons.areas_from_centres(centres)
    better = np.fmin(better, _from_neighbours(areas, centres, suspect, suspect & np.isnan(better)))
    too_large = areas > np.where(np.isnan(better), areas[~suspect].max(initial=0), _UNLIKE * better)
    return (suspect & too_large) | (outside & (lopsided | ~(_UNLIKE * areas >= better))), better


def _from_neighbours(
    areas: np.ndarray, centres: np.ndarray, unsound: np.ndarray, wanted: np.ndarray
) -> np.ndarray:
    """The median area of the nearest sound cells, for those that are `wanted` and have a position."""
    found, wanted = np.full_like(areas, np.nan), wanted & np.isfinite(centres).all(-1)
    if wanted.any() and not unsound.all():
        from scipy.spatial import KDTree

        nearest = KDTree(centres[~unsound]).query(
            centres[wanted], range(1, min(_NEIGHBOURS, (~unsound).sum()) + 1)
        )[1]
        found[wanted] = np.median(areas[~unsound][nearest], -1)
    return found


def _report(
    bad: np.ndarray, present: np.ndarray, hopeless: np.ndarray, dims: tuple, fault: str
) -> tuple[str, ...]:
    """A note on the bad cells, or a refusal if they are many or cannot be mended."""
    if not bad.any():
        return ()
    first = ", ".join(str(tuple(index)) for index in np.argwhere(bad)[:3].tolist())
    said = f"{bad.sum():,} of {present.sum():,} cells have {fault}, first at ({', '.join(dims)}) = {first}"
    if bad.sum() > _FEW * present.sum() or (bad & hopeless).any():
        raise InputError(f"{said}. Give the areas with --weights FILE, such as the model's areacello.")
    return (f"{said}; their areas were taken from their neighbours",)


def _count_repeats(centres: np.ndarray, present: np.ndarray) -> np.ndarray:
    """For each cell that has a value, how many such cells of its map lie at its very position."""
    counts = np.ones(present.shape)
    if present.ndim == 2:  # a pole is one position, and the cells around it are not one cell
        counted = present & np.isfinite(centres).all(-1) & (np.abs(centres[..., 2]) < 1 - 1e-12)
        keys = centres[counted].round(10) + 0.0
        _, which, times = np.unique(
            keys[:, 0] + 1j * keys[:, 1] + 4j * np.sign(keys[:, 2]), return_inverse=True, return_counts=True
        )
        counts[counted] = times[which]
    return counts
