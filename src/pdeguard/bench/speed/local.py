"""Laws for every cell, beside what a user would write: a SciPy LU, an FFT, or a call to OSQP."""

import math
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from scipy import fft, ndimage, sparse
from scipy.sparse.linalg import splu

import pdeguard as pg
from pdeguard.bench.options import Options
from pdeguard.bench.speed.clock import fastest, peak_megabytes
from pdeguard.bench.table import Comparison, Row

Solve = Callable[[], Any]


def local_timings(options: Options) -> tuple[list[Comparison], list[Row]]:
    race = _Race(options)
    small, usual, cube, large = (12, 16, 6, 32) if options.quick else (128, 256, 64, 1024)
    for kind in ("noise", "smooth"):
        _beside_lu(race, usual, kind)
    for shape in ((usual, usual), (cube, cube, cube)):
        _beside_fft(race, shape)
    for kind in ("noise", "smooth"):
        _beside_osqp(race, small, kind)
    for boxed in (False, True):
        _growth(race, usual, large, boxed)
    gap = Row("local_gap", "their largest relative difference", max(race.gaps), target=("≤", 1e-5))
    return [Comparison("Laws for every cell", race.figures)], [*race.rows, gap]


class _Race:
    def __init__(self, options: Options) -> None:
        self.options, self.random = options, np.random.default_rng(options.seed)
        self.figures: dict[str, dict] = {}
        self.rows: list[Row] = []
        self.gaps: list[float] = []

    def field(self, shape: tuple[int, ...], kind: str = "noise") -> np.ndarray:
        """Of unit variance: white noise, or eddies of about a tenth of the domain."""
        u = self.random.normal(size=(len(shape), *shape))
        if kind == "smooth":
            u = ndimage.gaussian_filter(u, (0, *(n / 32 for n in shape)), mode="wrap")
        return u / u.std()

    def ratio(self, what: str, ours: Solve, theirs: Solve) -> float:
        """Our time over the peer's."""
        own, peer = fastest(ours, self.options), fastest(theirs, self.options)
        found, expected = (np.asarray(solve()).ravel() for solve in (ours, theirs))
        self.gaps.append(float(np.abs(found - expected).max() / np.abs(expected).max()))
        self.figures[what] = {"ms": 1e3 * own, "the peer's ms": 1e3 * peer}
        return own / peer


def _divergence(n: int) -> Any:
    """The staggered divergence on a periodic n × n grid of unit cells."""
    step, same = sparse.eye(n, k=1) + sparse.eye(n, k=1 - n) - sparse.eye(n), sparse.eye(n)
    return sparse.hstack([sparse.kron(step, same), sparse.kron(same, step)], "csr")


def _beside_lu(race: _Race, n: int, kind: str) -> None:
    u, matrix = race.field((n, n), kind), _divergence(n)
    rows = matrix[1:]  # the first follows from the others
    lu, what = splu((rows @ rows.T).tocsc(), "MMD_AT_PLUS_A"), f"a sparse law, {n}², {kind}"
    ours = partial(pg.conserve, u, pg.Linear(matrix))
    ratio = race.ratio(what, ours, lambda: u.ravel() - rows.T @ lu.solve(rows @ u.ravel()))
    race.rows.append(Row(f"sparse_{kind}", f"{what}: × a cached SciPy LU", ratio, target=("≤", 2)))


def _beside_fft(race: _Race, shape: tuple[int, ...]) -> None:
    law, name = pg.DivergenceFree(*map(np.arange, shape), period=shape), " × ".join(map(str, shape))
    waves = [np.fft.fftfreq(n) for n in shape[:-1]] + [np.fft.rfftfreq(shape[-1])]
    k = np.stack(np.meshgrid(*[np.where(abs(w) == 0.5, 0, w) for w in waves], indexing="ij"))
    unit, axes = k / np.linalg.norm(k, axis=0).clip(1e-30), tuple(range(1, len(shape) + 1))

    def by_hand(library: Any, u: Any, direction: Any) -> Any:
        spectrum = library.rfftn(u, None, axes)
        return library.irfftn(spectrum - direction * (direction * spectrum).sum(0), shape, axes)

    u = race.field(shape)
    single = [torch.from_numpy(x).float() for x in (u, unit)]
    for interface, library, given in (("NumPy", fft, [u, unit]), ("torch", torch.fft, single)):
        what = f"periodic, {name}, {interface}"
        with fft.set_workers(torch.get_num_threads()):
            ratio = race.ratio(what, partial(pg.conserve, given[0], law), partial(by_hand, library, *given))
        key = f"fft_{len(shape)}d_{interface.lower()}"
        race.rows.append(Row(key, f"{what}: × an FFT by hand", ratio, target=("≤", 1.5)))


def _beside_osqp(race: _Race, n: int, kind: str) -> None:
    """Bounds of one standard deviation, and variances that differ tenfold. OSQP's set-up is timed too."""
    if find_spec("osqp") is None:
        race.rows.append(Row(f"osqp_{kind}", "not compared with OSQP, which is not installed", math.nan))
        return
    import osqp

    u, variance, x = race.field((n, n), kind), race.random.uniform(0.1, 1, (2, n, n)), np.arange(n)
    law = pg.DivergenceFree(x, x, period=n, stencil="staggered")
    rows = sparse.vstack([_divergence(n), sparse.eye(u.size)], "csc")
    limit = np.r_[np.zeros(n * n), np.ones(u.size)]
    data = sparse.diags(1 / variance.ravel(), format="csc"), -(u / variance).ravel(), rows, -limit, limit

    def theirs() -> np.ndarray:
        solver = osqp.OSQP()
        solver.setup(*data, eps_abs=1e-8, eps_rel=1e-8, max_iter=100_000, verbose=False)
        return solver.solve(raise_error=True).x

    what = f"staggered with bounds, {n}², {kind}"
    ratio = race.ratio(
        what, lambda: pg.conserve(pg.Gaussian(u, variance), law, pg.Bounds(-1, 1)).mean, theirs
    )
    race.rows.append(Row(f"osqp_{kind}", f"{what}: times faster than OSQP", 1 / ratio, target=("≥", 10)))


def _growth(race: _Race, usual: int, large: int, boxed: bool) -> None:
    where, seconds = "box" if boxed else "periodic", []
    for n in (usual, large):
        x = np.arange(n)
        law = pg.DivergenceFree(x, x, stencil="staggered") if boxed else pg.DivergenceFree(x, x, period=n)
        work = partial(pg.conserve, race.field((n, n)), law)
        megabytes = peak_megabytes(work)  # of the first call, which prepares the law
        seconds.append(fastest(work, race.options))
        race.figures[f"{where}, {n}²"] = {"ms": 1e3 * seconds[-1], "peak MB": round(megabytes)}
    expected = large**2 * math.log(large) / (usual**2 * math.log(usual))
    what = f"{where}, from {usual}² to {large}²: growth in time over that of n log n"
    race.rows.append(Row(f"growth_{where}", what, seconds[1] / seconds[0] / expected, target=("≤", 2)))
