"""Maps of the weights and of the correction. A wrong weight that no total shows is plain to the eye here."""

import math
from typing import Any

import numpy as np
import xarray as xr
from matplotlib.figure import Figure

from pdeguard.io.gridded.blockwise import read_whole
from pdeguard.io.gridded.names import VERTICAL
from pdeguard.labelled.grid.coordinates import title
from pdeguard.labelled.grid.domain import Domain
from pdeguard.labelled.grid.sizes.areas import in_degrees, is_geographic
from pdeguard.labelled.grid.sizes.widths import has_positions
from pdeguard.report.drift import Maps
from pdeguard.report.page import AFTER

_MOST_POINTS = 250_000


def maps_of(domain: Domain, before: xr.Variable, after: xr.Variable, drift: np.ndarray) -> Maps:
    """The slice whose `drift` was largest, from the field before and after its correction."""
    grid, worst = domain.grid, np.unravel_index(np.nan_to_num(np.abs(drift), nan=-1).argmax(), drift.shape)
    shown = [dim for dim in domain.space if grid.roles[dim] not in VERTICAL and before.sizes[dim] > 1][-2:]
    shown = shown or [*domain.space[-1:]]
    most = _MOST_POINTS ** (1 / len(shown))
    cuts: dict[Any, Any] = {dim: int(k) for dim, k in zip(domain.batch, worst, strict=True)}
    where = f" at {', '.join(f'{dim} {k}' for dim, k in cuts.items())}, which drifted most" if cuts else ""
    cuts |= {dim: slice(None, None, math.ceil(before.sizes[dim] / most)) for dim in shown}

    def cut(variable: xr.Variable) -> xr.Variable:
        return variable.isel(cuts, missing_dims="ignore").compute()

    change, hidden = cut(after).astype(float) - cut(before), [dim for dim in domain.space if dim not in shown]
    weights = (change * 0 + cut(domain.weights.sizes)).sum(hidden, min_count=1).transpose(*shown)
    mean = (change * cut(domain.weights.sizes)).sum(hidden, min_count=1) / weights.where(weights > 0)
    if (pair := grid.centres) and len(shown) == 1 and pair[0].dims == tuple(shown):
        positions = [in_degrees(one, cut(one.variable).to_numpy()) for one in pair]
        order = -1 if is_geographic(pair) else 1
        places, labels = positions[::order], [title(one) for one in pair][::order]
    else:
        lines = [_line(domain, dim)[cuts[dim]] for dim in shown]
        places, labels = [*np.meshgrid(*lines[::-1], sparse=True)], [str(dim) for dim in shown[::-1]]
    return Maps(weights.to_numpy(), mean.transpose(*shown).to_numpy(), tuple(places), tuple(labels), where)


def maps_figure(maps: Maps, unit: str | None) -> Figure:
    """The weights beside the correction: as curves along a line, or as colours on a grid or a mesh."""
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    reach = np.nanmax(np.abs(maps.change), initial=0) or 1
    panels: list[tuple[np.ndarray, str, dict]] = [
        (maps.weights, f"weight ({unit})" if unit else "weight", {"cmap": "viridis", "vmin": 0}),
        (maps.change, "correction", {"cmap": "RdBu_r", "vmin": -reach, "vmax": reach}),
    ]
    labels = [label.replace("$", r"\$") for label in maps.labels]  # which would start mathematics
    for axes, (values, name, colours) in zip(figure.subplots(1, 2), panels, strict=True):
        if len(maps.positions) == 1:
            axes.plot(maps.positions[0], values, ".-" if len(values) < 100 else "-", color=AFTER, linewidth=1)
            axes.axhline(0, color="0.7", linewidth=0.5)
            axes.set(xlabel=labels[0], ylabel=name)
            continue
        if values.ndim == 2:
            drawn = axes.pcolormesh(*(x.ravel() for x in maps.positions), values, **colours)
        else:
            drawn = axes.scatter(*maps.positions, min(30, 4e4 / len(values)), values, linewidths=0, **colours)
        axes.set(xlabel=labels[0], ylabel=labels[1], facecolor="0.85")
        figure.colorbar(drawn, label=name)
    return figure


def _line(domain: Domain, dim: Any) -> np.ndarray:
    """The positions along an axis if they are in order, and otherwise the numbers of its cells."""
    size, positions = domain.grid.field.sizes[dim], domain.grid.coordinate(dim)
    values = (
        read_whole(positions)[:size]
        if positions is not None and has_positions(domain.grid, dim)
        else np.zeros(size)
    )
    return values if (np.diff(values) > 0).all() or (np.diff(values) < 0).all() else np.arange(size)
