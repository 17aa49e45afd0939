"""Cell sizes from coordinates.

Coordinates run along the last axis, in either direction. Sizes are positive and float64: a tensor for a
tensor, and otherwise a NumPy array.
"""

import math

import numpy as np
import torch
from torch import Tensor

from pdeguard.errors import InputError

from .arrays import Array, Kind, as_real, loopable, require, settled, surely_finite, traced

_SAME_POINT = 0.01  # of a cell: far above float32 rounding, and far below a real gap
_EVEN = 1e-3  # of a cell: nodes so near to an even grid differ from it by their rounding
_LONG = 10**5  # nodes, from which a compiled loop is worth loading


def trapezoid(nodes: Array) -> Array:
    """Weights of the trapezoid rule, from the first node to the last."""
    x = as_real(nodes, "coordinates")
    if x.ndim == 1 and len(x) >= _LONG and loopable(x) and not x.requires_grad:
        from .compiled.quadrature import share_gaps

        if share_gaps(x.contiguous().numpy(), sizes := np.empty(len(x))):
            return Kind.of(nodes).restore(torch.from_numpy(sizes))
    return Kind.of(nodes).restore(_share(_gaps(_coordinates(x)), 0.0))


def periodic(nodes: Array, period: float) -> Array:
    """Weights on a circle of length `period`. A repeated endpoint shares one weight with the first node."""
    gaps, closing = _around(_coordinates(nodes), period)
    return Kind.of(nodes).restore(_share(gaps.abs(), closing))


def ghosted_gaps(centres: Array, period: float | None) -> Tensor:
    """The n + 1 signed steps between n centres and a ghost beyond each end. On an even grid, all equal."""
    x = _coordinates(centres).detach().cpu()
    if x.ndim != 1:
        raise InputError(
            f"Give one 1-D array for each axis, but these coordinates have shape {tuple(x.shape)}."
        )
    if period is None:
        inner = _gaps(x)
        gaps, step = torch.cat([inner[:1], inner, inner[-1:]]), inner.mean()
    else:
        inner, closing = _around(x, period)
        if not closing:
            raise InputError(f"The last node repeats the first, a period of {period:g} later. Leave it out.")
        closing, step = closing * inner[0].sign(), period / len(x) * inner[0].sign()
        gaps = torch.cat([closing, inner, closing])
    return step.repeat(len(gaps)) if (gaps - step).cumsum(0).abs().max() <= _EVEN * step.abs() else gaps


def cell_edges(centres: Array) -> Array:
    """The n + 1 edges of n cells: midway between centres, and half a gap beyond each end."""
    x = _coordinates(centres)
    half = _gaps(x) / 2
    edges = [x[..., :1] - half[..., :1], x[..., :-1] + half, x[..., -1:] + half[..., -1:]]
    return Kind.of(centres).restore(torch.cat(edges, -1))


def widths(edges: Array) -> Array:
    """Widths of the n cells between n + 1 edges."""
    return Kind.of(edges).restore(_gaps(_coordinates(edges)).abs())


def cells(centres: Array) -> Array:
    """Widths of cells from their centres. An even periodic grid with no repeated endpoint is one case."""
    return widths(cell_edges(centres))


def latitude_bands(latitudes: Array, *, edges: bool = False) -> Array:
    """The difference of sin(latitude) across each band, which sums to 2 over a globe.

    Latitudes are in degrees: the bands' centres, or their n + 1 edges if `edges` is set.
    """
    degrees = _coordinates(latitudes)
    require(degrees.abs() <= 90.001, "latitudes", "values beyond ±90°", "Latitude comes before longitude.")
    bounds = degrees if edges else cell_edges(degrees)
    return Kind.of(latitudes).restore(widths(bounds.clamp(-90, 90).deg2rad().sin()))


def longitude_widths(longitudes: Array) -> Array:
    """Widths in radians of cells centred on longitudes in degrees, for a globe or a region.

    The longitudes may cross 0° or 180°, and a globe may repeat its first meridian.
    """
    degrees = _unwrap(_coordinates(longitudes), 360.0)
    sizes = cells(degrees)
    closes = bool((sizes.sum(-1) >= 360).all())
    return Kind.of(longitudes).restore((periodic(degrees, 360.0) if closes else sizes).deg2rad())


def _coordinates(array: Array) -> Tensor:
    x = as_real(array, "coordinates").double()
    if x.ndim == 0 or x.shape[-1] < 2:
        raise InputError(f"An axis needs at least 2 coordinates, but these have shape {tuple(x.shape)}.")
    if not surely_finite(x):
        require(x.isfinite(), "coordinates", "NaN or infinite")
    return x


def _gaps(x: Tensor) -> Tensor:
    """The steps between neighbours, which must all have one sign."""
    gaps = x.diff()
    if not settled((gaps.amin(-1) > 0) | (gaps.amax(-1) < 0)):
        advice = "Give one sorted 1-D array for each axis, or the cell sizes as `weights=`."
        onward = gaps * gaps.sum(-1, keepdim=True).sign() > 0
        require(onward, "coordinates", "repeated or unsorted steps", advice)
    return gaps


def _around(x: Tensor, period: float) -> tuple[Tensor, Tensor]:
    """The steps between nodes on a circle, and the length of that from the last to the first."""
    if not 0 < period < math.inf:
        raise InputError(f"`period` must be a positive length, such as 360 or 2 * pi, but is {period!r}.")
    gaps = _gaps(_unwrap(x, period))
    closing = period - gaps.abs().sum(-1, keepdim=True)
    slack = _SAME_POINT * gaps.abs().amin(-1, keepdim=True)
    if not traced(x) and (closing < -slack).any():
        raise InputError(f"The nodes span {period - closing.min():g}, more than their period of {period:g}.")
    return gaps, torch.where(closing > slack, closing, 0.0)


def _share(gaps: Tensor, closing: Tensor | float) -> Tensor:
    """Each node takes half of the gap on either side. The `closing` gap joins the last node to the first."""
    sums = torch.nn.functional.pad(gaps, (0, 1))
    sums[..., 1:] += gaps
    sums[..., :: gaps.shape[-1]] += closing
    return sums.mul_(gaps[..., :1].detach().sign() / 2)


def _unwrap(x: Tensor, period: float) -> Tensor:
    """Undoes a jump back by one period, as in 350, 355, 0, 5."""
    gaps = x.diff()
    direction = gaps.sign().sum(-1, keepdim=True).sign()
    jumps = (gaps * direction < -period / 2).cumsum(-1)
    return torch.cat([x[..., :1], x[..., 1:] + jumps * direction * period], -1)
