"""The choice of a solver for S λ = r, where S = G (diag(v) + U Uᵀ) Gᵀ + σ_G² and some laws have many rows.

A solver is a function from r to λ. It is linear and symmetric, and may be approximate, since every caller
solves again for what is left. S is a constant to it: gradients pass through r alone.

The local laws are solved under diag(v), by the first of these that applies: a division, where no two rows
share a cell; the spectrum of the grid; a sparse factorisation. Totals and U are then added by `dense`. Where
none applies, conjugate gradients take the whole of S, under multigrid or the spectrum for a divergence.
"""

from collections.abc import Callable
from functools import cached_property

import torch
from torch import Tensor

from ..laws.equations import Equations, join
from ..laws.operators import Memo, OperatorRows, SparseMatrix
from ..priors.covariance import NEGLIGIBLE, product
from .dense import Cholesky, Solver, bordered, reciprocal, woodbury
from .iterative import JITTER, ConjugateGradients, Multigrid
from .sparse import SparseLU
from .spectral import Spectral

DENSE = 1024  # equations, up to which a dense S is no great cost
_SMALL = 128  # equations, up to which it is faster than iteration
GAIN = 1e-8  # of an iterative solver, so that two calls reach the rounding of float64


def kept_solver(equations: Equations, variance: Tensor, factor: Tensor | None = None) -> Solver:
    """The solver, which the laws keep for as long as they and the covariance stay the same."""
    memo, mode = _memo(equations), torch.is_inference_mode_enabled()
    key = [*equations.key(), variance, factor, equations.total.ndim, mode]
    return memo.get("solver", key, lambda: System(equations, variance, factor, memo).solver())


def even_solver(equations: Equations, variance: Tensor) -> tuple[Tensor, Solver] | None:
    """The mean w of a variance over a divergence's grid, and a solver under w, if the spectrum gives one."""
    system = System(equations, variance)
    (rows, *others), spectrum = system.local.parts, next(filter(None, system.spectra), None)
    if others or spectrum is None or not isinstance(rows, OperatorRows) or rows.kept is not None:
        return None
    even = spectrum.variance * reciprocal(rows.tensor**2) if rows.scaled else spectrum.variance
    return even, bordered(spectrum, system.equations, system.solved, even)


