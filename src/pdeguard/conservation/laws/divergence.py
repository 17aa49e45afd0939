"""Local conservation of a flow: ∇ · (ρ u) = source in every cell. `stencils` defines the differences."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pdeguard.errors import InputError, unknown

from ..arrays import Array, Kind, as_real, require
from ..grids import ghosted_gaps
from ..layout import FieldLayout, align
from .base import Law, LinearLaw, for_each_axis
from .bounds import Fixed
from .equations import Equations
from .operators import Memo, OperatorRows
from .stencils import STENCILS, StencilGrid


class DivergenceFree(LinearLaw):
    """∇ · (density u) = source, for a field (..., component, *grid) with components in the order of the axes.

    The law keeps what it has prepared for its grid, so build it once.

    Args:
        coordinates: The cells' centres along each axis of the grid, ascending or descending.
        period: The length of a periodic axis, or one entry for each axis with None where it is not periodic.
        stencil: `"spectral"`, for even and periodic grids; `"central"`; or `"staggered"`, where index i of a
            component lies on the face between cells i - 1 and i of its own axis.
        boundary: For the axes that are not periodic, or one entry for each axis. Nothing flows through a
            `"wall"`. At an `"open"` boundary, a cell whose stencil would leave the grid has no equation.
        obstacles: True for solid cells, where the velocity becomes zero. It broadcasts to (..., *grid).
        density: At the centres, in any unit. It broadcasts to (..., *grid).
        source: What the divergence must be, in units of density · u / coordinate, of that shape too.
    """

    in_torch = False

    def __init__(
        self,
        *coordinates: Array,
        period: float | Sequence[float | None] | None = None,
        stencil: str = "spectral",
        boundary: str | Sequence[str] = "wall",
        obstacles: Array = None,
        density: Array = None,
        source: Array = 0.0,
    ) -> None:
        super().__init__(as_real(source, "source"), 0.0)
        if stencil not in STENCILS:
            raise unknown("stencil", str(stencil), STENCILS)
        if not coordinates:
            raise InputError("DivergenceFree needs the grid, as in DivergenceFree(y, x, period=(1, 1)).")
        periods = for_each_axis(period, len(coordinates), "period")
        ends = for_each_axis(boundary, len(coordinates), "boundary")
        if strays := [end for end in ends if end not in ("wall", "open")]:
            raise unknown("boundary", str(strays[0]), ["wall", "open"])
        gaps = [ghosted_gaps(x, length) for x, length in zip(coordinates, periods, strict=True)]
        self.gaps, self.shape = torch.cat(gaps), tuple(len(gap) - 1 for gap in gaps)
        self.ends = tuple(
            end if length is None else "periodic" for end, length in zip(ends, periods, strict=True)
        )
        self.stencil, self.memo = stencil, Memo()
        self.obstacles = None if obstacles is None else as_real(obstacles, "obstacles")
        self.density = None if density is None else as_real(density, "density")
        if stencil == "spectral" and not (self.grid.even and all(self.grid.periodic)):
            raise InputError(
                "The spectral stencil needs a `period` for each axis, and nodes that divide it evenly. "
                'For other grids give stencil="central" or stencil="staggered".'
            )

    def __repr__(self) -> str:
        return f"DivergenceFree(<grid {self.shape}>, stencil={self.stencil!r}, ends={self.ends})"

    @property
    def grid(self) -> StencilGrid:
        def build() -> StencilGrid:
            gaps = self.gaps.cpu().split([n + 1 for n in self.shape])
            return StencilGrid(
                [gap.numpy().copy() for gap in gaps], [end == "periodic" for end in self.ends], self.stencil
            )

        return self.memo.get("grid", [self.gaps], build)

    def span(self, field: Tensor) -> int:
        wanted = (len(self.shape), *self.shape)
        if tuple(field.shape[-len(wanted) :]) != wanted:
            raise InputError(
                f"DivergenceFree needs a field whose last axes are {wanted}, a component for each axis and "
                f"then the grid, but the field has shape {tuple(field.shape)}."
            )
        return len(wanted)

    def row_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        return self.shape

    def sizes(self, field: Tensor) -> Tensor | None:
        return None if self.grid.even else torch.from_numpy(self.grid.volumes)

    def implied(self, field: Tensor) -> list[Law]:
        """Nothing flows through a wall or within an obstacle."""
        walled = np.array([end == "wall" and self.stencil == "staggered" for end in self.ends])
        if self.obstacles is None and not walled.any():
            return []
        still = torch.from_numpy(self.grid.walls & walled.reshape(-1, *[1] * len(walled))).to(field.device)
        if self.obstacles is not None:
            still = still | (self._on_faces(self._solid(field.shape, field.device).double()) > 0)
        return [Fixed(0.0, still)]

    def state(self, field: Tensor) -> tuple[dict[str, int | None], dict[str, Any]]:
        tensors = {"gaps": None, "obstacles": field.ndim - 1, "density": field.ndim - 1}
        constants = {"shape": self.shape, "ends": self.ends, "stencil": self.stencil}
        return tensors | self._state_of_totals(field), constants

    def equations(self, layout: FieldLayout, span: int) -> tuple[Equations, float]:
        law = self
        if self.obstacles is not None:
            source = self._on_cells(self.total, layout.shape, layout.device, "source")
            law = self.with_total(torch.where(self._solid(layout.shape, layout.device), 0.0, source))
        return LinearLaw.equations(law, layout, span)

    def rows(self, layout: FieldLayout, span: int) -> OperatorRows:
        grid, scale, kept = self.grid, None, None
        if self.obstacles is not None or "open" in self.ends:
            kept = self._with_equations(layout.shape, layout.device)
            kept = layout.per_row(kept, span, "obstacles", self.shape) != 0
        if self.density is not None:
            density = self._on_cells(self.density, layout.shape, layout.device, "density")
            density = torch.where(self._solid(layout.shape, layout.device), 1.0, density)
            scale = layout.non_negative(layout.flatten(self._on_faces(density), "density"), "density")
        return OperatorRows(self.memo.get("operator", [grid], grid.operator), layout, scale, kept)

    def divergence(self, field: Array) -> Array:
        """∇ · (density u) of `field`, of shape (..., *grid) in float64. It is 0 in cells left out."""
        u = as_real(field, "field")
        layout = FieldLayout(u, self.span(u))
        found = self.rows(layout, layout.ndim).apply(layout.flatten(u, "field"))
        return Kind.of(field).restore(found.unflatten(-1, self.shape))

    def _on_cells(self, values: Tensor, shape: Sequence[int], device: torch.device, name: str) -> Tensor:
        cells = (*shape[: -1 - len(self.shape)], *self.shape)
        values = align(
            values.to(device, torch.float64), cells, name, "the field's shape without its components,"
        )
        return values.expand(*values.shape[: -len(self.shape)], *self.shape)

    def _solid(self, shape: Sequence[int], device: torch.device) -> Tensor:
        given = torch.zeros(()) if self.obstacles is None else self.obstacles
        require(~given.isnan(), "obstacles", "NaN")
        return self._on_cells(given, shape, device, "obstacles") != 0

    def _on_faces(self, cells: Tensor) -> Tensor:
        """Values at the centres, moved to where each component lies."""
        count, found = len(self.shape), []
        for axis, end in enumerate(self.ends, -count):
            before = (
                cells.narrow(axis, -1 if end == "periodic" else 0, 1),
                cells.narrow(axis, 0, self.shape[axis] - 1),
            )
            found.append((cells + torch.cat(before, axis)) / 2 if self.stencil == "staggered" else cells)
        return torch.stack(found, -1 - count)

    def _with_equations(self, shape: Sequence[int], device: torch.device) -> Tensor:
        """The central stencil keeps the equation of a solid cell, which stops the flow into it."""
        inside = np.ones(self.shape, bool)
        for axis, end in enumerate(self.ends):
            if end == "open":
                inside.swapaxes(0, axis)[[-1, 0] if self.stencil == "central" else -1] = False
        kept = torch.from_numpy(inside).to(device)
        return kept if self.stencil == "central" else kept & ~self._solid(shape, device)
