"""S = G diag(v) Gᵀ + σ_G² by SuperLU, on the CPU, with one factorisation for each distinct S of a batch."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..arrays import linear_map
from ..laws.equations import Equations
from ..layout import subset

_JITTER = 4e-15  # on a unit diagonal: keeps a redundant row's pivot clear of zero, and costs no second solve
_NARROW = 700  # rows along a cut, up to which a factorisation takes a second or so at most


class SparseLU:
    """A problem is factorised when it first has something to solve."""

    def __init__(self, equations: Equations, variance: Tensor) -> None:
        self.equations, self.variance = equations, variance
        self.shape = equations.gram_diagonal(variance).shape[:-1]
        self.factors: dict[tuple[int, ...], tuple[np.ndarray, Any]] = {}

    def __call__(self, r: Tensor) -> Tensor:
        return linear_map(self._solve, self._solve, r)

    def affordable(self) -> bool:
        """Whether S can be cut into halves along about √m rows, as on a surface, or is small.

        Nested dissection takes the cube of that width in time, which is too much for a large volume.
        """
        from scipy.sparse.csgraph import reverse_cuthill_mckee

        first = (0,) * len(self.shape)
        links = abs(self._rows(first))
        if np.bincount(links.indices).max(initial=0) > max(_NARROW, 5 * self.equations.m**0.5):
            return False  # one cell ties so many rows together
        links = (links @ links.T).tocsr()
        ordinary = np.diff(links.indptr) <= 10 * self.equations.m**0.5  # dense rows go last, and cost little
        links = links[ordinary][:, ordinary]
        if not links.nnz:
            return True
        place, entries = np.argsort(reverse_cuthill_mckee(links, symmetric_mode=True)), links.tocoo()
        return bool(
            np.abs(place[entries.row] - place[entries.col]).max() <= max(_NARROW, 5 * len(place) ** 0.5)
        )

    def _solve(self, r: Tensor) -> Tensor:
        given = r.expand(np.broadcast_shapes(r.shape, (*self.shape, 1))).numpy(force=True)
        found = np.zeros(given.shape)
        for index in np.ndindex(*self.shape):
            part = (
                ...,
                *(i if size > 1 else slice(None) for i, size in zip(index, self.shape, strict=True)),
                slice(None),
            )
            if given[part].any():
                scale, lu = self.factors.get(index) or self.factors.setdefault(index, self._factorise(index))
                sides = (given[part] * scale).reshape(-1, len(scale))
                found[part] = (lu.solve(sides.T).T * scale).reshape(given[part].shape)
        return torch.from_numpy(found).to(r.device)

    def _factorise(self, index: tuple[int, ...]) -> tuple[np.ndarray, Any]:
        from scipy import sparse
        from scipy.sparse.linalg import splu

        variance, noise = (
            subset(x, self._one(index)).flatten().numpy(force=True)
            for x in (self.variance, self.equations.noise)
        )
        rows = self._rows(index)
        matrix = rows @ sparse.diags(variance) @ rows.T + sparse.diags(noise)
        alive = (diagonal := matrix.diagonal()) > 1e-290
        scale = np.where(alive, diagonal, np.inf) ** -0.5
        unit = sparse.diags(scale) @ matrix @ sparse.diags(scale) + sparse.diags(_JITTER + ~alive)
        options = {"diag_pivot_thresh": 0, "relax": 1, "panel_size": 4, "options": {"SymmetricMode": True}}
        return scale, splu(unit.tocsc(), "MMD_AT_PLUS_A", **options)

    def _rows(self, index: tuple[int, ...]) -> Any:
        from scipy import sparse

        return sparse.vstack([part.among(self._one(index)).sparse() for part in self.equations.parts], "csr")

    def _one(self, index: tuple[int, ...]) -> Tensor:
        chosen = torch.zeros(self.shape, dtype=torch.bool)
        chosen[index] = True
        return chosen.to(self.variance.device)
