"""The update beside other ways to get the same answer: dense matrices, a QP solver and cvxpylayers."""

import math
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from scipy import sparse

import pdeguard as pg
from pdeguard.bench.options import Options
from pdeguard.bench.speed.clock import fastest
from pdeguard.bench.table import Row

Arrays = tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]  # μ, v, G and b


def dense_rows(options: Options) -> list[Row]:
    mean, variance, matrix, total = problem = _problem(2001, 1, options.seed)

    def dense() -> tuple[np.ndarray, np.ndarray]:
        """Equation 5 as it is written, but with no inverse of Σ."""
        covariance = np.diag(variance)
        gain = np.linalg.solve(matrix @ covariance @ matrix.T, matrix @ covariance).T
        return mean - gain @ (matrix @ mean - total), (covariance - gain @ (matrix @ covariance)).diagonal()

    def ours() -> Any:
        return pg.conserve(pg.Gaussian(mean, variance), *laws)

    laws, theirs = _laws(problem), fastest(dense, options)
    gap = max(np.abs(a - b).max() for a, b in zip(dense(), (ours().mean, ours().variance), strict=True))
    mean_only, both = fastest(lambda: ours().mean, options), fastest(lambda: ours().variance, options)
    return [
        Row("dense", "2,001 points: times faster than dense matrices", theirs / mean_only, target=("≥", 100)),
        Row("dense_variance", "the same with the variances", theirs / both, target=("≥", 100)),
        Row("dense_gap", "their largest difference", gap, target=("≤", 1e-10)),
    ]


def solver_rows(options: Options) -> list[Row]:
    """Bounds and totals beside Clarabel, and with their gradient beside cvxpylayers."""
    rows = []
    cases = [(201, 1), (201, 3)] if options.quick else [(201, 1), (2001, 1), (20001, 1), (201, 3), (2001, 3)]
    peers: list[tuple[str, Callable, Callable, str]] = [
        ("clarabel", _clarabel, _bounded, "bounds"),
        ("cvxpylayers", _cvxpylayers, _bounded_gradient, "bounds and gradient"),
    ]
    for name, peer, ours, what in peers:
        if find_spec(name) is None:
            rows.append(Row(name, f"{what}: not compared, since {name} is not installed", math.nan))
            continue
        gaps = []
        for n, m in (case for case in cases if case[0] < 20000 or name == "clarabel"):
            problem = _problem(n, m, options.seed)
            theirs, own = peer(problem), partial(ours, problem, [*_laws(problem), pg.Bounds(lower=0)])
            ratio = fastest(theirs, options) / fastest(own, options)
            label = f"{what}, {n:,} points, {m} total{'s' * (m > 1)}: times faster than {name}"
            rows.append(Row(f"{name}_{n}_{m}", label, ratio, target=("≥", 20)))
            gaps.append(float(np.linalg.norm(theirs() - own()) / np.linalg.norm(own())))
        rows.append(Row(f"{name}_gap", "their largest relative difference", max(gaps), target=("≤", 1e-3)))
    return rows


def layer_rows(options: Options) -> list[Row]:
    """What a conserving layer adds to the training step of a Fourier neural operator."""
    if find_spec("neuralop") is None:
        return [
            Row("layer", "a conserving layer: not timed, since neuraloperator is not installed", math.nan)
        ]
    from neuralop.models import FNO

    torch.manual_seed(options.seed)
    batch, side = (2, 16) if options.quick else (16, 64)
    model = FNO(n_modes=(16, 16), in_channels=1, out_channels=1, hidden_channels=32)
    optimiser, state = torch.optim.Adam(model.parameters()), torch.rand(batch, 1, side, side)
    output = model(state).detach().requires_grad_()

    def step() -> None:
        optimiser.zero_grad()
        (model(state) - state).square().mean().backward()
        optimiser.step()

    def added(layer: Any) -> None:  # timed alone, since it is below the noise of a whole step
        layer.correct(state, output).backward(state)

    bare, rows = fastest(step, options), []
    for key, what, lower in (("layer", "a conserving layer", None), ("layer_bounded", "with a bound", 0.0)):
        layer = pg.Conserving(model, pg.Total(np.ones((side, side)), lower=lower))
        share = 100 * fastest(partial(added, layer), options) / bare
        rows.append(Row(key, f"{what}: % added to an FNO's training step", share, target=("≤", 5)))
    return rows


def _problem(n: int, m: int, seed: int) -> Arrays:
    """A wave that dips below zero, with its total and up to two more moments."""
    random, x = np.random.default_rng(seed), np.linspace(0, 1, n)
    weights = np.r_[0.5, np.ones(n - 2), 0.5] / (n - 1)
    matrix, wave = weights * x ** np.arange(m)[:, None], np.sin(9 * x) + 0.3
    return wave + 0.1 * random.normal(size=n), 0.1 + random.random(n), matrix, matrix @ (0.9 * wave.clip(0))


def _laws(problem: Arrays) -> list[Any]:
    return [pg.Integral(weights=row, total=total) for row, total in zip(*problem[2:], strict=True)]


def _bounded(problem: Arrays, laws: list[Any]) -> np.ndarray:
    return pg.conserve(pg.Gaussian(*problem[:2]), *laws).mean


def _bounded_gradient(problem: Arrays, laws: list[Any]) -> np.ndarray:
    mean = torch.from_numpy(problem[0]).requires_grad_()
    return _gradient(pg.conserve(pg.Gaussian(mean, problem[1]), *laws).mean, mean)


def _gradient(field: torch.Tensor, mean: torch.Tensor) -> np.ndarray:
    """Of ½ Σ u²."""
    return torch.autograd.grad(field, mean, field.detach())[0].numpy()


def _clarabel(problem: Arrays) -> Callable[[], np.ndarray]:
    import clarabel

    mean, variance, matrix, total = problem
    settings = clarabel.DefaultSettings()
    settings.verbose = False
    stacked = sparse.vstack([sparse.csc_matrix(matrix), -sparse.identity(len(mean))], "csc")
    cones = [clarabel.ZeroConeT(len(total)), clarabel.NonnegativeConeT(len(mean))]
    data = (sparse.diags(1 / variance, format="csc"), -mean / variance, stacked, np.r_[total, 0 * mean])
    return lambda: np.array(clarabel.DefaultSolver(*data, cones, settings).solve().x)


def _cvxpylayers(problem: Arrays) -> Callable[[], np.ndarray]:
    import cvxpy
    from cvxpylayers.torch import CvxpyLayer

    mean, variance, matrix, total = problem
    u, centre = cvxpy.Variable(len(mean)), cvxpy.Parameter(len(mean))
    distance = cvxpy.sum_squares(cvxpy.multiply(variance**-0.5, u - centre))
    layer = CvxpyLayer(cvxpy.Problem(cvxpy.Minimize(distance), [matrix @ u == total, u >= 0]), [centre], [u])

    def run() -> np.ndarray:
        given = torch.from_numpy(mean).requires_grad_()
        return _gradient(layer(given)[0], given)

    return run
