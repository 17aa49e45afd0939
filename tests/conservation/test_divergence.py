"""`DivergenceFree` and sparse laws, against stencils written out with NumPy and dense solutions."""

import copy
import pickle
from unittest.mock import patch

import numpy as np
import pytest
import torch
from dense_reference import equation_5, quadratic_program
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import ndimage, sparse
from scipy.sparse import linalg

from pdeguard.conservation import Bounds, DivergenceFree, Fixed, Gaussian, Integral, Linear, conserve, project
from pdeguard.conservation.solvers.newton import Projection
from pdeguard.errors import InputError

GRIDS = [("spectral", True), ("central", True), ("staggered", True), ("central", False), ("staggered", False)]
RIPPLE = 0.05 * np.sin(np.arange(180.0) ** 2).reshape(2, 9, 10)
SYSTEM = "pdeguard.conservation.solvers.system"


def iterating():
    """Treats these small grids as large ones, which have no dense solver to fall back on."""
    return patch.multiple(SYSTEM, DENSE=0, _SMALL=0)


def divergence(u, steps, stencil, wraps):
    total = 0
    for axis, (h, periodic) in enumerate(zip(steps, wraps, strict=True), -len(steps)):
        part = np.moveaxis(np.take(u, axis, -1 - len(steps)), axis, -1)
        ahead, behind = np.roll(part, -1, -1), np.roll(part, 1, -1)
        if not periodic:
            ahead[..., -1], behind[..., 0] = -part[..., -1] * (stencil == "central"), -part[..., 0]
        if stencil == "spectral":
            slope = np.fft.ifft(2j * np.pi * np.fft.fftfreq(part.shape[-1], h) * np.fft.fft(part)).real
        else:
            slope = (ahead - part) / h if stencil == "staggered" else (ahead - behind) / (2 * h)
        total = total + np.moveaxis(slope, -1, axis)
    return total


class Flow:
    """A random field on an even grid, with its law spelt out: the divergence, and then the walls."""

    def __init__(self, stencil, wraps, shape=(9, 10), seed=0):
        self.rng, self.shape, self.stencil = np.random.default_rng(seed), (len(shape), *shape), stencil
        self.wraps, self.steps = np.broadcast_to(wraps, len(shape)), [0.3, -0.5, 0.4][: len(shape)]
        self.u = self.rng.normal(size=self.shape)
        self.cells = np.eye(self.u.size).reshape(-1, *self.shape)
        self.matrix = self.divergence(self.cells).reshape(self.u.size, -1).T
        self.still = np.zeros(self.shape, bool)
        for axis in np.flatnonzero(~self.wraps & (stencil == "staggered")):
            np.moveaxis(self.still[axis], axis, 0)[0] = True

    def divergence(self, u):
        return divergence(u, self.steps, self.stencil, self.wraps)

    def law(self, **options):
        axes = list(zip(self.shape[1:], self.steps, self.wraps, strict=True))
        periods = [abs(n * h) if periodic else None for n, h, periodic in axes]
        coordinates = [h * np.arange(n) for n, h, _ in axes]
        return DivergenceFree(*coordinates, period=periods, stencil=self.stencil, **options)

    def rows(self, *others):
        return np.vstack([self.matrix, np.eye(self.u.size)[self.still.ravel()], *others])

    def nearest(self, u):
        return equation_5(u.ravel(), np.eye(u.size), self.rows(), 0)[0].reshape(u.shape)

    def prior(self, structure):
        variance, factor = self.rng.uniform(0.2, 1, self.shape), self.rng.normal(0, 0.5, (*self.shape, 2))
        if structure == "even":
            variance = np.broadcast_to(variance[:, :1, :1], self.shape).copy()
        patterns = factor.reshape(-1, 2) * (structure == "low rank")
        prior = Gaussian(self.u, variance, factor=factor if structure == "low rank" else None)
        return prior, np.diag(variance.ravel()) + patterns @ patterns.T


