"""Cell widths along one straight axis, whose points may be nodes or the centres of cells."""

import math
from collections.abc import Callable

import numpy as np

from pdeguard.conservation import grids


def evened(points: np.ndarray) -> np.ndarray:
    """The points in float64, and exactly evenly spaced if they are so but for their rounding."""
    even = np.linspace(float(points[0]), float(points[-1]), len(points))
    close = np.abs(points - even).max() <= 2 * np.finfo(np.float32).eps * np.abs(even).max()
    return even if close and points.dtype == np.float32 else points.astype(np.float64)


def axis_widths(
    points: np.ndarray, spacing: str | None, ends_agree: Callable[[], bool]
) -> tuple[np.ndarray, str]:
    """The width that each point stands for, and the rule in words.

    Args:
        points: in any order.
        spacing: "nodes", "cells" or "periodic", if that is known.
        ends_agree: whether the field has the same values at both ends of the axis.
    """
    order = np.argsort(points)
    x = evened(points[order])
    if spacing == "periodic":
        nodes = ends_agree() and _are_nodes(x)
        rule = "periodic, its repeated endpoint counted once" if nodes else "periodic"
    else:
        nodes = spacing == "nodes" if spacing else _are_nodes(x)
        rule = "nodes, by the trapezoid rule" if nodes else "cell centres, with edges midway"
    widths = np.empty_like(x)
    widths[order] = grids.trapezoid(x) if nodes else grids.cells(x)
    return widths, rule


def _are_nodes(x: np.ndarray) -> bool:
    """Whether the first and last points lie on the ends of the domain.

    Domains end on round numbers: 0, 0.1, ..., 1 are nodes, while 0.05, ..., 0.95 are centres, and so in
    effect are 0, 0.1, ..., 0.9. Where that does not decide, an even count of evenly spaced points is cells.
    """
    gaps = np.diff(x)
    even = bool(np.ptp(gaps) <= 1e-2 * gaps.mean())
    step = gaps.mean()
    error = min(1e-6 * np.abs(x).max(), 1e-2 * step)
    as_nodes = _roundness(x[0], x[-1], error)
    as_cells = _roundness(x[0] - gaps[0] / 2, x[-1] + gaps[-1] / 2, error)
    if not even:
        return as_nodes >= as_cells
    as_cells = max(as_cells, _roundness(x[0], x[-1] + step, error), _roundness(x[0] - step, x[-1], error))
    return as_nodes > as_cells or (as_nodes == as_cells and len(x) % 2 == 1)


def _roundness(start: float, end: float, error: float) -> float:
    """The largest power of ten, in units of 1 or π, that both ends are multiples of; 0 if there is none."""
    if not 0 < error < math.inf:
        return 0.0
    top = math.floor(math.log10(max(abs(start), abs(end))) + 1e-3)
    for power in (10.0**exponent for exponent in range(top, top - 4, -1)):
        for unit in (math.pi * power, power):
            if unit > 20 * error and all(abs(x - unit * round(x / unit)) <= error for x in (start, end)):
                return power
    return 0.0
