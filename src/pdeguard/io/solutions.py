"""A user's own solutions of a problem in time and one space dimension."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import ArrayLike

from pdeguard.errors import InputError
from pdeguard.io.arrays import numeric, read_arrays, read_dimensions, require
from pdeguard.io.atomic import PathLike

__all__ = ["read_solutions"]

NAMES, PDEBENCH = ("t", "x", "u"), ("t-coordinate", "x-coordinate", "tensor")


def read_solutions(source: PathLike | Mapping[str, ArrayLike]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Increasing `t` and `x`, and `u` (functions, t, x), from those names or from PDEBench's 1D layout."""
    if isinstance(source, Mapping):
        arrays, dimensions, label = source, {}, "The training set"
    else:
        arrays, dimensions, label = read_arrays(source), read_dimensions(source), str(source)
    names = PDEBENCH if "tensor" in arrays else NAMES
    require(arrays, names, label)
    t, x, u = (numeric(arrays[name], name) for name in names)
    t, x, stored = t.squeeze(), x.squeeze(), u.shape
    for name, nodes in zip(names, (t, x), strict=False):
        if nodes.ndim != 1 or len(np.unique(nodes)) != len(nodes) or len(nodes) < 2:
            raise InputError(
                f"`{name}` must be a list of 2 or more distinct coordinates, but has shape {nodes.shape} and "
                f"{len(np.unique(nodes))} distinct values."
            )

    axes, wanted = dimensions.get(names[2], ()), [dimensions.get(name, ("",))[0] for name in names[:2]]
    if set(wanted) <= set(axes):
        u = np.moveaxis(u, [axes.index(axis) for axis in wanted], [-2, -1])
    if u.ndim == 4 and 1 in (u.shape[0], u.shape[-1]):  # a single channel, or a single batch
        u = u[..., 0] if u.shape[-1] == 1 else u[0]
    if names == PDEBENCH and u.ndim == 3 and len(t) == u.shape[1] + 1:  # its writer adds one time too many
        t = t[:-1]
    if u.shape[1:] == (len(x), len(t)) and len(x) != len(t):
        u = u.swapaxes(1, 2)
    if u.shape[1:] != (len(t), len(x)) or len(u) < 2:
        raise InputError(
            f"`{names[2]}` has shape {stored}, and must be (functions, {len(t)}, {len(x)}): 2 or more "
            f"solutions of one quantity, on the {len(t)} times and {len(x)} positions."
        )
    if (np.diff(t) < 0).any() or (np.diff(x) < 0).any():
        u = u[:, t.argsort()[:, None], x.argsort()]
    return (
        np.sort(t).astype(np.float64),
        np.sort(x).astype(np.float64),
        np.require(u, requirements=["C", "W"]),
    )
