import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.integrate import trapezoid
from scipy.optimize import brentq
from scipy.special import erf

from pdeguard.errors import InputError
from pdeguard.problems.families import FAMILIES, family, stefan_front

# The flux F(parameter, u, u_x) of u_t + F_x = 0.
FLUX = {
    "heat": lambda k, u, slope: -k * slope,
    "pme": lambda m, u, slope: -(u**m) * slope,
    "stefan": lambda threshold, u, slope: -1.0 * (u >= threshold) * slope,
    "advection": lambda a, u, slope: a * u,
    "burgers-shock": lambda a, u, slope: u**2 / 2,
}
shares = st.floats(0, 1)


@pytest.mark.parametrize("name", ["stefan", "pme"])
def test_solutions_match_the_reference_contexts(golden, name):
    data, problem = golden(f"{name}_contexts"), FAMILIES[name]
    parameter = data["param"].reshape(-1, 1)
    np.testing.assert_allclose(problem.solution(parameter, data["t"], data["x"]), data["u"], atol=1e-6)
    np.testing.assert_allclose(
        problem.total(parameter[:, 0], problem.test_time), data["eval_mass"].ravel(), atol=1e-6
    )


@pytest.mark.parametrize("name", FAMILIES)
@given(share=shares, when=shares)
def test_the_total_is_the_integral(name, share, when):
    problem = FAMILIES[name]
    parameter, t = np.interp(share, [0, 1], problem.parameters), when * problem.domain[0][1]
    x = np.linspace(*problem.domain[1], 40_001)
    assert trapezoid(problem.solution(parameter, t, x), x) == pytest.approx(
        problem.total(parameter, t), abs=2e-4
    )


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize("when", [0.06, 0.17, 0.6])
def test_solutions_obey_the_integral_form_across_their_fronts(name, when):
    """On an interval, the mass gained is the flux in less the flux out."""
    problem, h = FAMILIES[name], 1e-6
    parameter = np.mean(problem.parameters)
    t = np.linspace(when, when + 0.2, 20_001) * problem.domain[0][1]
    x = np.linspace(*np.interp([0.03, 0.97], [0, 1], problem.domain[1]), 100_001)
    gained = np.diff(trapezoid(problem.solution(parameter, t[[0, -1], None], x), x)).item()
    behind, u, ahead = (problem.solution(parameter, t, x[[0, -1], None] + step) for step in (-h, 0, h))
    inflow, outflow = trapezoid(FLUX[name](parameter, u, (ahead - behind) / (2 * h)), t)
    assert gained == pytest.approx(inflow - outflow, abs=1e-4)


def test_heat_obeys_its_equation_at_each_point():
    t, x = (torch.linspace(0.1, 0.9, 7, dtype=torch.float64, requires_grad=True) for _ in range(2))
    u_t, u_x = torch.autograd.grad(
        FAMILIES["heat"].exact(torch.tensor(3.0), t, x).sum(), (t, x), create_graph=True
    )
    torch.testing.assert_close(u_t, 3 * torch.autograd.grad(u_x.sum(), x)[0])


@given(st.floats(0.05, 0.95))
def test_the_stefan_front_solves_its_equation(threshold):
    z = brentq(lambda z: threshold * np.sqrt(np.pi) * z * erf(z) * np.exp(z * z) - 1 + threshold, 0, 5)
    assert stefan_front(threshold, 0.25) == pytest.approx(z, abs=1e-10)


def test_the_singular_instants_are_finite():
    assert FAMILIES["stefan"].solution(0.6, 0, [0, 0.5]).tolist() == [1, 0]
    assert FAMILIES["burgers-shock"].solution(2, 0.5, [-0.1, 0.1]).tolist() == [2, 0]


def test_contexts_are_drawn_as_in_the_paper():
    contexts = FAMILIES["stefan"].contexts([0.6, 0.65], query_t=[0.02, 0.05, 0.1], seed=1)
    t, x = (contexts[name].reshape(2, 10, 10) for name in "tx")
    assert (np.floor(t * 100) == np.arange(10)[:, None]).all()
    assert (x == x[:, :1]).all()
    assert contexts["truth"].shape == (2, 3, 201)
    assert contexts["total"][0, 1] == pytest.approx(0.1859462, abs=1e-7)


def test_a_misspelt_name_gets_the_nearest():
    with pytest.raises(InputError, match="Did you mean 'stefan'"):
        family("stephan")
