"""The four layouts of PDEBench. They name no axes, and their coordinates are cell centres."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from pdeguard.io.gridded.stored import POINTS, Contents, Stored


class StackedSeeds:
    """Arrays of one shape, read and written as one array with a new first axis."""

    def __init__(self, parts: Sequence[Any]) -> None:
        self.parts, self.shape, self.dtype = parts, (len(parts), *parts[0].shape), parts[0].dtype

    def __getitem__(self, index: Any) -> np.ndarray:
        first, *rest = (slice(None),) if index is ... else index
        if not isinstance(first, slice):
            return self.parts[first][tuple(rest)]
        return np.stack([part[tuple(rest)] for part in self.parts[first]])

    def __setitem__(self, index: Any, values: np.ndarray) -> None:
        for part, piece in zip(self.parts[index[0]], values, strict=True):
            part[index[1:]] = piece


def label(variables: dict[str, Stored]) -> Contents:
    """The variables with their axes named, if they follow one of the layouts."""
    if "x-coordinate" in variables:
        return variables | _with_coordinates(variables)
    if {"velocity", "particles"} <= variables.keys():
        return variables | _incompressible(variables)
    groups = [name.removesuffix("/grid/x") for name in variables if name.endswith("/grid/x")]
    if seeds := [group for group in groups if f"{group}/data" in variables]:
        return _by_seed(variables, seeds) | {k: v for k, v in variables.items() if not k.endswith("/data")}
    return variables


def _axes(variables: Contents, pattern: str, prefix: str = "") -> dict[str, Stored]:
    """The coordinates that are stored, under plain names."""
    stored = {axis: variables.get(pattern.format(axis)) for axis in "txyz"}
    return {
        axis: replace(variable, name=prefix + axis, dims=(axis,), attrs={**variable.attrs, POINTS: "cells"})
        for axis, variable in stored.items()
        if variable and len(variable.shape) == 1 and (axis == "t" or variable.shape[0] > 1)
    }


def _with_coordinates(variables: Contents) -> dict[str, Stored]:
    """`tensor`, or compressible flow: (samples, t, x[, y[, z]]), sometimes with one more leading axis."""
    labelled = _axes(variables, "{}-coordinate")
    space = {axis: variable.shape[0] for axis, variable in labelled.items() if axis != "t"}
    for name, variable in variables.items():
        leading = len(variable.shape) - len(space)
        if leading > 0 and variable.shape[leading:] == tuple(space.values()):
            names = ("sample",) if name == "nu" else ("sample", "t")
            extra = tuple(f"batch_{k}" for k in range(leading - len(names)))
            labelled[name] = replace(variable, dims=(*(extra + names)[-leading:], *space))
    return labelled


def _incompressible(variables: Contents) -> dict[str, Stored]:
    moving, steady = ("sample", "t", "x", "y", "component"), ("sample", "x", "y", "component")
    layout = {"velocity": moving, "particles": moving, "force": steady, "t": ("sample", "t")}
    return {
        name: replace(variables[name], dims=dims)
        for name, dims in layout.items()
        if name in variables and len(variables[name].shape) == len(dims)
    }


def _by_seed(variables: Contents, seeds: Sequence[str]) -> dict[str, Stored]:
    """Each `<seed>/data`, and `data` for them all where they share a grid."""
    labelled: dict[str, Stored] = {}
    grids = set()
    for seed in seeds:
        axes, data = _axes(variables, seed + "/grid/{}", f"{seed}/"), variables[f"{seed}/data"]
        space = [axis for axis in axes if axis != "t"]
        dims = ("t", *space, "channel")[: len(data.shape)]
        labelled |= {variable.name: variable for variable in axes.values()}
        labelled[data.name] = replace(data, dims=dims if len(dims) == len(data.shape) else None)
        grids.add((data.shape, data.data.dtype, *(axes[axis].data[...].tobytes() for axis in space)))
    first = labelled[f"{seeds[0]}/data"]
    if len(grids) > 1 or first.dims is None:
        return labelled
    stack = StackedSeeds([variables[f"{seed}/data"].data for seed in seeds])
    together = Stored("data", stack, ("sample", *first.dims), first.attrs)
    return {"data": together, **_axes(variables, seeds[0] + "/grid/{}"), **labelled}
