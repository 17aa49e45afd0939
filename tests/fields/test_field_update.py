import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.integrate import trapezoid
from scipy.special import expit
from scipy.stats import norm

from pdeguard.conservation import Bounds
from pdeguard.fields import update
from pdeguard.fields.belief import Belief
from pdeguard.fields.shock import shock_position
from pdeguard.fields.update import conserved_moments, conserved_samples, reweight
from pdeguard.training.loop import seeded

X = torch.linspace(0, 1, 101, dtype=torch.float64)
seeds = st.integers(0, 10_000)


def number(value):
    return torch.tensor(value, dtype=torch.float64)


def random_belief(seed, n=9):
    rng = np.random.default_rng(seed)
    parts = (
        rng.normal(0, 2, n),
        rng.normal(size=(2, n)),
        rng.uniform(0.01, 0.1, (2, n)),
        rng.normal(0, 0.2, (2, n, 2)),
    )
    return Belief(*map(number, parts)), number(np.cumsum(rng.uniform(0.1, 1, n)))


def step(centre, width):
    """One behind a front whose position is logistic, and zero ahead of it."""
    levels = torch.stack([torch.zeros_like(X), torch.ones_like(X)])
    return Belief(
        (centre - X) / width, levels, torch.full_like(levels, 1e-6), torch.zeros_like(levels)[..., None]
    )


@given(seeds)
def test_reweighting_matches_bayes_rule_on_dense_components(seed):
    belief, x = random_belief(seed)
    logit, mean, variance, factor = (part.numpy() for part in vars(belief).values())
    w, points, total = trapezoid(np.eye(9), x), np.arange(9), 0.3
    cuts = np.r_[np.inf, np.sort(logit)[::-1], -np.inf]
    chances = -np.diff(expit(cuts) + update.SURPRISE * expit(cuts / update.SURPRISE_WIDTH))
    weights, levels = [], [(logit >= cut).astype(int) for cut in cuts[:-1]]
    for k, c in enumerate(levels):
        covariance = np.diag(variance[c, points]) + factor[c, points] @ factor[c, points].T
        rule = ((w * (mean[1] - mean[0]))[np.isin(logit, cuts[k : k + 2])] ** 2).sum() / 24
        weights.append(chances[k] * norm.pdf(total, w @ mean[c, points], np.sqrt(w @ covariance @ w + rule)))
    found = reweight(belief, x, number(total)).logit.sigmoid()
    np.testing.assert_allclose(found, np.average(levels, 0, weights), atol=1e-10)


@given(seeds)
def test_one_smooth_level_gets_the_papers_update(seed):
    belief, x = random_belief(seed)
    mean, variance, factor = 0.5 * x, belief.variance[0], belief.factor[0]
    w, covariance = number(trapezoid(np.eye(9), x)), variance.diag() + factor @ factor.T
    gain = covariance @ w / (w @ covariance @ w)
    found = conserved_moments(Belief.gaussian(mean, variance, factor), x, w @ mean + 0.2)
    torch.testing.assert_close(found[0], mean + 0.2 * gain)
    torch.testing.assert_close(found[1], covariance.diag() - gain * (covariance @ w))


def test_a_total_that_contradicts_the_model_widens_the_error_bars():
    mean, variance = conserved_moments(step(0.5, 0.01), X, number(3.0))
    assert mean.max() < 3.1
    assert variance.sqrt().min() > 1.9


def test_samples_have_the_stated_moments():
    belief, _ = random_belief(0)
    with seeded(0):
        samples = belief.sample(100_000)
    torch.testing.assert_close((samples.mean(0), samples.var(0)), belief.moments(), atol=0.02, rtol=0.02)


@given(st.floats(0.3, 0.7))
def test_the_total_finds_an_unsure_front(front):
    truth = (front >= X).double()
    mean, variance = conserved_moments(step(0.5, 0.05), X, torch.trapezoid(truth, X))
    assert (mean - truth).abs().max() < 0.02
    assert variance.max() < 0.01


@given(st.floats(0.4951, 0.5049))
def test_the_rules_mismatch_stays_in_the_fronts_cell(front):
    """The model is right and sure, but the trapezoid rule does not see inside the cell."""
    truth = (front >= X).double()
    mean, variance = conserved_moments(step(front + 1e-9, 1e-11), X, number(front))
    assert torch.trapezoid(mean, X) == pytest.approx(front, abs=1e-12)
    assert (mean - truth)[X != 0.5].abs().max() < 1e-3
    assert ((mean - truth).abs() <= 1.96 * variance.sqrt()).all()


@given(st.floats(0.4951, 0.5049))
def test_an_exact_total_does_not_push_the_front_past_its_levels(front):
    mean, _ = conserved_moments(step(0.5, 0.003), X, number(front))
    assert -0.002 < mean.min() < mean.max() < 1.002


@given(seeds)
def test_totals_and_bounds_hold_together(seed):
    belief, x = random_belief(seed)
    total, bounds = 0.2 * (x[-1] - x[0]), Bounds(lower=0, upper=1)
    mean, variance = conserved_moments(belief, x, total, bounds)
    with seeded(seed):
        profiles = torch.cat([mean[None], conserved_samples(belief, x, total, bounds, count=5)])
    torch.testing.assert_close(torch.trapezoid(profiles, x), total.expand(6), atol=1e-10, rtol=0)
    assert 0 <= profiles.min() <= profiles.max() <= 1
    assert (variance >= 0).all()


def test_the_shock_posterior_narrows_around_the_truth():
    belief = step(0.5, 0.04)
    with seeded(0):
        before, after = (
            shock_position(conserved_samples(belief, X, total, count=2000), X, jitter=True)
            for total in (None, number(0.567))
        )
    assert (before.mean(), before.std()) == pytest.approx((0.5, 0.04 * np.pi / 3**0.5), abs=0.005)
    assert (after.mean(), after.std()) == pytest.approx((0.567, 0.003), abs=0.001)


@given(st.floats(0.02, 0.98), st.sampled_from([-3.0, 0.5]))
def test_the_position_of_a_cell_averaged_step_is_exact(front, jump):
    averages = ((front - X) / 0.01 + 0.5).clamp(0, 1)
    assert shock_position(2 + jump * averages, X) == pytest.approx(front, abs=1e-12)


def test_a_flat_profile_has_no_shock():
    assert shock_position(torch.ones_like(X), X).isnan()
