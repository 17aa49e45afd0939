"""Training data: solutions u(t, x), and the contexts and targets drawn from them."""

import math
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

__all__ = ["Gridded", "Solutions", "draw", "in_domain", "product_grid", "random_layout"]

FEWEST, MOST = 4, 200  # context points seen in training


class Solutions(Protocol):
    """A population of functions on a rectangle of time and space."""

    @property
    def domain(self) -> tuple[tuple[float, float], tuple[float, float]]:
        """The ranges of t and of x."""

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
    def domain(self) -> tuple[tuple[float, float], tuple[float, float]]:
        return (float(self.t[0]), float(self.t[-1])), (float(self.x[0]), float(self.x[-1]))

    def observe(self, points: Tensor) -> Tensor:
        function = torch.randint(len(self.u), (len(points), 1))
        i, j = _nearest(self.t, points[..., 0]), _nearest(self.x, points[..., 1])
        return torch.stack([self.t[i], self.x[j], self.u[function, i, j].double()], -1)

    def split(self) -> tuple["Gridded", "Gridded"]:
        order = torch.randperm(len(self.u))
        held = min(math.ceil(len(order) / 10), 256)
        return Gridded(self.t, self.x, self.u[order[held:]]), Gridded(self.t, self.x, self.u[order[:held]])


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
    times = max(
        1, round(count ** (0.5 + 4 * (shape - 0.5) ** 3))
    )  # mostly square, at times one row or column
    grid = product_grid(rows, times, max(1, round(count / times)))
    return torch.where(torch.rand(rows, 1, 1) < 0.75, grid, torch.rand_like(grid))


def in_domain(solutions: Solutions, unit: Tensor) -> Tensor:
    """Points of the unit square, stretched over the solutions' domain."""
    low, high = torch.tensor(solutions.domain, dtype=torch.float64).T
    return low + unit * (high - low)


def draw(solutions: Solutions, layout: Tensor, targets: int) -> tuple[Tensor, Tensor]:
    """Each row's context at `layout`, and uniform targets on the same function, as (t, x, u) in float64."""
    unit = torch.cat([layout, torch.rand(len(layout), targets, 2, dtype=torch.float64)], 1)
    observed = solutions.observe(in_domain(solutions, unit))
    return observed[:, : layout.shape[1]], observed[:, layout.shape[1] :]
