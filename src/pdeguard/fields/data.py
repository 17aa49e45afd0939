"""Training data: solutions u(t, x), and the contexts and targets drawn from them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

__all__ = ["Gridded", "Solutions", "draw", "in_domain", "product_grid", "random_layout"]

FEWEST, MOST = 4, 200  # context points seen in training
KNOTS = 33
CROWDED = 0.2  # an axis is crowded if a node lies this share of its length from its even place


class Solutions(Protocol):
    """A population of functions on a rectangle of time and space."""

    @property
    def domain(self) -> tuple[Sequence[float], Sequence[float]]:
        """The ends of t and of x, with any knots between. Each span between knots matters as much as any."""

    def observe(self, points: Tensor) -> Tensor:
        """Pick a function for each row of `points` (rows, n, 2), and give (t, x, u) at or near them."""

    def split(self) -> tuple["Solutions", "Solutions | None"]:
        """Functions to train on and functions to check on; None for the latter if none is ever seen twice."""


@dataclass(frozen=True)
class Gridded:
    """Values `u` (functions, times, positions) on increasing coordinates `t` and `x`.

    An observation moves to the nearest node: interpolation would turn a moving shock into two steps.
    """

    t: Tensor
    x: Tensor
    u: Tensor

    @property
    def domain(self) -> tuple[list[float], list[float]]:
        return _knots(self.t), _knots(self.x)

    def observe(self, points: Tensor) -> Tensor:
        function = torch.randint(len(self.u), (len(points), 1))
        i, j = _nearest(self.t, points[..., 0]), _nearest(self.x, points[..., 1])
        return torch.stack([self.t[i], self.x[j], self.u[function, i, j].double()], -1)

    def split(self) -> tuple["Gridded", "Gridded"]:
        order = torch.randperm(len(self.u))
        held = min(math.ceil(len(order) / 10), 256)
        return Gridded(self.t, self.x, self.u[order[held:]]), Gridded(self.t, self.x, self.u[order[:held]])


def _knots(nodes: Tensor) -> list[float]:
    """A grid is crowded where the field has detail, so such an axis is measured in nodes, not in length."""
    shares = torch.linspace(0, 1, min(len(nodes), KNOTS), dtype=nodes.dtype)
    knots = nodes.quantile(shares)
    crowded = ((knots - nodes[0]) / (nodes[-1] - nodes[0]) - shares).abs().max() > CROWDED
    return (knots if crowded else knots[[0, -1]]).tolist()


def _nearest(nodes: Tensor, values: Tensor) -> Tensor:
    return torch.bucketize(values.contiguous(), (nodes[1:] + nodes[:-1]) / 2)


def product_grid(rows: int, times: int, positions: int) -> Tensor:
    """Fixed sensors read several times, in the unit square: a time in each equal span, at uniform x."""
    t = (torch.arange(times)[:, None] + torch.rand(rows, times, 1, dtype=torch.float64)) / times
    x = torch.rand(rows, 1, positions, dtype=torch.float64)
    return torch.stack(torch.broadcast_tensors(t, x), -1).flatten(1, 2)


def random_layout(rows: int) -> Tensor:
    """Context points in the unit square, of a random number, each row a product grid or scattered."""
    size, shape = torch.rand(2).tolist()
    count = FEWEST + (MOST - FEWEST) * size**1.5
    # Mostly square, and now and then one row or column.
    times = max(1, round(count ** (0.5 + 4 * (shape - 0.5) ** 3)))
    grid = product_grid(rows, times, max(1, round(count / times)))
    return torch.where(torch.rand(rows, 1, 1) < 0.75, grid, torch.rand_like(grid))


def in_domain(solutions: Solutions, unit: Tensor) -> Tensor:
    """Points of the unit square, stretched over the solutions' domain."""
    axes = zip(unit.unbind(-1), solutions.domain, strict=True)
    stretched = [np.interp(shares.numpy(), np.linspace(0, 1, len(knots)), knots) for shares, knots in axes]
    return torch.from_numpy(np.stack(stretched, -1))


def draw(solutions: Solutions, layout: Tensor, targets: int) -> tuple[Tensor, Tensor]:
    """Each row's context at `layout`, and uniform targets on the same function, as (t, x, u) in float64."""
    unit = torch.cat([layout, torch.rand(len(layout), targets, 2, dtype=torch.float64)], 1)
    observed = solutions.observe(in_domain(solutions, unit))
    return observed[:, : layout.shape[1]], observed[:, layout.shape[1] :]
