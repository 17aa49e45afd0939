"""Sizes from the connectivity of a UGRID mesh (CF 5.9).

A face has the area of its polygon, and in a network an edge has its length. A node or an edge takes an equal
share of each face that it belongs to, which for the nodes of triangles is their median dual cell.
"""

from collections.abc import Hashable

import numpy as np
import xarray as xr

from pdeguard.errors import InputError
from pdeguard.io.gridded.blockwise import read_whole
from pdeguard.labelled.grid.coordinates import Grid, Pair, role_of, text, title

from . import EARTH_RADIUS, Weights, polygons
from .areas import as_areas, is_geographic, vectors


def topologies(grid: Grid) -> list[xr.DataArray]:
    """The mesh that the field names, or else all that its dataset holds."""
    named = grid.get(text(grid.field, "mesh"))
    return [*grid.having("cf_role", "mesh_topology")] if named is None else [named]


def locations(grid: Grid, mesh: xr.DataArray) -> dict[str, Hashable]:
    """The axis of each kind of element of a mesh: `node`, `edge` and `face`."""
    nodes = grid.get(*text(mesh, "node_coordinates").split())
    found = {} if nodes is None else {"node": nodes.dims[0]}
    for kind in ("edge", "face"):
        if (table := grid.get(text(mesh, f"{kind}_node_connectivity"))) is not None:
            stated = text(mesh, f"{kind}_dimension")
            found[kind] = (
                stated
                if stated in table.dims
                else max(table.dims, key=lambda dim: (dim in grid.dims, dim == table.dims[0]))
            )
    return found


def from_mesh(grid: Grid) -> Weights | None:
    """The sizes of the field's cells, if it lies on a mesh that is in its dataset."""
    for mesh in topologies(grid):
        axes = locations(grid, mesh)
        kind = next((kind for kind, dim in axes.items() if dim in grid.dims), None)
        whole = "edge" if text(mesh, "topology_dimension") == "1" else "face"
        if kind and {"node", whole} <= axes.keys() and (pair := _nodes(grid, mesh)):
            return _sizes(grid, mesh, pair, axes, kind, whole)
    return None


def _sizes(grid: Grid, mesh: xr.DataArray, pair: Pair, axes: dict, kind: str, whole: str) -> Weights:
    sphere, nodes = is_geographic(pair), vectors(pair, *map(read_whole, pair))
    table = _indexes(grid, mesh, f"{whole}_node", axes[whole], len(nodes))
    corners = np.r_[nodes, np.full((1, 3), np.nan)][table]
    if whole == "face":
        sizes = polygons.polygon_areas(corners, sphere=sphere)
    else:
        sizes = np.linalg.norm(corners[:, 1] - corners[:, 0], axis=-1)
    if kind != whole:
        count = grid.field.sizes[axes[kind]]
        members = table if kind == "node" else _indexes(grid, mesh, "face_edge", axes[whole], count)
        shares = np.broadcast_to((sizes / (members >= 0).sum(1).clip(1))[:, None], members.shape)
        sizes = np.bincount(members[members >= 0], shares[members >= 0], count)
    how = f"of the {whole}s of `{title(mesh)}`" + (f", shared among their {kind}s" if kind != whole else "")
    if whole == "face":
        return as_areas(sizes, (axes[kind],), pair, how)
    unit = "m" if sphere else text(pair[0], "units") or None
    return Weights(xr.Variable(axes[kind], sizes * (EARTH_RADIUS if sphere else 1)), f"lengths {how}", unit)


def _nodes(grid: Grid, mesh: xr.DataArray) -> Pair | None:
    """Latitude and longitude of the nodes, or else their x and y."""
    found = [
        array for name in text(mesh, "node_coordinates").split() if (array := grid.get(name)) is not None
    ]
    by_role = {role_of(array.name, array): array for array in found}
    if {"latitude", "longitude"} <= by_role.keys():
        return by_role["latitude"], by_role["longitude"]
    return (found[0], found[1]) if len(found) > 1 else None


def _indexes(grid: Grid, mesh: xr.DataArray, kinds: str, dim: Hashable, count: int) -> np.ndarray:
    """A table of connectivity with a row for each of `dim`. It counts from 0, and -1 pads a row."""
    table = grid.get(text(mesh, f"{kinds}_connectivity"))
    if table is None:
        raise InputError(f"The mesh `{title(mesh)}` has no {kinds}_connectivity. Give sizes with --weights.")
    values = np.moveaxis(read_whole(table), table.get_axis_num(dim), 0) - float(
        text(table, "start_index") or 0
    )
    if np.nanmax(values) >= count:
        raise InputError(
            f"`{title(table)}` points past the last of its {count:,} entries. If it counts from 1, give it "
            "the attribute start_index = 1."
        )
    return np.where(values >= 0, values, -1).astype(np.intp)
