import math
from fractions import Fraction

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from pdeguard.conformal.quantile import conformal_quantile, effective_size, runs_needed
from pdeguard.errors import InputError


@pytest.mark.parametrize("n", [8, 30, 101, 1000])
@pytest.mark.parametrize("coverage", [0.5, 0.83, 0.95])
@pytest.mark.filterwarnings("ignore:the no. of calibration examples is too small")
def test_agrees_with_crepes(n, coverage):
    crepes = pytest.importorskip("crepes")
    residuals = np.random.default_rng(n).normal(size=n)
    theirs = crepes.ConformalRegressor().fit(residuals).predict_int(np.zeros(1), confidence=coverage)
    assert conformal_quantile(torch.tensor(residuals).abs(), coverage) == theirs[0, 1]


@pytest.mark.parametrize("weight", [None, 1.0, 0.1, 1e-200, 1e307])
def test_rank_is_exact_at_every_whole_percent(weight):
    errors = torch.arange(99.0, 0, -1)
    weights = None if weight is None else torch.full((99,), weight, dtype=torch.float64)
    for percent in range(1, 100):
        assert conformal_quantile(errors, percent / 100, weights, weight or 1.0) == percent


@pytest.mark.parametrize(("coverage", "runs"), [(0.5, 1), (0.8, 4), (0.9, 9), (0.98, 49), (0.999, 999)])
def test_margin_is_infinite_below_the_runs_needed(coverage, runs):
    assert runs_needed(coverage) == runs
    assert conformal_quantile(torch.ones(runs), coverage) == 1
    assert conformal_quantile(torch.ones(runs - 1), coverage) == math.inf
    assert conformal_quantile(torch.ones(runs - 1), coverage, torch.ones(runs - 1)) == math.inf


@given(
    st.lists(st.tuples(st.integers(-5, 5), st.integers(0, 9)), max_size=30),
    st.integers(1, 9),
    st.integers(1, 99),
)
def test_matches_the_definition_in_exact_arithmetic(cases, new, percent):
    needed = Fraction(percent, 100) * (sum(w for _, w in cases) + new)
    enough = [r for r, _ in cases if sum(w for s, w in cases if s <= r) >= needed]
    errors, weights = torch.tensor(cases, dtype=torch.float32).reshape(-1, 2).T
    assert conformal_quantile(errors, percent / 100, weights, new) == min(enough, default=math.inf)


@pytest.mark.parametrize("weights", [None, torch.ones(9)])
def test_nan_counts_as_infinite_in_its_own_column(weights):
    errors = torch.arange(18.0).reshape(9, 2)
    errors[0, 0] = math.nan
    assert conformal_quantile(errors, 0.9, weights).tolist() == [math.inf, 17]
    assert conformal_quantile(errors, 0.8, weights).tolist() == [16, 15]


def test_weights_restore_coverage_under_a_tilt():
    """Calibration has x uniform on (0, 1), new cases have density 4x³, and the error is x |z|."""
    generator = torch.Generator().manual_seed(0)
    new_x = ((torch.arange(400) + 0.5) / 400) ** 0.25
    covered = []
    for _ in range(300):
        x = torch.rand(500, generator=generator)
        errors = x * torch.randn(500, generator=generator).abs()
        margins = torch.stack([conformal_quantile(errors, 0.9, x**3), conformal_quantile(errors, 0.9)])
        covered.append(torch.erf(margins[:, None] / new_x / math.sqrt(2)).mean(dim=1))
    weighted, plain = torch.stack(covered).mean(dim=0)
    assert 0.9 <= weighted <= 0.915
    assert plain < 0.8


def test_effective_size():
    assert effective_size(torch.full((40,), 1e-30)) == pytest.approx(40)
    assert effective_size(torch.tensor([3.0, 1.0, 0.0])) == pytest.approx(1.6)
    assert effective_size(torch.zeros(3)) == 0


def test_no_mass_gives_no_margin():
    assert conformal_quantile(torch.ones(3), 0.5, torch.zeros(3), 0.0) == math.inf


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((90,), "between 0 and 1"),
        ((math.nan,), "between 0 and 1"),
        ((0.9, torch.ones(2)), "3 errors"),
        ((0.9, torch.tensor([1, -1, math.nan])), "2 of 3"),
        ((0.9, None, -1.0), "new_weight"),
    ],
)
def test_refuses(arguments, message):
    with pytest.raises(InputError, match=message):
        conformal_quantile(torch.ones(3), *arguments)
