"""A run of one of the loops: it gives the corrected field, and keeps what the gradient needs."""

from collections.abc import Sequence
from functools import cached_property, lru_cache
from importlib import import_module
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..region import Bounds
from .rows import Limits, as_rows, columns, from_rows, limits, stacked
from .threads import SEGMENT, by_rows

MOST_SUMS = 16
MOST_RANK = 64  # past which torch's matrix products are faster


class Inputs(NamedTuple):
    """The tensors of an update. The same record holds their gradients, or whether each of those is wanted."""

    mean: Any
    variance: Any
    factor: Any  # or None
    weights: Sequence  # one for each sum, like the next two
    totals: Sequence
    noises: Sequence

    def flat(self) -> list:
        return [self.mean, self.variance, self.factor, *self.weights, *self.totals, *self.noises]

    @classmethod
    def of(cls, flat: Sequence) -> "Inputs":
        mean, variance, factor, *rest = flat
        m = len(rest) // 3
        return cls(mean, variance, factor, rest[:m], rest[m : 2 * m], rest[2 * m :])


def solved(
    inputs: Inputs, bounds: Bounds | None, span: int, *, plain: bool = False, thin: float = 0.0
) -> "Run | None":
    """The finished run for these inputs, or None if the loops decline them."""
    run: Run
    try:
        if inputs.factor is not None:
            if bounds is None or inputs.factor.shape[-1] > MOST_RANK:
                return None
            run = LowRankRun(inputs, bounds, span, thin)
        elif len(inputs.weights) == 1:
            run = SingleRun(inputs, bounds, span, plain)
        else:
            run = JointRun(inputs, bounds, span)
    except (ValueError, RuntimeError):  # shapes that do not fit, or tensors that hold no data
        return None
    return run if run.solve() else None


class Run:
    multipliers: np.ndarray  # λ
    shifts: np.ndarray  # z, under a low-rank prior
    plain = False

    def __init__(self, inputs: Inputs, bounds: Bounds | None, span: int) -> None:
        self.shape, self.bounds = tuple(inputs.mean.shape), bounds
        self.batch, self.event = batch, event = self.shape[:-span], self.shape[-span:]
        self.mean, self.v = as_rows(inputs.mean, batch, event), as_rows(inputs.variance, batch, event)
        self.weights = [as_rows(weights, batch, event) for weights in inputs.weights]
        self.total, self.noise = columns(inputs.totals, batch), columns(inputs.noises, batch)
        self.limits: Limits = (
            (None, None) if bounds is None else limits(bounds, inputs.mean.dtype, batch, event)
        )
        self.out = np.empty(self.shape, self.mean.dtype)

    def solve(self) -> bool:
        """Fills `out`, or declines."""
        raise NotImplementedError

    def pull_back(self, c: np.ndarray, wanted: Inputs) -> Inputs:
        """The gradients of Σ c u, by rows. One that is not wanted may be None."""
        raise NotImplementedError

    def has_gradient(self) -> bool:
        return True

    def hand_over(self) -> Tensor:
        """The corrected field, which the run then no longer keeps in memory."""
        return torch.from_numpy(vars(self).pop("out"))

    def by_problem(self, rows: np.ndarray) -> Tensor:
        return torch.from_numpy(rows).reshape(*self.batch, -1)

    def gradients(self, c: np.ndarray, inputs: Inputs, wanted: Inputs) -> list[Tensor | None]:
        parts = zip(self.pull_back(c, wanted).flat(), inputs.flat(), wanted.flat(), strict=True)
        return [
            from_rows(rows, like, self.batch, self.event) if needed and rows is not None else None
            for rows, like, needed in parts
        ]


class SingleRun(Run):
    def __init__(self, inputs: Inputs, bounds: Bounds | None, span: int, plain: bool) -> None:
        super().__init__(inputs, bounds, span)
        self.plain = plain

    def solve(self) -> bool:
        rows, n = self.mean.shape
        single, out, self.multipliers = _module("single"), self.out.reshape(rows, n), np.empty(rows)
        given = self.mean, self.v, self.plain or None, *self.weights, self.total, self.noise, *self.limits
        if n > 2 * SEGMENT:
            return single.correct_long_rows(*given, out, self.multipliers)
        return by_rows(single.correct_rows, 1, *given, out, self.multipliers)

    def pull_back(self, c: np.ndarray, wanted: Inputs) -> Inputs:
        d_mean, d_total = np.empty_like(self.mean), np.empty(len(self.mean))
        d_v = np.zeros(self.v.shape) if wanted.variance and not self.plain else None
        d_weights = np.zeros(self.weights[0].shape) if wanted.weights[0] else None
        _module("single").pull_back_rows(
            *(self.mean, self.v, self.plain or None, *self.weights, self.noise, *self.limits),
            *(self.multipliers, c, d_mean, d_v, d_weights, d_total),
        )
        d_noise = 2 * self.noise[:, 0] * self.multipliers * d_total if wanted.noises[0] else None
        return Inputs(d_mean, d_v, None, [d_weights], [d_total], [d_noise])


