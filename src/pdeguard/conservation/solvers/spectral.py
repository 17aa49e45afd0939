"""S = G diag(v) Gᵀ for a divergence G, in the eigenvectors Q of the grid's Laplacian.

Where ρ² v · volume is a constant cₐ for each component a, and every cell has its equation,

    S = volume^-½ Q (Σₐ cₐ |sₐ|²) Qᵀ volume^-½,

with the symbols s of `laws.stencils`. Q is the FFT or the DCT along even axes, so a solve takes O(n log n).
For any other v, the same with the mean cₐ is a preconditioner.
"""

import math
from functools import cached_property

import torch
from torch import Tensor

from ..arrays import linear_map
from ..laws import DivergenceFree
from ..laws.operators import OperatorRows
from ..laws.stencils import StencilGrid, stacked_symbols


class Spectral:
    """`exact` says whether it solves S itself. `variance` is the v of the S that it does solve."""

    def __init__(self, rows: OperatorRows, variance: Tensor) -> None:
        self.grid = grid = rows.operator.grid
        self.dims, device = tuple(range(-len(grid.shape), 0)), variance.device

        def prepared() -> tuple[Tensor, Tensor, list[Tensor], list[Tensor | None]]:
            cells = math.prod(grid.along(axis, abs(width)) for axis, width in enumerate(grid.widths))
            shares, roots = (torch.from_numpy(x).to(device) for x in (~grid.walls / grid.volumes, cells**0.5))
            values, vectors = (
                [x if x is None else torch.from_numpy(x).to(device) for x in xs]
                for xs in zip(*grid.modes, strict=True)
            )
            return shares, roots, values, vectors  # type: ignore[return-value]

        shares, self.roots, self.values, self.vectors = rows.operator.memo.get("modes", [device], prepared)
        self.waves, self.walled = (
            [dim for dim, own in zip(self.dims, grid.transforms, strict=True) if own == kind]
            for kind in ("fft", "dct")
        )
        weights = (rows.tensor**2 * variance if rows.scaled else variance).unflatten(-1, (-1, *shares.shape))
        level = weights.sum(self.dims, keepdim=True) / weights.sign().mul_(shares).sum(
            self.dims, keepdim=True
        )
        self.level, self.weights, self.whole = level.nan_to_num(0.0, 0.0), weights, rows.kept is None
        self.variance = (self.level * shares).flatten(-2 - len(self.dims))

    @cached_property
    def exact(self) -> bool:
        weights = vars(self).pop("weights").flatten(-2 - len(self.dims))
        return self.whole and not (weights - self.variance).abs_().sub_(weights, alpha=1e-12).relu_().sum()

    @cached_property
    def inverse(self) -> Tensor:
        """One over each eigenvalue."""
        terms = [
            c * value for c, value in zip(self.level.unbind(-1 - len(self.dims)), self.values, strict=True)
        ]
        eigenvalues = sum(terms[1:], terms[0])
        # A mode that S does not see gets the next eigenvalue, since other boundaries may bring it into play.
        least = torch.where(eigenvalues > 0, eigenvalues, math.inf).amin(self.dims, keepdim=True)
        return (self.roots.flatten()[0] ** 2 if self.grid.even else 1) / torch.maximum(eigenvalues, least)

    def __call__(self, r: Tensor) -> Tensor:
        return linear_map(self._solve, self._solve, r)

    def _solve(self, r: Tensor) -> Tensor:
        x, waves = r.unflatten(-1, (-1, *self.grid.shape)), self.waves
        x = self._transform(x if self.grid.even else x * self.roots, inverse=False)
        if waves and x.numel():
            x = torch.fft.irfftn(
                torch.fft.rfftn(x, dim=waves) * self.inverse, [x.shape[d] for d in waves], waves
            )
        elif not waves:
            x = x * self.inverse
        x = self._transform(x, inverse=True)
        return (x if self.grid.even else x * self.roots).flatten(-1 - len(self.dims))

    def _transform(self, x: Tensor, *, inverse: bool) -> Tensor:
        """Along the axes that take no FFT."""
        if self.walled:
            from scipy.fft import dctn, idctn

            transform, threads = idctn if inverse else dctn, torch.get_num_threads()
            x = torch.from_numpy(
                transform(x.numpy(force=True), axes=self.walled, norm="ortho", workers=threads)
            ).to(x.device)
        for dim, vectors in zip(self.dims, self.vectors, strict=True):
            if vectors is not None:
                x = (x.movedim(dim, -1) @ (vectors.T if inverse else vectors)).movedim(-1, dim)
        return x


def helmholtz(field: Tensor, law: DivergenceFree, variance: Tensor) -> Tensor:
    """û - v s̄ (s · û) / (v · |s|²) on an even periodic grid, in the field's precision or float32.

    `variance` holds one positive number for each component.
    """
    grid: StencilGrid = law.grid
    dims, u = tuple(range(-len(grid.shape), 0)), field if field.element_size() > 2 else field.float()

    def prepared() -> list[Tensor]:
        symbol = stacked_symbols(grid)
        symbol = symbol / symbol.abs().amax(0).clamp(min=1e-300)
        pull = symbol.conj_physical() * (variance / variance.max()).cpu().reshape(-1, *[1] * len(dims))
        pull = pull / (symbol * pull).real.sum(0).clamp(min=1e-300)
        return [x.to(u.device, u.dtype.to_complex()) for x in (symbol, pull)]

    symbol, pull = law.memo.get("helmholtz", [grid, u.device, u.dtype, variance], prepared)

    def project(there: Tensor, back: Tensor, x: Tensor) -> Tensor:
        spectrum = torch.fft.rfftn(x, dim=dims)
        first, *others = spectrum.unbind(-1 - len(dims))
        divergence = first * there[0]
        for component, factor in zip(others, there[1:], strict=True):
            divergence.addcmul_(component, factor)
        spectrum.addcmul_(divergence.unsqueeze(-1 - len(dims)), back, value=-1)
        return torch.fft.irfftn(spectrum, grid.shape, dims)

    def transposed(x: Tensor) -> Tensor:
        return project(pull.conj_physical(), symbol.conj_physical(), x)

    return linear_map(lambda x: project(symbol, pull, x), transposed, u).to(field.dtype)
