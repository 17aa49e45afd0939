"""A diagonal prior after observing that its second differences along the last axis are small.

With V = diag(v), stencils D = (1, -2, 1) and noise variances R, A = R + D V Dᵀ is pentadiagonal and

    μ' = μ - V Dᵀ A⁻¹ D μ,    Σ' = V - V Dᵀ A⁻¹ D V = (V⁻¹ + Dᵀ R⁻¹ D)⁻¹.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from .banded import Pentadiagonal
from .covariance import Covariance, Noise, Shift, require_density, root


class Smoothed(Covariance):
    """Σ', for problems whose cells are consecutive profiles of `length` points."""

    def __init__(self, variance: Tensor, length: int, rho: float, r: Tensor | None = None) -> None:
        self.length, self.rho = length, rho
        self.v = self._profiles(variance)
        (va, vb, vc), (a, b, c) = _stencil(self.v), _stencil(root(self.v))
        own = va + 4 * vb + vc
        if r is None:  # three certain points in a row cannot move in any case
            r = torch.where(own > 0, own - 4 * rho * b * (a + c) + 2 * rho**2 * a * c, 1.0)
        self.r = r
        # A is held as R^(-1/2) A R^(-1/2), which has no units.
        self.unit = s = self.r.rsqrt()
        self.bands = (1 + own * s * s, -2 * (vb + vc) * s * _ahead(s, 1), vc * s * _ahead(s, 2))
        self.system = Pentadiagonal(*self.bands)

    def smooth(self, x: Tensor, observed: Tensor | float = 0.0) -> Tensor:
        """x - V Dᵀ A⁻¹ (D x - observed)."""
        x = self._profiles(x)
        multiplier = self.unit * self.system.solve(self.unit * (x.diff(n=2) - observed))
        return (x - self.v * _adjoint(multiplier)).flatten(-2)

    def diagonal(self) -> Tensor:
        z0, z1, z2 = (z * self.unit * _ahead(self.unit, k) for k, z in enumerate(self.system.inverse_bands()))
        inner = pad(z0, (0, 2)) + 4 * pad(z0 - z1, (1, 1)) + pad(z0 - 4 * z1 + 2 * z2, (2, 0))
        return (self.v - self.v * inner * self.v).flatten(-2)

    def independent(self) -> Tensor:
        return self.step_variance()

    def times(self, x: Tensor) -> Tensor:
        return self.smooth(self.v.flatten(-2) * x)

    def draw(self, noise: Noise) -> Tensor:
        v = self.v.flatten(-2)
        observed = self.r.sqrt() * noise(self.r.shape[-2:].numel()).unflatten(-1, self.r.shape[-2:])
        return self.smooth(root(v) * noise(v.shape[-1]), observed)

    def given(self, fixed: Tensor) -> tuple[Covariance, Shift]:
        rest = Smoothed(torch.where(fixed, 0.0, self.v.flatten(-2)), self.length, self.rho, self.r)
        return rest, rest.smooth

    def energy(self, x: Tensor, absent: Tensor) -> Tensor:
        require_density(self.v > 0)
        x = self._profiles(x)
        own = (x**2 / self.v + self.v.log()).sum(-1) + (x.diff(n=2) ** 2 / self.r).sum(-1)
        return (own - self.system.log_det()).sum(-1)

    def condition_number(self) -> Tensor:
        """Gershgorin's bound L on the eigenvalues of V Σ'⁻¹, which are at least 1."""
        diagonal, first, second = (band.detach().abs() for band in self.bands)
        below = pad(first, (1, 0))[..., :-1] + pad(second, (2, 0))[..., :-2]
        return (diagonal + first + second + below).flatten(-2).amax(-1, keepdim=True)

    def step_variance(self) -> Tensor:
        """V / L, the largest multiple of V that is known to lie below Σ'."""
        return self.v.flatten(-2) / self.condition_number()

    def descent(self, x: Tensor) -> Tensor:
        """(V / L) Σ'⁻¹ x."""
        curved = self.v * _adjoint(self._profiles(x).diff(n=2) / self.r)
        return (x + curved.flatten(-2)) / self.condition_number()

    def _profiles(self, x: Tensor) -> Tensor:
        return x.unflatten(-1, (-1, self.length))


def _stencil(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    return x[..., :-2], x[..., 1:-1], x[..., 2:]


def _ahead(x: Tensor, steps: int) -> Tensor:
    return pad(x, (0, steps))[..., steps:]


def _adjoint(y: Tensor) -> Tensor:
    return pad(y, (2, 2)).diff(n=2)