@pytest.mark.parametrize("shape", [(4, 5), (9, 10), (4, 5, 4)])
@pytest.mark.parametrize(("stencil", "wraps"), [*GRIDS, ("staggered", "first"), ("central", "last")])
def test_a_plain_field_and_its_gradient_are_projected(stencil, wraps, shape):
    one = {"first": np.arange(len(shape)) == 0, "last": np.arange(len(shape)) == len(shape) - 1}
    flow = Flow(stencil, one.get(wraps, wraps), shape)
    field, probe = torch.tensor(flow.u, requires_grad=True), flow.rng.normal(size=flow.shape)
    found = conserve(field, flow.law())
    found.backward(torch.tensor(probe))
    assert_allclose([found.detach(), field.grad], [flow.nearest(flow.u), flow.nearest(probe)], atol=1e-11)
    assert_allclose(flow.law().divergence(flow.u), flow.divergence(flow.u), atol=1e-11)
    single = conserve(np.stack([flow.u, probe]).astype(np.float32), flow.law())
    assert single.dtype == np.float32 and abs(single[1] - flow.nearest(probe)).max() < 1e-5


@pytest.mark.parametrize("structure", ["even", "diagonal", "low rank"])
@pytest.mark.parametrize(("stencil", "wraps"), GRIDS)
def test_a_posterior_with_totals_and_bounds(stencil, wraps, structure):
    """Between walls each component sums to zero already, so one of the totals is redundant."""
    flow = Flow(stencil, wraps)
    (prior, covariance), weights = flow.prior(structure), flow.rng.random(flow.shape)
    sums = [3.0, -2.0] if wraps else [0.0, 0.0]
    laws = flow.law(), Integral(weights=1.0, ndim=2, total=sums), Integral(weights=weights, total=1.0)
    rows = flow.rows(np.kron(np.eye(2), np.ones(90)), weights.ravel())
    total = np.r_[np.zeros(len(rows) - 3), sums, 1.0]
    mean, spread = equation_5(flow.u.ravel(), covariance, rows, total)
    posterior = conserve(prior, *laws)
    assert_allclose([posterior.mean.ravel(), posterior.variance.ravel()], [mean, np.diag(spread)], atol=1e-9)
    assert posterior.residuals[0].shape == (9, 10) and abs(posterior.residual).max() < 1e-11

    bounded = conserve(prior, *laws, Bounds(-0.7, 0.6))
    best = quadratic_program(flow.u.ravel(), covariance, rows, total, -0.7, 0.6)
    assert_allclose(bounded.mean.ravel(), best, atol=1e-6)
    draws = np.stack([posterior.sample(1, seed=0)[0], bounded.sample(1, seed=0)[0]])
    assert abs(draws.reshape(2, -1) @ rows.T - total).max() < 1e-10 and draws[1].max() == 0.6


@pytest.mark.parametrize("varying", [False, True])
def test_momentum_and_a_variance_for_each_component_on_a_periodic_grid(varying):
    flow = Flow("staggered", True)
    prior, covariance = flow.prior("even") if varying else (flow.u, np.eye(180))
    with patch("pdeguard.conservation.solvers.problem.Problem.solve", side_effect=AssertionError("slow")):
        found = conserve(prior, flow.law(), Integral(weights=np.full((9, 10), 0.5), total=[3.0, 1.0], ndim=2))
    rows, total = flow.rows(np.kron(np.eye(2), np.ones(90))), np.r_[np.zeros(90), 6, 2]
    mean, spread = equation_5(flow.u.ravel(), covariance, rows, total)
    assert_allclose((found.mean if varying else found).ravel(), mean, atol=1e-11)
    assert not varying or np.allclose(found.variance.ravel(), np.diag(spread))


