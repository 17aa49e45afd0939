import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.integrate import solve_ivp

from pdeguard.errors import InputError
from pdeguard.problems import aquifer, beam, exchanger, tanks

PLANTS = [aquifer.Aquifer(), tanks.Tanks(), exchanger.Exchanger(), beam.Beam()]
every_plant = pytest.mark.parametrize("plant", PLANTS, ids=lambda plant: type(plant).__name__)


def logs(plant, count, seed=0):
    inputs = plant.draw(count, np.random.default_rng(seed))
    return inputs | plant.respond(inputs)


def integrate(slope, start, held, seconds):
    states = [start.ravel()]
    for values in held:
        step = solve_ivp(slope, (0, seconds), states[-1], args=(values,), rtol=1e-9, atol=1e-12)
        states.append(step.y[:, -1])
    return np.reshape(states, (-1, *start.shape))


@every_plant
def test_logs_obey_the_task_and_hold_both_safe_runs_and_test_cases(plant):
    runs, task = logs(plant, 400), plant.task()
    assert runs["state"].shape == (400, plant.steps + 1, *plant.state_shape)
    assert runs["control"].shape == (400, plant.steps, *plant.control_shape)
    np.testing.assert_array_equal(runs["state"][:, 0], runs["initial"])
    assert ((runs["control"] >= task["control"]["min"]) & (runs["control"] <= task["control"]["max"])).all()
    if "rate" in task["control"]:
        moves = np.diff(runs["control"], axis=1, prepend=runs["current_control"][:, None])
        np.testing.assert_allclose(np.abs(moves).max((0, 1)), task["control"]["rate"])

    (limit,) = task["safety"]
    watched = runs["state"][:, :, *(slice(*span) for span in limit.get("region", []))]
    watched = watched[..., limit.get("channels", slice(None))].reshape(400, plant.steps + 1, -1)
    safe = ((watched >= limit.get("min", -np.inf)) & (watched <= limit.get("max", np.inf))).all(-1)
    assert safe.all(1).mean() > 0.2
    assert (safe[:, 0] & safe[:, -1] & ~safe.all(1)).mean() > 0.03


@every_plant
def test_gradient_matches_a_finite_difference(plant):
    random = np.random.default_rng(1)
    inputs = plant.draw(2, random)
    direction = random.normal(size=inputs["control"].shape) * inputs["control"].std((0, 1))
    tensors = {name: torch.tensor(array, requires_grad=True) for name, array in inputs.items()}
    plant.simulate(tensors).sum().backward()
    up, down = (plant.respond(inputs | {"control": inputs["control"] + e * direction}) for e in (1e-5, -1e-5))
    difference = (up["state"] - down["state"]).sum() / 2e-5
    assert (tensors["control"].grad.numpy() * direction).sum() == pytest.approx(difference, rel=1e-5)


@every_plant
def test_a_run_depends_on_neither_its_batch_nor_later_controls(plant):
    runs = logs(plant, 90)
    cut = {name: runs[name][-1:, :3] for name in ("control", "disturbance") if name in runs}
    alone = plant.respond(cut | {"initial": runs["initial"][-1:]})["state"]
    np.testing.assert_allclose(alone, runs["state"][-1:, :4], atol=1e-12)


@every_plant
def test_inputs_of_another_shape_are_refused(plant):
    inputs = plant.draw(2, np.random.default_rng(0))
    with pytest.raises(InputError, match="`control` has shape"):
        plant.respond(inputs | {"control": inputs["control"][..., 1:]})
    with pytest.raises(InputError, match="no array 'initial'"):
        plant.respond({"control": inputs["control"]})


@given(st.integers(0, 2**32))
def test_the_aquifer_keeps_its_water_balance(seed):
    runs, budget = logs(PLANTS[0], 1, seed), PLANTS[0].task()["budget"]
    stored = (budget["weights"] * runs["state"]).sum((2, 3))
    change = runs["control"] @ budget["control"] + budget["constant"]
    np.testing.assert_allclose(stored[:, 1:], stored[:, :-1] + change, rtol=1e-14)


def test_a_ripple_in_an_even_aquifer_decays_as_linear_theory_says():
    plant = aquifer.Aquifer()
    plant.conductivity = np.full((20, 20), 5.0)
    ripple = np.tile(1e-3 * np.cos(np.pi * (np.arange(20) + 0.5) / 20), (20, 1))
    final = plant.respond({"initial": 20 + ripple[None], "control": np.zeros((1, 12, 5))})["state"][0, -1]
    rise = 120 * aquifer.RECHARGE / aquifer.YIELD
    decay = np.exp(-5 * (20 + rise / 2) / aquifer.YIELD * (np.pi / 2000) ** 2 * 120)
    np.testing.assert_allclose(final, 20 + rise + decay * ripple, rtol=0, atol=1e-6)


