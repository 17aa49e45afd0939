"""The fields that the inequalities allow, and the nearest of them under a diagonal covariance.

Within bounds alone that is clip(y). Under an order, it is an isotonic regression: cells that are out of order
are pooled at their weighted mean.
"""

import copy
import math
from collections.abc import Callable, Sequence
from functools import cached_property
from graphlib import CycleError, TopologicalSorter
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from pdeguard.errors import InputError

from ..arrays import carry_gradient, is_differentiated, needs_gradient
from ..laws.bounds import representable
from ..laws.order import OrderLaw
from ..layout import FieldLayout, subset


class Order:
    """The order laws of a problem, as a forest along one axis.

    `cells` has a row for each line of cells along that axis. Children come before their `parents`, and are at
    most their parents if `sign` is 1, or at least if it is -1.
    """

    def __init__(self, laws: Sequence[tuple[OrderLaw, int]], layout: FieldLayout) -> None:
        if len(spans := {span for _, span in laws}) > 1:
            raise InputError("A field can take Monotone and Ordered laws along one axis only.")
        span = spans.pop()
        lines = torch.arange(layout.n, device=layout.device).reshape(layout.event).movedim(-span, -1)
        lines = lines.reshape(-1, layout.event[-span])
        chains = [law.chain(lines.shape[1]) for law, _ in laws]
        self.chains = [lines[:, torch.from_numpy(np.asarray(chain))] for chain in chains]
        self.sign, self.cells, self.parents = 1, self.chains[0], np.arange(1, len(chains[0]) + 1)
        if len(chains) > 1:
            self.sign, nodes, self.parents = _forest({pair for chain in chains for pair in pairwise(chain)})
            self.cells = lines[:, nodes]

    def rising(self, x: Tensor, *, backwards: bool = False) -> Tensor:
        """The least field above `x` that is in order, or in the reverse order."""
        for cells in self.chains * len(self.chains):
            cells = cells.flip(-1) if backwards else cells
            x = x.index_copy(-1, cells.flatten(), x[..., cells].cummax(-1).values.flatten(-2))
        return x

    def reads(self, absent: Tensor) -> Tensor:
        """The ordered cells, but for lines that are wholly `absent`."""
        present = ~absent[..., self.cells].all(-1, keepdim=True).expand(*absent.shape[:-1], *self.cells.shape)
        return torch.zeros_like(absent).index_copy(-1, self.cells.flatten(), present.flatten(-2))


def _forest(pairs: set[tuple[int, int]]) -> tuple[int, list[int], np.ndarray]:
    """The sign, the nodes and their parents' places, for uᵢ ≤ uⱼ at each (i, j). A root's is past the end."""
    for sign in (1, -1):
        parents = dict((i, j) if sign > 0 else (j, i) for i, j in sorted(pairs))
        if len(parents) == len(pairs):
            try:
                nodes = [*TopologicalSorter({a: [b] for a, b in parents.items()}).static_order()][::-1]
            except CycleError as error:
                raise InputError(f"The order of the channels runs in a circle: {error.args[1]}.") from None
            places = {node: place for place, node in enumerate(nodes)}
            return (
                sign,
                nodes,
                np.array([places[parents[node]] if node in parents else len(nodes) for node in nodes]),
            )
    raise InputError(
        "Ordered laws may put several channels directly below one, or several directly above one, but not "
        f"both. These ask for uᵢ ≤ uⱼ at (i, j) = {sorted(pairs)[:10]}."
    )


class Face:
    """A projection onto the region: its `point`, and the face of the region on which that lies."""

    def __init__(
        self, point: Tensor, free: Tensor | Callable[[], Tensor], pools: tuple[Tensor, Tensor] | None = None
    ) -> None:
        self.point, self._free = point, free
        self.pools = pools  # for each cell: the label of its run of equal values, and its share of that run

    @cached_property
    def free(self) -> Tensor:
        """1 for the cells that no bound holds, and else 0. Most trial steps never ask."""
        return self._free() if callable(self._free) else self._free

    def tangent(self, x: Tensor) -> Tensor:
        """P x, where P is the Jacobian of the projection."""
        if self.pools is not None:
            labels, terms = torch.broadcast_tensors(self.pools[0], self.pools[1] * x)
            x = _pool(terms, labels, "sum")
        return self.free * x