@pytest.mark.parametrize("shape", [(9, 10), (5, 4, 5)])
@pytest.mark.parametrize(("stencil", "wraps"), GRIDS)
def test_obstacles_density_and_a_source(stencil, wraps, shape):
    flow = Flow(stencil, wraps, shape)
    solid, density = np.zeros(shape, bool), flow.rng.uniform(1, 3, shape)
    solid[2:4, 1:3] = True
    staggered = stencil == "staggered"
    flow.still |= np.stack([solid | np.roll(solid, staggered, axis) for axis in range(len(shape))])
    faces = np.stack([density + np.roll(density, staggered, axis) for axis in range(len(shape))]) / 2
    kept = (~solid | (stencil == "central")).ravel()
    flow.matrix = flow.matrix * faces.ravel() * kept[:, None]
    source = flow.rng.normal(size=flow.shape) * ~flow.still
    source = flow.matrix @ source.ravel() * (stencil != "central")  # whose solid cells have equations too
    law = flow.law(
        obstacles=solid,
        density=np.where(solid, np.nan, density),
        source=np.where(solid, np.nan, source.reshape(shape)),
    )
    with iterating():
        found = conserve(np.where(solid, np.nan, flow.u), law)
    total = np.r_[source, np.zeros(flow.still.sum())]
    assert_allclose(
        found.ravel(), equation_5(flow.u.ravel(), np.eye(flow.u.size), flow.rows(), total)[0], atol=1e-9
    )
    assert not found[flow.still].any()


@pytest.mark.parametrize("stencil", ["central", "staggered"])
def test_a_stretched_channel_keeps_a_swirl_and_loses_a_gradient(stencil):
    y, x = np.tanh(np.linspace(-2, 2, 12)), np.arange(10.0)
    law = DivergenceFree(y, x, period=(None, 10), stencil=stencil)
    heights = np.gradient(y)[:, None]
    u = np.random.default_rng(0).normal(size=(2, 12, 10))
    with patch.object(linalg, "splu", side_effect=AssertionError("the spectrum is exact")):
        found = conserve(u, law)
    rows = divergence(np.eye(240).reshape(-1, 2, 12, 10), [heights[:, 0], 1], stencil, [False, True])
    rows = np.vstack([rows.reshape(240, -1).T, np.eye(240)[: 10 * (stencil == "staggered")]])
    between = np.r_[y[1] - y[0], np.diff(y)][:, None] if stencil == "staggered" else heights
    volumes = np.broadcast_to(np.stack([between, heights]), u.shape).ravel()
    assert_allclose(found.ravel(), equation_5(u.ravel(), np.diag(1 / volumes), rows, 0)[0], atol=1e-10)


def test_an_inflow_leaves_through_an_open_boundary():
    flow, inlet = Flow("staggered", False), np.zeros((2, 9, 10), bool)
    inlet[1, :, 0] = True
    found = conserve(flow.u, flow.law(boundary=("wall", "open")), Fixed(2.0, inlet))
    assert (found[inlet] == 2).all() and not found[0, 0].any()
    assert_allclose(found[1].sum(0), 18)
    with pytest.raises(InputError, match=r"already fixed at another value.*open"):
        conserve(flow.u, flow.law(), Fixed(2.0, inlet))


@pytest.mark.parametrize("form", ["sparse", "dense", "integrals"])
@pytest.mark.parametrize(("stencil", "limit"), [("central", None), ("staggered", 1.0)])
def test_a_few_equations_that_ask_for_zero_within_a_flow(stencil, limit, form):
    """Their Σ|wᵢuᵢ| vanishes, while the rounding of the flow around them does not."""
    flow = Flow(stencil, True, (12, 12))
    probes = np.eye(flow.u.size)[flow.rng.choice(flow.u.size, 5, replace=False)]
    laws = {
        "sparse": [Linear(sparse.csr_array(probes))],
        "dense": [Linear(probes)],
        "integrals": [Integral(weights=row.reshape(flow.shape), total=0.0) for row in probes],
    }[form] + ([Bounds(-limit, limit)] if limit else [])
    variance, rows = 10 ** -flow.rng.uniform(0, 2, flow.shape), flow.rows(probes)
    found = conserve(Gaussian(flow.u, variance), flow.law(), *laws).mean.ravel()
    reach, covariance = limit or 100, np.diag(variance.ravel())
    best = quadratic_program(flow.u.ravel(), covariance, rows, np.zeros(len(rows)), -reach, reach)
    assert_allclose(found, best, atol=1e-4)
    assert abs(probes @ found).max() < 1e-13