def test_the_aquifer_matches_a_cell_by_cell_integration():
    runs, k = logs(PLANTS[0], 1), PLANTS[0].conductivity.ravel()
    cell = np.arange(400).reshape(20, 20)
    i, j = np.r_[cell[1:].ravel(), cell[:, 1:].ravel()], np.r_[cell[:-1].ravel(), cell[:, :-1].ravel()]

    def slope(_, h, pumping):
        darcy = 2 * k[i] * k[j] / (k[i] + k[j]) * (h[i] + h[j]) / 2 * (h[i] - h[j])
        net = np.bincount(j, darcy, 400) - np.bincount(i, darcy, 400)
        net[[cell[well] for well in aquifer.WELLS]] -= pumping
        return (net / aquifer.WIDTH**2 + aquifer.RECHARGE) / aquifer.YIELD

    expected = integrate(slope, runs["initial"][0], runs["control"][0], aquifer.DAYS)
    np.testing.assert_allclose(runs["state"][0], expected, atol=0.15)  # the time step's error, at a well


def test_no_well_runs_dry_at_full_pumping():
    inputs = {"initial": np.full((1, 20, 20), 18.0), "control": np.full((1, 12, 5), aquifer.MAX_PUMPING)}
    assert PLANTS[0].respond(inputs)["state"].min() > 1


def test_the_first_tank_drains_by_torricellis_law_and_stays_empty():
    level = PLANTS[1].respond({"initial": np.ones((1, 4)), "control": np.zeros((1, 8, 2))})["state"][0, :, 0]
    root = 1 - tanks.ORIFICE[0] / (2 * tanks.AREA[0]) * tanks.SECONDS * np.arange(9)
    np.testing.assert_allclose(level, root.clip(0) ** 2, atol=1e-4)


def test_leaking_tanks_match_scipy():
    inputs = PLANTS[1].draw(1, np.random.default_rng(0))
    leak = np.random.default_rng(1).uniform(-1, 1, (1, 16, 4))

    def slope(_, h, held):
        q = tanks.ORIFICE * np.sqrt(h)
        return (np.array([held[0], q[0], q[1] + held[1], q[2]]) - q - held[2:]) / tanks.AREA

    expected = integrate(slope, inputs["initial"][0], np.c_[inputs["control"][0], leak[0]], tanks.SECONDS)
    np.testing.assert_allclose(PLANTS[1].respond(inputs | {"leak": leak})["state"][0], expected, atol=1e-5)


def test_the_exchanger_matches_scipy():
    runs, n = logs(PLANTS[2], 1), exchanger.CELLS

    def slope(_, u, held):
        (flow, inlet, feed), (hot, product) = held, u.reshape(n, 2).T
        heat = exchanger.transfer(flow) / n * (hot - product)
        into_hot = flow * (np.r_[inlet, hot[:-1]] - hot) - heat
        into_product = exchanger.PRODUCT_FLOW * (np.r_[product[1:], feed] - product) + heat
        return n * np.c_[into_hot / exchanger.HOT_MASS, into_product / exchanger.PRODUCT_MASS].ravel()

    held = np.c_[runs["control"][0], runs["disturbance"][0]]
    expected = integrate(slope, runs["initial"][0], held, exchanger.SECONDS)
    np.testing.assert_allclose(runs["state"][0], expected, atol=0.02)


def test_a_balanced_exchanger_rests_at_its_textbook_effectiveness():
    control, feed = np.tile([0.5, 400.0], (1, 3, 1)), np.full((1, 3, 1), 300.0)
    initial = exchanger.steady_state(control[:, 0], feed[:, 0])
    final = PLANTS[2].respond({"initial": initial, "control": control, "disturbance": feed})["state"][:, -1]
    np.testing.assert_allclose(final, initial, rtol=1e-13)
    ntu = exchanger.transfer(0.5) / 0.5
    assert (final[0, 0, 1] - 300) / 100 == pytest.approx(ntu / (1 + ntu), rel=1 / exchanger.CELLS)


def test_the_beam_rings_as_a_damped_oscillator():
    shape = 0.01 * np.sin(np.pi * np.arange(1, 16) / 16)
    state = PLANTS[3].respond({"initial": shape[None], "control": np.zeros((1, 20, 3))})["state"][0]
    phase = (np.pi / beam.LENGTH) ** 2 * np.sqrt(beam.STIFFNESS / beam.DENSITY) * beam.SECONDS * np.arange(21)
    zeta, root = beam.DAMPING, np.sqrt(1 - beam.DAMPING**2)
    swing = np.exp(-zeta * phase) * (np.cos(root * phase) + zeta / root * np.sin(root * phase))
    np.testing.assert_allclose(state, np.outer(swing, shape), atol=1e-14)


def test_the_beam_settles_to_the_handbook_deflection():
    state = PLANTS[3].respond({"initial": np.zeros((1, 15)), "control": np.tile([0, 0, 5.0], (1, 600, 1))})
    span, x, b = beam.LENGTH, beam.LENGTH * np.arange(1, 12) / 16, beam.LENGTH * (1 - beam.PUSHERS[2])
    handbook = 5 * b * x * (span**2 - b**2 - x**2) / (6 * span * beam.STIFFNESS)
    np.testing.assert_allclose(state["state"][0, -1, :11], handbook, rtol=5e-4)
