"""The update beside other ways to get the same answer: dense matrices, a QP solver and cvxpylayers."""

import math
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from scipy import sparse

import pdeguard as pg
from pdeguard.bench.options import Options
from pdeguard.bench.speed.clock import fastest
from pdeguard.bench.table import Row

Solve = Callable[[], np.ndarray]


class _Wave:
    """A wave that dips below zero, with its total and up to two more moments."""

    def __init__(self, n: int, m: int, seed: int, kind: str = "bounds") -> None:
        random, x = np.random.default_rng(seed), np.linspace(0, 1, n)
        weights, wave = np.r_[0.5, np.ones(n - 2), 0.5] / (n - 1), np.sin(9 * x) + 0.3
        self.mean, self.variance = wave + 0.1 * random.normal(size=n), 0.1 + random.random(n)
        self.factor = 0.3 * random.normal(size=(n, 5)) if kind == "rank 5" else None
        self.matrix = weights * x ** np.arange(m)[:, None]
        self.total = self.matrix @ (0.9 * wave.clip(0))
        self.lower, self.monotone = -0.1 * x if kind == "bounds by cell" else 0.0, kind == "monotone"
        self.sums = [
            pg.Integral(weights=row, total=b) for row, b in zip(self.matrix, self.total, strict=True)
        ]
        self.laws: list[Any] = [*self.sums, pg.Bounds(lower=self.lower), *[pg.Monotone()] * self.monotone]

    def solve(self, mean: Any = None) -> Any:
        prior = pg.Gaussian(self.mean if mean is None else mean, self.variance, factor=self.factor)
        return pg.conserve(prior, *self.laws).mean


def dense_rows(options: Options) -> list[Row]:
    case = _Wave(2001, 1, options.seed)
    mean, variance, matrix, total = case.mean, case.variance, case.matrix, case.total

    def dense() -> tuple[np.ndarray, np.ndarray]:
        """Equation 5 as it is written, but with no inverse of Σ."""
        covariance = np.diag(variance)
        gain = np.linalg.solve(matrix @ covariance @ matrix.T, matrix @ covariance).T
        return mean - gain @ (matrix @ mean - total), (covariance - gain @ (matrix @ covariance)).diagonal()

    def ours() -> Any:
        return pg.conserve(pg.Gaussian(mean, variance), *case.sums)

    theirs = fastest(dense, options)
    gap = max(np.abs(a - b).max() for a, b in zip(dense(), (ours().mean, ours().variance), strict=True))
    mean_only, both = fastest(lambda: ours().mean, options), fastest(lambda: ours().variance, options)
    return [
        Row("dense", "2,001 points: times faster than dense matrices", theirs / mean_only, target=("≥", 100)),
        Row("dense_variance", "the same with the variances", theirs / both, target=("≥", 100)),
        Row("dense_gap", "their largest difference", gap, target=("≤", 1e-10)),
    ]


def solver_rows(options: Options) -> list[Row]:
    """Bounds and totals beside Clarabel, and with their gradient beside cvxpylayers."""
    sizes = [201] if options.quick else [201, 2001]
    kinds = [(1, "bounds"), (3, "bounds"), (1, "bounds by cell"), (1, "rank 5"), (1, "monotone")]
    shapes = [(n, m, kind) for m, kind in kinds for n in sizes]
    smooth = [shape for shape in shapes if shape[2] != "monotone"]  # where the peer's gradient is exact
    large = [] if options.quick else [(20001, 1, kind) for m, kind in kinds if m == 1]
    return [
        *_beside("clarabel", _clarabel, lambda case: case.solve, shapes + large, options),
        *_beside("cvxpylayers", _cvxpylayers, lambda case: _gradient(case.solve, case), smooth, options),
    ]


def _beside(
    name: str,
    peer: Callable[[_Wave], Solve],
    ours: Callable[[_Wave], Solve],
    shapes: list[tuple[int, int, str]],
    options: Options,
) -> list[Row]:
    if find_spec(name) is None:
        return [Row(name, f"not compared with {name}, which is not installed", math.nan)]
    rows, gaps = [], []
    for n, m, kind in shapes:
        case = _Wave(n, m, options.seed, kind)
        theirs, own = peer(case), ours(case)
        ratio = fastest(theirs, options) / fastest(own, options)
        label = f"{kind}, {n:,} points, {m} total{'s' * (m > 1)}: times faster than {name}"
        key = f"{name}_{n}_{m}_{kind.replace(' ', '_')}"
        compiled = m == 1 and kind.startswith("bounds")  # the rest is in torch, whose calls cost more
        rows.append(Row(key, label, ratio, target=("≥", 20) if compiled else None))
        gaps.append(float(np.linalg.norm(theirs() - own()) / np.linalg.norm(own())))
    return [*rows, Row(f"{name}_gap", "their largest relative difference", max(gaps), target=("≤", 1e-3))]


def _gradient(solve: Callable[[torch.Tensor], torch.Tensor], case: _Wave) -> Solve:
    """Of ½ Σ u², in the prior's mean."""

    def run() -> np.ndarray:
        mean = torch.from_numpy(case.mean).requires_grad_()
        field = solve(mean)
        return torch.autograd.grad(field, mean, field.detach())[0].numpy()

    return run


def _clarabel(case: _Wave) -> Solve:
    """Minimises ½ |z|² + ½ Σ (u - U z - μ)² / v over (u, z), which keeps the problem sparse."""
    import clarabel

    n, cells = len(case.mean), sparse.identity(len(case.mean), format="csr")
    factor = np.empty((n, 0)) if case.factor is None else case.factor
    error = sparse.hstack([cells, sparse.csr_matrix(-factor)])
    curvature = error.T @ sparse.diags(1 / case.variance) @ error
    curvature += sparse.diags(np.r_[np.zeros(n), np.ones(factor.shape[1])])
    rises = (cells[1:] - cells[:-1])[: n * case.monotone]
    rows = sparse.vstack([sparse.csr_matrix(case.matrix), -cells, rises]) @ sparse.eye(n, error.shape[1])
    sides = np.r_[case.total, -case.lower * np.ones(n), np.zeros(rises.shape[0])]
    cones = [clarabel.ZeroConeT(len(case.total)), clarabel.NonnegativeConeT(len(sides) - len(case.total))]
    data = sparse.triu(curvature, format="csc"), -error.T @ (case.mean / case.variance), rows.tocsc(), sides
    settings = clarabel.DefaultSettings()
    settings.verbose = False
    return lambda: np.array(clarabel.DefaultSolver(*data, cones, settings).solve().x)[:n]


def _cvxpylayers(case: _Wave) -> Solve:
    import cvxpy
    from cvxpylayers.torch import CvxpyLayer

    u, centre = cvxpy.Variable(len(case.mean)), cvxpy.Parameter(len(case.mean))
    error = u - centre
    distance: Any = 0.0
    if case.factor is not None:
        z = cvxpy.Variable(case.factor.shape[1])
        error, distance = error - case.factor @ z, cvxpy.sum_squares(z)
    distance += cvxpy.sum_squares(cvxpy.multiply(case.variance**-0.5, error))
    laws = [case.matrix @ u == case.total, u >= case.lower, *[cvxpy.diff(u) <= 0] * case.monotone]
    layer = CvxpyLayer(cvxpy.Problem(cvxpy.Minimize(distance), laws), [centre], [u])
    return _gradient(lambda mean: layer(mean)[0], case)
