import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.integrate import trapezoid

from pdeguard.baselines.fields import softc
from pdeguard.baselines.fields.catalogue import METHODS
from pdeguard.baselines.fields.softc import residual
from pdeguard.fields.belief import Belief
from pdeguard.problems.families import FAMILIES
from pdeguard.training.budget import Budget

# A parameter, and a point where the solution is smooth and not flat.
SMOOTH = {
    "heat": (2, 0.3, 1),
    "pme": (3, 0.5, 0.2),
    "stefan": (0.6, 0.05, 0.1),
    "burgers-shock": (2, 0.2, -0.3),
}


def gaussian(mean, variance):
    mean = torch.as_tensor(mean)
    return Belief.gaussian(mean, torch.as_tensor(variance), mean.new_zeros(*mean.shape, 1))


def test_hardc_matches_the_reference(golden):
    data = {name: torch.as_tensor(values) for name, values in golden("update").items()}
    for row, x in enumerate(data["x"]):
        belief = gaussian(data["mean"][row], data["var"][row])
        mean, variance = METHODS["HardC-ANP"].moments(belief, x, data["mass"][row])
        np.testing.assert_allclose(mean, data["hardc_mean"][row], atol=1e-10)
        np.testing.assert_allclose(variance, data["hardc_var"][row], atol=1e-10)


@given(st.integers(0, 1000))
def test_hardc_makes_the_least_change_and_its_draws_follow(seed):
    rng = np.random.default_rng(seed)
    x, prior, total = np.sort(rng.uniform(size=9)), rng.normal(size=(3, 9)), rng.normal(size=3)
    arguments = gaussian(prior, np.zeros((3, 9))), torch.tensor(x), torch.tensor(total)
    change = np.linalg.lstsq(trapezoid(np.eye(9), x)[None], (total - trapezoid(prior, x))[None], rcond=None)
    np.testing.assert_allclose(METHODS["HardC-ANP"].moments(*arguments)[0], prior + change[0].T, atol=1e-9)
    np.testing.assert_allclose(METHODS["HardC-ANP"].samples(*arguments, 2)[1], prior + change[0].T, atol=1e-9)


@pytest.mark.parametrize("name", SMOOTH)
def test_exact_solutions_have_no_residual_and_others_do(name):
    family, values = FAMILIES[name], torch.tensor(SMOOTH[name], dtype=torch.float64)
    parameter, point = values[0], values[1:]
    exact = residual(family, parameter, lambda p: family.exact(parameter, *p), point)
    drifting = residual(family, parameter, lambda p: family.exact(parameter, *p) + p[0] - point[0], point)
    assert (exact.item(), drifting.item()) == pytest.approx((0, 1), abs=1e-9)


def test_a_wave_at_the_wrong_speed_has_a_residual():
    point = torch.tensor([0.1, 0.3], dtype=torch.float64)
    r = residual(FAMILIES["advection"], torch.tensor(5.0), lambda p: (p[1] - 2 * p[0]).sin(), point)
    assert r.item() == pytest.approx(3 * np.cos(0.1))


def test_the_penalty_lowers_the_residual(monkeypatch):
    def penalty_after_training(weight):
        monkeypatch.setattr(softc, "WEIGHT", weight)
        model = METHODS["SoftC-ANP"].train(heat, Budget(steps=40), seed=0, device=torch.device("cpu"))
        torch.manual_seed(1)
        monkeypatch.setattr(softc, "WEIGHT", 1.0)
        return sum(softc._penalty(heat, model, 0).item() for _ in range(4))

    heat = FAMILIES["heat"]
    monkeypatch.setattr(softc, "EVERY", 2)
    assert penalty_after_training(10.0) < 0.5 * penalty_after_training(0.0)


@pytest.mark.parametrize("name", FAMILIES)
def test_a_family_names_its_shock_where_the_solution_jumps(name):
    family = FAMILIES[name]
    x = np.linspace(*family.domain[1], 20_001)
    for parameter in family.test_values:
        for t in (family.test_time, 0.9 * family.domain[0][1]):
            jumps = np.abs(np.diff(family.solution(parameter, t, x)))
            seen = x[jumps.argmax()] if jumps.max() > 0.4 else np.nan
            np.testing.assert_allclose(family.shock(parameter, t), seen, atol=2e-4)