class JointRun(Run):
    def solve(self) -> bool:
        rows, m = len(self.mean), len(self.weights)
        self.matrix = stacked(self.weights)
        self.multipliers, self.curvatures = np.zeros((rows, m)), np.empty((rows, m, m))
        return by_rows(
            *(_module("joint").correct_rows_jointly, 2 * m),
            *(self.mean, self.v, self.matrix, self.total, self.noise, *self.limits),
            *(self.out.reshape(self.mean.shape), self.multipliers, self.curvatures),
        )

    def has_gradient(self) -> bool:
        """With a λ of zero, cells may rest on a bound: free for `curvatures`, but held for the gradient."""
        return self.bounds is None or bool(self.multipliers.all())

    def pull_back(self, c: np.ndarray, wanted: Inputs) -> Inputs:
        """The formulas of `pull_back_rows`, with a vector ν."""
        nu, r = self._adjoint(c)
        pull, u, _ = self._face
        d_weights = [
            -self.multipliers[:, j, None] * self.v * r - nu[:, j, None] * u if needed else None
            for j, needed in enumerate(wanted.weights)
        ]
        d_noises = (
            [*(2 * self.noise * self.multipliers * nu).T] if any(wanted.noises) else [None] * len(d_weights)
        )
        return Inputs(r, -pull * r if wanted.variance else None, None, d_weights, [*nu.T], d_noises)

    def _adjoint(self, c: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """ν, and r = c - Gᵀν over the free cells."""
        free = self._face[2]
        nu = _solve(self.curvatures, self.matrix @ (c * free * self.v)[..., None])[..., 0]
        return nu, free * (c - (nu[:, None] @ self.matrix)[:, 0])

    @property
    def _centre(self) -> np.ndarray:
        return self.mean

    @cached_property
    def _face(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Gᵀλ, the corrected field, and its free cells."""
        pull = (self.multipliers[:, None] @ self.matrix)[:, 0]
        y = self._centre - self.v * pull
        if self.bounds is None:
            return pull, y, np.ones(1, bool)
        lower, upper = (side.reshape(len(side), -1) for side in self.limits)
        return pull, np.minimum(np.maximum(y, lower), upper), (lower < y) & (y < upper)


class LowRankRun(JointRun):
    """Projects μ + U z, at the best z. All is float64, since each signature takes seconds to compile."""

    def __init__(self, inputs: Inputs, bounds: Bounds, span: int, thin: float) -> None:
        super().__init__(inputs, bounds, span)
        self.thin, n, k = thin, self.mean.shape[1], inputs.factor.shape[-1]
        factor = as_rows(inputs.factor, self.batch, (*self.event, k)).reshape(-1, n, k)
        self.mean, self.v, self.factor = (x.astype(float, copy=False) for x in (self.mean, self.v, factor))

    def solve(self) -> bool:
        rows, m, (n, k) = len(self.mean), len(self.weights), self.factor.shape[1:]
        sides = [side if side.ndim == 2 else side[:, None].repeat(n, 1) for side in self.limits]
        self.matrix, self.u = stacked(self.weights), np.empty((rows, n))
        self.multipliers, self.curvatures = np.empty((rows, m)), np.empty((rows, m, m))
        self.shifts, self.hessians = np.zeros((rows, k)), np.empty((rows, k, k))
        if not by_rows(
            *(_module("low_rank").correct_correlated_rows, 10 * k),
            *(self.mean, self.v, self.factor, self.matrix, self.total, self.noise, *sides, self.thin),
            *(self.u, self.multipliers, self.curvatures, self.shifts, self.hessians),
        ):
            return False
        if self.out.itemsize < 8 and np.abs(self.u).max() > np.finfo(self.out.dtype).max:
            return False
        self.out[...] = self.u.reshape(self.shape)
        return True

    def pull_back(self, c: np.ndarray, wanted: Inputs) -> Inputs:
        """z solves z + Uᵀ p = 0, with p = (μ + U z - u) / v. ζ is the adjoint of that equation."""
        zeta = _solve(self.hessians, self.factor.swapaxes(1, 2) @ self._adjoint(c)[1][..., None])
        own = np.where(self.v > 0, self.v, np.inf)
        q = (self.factor @ zeta)[..., 0] / own
        found = super().pull_back(c + q, wanted)
        r, d_v, d_factor = found.mean - q, None, None
        if wanted.variance or wanted.factor:
            p = (self._centre - self.u) / own
            d_v = found.variance + p * q if wanted.variance else None
            d_factor = r[..., None] * self.shifts[:, None] - p[..., None] * zeta.swapaxes(1, 2)
        return Inputs(r, d_v, d_factor, found.weights, found.totals, found.noises)

    @property
    def _centre(self) -> np.ndarray:
        return self.mean + (self.factor @ self.shifts[..., None])[..., 0]


def _solve(matrices: np.ndarray, right: np.ndarray) -> np.ndarray:
    return right / matrices if matrices.shape[-1] == 1 else np.linalg.solve(matrices, right)


@lru_cache
def _module(name: str) -> ModuleType:
    """Numba is slow to import, so a module of loops is loaded when it is first run."""
    return import_module(f"{__package__}.{name}")
