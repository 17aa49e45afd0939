"""S λ = r by preconditioned conjugate gradients, in O(n + m) memory.

They take any S, on the field's own device. For a divergence on the CPU, `Multigrid` gives them S and a cycle.
"""

import math
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..arrays import Array, linear_map, loopable
from ..laws.equations import Rows
from ..laws.operators import OperatorRows
from ..laws.stencils import Differences
from .dense import Solver

Map = Callable[[Array], Array]
Otherwise = Callable[[], Map | None]

JITTER = 1e-14  # on a unit diagonal: redundant rows disagree by their rounding, which would stop an iteration
_PATIENCE = 500  # iterations that do not halve the residual, after which rounding or a contradiction has won
_WORTH_A_FACTOR = 150  # iterations, which take about as long as a sparse factorisation on a surface


class ConjugateGradients:
    """Each call shrinks the residual by `gain`. If that is slow, `otherwise` may give a direct solver.

    The residual's norm is the preconditioner's or, if the rows are `alike` in their units, the plain one.
    """

    def __init__(
        self,
        times: Map,
        precondition: Map,
        gain: Array,
        otherwise: Otherwise,
        alike: bool = False,
    ) -> None:
        self.times, self.precondition, self.gain, self.otherwise = times, precondition, gain, otherwise
        self.alike = alike
        self.direct: Map | None = None

    def __call__(self, r: Tensor) -> Tensor:
        return linear_map(self.iterate, self.iterate, r)

    @torch.no_grad()
    @np.errstate(all="ignore")
    def iterate(self, given: Array) -> Array:
        """On tensors or on NumPy arrays, as `times`, `precondition` and `gain` are."""
        if self.direct is not None:
            return self.direct(given)
        library: Any = torch if isinstance(given, Tensor) else np
        r, smooth = given, given if self.alike else self.precondition(given)
        x = best = direction = library.zeros_like(smooth)
        least = energy = mark = norm = _dot(r, smooth)
        goal, taken = self.gain**2 * norm, 0
        while (working := (least > goal) & (norm < 1e8 * least)).any():
            if (taken := taken + 1) == _WORTH_A_FACTOR and (direct := self.otherwise()) is not None:
                self.direct = direct
                return direct(given)
            if taken % _PATIENCE == 0:
                if not (least < mark / 4).any():
                    break
                mark = least
            if self.alike:
                smooth = self.precondition(r)
            energy, before = _dot(r, smooth) if self.alike else norm, energy
            direction = smooth + energy / before * direction
            image = self.times(direction)
            step = energy / _dot(direction, image)
            x, r = x + step * direction, r - step * image
            smooth = r if self.alike else self.precondition(r)
            norm = abs(_dot(r, smooth))
            better = working & (norm < least)  # a finished problem goes on, perhaps to NaN, but is not kept
            best, least = (
                x if better.all() else library.where(better, x, best),
                library.where(better, norm, least),
            )
        return best


class Multigrid:
    """For the rows of a divergence under diag(variance), with `gain` and `otherwise` as above.

    Unlike the grid's spectrum, it sees where the variance is small, as it is wherever a bound holds.
    """

    def __init__(self, rows: Rows, variance: Tensor, gain: Tensor | float, otherwise: Otherwise) -> None:
        from ..compiled import multigrid

        assert isinstance(rows, OperatorRows) and isinstance(rows.operator, Differences)
        operator, self.loops, self.gain, self.otherwise = rows.operator, multigrid, gain, otherwise
        self.direct: Solver | None = None

        def prepared() -> tuple:
            levels, cells, pairs = multigrid.prepare(
                operator.csr, operator.grid.shape, operator.grid.blocks()
            )
            return levels, cells, np.argsort(cells), pairs.tocsr()

        levels, self.cells, self.places, pairs = operator.memo.get("levels", [], prepared)
        weights = (rows.tensor**2 * variance if rows.scaled else variance).unflatten(-1, (rows.runs, -1))
        self.m, first = operator.shape[0], (pairs @ weights.flatten(0, -2).numpy().T).T
        first, kept = first.reshape(*weights.shape[:-1], pairs.shape[0]), np.ones(1, bool)
        if rows.kept is not None:
            kept = self._reordered(self.cells, rows.kept.unflatten(-1, (-1, self.m)))
        self.batch = np.broadcast_shapes(first.shape[:-1], kept.shape[:-1])
        values, factors = np.zeros((2, *self.batch, size := levels.starts[-1, 1]))
        values[..., : first.shape[-1]] = first
        values[..., : self.m] *= kept
        self.matrices = levels, values.reshape(-1, size), factors.reshape(-1, size)
        multigrid.factorise(*self.matrices, JITTER)
        self.alive = (factors[..., : self.m] > 0).reshape(*self.batch[:-1], self.batch[-1] * self.m)

    @staticmethod
    def takes(rows: Rows, variance: Tensor) -> bool:
        """Whether these are differences on an even grid. On a stretched one the spectrum does better."""
        return (
            isinstance(rows, OperatorRows) and isinstance(rows.operator, Differences) and loopable(variance)
        )

    def cycle(self, r: Tensor) -> Tensor:
        """The preconditioner alone."""
        return self._in_own_order(partial(self._run, self.loops.cycle), r)

    def __call__(self, r: Tensor) -> Tensor:
        """Conjugate gradients under the cycle. They run in NumPy, whose calls cost less than torch's."""
        times, cycle = (partial(self._run, loop) for loop in (self.loops.multiply, self.loops.cycle))
        iteration = ConjugateGradients(times, cycle, np.asarray(self.gain), self._direct, alike=True)
        solve = self.direct or partial(self._in_own_order, iteration.iterate)
        return linear_map(solve, solve, r)

    def _direct(self) -> Map | None:
        solve = self.direct = self.otherwise()
        return solve and (
            lambda r: self._reordered(self.cells, solve(torch.from_numpy(self._reordered(self.places, r))))
        )

    def _in_own_order(self, solve: Map, r: Tensor) -> Tensor:
        """No step can mend a row that has been cleared."""
        found = solve(self._reordered(self.cells, r) * self.alive)
        return torch.from_numpy(self._reordered(self.places, found))

    def _reordered(self, order: np.ndarray, r: Array) -> np.ndarray:
        return np.asarray(r).reshape(-1, self.m).take(order, -1).reshape(r.shape)

    def _run(self, loop: Callable, x: np.ndarray) -> np.ndarray:
        found = np.empty(x.shape)
        which = _broadcast_indices(self.batch, (*found.shape[:-1], self.batch[-1]))
        loop(*self.matrices, which, x.reshape(-1, self.m), found.reshape(-1, self.m))
        return found


@lru_cache(8)
def _broadcast_indices(shape: tuple[int, ...], to: tuple[int, ...]) -> np.ndarray:
    return np.broadcast_to(np.arange(math.prod(shape)).reshape(shape), to).flatten()


def _dot(a: Array, b: Array) -> Array:
    """NumPy's leaves BLAS out, whose threads would contend with torch's."""
    return (torch.linalg.vecdot(a, b) if isinstance(a, Tensor) else np.einsum("...i,...i", a, b))[..., None]