@settings(max_examples=6)
@given(st.integers(0, 10**6), st.sampled_from([1e-9, 1, 1e9]), st.integers(0, 4), st.sampled_from([0.1, 1.0]))
def test_any_feasible_bounds_in_any_units(seed, unit, decades, limit):
    flow = Flow("staggered", bool(seed % 2), seed=seed)
    variance = 10 ** -flow.rng.uniform(0, decades, flow.shape)
    law = flow.law() if seed % 3 else Linear(sparse.csr_array(flow.rows()))
    prior = Gaussian(unit * flow.u, unit**2 * variance)
    found = conserve(prior, law, Bounds(-limit * unit, limit * unit)).mean.ravel() / unit
    rows, variance = flow.rows(), variance.ravel()
    best = quadratic_program(flow.u.ravel(), np.diag(variance), rows, np.zeros(len(rows)), -limit, limit)
    ours, theirs = (((u - flow.u.ravel()) ** 2 / variance).sum() for u in (found, best))
    assert abs(rows @ found).max() < 1e-10 and abs(found).max() <= limit * (1 + 1e-15)
    assert ours <= theirs * (1 + 1e-7)


# Under equal bounds a cell can balance with every face held, and there the answer has a kink in the matrix.
@pytest.mark.parametrize("bounds", [[], [Bounds(-0.8 - RIPPLE, 0.8 + RIPPLE)]])
@pytest.mark.parametrize("stencil", ["spectral", "staggered", "matrix"])
def test_gradients_for_the_prior_and_the_law(stencil, bounds):
    flow = Flow("spectral" if stencil == "spectral" else "staggered", stencil != "staggered")
    entries = torch.tensor(flow.matrix[1:]).to_sparse()
    own = entries.values() if stencil == "matrix" else flow.rng.uniform(1, 2, (9, 10))
    given = flow.u, flow.rng.uniform(0.5, 1, (2, *flow.shape)), flow.rng.normal(0, 0.1, (*flow.shape, 1)), own

    def update(mean, variance, factor, own):
        if stencil == "matrix":
            law = Linear(
                torch.sparse_coo_tensor(entries.indices(), own, entries.shape, check_invariants=True)
            )
        else:
            law = flow.law(density=own)
        return conserve(Gaussian(mean.expand_as(variance), variance, factor=factor), law, *bounds).mean

    leaves = [torch.as_tensor(x).clone().requires_grad_() for x in given]
    probe, steps = (
        torch.tensor(flow.rng.normal(size=flow.shape)),
        [torch.tensor(flow.rng.normal(size=x.shape)) for x in leaves],
    )
    gradients = torch.autograd.grad((update(*leaves) * probe).sum(), leaves)
    with torch.no_grad():
        ahead, behind = (
            update(*(x + h * step for x, step in zip(leaves, steps, strict=True))) for h in (1e-6, -1e-6)
        )
    slope = sum((gradient * step).sum() for gradient, step in zip(gradients, steps, strict=True))
    assert slope.item() == pytest.approx(((ahead - behind) * probe).sum().item() / 2e-6, rel=1e-4)


def test_a_law_keeps_its_factors_while_it_and_the_covariance_stay_the_same():
    flow = Flow("staggered", True)
    law, variance = Linear(sparse.csr_array(flow.matrix)), flow.rng.uniform(0.2, 1, flow.shape)

    def check(law, factorisations):
        u = flow.rng.normal(size=flow.shape)
        rows = sparse.coo_array((law.values, tuple(law.indices)), law.shape).toarray()
        expected = equation_5(u.ravel(), np.diag(variance.ravel()), rows, 0)[0]
        assert_allclose(conserve(Gaussian(u, variance), law).mean.ravel(), expected, atol=1e-9)
        assert splu.call_count == factorisations

    with patch.object(linalg, "splu", wraps=linalg.splu) as splu:
        check(law, 1)
        check(law.with_total(0), 1)
        variance[0] *= 9
        check(law, 2)
        law.values[:3] *= 2
        check(law, 3)
        check(pickle.loads(pickle.dumps(law)), 4)
        check(copy.deepcopy(law), 5)