class Region:
    """The fields between `lower` and `upper`, of shape (*batch, n), and in `order` if there is one."""

    def __init__(
        self, lower: Tensor, upper: Tensor, order: Order | None, layout: FieldLayout, dtype: torch.dtype
    ) -> None:
        self.order = order
        if order is not None:
            lower, upper = order.rising(lower), -order.rising(-upper, backwards=True)
        lower, upper = torch.broadcast_tensors(*representable(lower, upper, dtype))
        room = (lower <= upper) & (lower < math.inf) & (upper > -math.inf)
        if layout.strict and not room.all():
            raise InputError(
                f"The bounds leave no room in {int((~room).sum())} of {room.numel()} cells: the first must "
                f"be at least {lower[~room][0]:.9g} and at most {upper[~room][0]:.9g}."
            )
        self.lower, self.upper = (layout.admit(side, room, "bounds", "crossed") for side in (lower, upper))

    def among(self, chosen: Tensor) -> "Region":
        """The region of the chosen problems, along one axis."""
        region = copy.copy(self)
        region.lower, region.upper = subset(self.lower, chosen), subset(self.upper, chosen)
        return region

    def rising(self, x: Tensor) -> Tensor:
        return x if self.order is None else self.order.rising(x)

    def clip(self, y: Tensor) -> Tensor:
        """Within the bounds, for a `y` with no gradient. One `clamp` between tensors is not vectorised."""
        return y.maximum(self.lower).clamp_max_(self.upper)

    def face(self, point: Tensor) -> Face:
        """That of a point within the bounds, where there is no order."""
        return Face(
            point, lambda: (point - self.lower).detach().clamp_(max=(self.upper - point).detach()).sign_()
        )

    def nearest(self, y: Tensor, variance: Tensor) -> Face:
        """Minimises Σ (uᵢ - yᵢ)² / varianceᵢ over the region. A cell on its bound counts as held."""
        if self.order is None and not is_differentiated(y, self.lower, self.upper):
            return self.face(self.clip(y))
        if self.order is None:
            below, above = y <= self.lower, y >= self.upper
            return self.face(torch.where(below, self.lower, torch.where(above, self.upper, y)))
        from ..compiled.pooling import pool_adjacent

        order, relative = self.order, variance / variance.detach().amax(-1, keepdim=True).clamp(min=1e-300)
        y, weight, lower, upper = torch.broadcast_tensors(
            y, 1 / relative.clamp(min=1e-100), self.lower, self.upper
        )
        given = (y, weight, lower, upper) if order.sign > 0 else (-y, weight, -upper, -lower)
        found = pool_adjacent(*map(_matrix, given), order.cells.contiguous().numpy(force=True), order.parents)
        point, labels, free = (torch.from_numpy(x).reshape(y.shape).to(y.device) for x in found)
        point = order.sign * point
        face = Face(point, free.double(), (labels, weight / _pool(weight, labels, "sum")))
        if needs_gradient(y, weight, lower, upper):
            floor, ceiling = _pool(lower, labels, "amax"), _pool(upper, labels, "amin")
            held = torch.where(free, 0.0, torch.where(point == floor, floor, ceiling))
            face.point = carry_gradient(point, face.tangent(y) + held)
        return face


def _matrix(x: Tensor) -> np.ndarray:
    return x.reshape(-1, x.shape[-1]).contiguous().numpy(force=True)


def _pool(x: Tensor, labels: Tensor, reduction: str) -> Tensor:
    """Gives each cell the reduction of `x` over the cells that share its label."""
    return torch.zeros_like(x).scatter_reduce(-1, labels, x, reduction, include_self=False).gather(-1, labels)