class System:
    """S, with a `memo` if it is likely to come again, which makes a factorisation worth its cost."""

    def __init__(
        self, equations: Equations, variance: Tensor, factor: Tensor | None = None, memo: Memo | None = None
    ) -> None:
        self.equations, self.memo = equations.constant().with_rank(variance.ndim), memo
        self.variance, self.factor = _shared(variance), None if factor is None else _shared(factor, 2)
        self.solved = [part.local for part in equations.parts]
        self.local = self.equations.only(self.solved)
        self.own = self.variance
        if self.factor is not None:  # Woodbury's identity needs some variance wherever U has any
            marginal = self.variance + self.factor.square().sum(-1)
            self.own = torch.maximum(self.variance, NEGLIGIBLE * marginal)

    @torch.no_grad()
    def solver(self, gain: Tensor | float = GAIN, times: Callable[[Tensor], Tensor] | None = None) -> Solver:
        """`times` multiplies by M, if diag(v) + U Uᵀ is only an approximation to it."""
        first, *others = self.equations.parts
        alone = not others and times is None and self.factor is None
        multigrid = alone and self.equations.m > _SMALL and Multigrid.takes(first, self.own)
        rough = multigrid and isinstance(gain, Tensor)  # a step of Newton's method, under an uneven variance
        direct = None if rough else self._direct()
        if direct is not None and times is None:
            return direct
        equations, covariance = self.equations, times or self._covariance

        def dense() -> Solver:
            return Cholesky(equations.sandwich(covariance) + equations.noise.diag_embed())

        def otherwise() -> Solver | None:
            return (None if times else self._factorised()) or (dense() if equations.m <= DENSE else None)

        if equations.m <= _SMALL:
            return dense()
        if multigrid:
            return Multigrid(first, self.own, gain, otherwise)
        diagonal = equations.noise + JITTER * equations.gram_diagonal(self.own)

        def product_with_s(x: Tensor) -> Tensor:
            return equations.apply(covariance(equations.adjoint(x))).addcmul(diagonal, x)

        return ConjugateGradients(product_with_s, direct or self._preconditioner(), gain, otherwise)

    def _covariance(self, x: Tensor) -> Tensor:
        own = self.variance * x
        return own if self.factor is None else own + product(self.factor, product(self.factor.mT, x))

    def _direct(self) -> Solver | None:
        first, *others = self.local.parts
        if not others and first.disjoint:
            inverse = reciprocal(self.local.gram_diagonal(self.own))
            return self._completed(lambda r: inverse * r)
        spectra = [spectrum for spectrum in self.spectra if spectrum is not None]
        if spectra and not others and spectra[0].exact and not self.local.noise.any():
            return self._completed(spectra[0])
        # Iteration under a spectrum beats a factorisation that is used once, or that is of a volume.
        reused = self.memo is not None and self.own.shape[:-1].numel() == 1
        if not spectra or (reused and len(spectra[0].dims) < 3):
            return self._factorised()
        return None

    def _factorised(self) -> Solver | None:
        operators = [part.operator for part in self.local.parts if isinstance(part, OperatorRows)]
        if not all(isinstance(operator, SparseMatrix) for operator in operators):
            return None
        memo, key = self.memo or Memo(), [*self.local.key(), self.own]
        lu = memo.get("factors", key, lambda: SparseLU(self.local, self.own))
        pattern = [*self.local.sizes, *(operator.identity for operator in operators)]
        return self._completed(lu) if _memo(self.local).get("affordable", pattern, lu.affordable) else None

    def _completed(self, of_local: Solver) -> Solver:
        solve = bordered(of_local, self.equations, self.solved, self.own)
        return solve if self.factor is None else woodbury(solve, self.equations, self.factor)

    @cached_property
    def spectra(self) -> list[Spectral | None]:
        """One for each law that is a divergence."""
        return [
            Spectral(part, self.own)
            if isinstance(part, OperatorRows) and part.operator.grid and part.local
            else None
            for part in self.equations.parts
        ]

    def _preconditioner(self) -> Solver:
        """Jacobi's. A divergence has multigrid, or its spectrum plus what that lacks where v is small."""
        equations = self.equations
        blocks: list[Solver] = []
        inverses = equations.split(reciprocal(equations.gram_diagonal(self.own)))
        for part, spectrum, inverse in zip(equations.parts, self.spectra, inverses, strict=True):
            if spectrum is None or not isinstance(part, OperatorRows):
                blocks.append(inverse.mul)
                continue
            if Multigrid.takes(part, self.own):
                blocks.append(Multigrid(part, self.own, GAIN, lambda: None).cycle)
                continue
            squares = part.operator.power(2)
            even = squares.times(spectrum.variance.unflatten(-1, (part.runs, -1))).flatten(-2)
            blocks.append(_two_level(spectrum, inverse, (inverse - reciprocal(even)).relu()))
        return lambda r: join(
            *[block(piece) for block, piece in zip(blocks, equations.split(r), strict=True)]
        )


def _two_level(spectrum: Spectral, inverse: Tensor, lacking: Tensor) -> Solver:
    if (alive := inverse > 0).all():
        return lambda r: spectrum(r).addcmul(lacking, r)
    return lambda r: (spectrum(r * alive) * alive).addcmul(lacking, r)


def _memo(equations: Equations) -> Memo:
    memos = (part.operator.memo for part in equations.parts if isinstance(part, OperatorRows) and part.local)
    return next(memos, Memo())


def _shared(tensor: Tensor, axes: int = 1) -> Tensor:
    """A constant copy, of size 1 along the axes of the batch over which it does not vary."""
    for dim in range(tensor.ndim - axes):
        if tensor.shape[dim] > 1 and (tensor == tensor.narrow(dim, 0, 1)).all():
            tensor = tensor.narrow(dim, 0, 1)
    return tensor.detach().clone()