@pytest.mark.parametrize(("stencil", "wraps"), [("spectral", True), ("staggered", False)])
def test_bounds_and_their_gradient_by_iteration(stencil, wraps):
    flow = Flow(stencil, wraps)
    variance = flow.rng.uniform(0.2, 1, (2, *flow.shape))

    def run():
        mean = torch.tensor(np.stack([flow.u, -flow.u]), requires_grad=True)
        u = conserve(Gaussian(mean, variance), flow.law(), Bounds(-1, 1.2)).mean
        return u, torch.autograd.grad(u, mean, torch.tensor(variance))

    expected = run()
    with iterating():
        torch.testing.assert_close(run(), expected, atol=1e-6, rtol=0)


@settings(max_examples=12)
@given(
    st.integers(0, 10**6),
    st.sampled_from(GRIDS[1:]),
    st.sampled_from([(2, 9), (7, 12), (3, 4, 5)]),
    st.sampled_from([0.0, 0.3]),
)
def test_multigrid_alone_for_a_batch_with_its_own_obstacles(seed, grid, shape, share):
    flow = Flow(*grid, shape, seed)
    solid = flow.rng.random((2, 1, *shape)) < share
    variance = 10 ** -flow.rng.uniform(0, 3, (2, 2, *flow.shape))
    prior = Gaussian(np.broadcast_to(flow.u, variance.shape), variance, ndim=len(shape) + 2)
    with patch(f"{SYSTEM}._SMALL", 10**6):  # dense
        expected = conserve(prior, flow.law(obstacles=solid)).mean
    with iterating(), patch.object(linalg, "splu", side_effect=AssertionError("multigrid gave up")):
        assert_allclose(conserve(prior, flow.law(obstacles=solid)).mean, expected, atol=1e-8)


@pytest.mark.parametrize(("decades", "most"), [(1, 12), (6, 400)])
def test_bounds_that_hold_whole_eddies(decades, most):
    """A field without divergence is the optimum if it is the clipped response to some pressure."""
    flow, x = Flow("staggered", True), np.arange(32)
    u = ndimage.gaussian_filter(flow.rng.normal(size=(2, 32, 32)), (0, 2, 2), mode="wrap")
    u, variance = u / u.std(), 10 ** -flow.rng.uniform(0, decades, u.shape)
    law, duals, search = DivergenceFree(x, x, period=32, stencil="staggered"), [], Projection.search
    with (
        patch("pdeguard.conservation.solvers.newton._LOCAL_STEPS", most),
        patch.object(Projection, "search", lambda *given: duals.append(search(*given)) or duals[-1]),
    ):
        found = conserve(Gaussian(u, variance), law, Bounds(-0.5, 0.5)).mean
    (dual,) = duals
    pressure = dual.multiplier.reshape(32, 32).numpy()
    pushed = u + variance * np.stack([pressure - np.roll(pressure, 1, axis) for axis in (0, 1)])
    assert_allclose(found, pushed.clip(-0.5, 0.5), atol=1e-7)
    assert abs(divergence(found, [1, 1], "staggered", [True, True])).max() < 1e-11


@pytest.mark.parametrize("period", [(2, 90), (2, None)])
def test_a_narrow_channel_whose_flux_reaches_its_limit_in_many_sections(period):
    rng = np.random.default_rng(0)
    law = DivergenceFree(np.arange(2), np.arange(90), period=period, stencil="staggered")
    mean, probe = (torch.tensor(rng.normal(size=(8, 2, 2, 90)), requires_grad=True) for _ in range(2))
    prior = Gaussian(mean, 10 ** -rng.uniform(0, 3, mean.shape))
    laws = law, Integral(weights=rng.random((2, 2, 90)), total=0.3), Bounds(-0.3, 0.3)

    def run():
        u = conserve(prior, *laws).mean
        return u, torch.autograd.grad(u, mean, probe)

    with patch(f"{SYSTEM}._SMALL", 10**6):  # dense
        expected = run()
    torch.testing.assert_close(run(), expected, atol=1e-5, rtol=0)


