"""S λ = r in torch, where S is small or diagonal, or differs from a solved matrix by few rows or a low rank.

With few rows B beside the solved ones L, X = S_LL⁻¹ S_LB and the Schur complement C = S_BB - S_BL X give

    λ_B = C⁻¹ (r_B - Xᵀ r_L),    λ_L = S_LL⁻¹ r_L - X λ_B.

With Y = S⁻¹ W, Woodbury's identity gives (S + W Wᵀ)⁻¹ = S⁻¹ - Y (I + Wᵀ Y)⁻¹ Yᵀ.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ..arrays import settled, traced
from ..laws.equations import FEW, Equations, join
from ..priors.covariance import columns, identity, product

Solver = Callable[[Tensor], Tensor]  # r ↦ λ, on shapes (..., *batch, m)

_APART = 1e-4  # the share of each row that must be its own, for S to do without a jitter


def reciprocal(diagonal: Tensor) -> Tensor:
    """1 / diagonal, and 0 for the rows that no cell can move."""
    return torch.threshold(diagonal, 1e-290, torch.inf).reciprocal()


class Cholesky:
    """Solves S λ = r for a positive semi-definite S, whatever the units of each row.

    Rows that are redundant, or nearly, need a jitter, relative to `diagonal`, which is that of S by default.
    Solving again for what is left removes its effect.
    """

    def __init__(self, matrix: Tensor, diagonal: Tensor | None = None) -> None:
        self.matrix, m = matrix, matrix.shape[-1]
        self.diagonal = matrix.diagonal(dim1=-2, dim2=-1) if diagonal is None else diagonal
        self.lower, self.scaled = None, True
        if m == 1 and diagonal is None:
            return
        if m <= FEW and not traced(matrix):  # where a second attempt costs less than the scaling
            self.lower, failed = torch.linalg.cholesky_ex(matrix)
            own = self.lower.diagonal(dim1=-2, dim2=-1).square().sub_(self.diagonal, alpha=_APART)
            self.scaled = bool(failed.any()) or not settled(own > 1e-290)
        if self.scaled:
            unit = matrix * self.scale[..., None] * self.scale[..., None, :]
            lower, failed = torch.linalg.cholesky_ex(
                unit + ((self.scale == 0).double() + 1e-14 * (m + 8)).diag_embed()
            )
            sound = failed == 0
            self.lower = (
                lower if settled(sound) else torch.where(sound[..., None, None], lower, identity(lower))
            )

    @property
    def scale(self) -> Tensor:
        """That which gives each row a unit diagonal, or 0."""
        return torch.threshold(self.diagonal, 1e-290, torch.inf).rsqrt()

    def __call__(self, r: Tensor) -> Tensor:
        if not self.scaled:
            return self._solve(r)
        scale = self.scale
        return self._solve(r * scale) * scale

    def _solve(self, r: Tensor) -> Tensor:
        if self.lower is None:
            return r
        if self.lower.shape[:-2].numel() == 1 < r.shape[:-1].numel():  # a batched solve would copy the factor
            found = torch.cholesky_solve(r.reshape(-1, r.shape[-1]).T, self.lower.flatten(0, -2))
            return found.T.reshape((1,) * (self.lower.ndim - 1 - r.ndim) + r.shape)
        return torch.cholesky_solve(r[..., None], self.lower)[..., 0]


def bordered(inner: Solver, equations: Equations, solved: Sequence[bool], variance: Tensor) -> Solver:
    """The solver for all the equations under diag(variance), from `inner` for the `solved` laws."""
    if all(solved):
        return inner
    equations = equations.with_rank(variance.ndim)
    local, border = equations.only(solved), equations.only([not one for one in solved])
    rows = border.rows()
    x = inner(local.apply(variance * rows))
    rest = (rows - local.adjoint(x)).movedim(0, -1)  # which makes C a sum of squares, with no cancellation
    x = x.movedim(0, -1)
    schur = rest.mT @ (variance[..., None] * rest) + x.mT @ (local.noise[..., None] * x)
    outer = Cholesky(schur + border.noise.diag_embed(), border.gram_diagonal(variance))

    def solve(r: Tensor) -> Tensor:
        pieces = list(zip(equations.split(r), solved, strict=True))
        r_local, r_border = (
            join(*[piece for piece, side in pieces if side == kind]) for kind in (True, False)
        )
        of_border = outer(r_border - product(x.mT, r_local))
        found = iter(border.split(of_border)), iter(local.split(inner(r_local) - product(x, of_border)))
        return join(*[next(found[side]) for side in solved])

    return solve


def woodbury(inner: Solver, equations: Equations, factor: Tensor) -> Solver:
    """The solver for M + U Uᵀ, from `inner` for M."""
    seen = equations.apply(columns(factor, equations.total.ndim))
    y = inner(seen).movedim(0, -1)
    core = Cholesky(identity(y) + seen.movedim(0, -2) @ y)
    return lambda r: inner(r) - product(y, core(product(y.mT, r)))
