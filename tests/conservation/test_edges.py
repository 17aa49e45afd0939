"""Inputs that could easily give a wrong result in silence."""

import pickle

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from scipy import sparse
from torch.autograd import forward_ad

import pdeguard as pg
from pdeguard.conservation import grids, pieces

X = np.linspace(0, 1, 12)
W = grids.trapezoid(X)
FIELD = np.random.default_rng(0).normal(0.5, 1, (3, 12))


@pytest.mark.filterwarnings("ignore:.*jit.script")
def test_forward_differentiation_keeps_its_tangent():
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(torch.tensor(FIELD), torch.tensor(FIELD))
        tangent = forward_ad.unpack_dual(pg.conserve(dual, pg.Integral(X, total=1))).tangent
    assert_allclose(tangent, FIELD - FIELD @ W[:, None])


@pytest.mark.parametrize(("dtype", "total"), [(np.float32, 1e40), (np.float16, 1e6)])
def test_a_result_beyond_the_precision_is_refused(dtype, total):
    with pytest.raises(pg.InputError, match="cannot hold"):
        pg.conserve(FIELD.astype(dtype), pg.Integral(X, total=total))


@pytest.mark.parametrize("marked", ["masked field", "NaN in both"])
@pytest.mark.parametrize("gaussian", [False, True])
def test_land_that_is_plainly_marked_is_left_out(marked, gaussian):
    land = X > 0.7
    field = np.where(land, np.nan, FIELD)
    given, weights = (
        (np.ma.masked_invalid(field), W) if "masked" in marked else (field, np.where(land, np.nan, W))
    )
    law = pg.Integral(weights=weights, total=1)
    fixed = pg.conserve(pg.Gaussian(given, 1 + field**2), law).mean if gaussian else pg.conserve(given, law)
    assert np.isnan(np.ma.filled(fixed, np.nan)[:, land]).all()
    assert_allclose(np.asarray(fixed)[:, ~land] @ W[~land], 1)
    assert_allclose(law.integrate(fixed), 1)


@pytest.mark.parametrize("direction", [1, -1])
def test_long_axes_have_the_same_weights_and_checks(direction):
    x = np.cumsum(0.5 + np.random.default_rng(0).random(1_100_001))[::direction].copy()
    assert np.array_equal(grids.trapezoid(x), grids.trapezoid(x[None])[0])
    x[2**20 + 1] = x[2**20]
    with pytest.raises(pg.InputError, match="repeated or unsorted"):
        grids.trapezoid(x)


@pytest.mark.parametrize("view", [lambda u: u[:1][::-1], lambda u: u[:1, ::-1], lambda u: u.T.copy().T[:1]])
def test_any_view_of_an_array(view):
    field = view(FIELD)
    assert_allclose(pg.conserve(field, pg.Integral(X, total=1)), field + 1 - field @ W)


@pytest.mark.parametrize("bounds", [[], [pg.Bounds(-1 - X)]])
@pytest.mark.parametrize("law", [pg.Integral(X, mask=X < 0.7, total=0.5), pg.Linear(W * (X < 0.7), 0.5)])
def test_a_loss_over_the_sea_has_a_finite_gradient(law, bounds):
    mean, variance = (torch.tensor(x, requires_grad=True) for x in (np.where(X < 0.7, FIELD, np.nan), 1 + X))
    u = pg.conserve(pg.Gaussian(mean, variance), law, *bounds).mean
    u.square()[:, X < 0.7].sum().backward()
    assert mean.grad[:, X < 0.7].isfinite().all() and variance.grad.isfinite().all() and variance.grad.any()


@pytest.mark.parametrize("lower", [0.0, 0.1])
def test_a_field_that_the_laws_fix_has_no_gradient(lower):
    for seed in range(100):
        mean = torch.tensor(np.random.default_rng(seed).normal(0.5, 1, 12), requires_grad=True)
        u = pg.conserve(
            pg.Gaussian(mean, 1 + X), pg.Integral(X, total=lower * W.sum()), pg.Bounds(lower)
        ).mean
        assert torch.autograd.grad(u.sum(), mean)[0].abs().max() < 1e-9


@pytest.mark.parametrize("factor", [None, np.stack([X, X**2], -1)])
def test_cells_that_rest_on_a_bound_leave_the_totals_their_gradient(factor):
    field, matrix = FIELD[0].clip(0), np.stack([W, W * X])
    total = torch.tensor(matrix @ field, requires_grad=True)
    u = pg.conserve(
        pg.Gaussian(torch.tensor(field), 1.0, factor=factor), pg.Linear(matrix, total), pg.Bounds(0)
    )
    assert_allclose(torch.autograd.grad(u.mean @ torch.tensor(W), total)[0], [1, 0], atol=1e-9)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("factor", [None, X[:, None]])
