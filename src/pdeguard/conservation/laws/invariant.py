"""Nonlinear laws f(u) = b, met by solving f(uₖ) + ∇f(uₖ) · (u - uₖ) = b again and again."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from pdeguard.errors import InputError

from ..arrays import Array, as_real
from ..layout import FieldLayout
from ..postponed import postponable
from .base import Law
from .equations import Equations, Sums
from .integral import Integral


class Invariant(Law):
    """function(u) = total, for any differentiable function.

    Args:
        function: Written with torch. It takes the field in double precision and reduces some trailing axes,
            giving one real value for each index of the others.
        total: Broadcasts to those values.
        tolerance: On the residual, relative to the larger of |total| and Σ|uᵢ ∂f/∂uᵢ| / 2.
    """

    def __init__(
        self, function: Callable[[Tensor], Tensor], total: Array, *, tolerance: float = 1e-12
    ) -> None:
        if not callable(function) or not tolerance > 0:
            raise InputError("An Invariant needs a function of the field, and a positive `tolerance`.")
        self._function, self.total, self.tolerance = function, as_real(total, "total"), tolerance
        self.weights: Tensor | None = None  # the cell sizes, where they are known

    @classmethod
    @postponable
    def quadratic(
        cls, *coordinates: Array, total: Array, tolerance: float = 1e-12, **grid: Array
    ) -> "Invariant":
        """Σ wᵢ |uᵢ|² = total, such as an energy or a wave function's norm.

        Args:
            coordinates, grid: They give the weights w, as the arguments of `Integral` do.
            total: In the units of w u². It broadcasts over the axes that are not summed.
            tolerance: On the residual, relative to `total`.
        """
        return Quadratic(Integral(*coordinates, total=total, **grid), tolerance)

    def function(self, u: Tensor) -> Tensor:
        return self._function(u)

    def on_real_pairs(self) -> "Invariant":
        """The same law, for a complex field whose real and imaginary parts lie along a new last axis."""
        law = Invariant(lambda pairs: self.function(torch.complex(*pairs.unbind(-1))), self.total)
        law.tolerance, law.weights = self.tolerance, None if self.weights is None else self.weights[..., None]
        return law

    def span(self, field: Tensor) -> int:
        shape = self.evaluate(field.detach().double().nan_to_num().requires_grad_()).shape
        if len(shape) >= field.ndim or shape != field.shape[: len(shape)]:
            raise InputError(
                f"An Invariant's function must reduce trailing axes of the field {tuple(field.shape)}, "
                f"but gives shape {tuple(shape)}. Use one Invariant for each quantity."
            )
        return field.ndim - len(shape)

    def sizes(self, field: Tensor) -> Tensor | None:
        return self.weights

    def evaluate(self, field: Tensor) -> Tensor:
        try:
            value = self.function(field)
        except (TypeError, RuntimeError) as error:
            raise InputError(
                f"An Invariant's function must work on a torch tensor, but failed: {error}"
            ) from error
        if not isinstance(value, Tensor) or value.is_complex():
            raise InputError("An Invariant's function must return a real torch tensor.")
        return value

    def values(self, u: Tensor, layout: FieldLayout) -> Tensor:
        """f(u), as (..., *batch, rows). The function sees one sample of a stack at a time."""
        if u.ndim > len(layout.batch) + 1:
            return torch.stack([self.values(one, layout) for one in u])
        return self.evaluate(layout.unflatten(u)).reshape(*layout.batch, -1)

    def linearised(self, u: Tensor, layout: FieldLayout, total: Tensor) -> tuple[Equations, Tensor]:
        """The tangent equations at `u`, and the residual there as a multiple of the tolerance."""
        with torch.inference_mode(False), torch.enable_grad():
            point = u if u.requires_grad else u.clone().requires_grad_()
            value = self.values(point, layout)
            if not value.requires_grad:
                raise InputError("An Invariant's function must be differentiable with torch.")
            (slope,) = torch.autograd.grad(value.sum(), point, create_graph=u.requires_grad)
        left = self.values(u, layout) - total
        rows = Sums(slope.nan_to_num(0.0, 0.0, 0.0), total.shape[-1])
        size = torch.maximum(rows.mapped(torch.abs).apply(u.abs()) / 2, total.abs()).clamp(min=1e-300)
        excess = (left.abs() / size / self.tolerance).nan_to_num(math.inf).amax(-1).detach()
        aim = rows.apply(u) - left.nan_to_num(0.0, 0.0, 0.0)
        return Equations([rows], aim, torch.zeros_like(total), layout.n), excess


class Quadratic(Invariant):
    """Σ wᵢ |uᵢ|² = total. It holds no function of the user's, so it can be traced."""

    weights: Tensor

    def __init__(self, integral: Integral, tolerance: float) -> None:
        super().__init__(self.function, integral.total, tolerance=tolerance)
        self.weights, self.ndim, self.integral = integral.weights, integral.ndim, integral

    def span(self, field: Tensor) -> int:
        return self.ndim or self.integral.span(field)

    def function(self, u: Tensor) -> Tensor:
        return Integral(weights=self.weights, total=0.0, ndim=self.span(u)).integrate((u * u.conj()).real)

    def state(self, field: Tensor) -> tuple[dict[str, int | None], dict[str, Any]]:
        span = self.span(field)
        return {"weights": field.ndim, "total": field.ndim - span}, {
            "ndim": span,
            "tolerance": self.tolerance,
        }
