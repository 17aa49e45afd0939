"""Solves (G diag(v) Gᵀ + σ_G²) λ = r by conjugate gradients, for more equations than are worth a factor."""

import torch
from torch import Tensor

from .arrays import needs_gradient
from .equations import Equations

_PATIENCE = 1000  # iterations with no new best residual, after which rounding or a contradiction has won


class ConjugateGradients:
    """Each call gains about eight digits, and takes O(n + m) memory."""

    def __init__(self, equations: Equations, variance: Tensor) -> None:
        self.equations, self.variance = equations, variance
        self.diagonal = (equations.mapped(torch.square).apply(variance) + equations.noise).detach()
        self.jacobi = torch.where(self.diagonal > 1e-290, 1 / self.diagonal, 0.0)

    def __call__(self, r: Tensor) -> Tensor:
        solution = self._iterate(r)
        left = r - self._times(solution)
        if not needs_gradient(left):
            return solution
        # λ + S⁻¹ (r - S λ) has the derivative of the solution. S⁻¹ is needed on the way back only.
        zero = left - left.detach()
        zero.register_hook(lambda gradient: None if gradient is None else self._iterate(gradient))
        return solution + zero

    def _times(self, x: Tensor) -> Tensor:
        return self.equations.apply(self.variance * self.equations.adjoint(x)) + self.equations.noise * x

    @torch.no_grad()
    def _iterate(self, r: Tensor) -> Tensor:
        x = best = torch.zeros_like(r)
        direction = self.jacobi * r
        first = least = norm = _dot(r, direction)
        waited = 0
        while waited < _PATIENCE and (working := (least > 1e-16 * first) & (norm < 1e8 * least)).any():
            image = self._times(direction)
            curvature = _dot(direction, image)
            step = torch.where(working & (curvature > 0), norm / curvature, 0.0)
            x, r = x + step * direction, r - step * image
            norm, before = _dot(r, self.jacobi * r), norm
            direction = self.jacobi * r + torch.where(working, norm / before, 0.0) * direction
            waited = 0 if (norm < 0.999 * least).any() else waited + 1
            best, least = torch.where(norm < least, x, best), torch.minimum(norm, least)
        return best


def _dot(a: Tensor, b: Tensor) -> Tensor:
    return (a * b).sum(-1, keepdim=True)
