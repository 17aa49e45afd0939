"""S λ = r by preconditioned conjugate gradients, in O(n + m) memory.

`ConjugateGradients` takes any S, on the field's own device. `Multigrid` takes a divergence's, on the CPU.
"""

from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor

from ..arrays import linear_map, loopable
from ..laws.equations import Rows
from ..laws.operators import OperatorRows
from ..laws.stencils import Differences
from .dense import Solver

_PATIENCE = 500  # iterations that do not halve the residual, after which rounding or a contradiction has won
_WORTH_A_FACTOR = 150  # iterations, which take about as long as a sparse factorisation on a surface


class ConjugateGradients:
    """Each call shrinks the residual by `gain`. If that is slow, `otherwise` may give a direct solver."""

    def __init__(
        self,
        times: Callable[[Tensor], Tensor],
        precondition: Solver,
        gain: Tensor | float,
        otherwise: Callable[[], Solver | None] = lambda: None,
    ) -> None:
        self.times, self.precondition, self.gain, self.otherwise = times, precondition, gain, otherwise
        self.direct: Solver | None = None

    def __call__(self, r: Tensor) -> Tensor:
        return linear_map(self._iterate, self._iterate, r)

    @torch.no_grad()
    def _iterate(self, given: Tensor) -> Tensor:
        if self.direct is not None:
            return self.direct(given)
        r, direction = given, self.precondition(given)
        x = best = torch.zeros_like(direction)
        least = norm = _dot(r, direction)
        goal, mark, taken, improved = self.gain**2 * norm, norm, 0, 0
        while taken - improved < _PATIENCE and (working := (least > goal) & (norm < 1e8 * least)).any():
            if (taken := taken + 1) == _WORTH_A_FACTOR and (direct := self.otherwise()) is not None:
                self.direct = direct
                return direct(given)
            image = self.times(direction)
            curvature = _dot(direction, image)
            step = torch.where(working & (curvature > 0), norm / curvature, 0.0)
            x, r = x.addcmul(step, direction), r.addcmul(step, image, value=-1)
            smooth = self.precondition(r)
            norm, before = _dot(r, smooth), norm
            direction = smooth.addcmul(torch.where(working, norm / before, 0.0), direction)
            best = x if (better := norm < least).all() else torch.where(better, x, best)
            if ((least := torch.fmin(norm, least)) < mark / 4).any():
                mark, improved = least, taken
        return best


class Multigrid:
    """For the rows of a divergence under diag(variance), with `gain` and `otherwise` as above.

    Unlike the grid's spectrum, it sees where the variance is small, as it is wherever a bound holds.
    """

    def __init__(
        self, rows: Rows, variance: Tensor, gain: Tensor | float, otherwise: Callable[[], Solver | None]
    ) -> None:
        from ..compiled import multigrid

        assert isinstance(rows, OperatorRows) and isinstance(rows.operator, Differences)
        operator = rows.operator

        def prepared() -> tuple[multigrid.Levels, Differences]:
            levels, pairs = multigrid.prepare(operator.csr, operator.grid.blocks())
            return levels, Differences(pairs, None)

        self.loops, self.m, self.otherwise = multigrid, operator.shape[0], otherwise
        self.gain = np.atleast_1d(gain.numpy() if isinstance(gain, Tensor) else gain)
        self.direct: Solver | None = None
        self.levels, pairs = operator.memo.get("levels", [], prepared)
        weights = (rows.tensor**2 * variance if rows.scaled else variance).unflatten(-1, (rows.runs, -1))
        first, (cells, far) = pairs.times(weights).numpy(), self.levels.starts[-1]
        kept = np.ones(1, bool) if rows.kept is None else self._by_run(rows.kept.numpy())
        batch = np.broadcast_shapes(first.shape[:-1], kept.shape[:-1])
        self.values, self.inverses = np.zeros((*batch, 2 * cells + far)), np.zeros((*batch, cells))
        self.values[..., : first.shape[-1]] = first
        if rows.kept is not None:
            self.values[..., : self.m] *= kept
        for index in np.ndindex(batch):
            multigrid.factorise(self.levels, self.values[index], self.inverses[index])

    @staticmethod
    def takes(rows: Rows, variance: Tensor) -> bool:
        """Whether these are differences on an even grid. On a stretched one the spectrum does better."""
        return (
            isinstance(rows, OperatorRows) and isinstance(rows.operator, Differences) and loopable(variance)
        )

    def __call__(self, r: Tensor) -> Tensor:
        return linear_map(self._iterate, self._iterate, r)

    def cycle(self, r: Tensor) -> Tensor:
        """The preconditioner alone."""
        found, problems = self._problems(r)
        for index, given in problems:
            self.loops.cycle(*given)
            found[index] = given[-1][1, : self.m]
        return torch.from_numpy(found).flatten(-2)

    def _iterate(self, r: Tensor) -> Tensor:
        if self.direct is not None:
            return self.direct(r)
        found, problems = self._problems(r)
        for index, given in problems:
            gain = _of(self.gain[..., None], index).item()
            if not self.loops.solve(*given, gain, _WORTH_A_FACTOR, found[index]) and (
                direct := self.otherwise()
            ):
                self.direct = direct
                return direct(r)
        return torch.from_numpy(found).flatten(-2)

    def _problems(self, r: Tensor) -> tuple[np.ndarray, Iterator[tuple]]:
        """Room for the answers, and the index of each with the first arguments of a loop."""
        given, work = self._by_run(r.numpy()), np.empty((3, self.inverses.shape[-1]))
        found = np.zeros((*np.broadcast_shapes(given.shape[:-1], self.values.shape[:-1]), self.m))

        def problems() -> Iterator[tuple]:
            for index in np.ndindex(found.shape[:-1]):
                work[0, : self.m] = _of(given, index)
                yield index, (self.levels, _of(self.values, index), _of(self.inverses, index), work)

        return found, problems()

    def _by_run(self, rows: np.ndarray) -> np.ndarray:
        return rows.reshape(*rows.shape[:-1], rows.shape[-1] // self.m, self.m)


def _of(vectors: np.ndarray, index: tuple[int, ...]) -> np.ndarray:
    """The vector at `index` of a batch to which these broadcast."""
    return vectors[
        tuple(min(i, n - 1) for i, n in zip(index[::-1], vectors.shape[-2::-1], strict=False))[::-1]
    ]


def _dot(a: Tensor, b: Tensor) -> Tensor:
    return torch.linalg.vecdot(a, b)[..., None]
