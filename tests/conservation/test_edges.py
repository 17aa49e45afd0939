"""Inputs that could easily give a wrong result in silence."""

import pickle

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from torch.autograd import forward_ad

import pdeguard as pg
from pdeguard.conservation import grids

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