def test_what_is_done_before_the_backward_pass_changes_no_gradient(mode, factor):
    def gradient(meddle):
        mean, lower = torch.tensor(FIELD, requires_grad=True), torch.tensor(0.1 * X)
        posterior = pg.conserve(
            pg.Gaussian(mean, 1.0, factor=factor), pg.Integral(X, total=0.5), pg.Bounds(lower)
        )
        if meddle:
            with mode():
                posterior.variance.add_(posterior.residual[:, None] + 1)
        loss = (posterior.log_density(mean.detach()) + posterior.mean**2 * posterior.std).sum()
        lower += meddle
        return torch.autograd.grad(loss, mean)

    torch.testing.assert_close(gradient(True), gradient(False))


def test_vectorised_jacobians_and_mapped_integrals():
    law, field = pg.Integral(X, total=1), torch.tensor(FIELD)
    jacobian = torch.autograd.functional.jacobian(lambda u: pg.conserve(u, law), field[0], vectorize=True)
    assert_allclose(jacobian, np.eye(12) - W, atol=1e-14)
    assert_allclose(torch.vmap(law.integrate)(field), FIELD @ W)


def test_laws_and_priors_can_be_pickled_and_printed():
    things = [
        pg.Gaussian(FIELD, 1.0),
        pg.Integral(X, total=0.5),
        pg.Bounds(0),
        pg.Invariant.quadratic(X, total=1),
    ]
    copies = pickle.loads(pickle.dumps(things))
    assert_allclose(pg.conserve(*copies).mean, pg.conserve(*things).mean)
    assert repr(things[1:3]) == "[Integral(weights=<shape (12,)>, total=0.5), Bounds(lower=0, upper=inf)]"


@pytest.mark.parametrize("nest", [list, tuple, lambda rows: [rows, rows]])
def test_lists_of_masked_arrays_keep_their_masks(nest):
    land = X > 0.7
    given = nest([np.ma.array(np.where(land, -9999, row), mask=land, fill_value=-9999) for row in FIELD])
    law, sea = pg.Integral(X, total=1), FIELD[:, ~land]
    fixed = pg.conserve(given, law)
    assert fixed.fill_value == -9999 and (fixed.mask == land).all()
    assert np.allclose(fixed[..., ~land], sea + (1 - sea @ W[~land])[:, None] / W[~land].sum())
    assert np.allclose(law.integrate(given), sea @ W[~land])
    mean = pg.conserve(pg.Gaussian.from_samples(given, variance=0.1), law).mean
    assert mean.fill_value == -9999 and np.allclose(mean[..., ~land] @ W[~land], 1)


@pytest.mark.parametrize("unit", [1e-160, 1e160, 1e-250])
@pytest.mark.parametrize("bounds", [[], [pg.Bounds(0)]])
@pytest.mark.parametrize("form", ["integral", "dense", "sparse"])
def test_weights_of_any_size(unit, bounds, form):
    def run(unit):
        if form == "integral":
            law = pg.Integral(weights=unit * W, total=unit)
        else:
            law = pg.Linear((np.asarray if form == "dense" else sparse.csr_array)(unit * W[None]), unit)
        posterior = pg.conserve(pg.Gaussian(FIELD, 0.1 + X), law, *bounds)
        assert abs(posterior.residual).max() < 1e-14 * unit
        return posterior.mean, posterior.variance, posterior.sample(1, seed=0)[0]

    assert_allclose(run(unit), run(1.0), atol=1e-12)


@pytest.mark.parametrize("laws", [[], [pg.Bounds(0)], [pg.Monotone(), pg.Linear(X, 2)]])
def test_an_empty_batch_stays_empty(laws):
    empty, laws = np.zeros((0, 12)), [pg.Integral(X, total=1), *laws]
    posterior = pg.conserve(pg.Gaussian(empty, 1.0), *laws)
    assert pg.conserve(empty, *laws).shape == posterior.mean.shape == posterior.std.shape == (0, 12)


@pytest.mark.parametrize("in_pieces", [False, True])
def test_a_total_far_below_that_of_a_constant_field(in_pieces):
    """Nearly all cancels, so that a second step can be smaller than the rounding of the multiplier."""
    weights, field = np.random.default_rng(0).uniform(500, 4000, (200, 48)), np.ones((200, 48))
    if in_pieces:
        piece = pieces.Piece(torch.tensor(field), torch.tensor(weights), None, None)
        step = pieces.solve(np.full(200, 5.0), lambda reduce, step: reduce(piece, step), field.dtype)
        fixed = pieces.apply(piece, step)
    else:
        fixed = [pg.conserve(field[0], pg.Integral(weights=row, total=5.0)) for row in weights]
    assert_allclose((fixed * weights).sum(1), 5, rtol=1e-9)