def test_an_empty_batch_and_a_grid_too_small_to_have_a_divergence():
    flow = Flow("staggered", False)
    with iterating():
        assert conserve(np.zeros((0, *flow.shape)), flow.law(), Bounds(-1, 1)).shape == (0, *flow.shape)
    flow = Flow("central", True, (2, 2))
    assert_allclose(conserve(flow.u, flow.law(), Bounds(-0.1, 0.1)), flow.u.clip(-0.1, 0.1))


def test_a_large_volume_is_solved_by_iteration():
    flow = Flow("staggered", True, (5, 4, 5))
    with patch(f"{SYSTEM}.SparseLU.affordable", return_value=False), iterating():
        found = conserve(flow.u, Linear(sparse.csr_array(flow.matrix)))
    assert_allclose(found, flow.nearest(flow.u), atol=1e-10)


def test_the_estimated_spread_of_a_large_field():
    """On a square grid each component keeps half of its variance. A density rules out the exact shortcut."""
    x = np.arange(40.0)
    law = DivergenceFree(x, x, period=40, stencil="staggered", density=1.0)
    with patch("pdeguard.conservation.spread._PROBED", 0):
        assert_allclose(conserve(Gaussian(np.zeros((2, 40, 40)), 3.0), law).variance, 1.5, rtol=0.08)


def test_an_ensemble_and_a_noisy_law():
    flow = Flow("staggered", True)
    members = flow.u + flow.rng.normal(0, 0.1, (4, *flow.shape))
    posterior = conserve(Gaussian.from_samples(members), flow.law(), Bounds(-1, 1))
    assert abs(flow.divergence(posterior.members)).max() < 1e-10 and abs(posterior.members).max() == 1
    prior, covariance = flow.prior("low rank")
    mean, spread = equation_5(flow.u.ravel(), covariance, flow.matrix, 0.2, 0.25)
    with patch("pdeguard.conservation.spread.DENSE", 0):
        noisy = conserve(prior, Linear(sparse.csr_array(flow.matrix), 0.2, noise_std=0.5))
        assert_allclose([noisy.mean.ravel(), noisy.variance.ravel()], [mean, np.diag(spread)], atol=1e-10)


@pytest.mark.parametrize(("stencil", "wraps"), [("spectral", True), ("staggered", False)])
def test_a_diverged_sample_is_flagged_alone(stencil, wraps):
    flow = Flow(stencil, wraps)
    fields = torch.tensor(np.stack([flow.u, flow.u]))
    fields[0, 0, 3, 3] = torch.nan
    found, met = project(fields, flow.law())
    assert met.tolist() == [False, True] and found.isfinite().all()
    assert_allclose(found[1], flow.nearest(flow.u), atol=1e-11)


X = np.arange(10.0)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: DivergenceFree(X, X), "needs a `period`.*central"),
        (lambda: DivergenceFree(X, X, period=11), "divide it evenly"),
        (lambda: DivergenceFree(X, X, period=9), "repeats the first"),
        (lambda: DivergenceFree(X, X, stencil="stagered"), "Did you mean 'staggered'"),
        (
            lambda: conserve(np.ones((10, 10, 2)), DivergenceFree(X, X, period=10)),
            r"\(2, 10, 10\).*\(10, 10, 2\)",
        ),
        (lambda: conserve(np.ones((2, 10, 10)), DivergenceFree(X, X, period=10, source=1)), "sum to zero"),
        (
            lambda: conserve(np.ones((2, 10, 10)), DivergenceFree(X, X, stencil="central"), Bounds(1)),
            "or the bounds",
        ),
        (lambda: conserve(np.full((2, 10, 10), np.nan), DivergenceFree(X, X, period=10)), "200 NaN.*obst"),
        (
            lambda: conserve(np.ones((2, 10, 10)), DivergenceFree(X, X, period=10, source=(-1) ** X)),
            "alternates",
        ),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(InputError, match=message):
        call()
