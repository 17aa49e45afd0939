"""Covariances Σ over the n cells of each problem. Vectors have shape (..., *batch, n)."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from pdeguard.errors import InputError

from ..laws.equations import Equations

Noise = Callable[[int], Tensor]  # gives standard normal draws of shape (count, *batch, size)
Shift = Callable[[Tensor], Tensor]  # from the change in some cells, the expected change in the others

THIN = 1e-3  # the share of all variance below which the cells' own cannot be relied on to reach a total
NEGLIGIBLE = 1e-8  # the share of one cell's variance below which its own counts as none


class Covariance:
    """Σ, known through the few operations that the update needs."""

    rank = 1  # the columns of U in `split`

    def diagonal(self) -> Tensor:
        raise NotImplementedError

    def times(self, x: Tensor) -> Tensor:
        """Σ x."""
        raise NotImplementedError

    def gram(self, equations: Equations) -> Tensor:
        """G Σ Gᵀ."""
        return equations.sandwich(self.times)

    def independent(self) -> Tensor:
        """The part of the diagonal that is known to be shared with no other cell."""
        return torch.zeros_like(self.diagonal())

    def draw(self, noise: Noise) -> Tensor:
        """Draws from N(0, Σ)."""
        raise NotImplementedError

    def split(self) -> tuple[Tensor, Tensor]:
        """v and U with diag(v) + U Uᵀ = Σ, or as near as leaves v > 0 in every uncertain cell."""
        raise NotImplementedError

    def given(self, fixed: Tensor) -> tuple["Covariance", Shift]:
        """The covariance given the `fixed` cells f, and r ↦ Σ Σ_ff⁻¹ r for r that is zero elsewhere."""
        raise NotImplementedError

    def energy(self, x: Tensor, absent: Tensor) -> Tensor:
        """xᵀ Σ⁻¹ x + log det Σ, over the cells that are not `absent`, where x is zero."""
        raise NotImplementedError


class Diagonal(Covariance):
    def __init__(self, variance: Tensor) -> None:
        self.variance = variance

    def diagonal(self) -> Tensor:
        return self.variance

    def independent(self) -> Tensor:
        return self.variance

    def times(self, x: Tensor) -> Tensor:
        return self.variance * x

    def gram(self, equations: Equations) -> Tensor:
        return equations.gram(self.variance)

    def draw(self, noise: Noise) -> Tensor:
        return root(self.variance) * noise(self.variance.shape[-1])

    def given(self, fixed: Tensor) -> tuple[Covariance, Shift]:
        return Diagonal(torch.where(fixed, 0.0, self.variance)), lambda r: r

    def energy(self, x: Tensor, absent: Tensor) -> Tensor:
        v = torch.where(absent, 1.0, self.variance)
        require_density(v > 0)
        return (x**2 / v + v.log()).sum(-1)


class LowRank(Covariance):
    """diag(v) + U Uᵀ, with U of shape (*batch, n, k)."""

    def __init__(self, variance: Tensor, factor: Tensor) -> None:
        self.own, self.factor, self.rank = Diagonal(variance), factor, factor.shape[-1]
        self.marginal = variance + factor.square().sum(-1)

    def diagonal(self) -> Tensor:
        return self.marginal

    def independent(self) -> Tensor:
        return self.own.variance

    def times(self, x: Tensor) -> Tensor:
        return self.own.times(x) + product(self.factor, product(self.factor.mT, x))

    def gram(self, equations: Equations) -> Tensor:
        seen = equations.apply(columns(self.factor, equations.total.ndim)).movedim(0, -1)
        return self.own.gram(equations) + seen @ seen.mT

    def draw(self, noise: Noise) -> Tensor:
        return self.own.draw(noise) + product(self.factor, noise(self.factor.shape[-1]))

    def split(self) -> tuple[Tensor, Tensor]:
        # k members seldom span a field that is within bounds, so each cell gets a little freedom of its own.
        v, marginal = self.own.variance, self.diagonal()
        return torch.where(v > NEGLIGIBLE * marginal, v, 1e-3 * marginal), self.factor

    def given(self, fixed: Tensor) -> tuple[Covariance, Shift]:
        own = self.split()[0]
        scaled = (
            self.factor * torch.where(fixed & (own > 0), 1 / torch.where(own > 0, own, 1.0), 0.0)[..., None]
        )
        core = torch.linalg.cholesky(identity(scaled) + self.factor.mT @ scaled)
        factor, gain = (torch.linalg.solve_triangular(core, x.mT, upper=False) for x in (self.factor, scaled))
        rest = LowRank(torch.where(fixed, 0.0, self.own.variance), factor.mT * ~fixed[..., None])
        return rest, lambda r: product(factor.mT, product(gain, r))

    def energy(self, x: Tensor, absent: Tensor) -> Tensor:
        own = self.own.energy(x, absent)
        scaled = self.factor / torch.where(absent, math.inf, self.own.variance)[..., None]
        core = torch.linalg.cholesky(identity(scaled) + self.factor.mT @ scaled)
        explained = torch.linalg.solve_triangular(core, product(scaled.mT, x)[..., None], upper=False)
        return own - explained.square().sum((-2, -1)) + log_det(core)


class Dense(Covariance):
    def __init__(self, matrix: Tensor) -> None:
        self.matrix, self.rank = matrix, matrix.shape[-1]

    def diagonal(self) -> Tensor:
        return self.matrix.diagonal(dim1=-2, dim2=-1)

    def times(self, x: Tensor) -> Tensor:
        return product(self.matrix, x)

    def draw(self, noise: Noise) -> Tensor:
        return product(self._peel(0.0, 1e-12)[1], noise(self.matrix.shape[-1]))

    def split(self) -> tuple[Tensor, Tensor]:
        return self._peel(0.5, 1e-7)

    def given(self, fixed: Tensor) -> tuple[Covariance, Shift]:
        seen = fixed & (self.diagonal() > 0)
        lower = torch.linalg.cholesky(restrict(self.matrix + 1e-10 * self.diagonal().diag_embed(), seen))
        gain = torch.cholesky_solve(self.matrix * seen[..., None], lower).mT
        rest = (self.matrix - gain @ self.matrix) * ~(fixed[..., None] | fixed[..., None, :])
        return Dense((rest + rest.mT) / 2), lambda r: product(gain, r)

    def energy(self, x: Tensor, absent: Tensor) -> Tensor:
        lower, failed = torch.linalg.cholesky_ex(restrict(self.matrix, ~absent))
        require_density(failed == 0)
        white = torch.linalg.solve_triangular(lower, x[..., None], upper=False)
        return white.square().sum((-2, -1)) + log_det(lower)

    def _peel(self, share: float, least: float) -> tuple[Tensor, Tensor]:
        """diag(v) + U Uᵀ, where v takes a `share` of the smallest eigenvalue of the correlations.

        That eigenvalue is first raised to `least`, if it is smaller.
        """
        std = root(self.diagonal())
        scale = torch.where(std > 0, std, 1.0)
        correlation = restrict(self.matrix / scale[..., None] / scale[..., None, :], std > 0)
        smallest = torch.linalg.eigvalsh(correlation.detach())[..., :1]
        raised = smallest.clamp(min=least)
        shift = raised - smallest - share * raised
        rest = torch.linalg.cholesky(correlation + shift[..., None] * identity(correlation))
        return share * raised * self.diagonal(), std[..., None] * rest


def product(matrix: Tensor, x: Tensor) -> Tensor:
    """matrix @ x for a stack of vectors, without a copy of the matrix for each."""
    if matrix.ndim == 2:
        return torch.nn.functional.linear(x, matrix)
    return torch.einsum("...j,...ij->...i", x, matrix)  # with x first, a batch is several times faster


def columns(factor: Tensor, ndim: int) -> Tensor:
    """The columns of `factor` along a new first axis, in front of `ndim` others."""
    return factor[(None,) * (ndim + 1 - factor.ndim)].movedim(-1, 0)


def root(x: Tensor) -> Tensor:
    """A square root whose gradient is finite at zero."""
    return torch.where(x <= 0, 0.0, torch.where(x <= 0, 1.0, x).sqrt())


def identity(like: Tensor) -> Tensor:
    return torch.eye(like.shape[-1], dtype=like.dtype, device=like.device)


def restrict(matrix: Tensor, kept: Tensor) -> Tensor:
    """`matrix` in the rows and columns that are kept, and the identity in the others."""
    return torch.where(kept[..., None] & kept[..., None, :], matrix, identity(matrix))


def log_det(cholesky: Tensor) -> Tensor:
    return 2 * cholesky.diagonal(dim1=-2, dim2=-1).log().sum(-1)


def log_normal(deviation: Tensor, variance: Tensor) -> Tensor:
    """The log-density of N(0, variance), which is ±inf where the variance is zero."""
    safe = torch.where(variance == 0, 1.0, variance)
    spread = -(deviation**2 / safe + (2 * math.pi * safe).log()) / 2
    return torch.where(variance == 0, torch.where(deviation == 0, math.inf, -math.inf), spread)


def require_density(positive: Tensor) -> None:
    if not positive.all():
        raise InputError(
            "This prior is singular, so it has no joint density. Give every cell a positive variance, "
            "or use the per-point `log_density`."
        )
