"""Small plants with exact solutions, which the product has never heard of."""

import functools

import numpy as np

import pdeguard as pg

STEPS, AMBIENT, LIMIT = 6, 600.0, 640.0
TASK = {
    "objective": {"kind": "final"},
    "safety": {"max": LIMIT},
    "control": {"min": [-30.0, -0.003], "max": [30.0, 0.003]},
}
COUPLING = np.array([[0.7, 0.2, 0.0], [0.2, 0.6, 0.1], [0.0, 0.1, 0.8]])
GAIN = np.array([[1.0, 0.2, 0.0], [0.0, 2e3, 8e3]])


def furnace(initial, control, disturbance=0.0):
    """Three zones near 600 K, with two heaters in unlike units and a loss that grows with the square."""
    states, pushes = [initial - AMBIENT], np.broadcast_to(disturbance, (*control.shape[:2], 1))
    for step in range(control.shape[1]):
        excess = states[-1]
        states.append(excess @ COUPLING - 1e-3 * excess**2 + control[:, step] @ GAIN + pushes[:, step])
    return AMBIENT + np.stack(states, 1)


def furnace_logs(count, seed=0):
    random = np.random.default_rng(seed)
    control = random.uniform(-1, 1, (count, STEPS, 2)) * TASK["control"]["max"]
    return {"state": furnace(AMBIENT + random.uniform(-30, 38, (count, 3)), control), "control": control}


def furnace_cases(count, seed=1):
    """From runs that start and end safe and are unsafe between."""
    peak = (state := furnace_logs(12 * count + 50, seed)["state"]).max(2)
    state = state[(peak[:, 0] < LIMIT) & (peak[:, -1] < LIMIT - 3) & (peak.max(1) > LIMIT)][:count]
    assert len(state) == count
    return {"initial": state[:, 0], "target": state[:, -1]}


def replayed(plans):
    return plans | {"state": furnace(plans["initial"], plans["control"])}


@functools.cache
def furnace_planner():
    """Shared by many tests, so none may audit it: they take a saved copy."""
    return pg.train_planner(furnace_logs(1000), TASK, steps=700, device="cpu")


@functools.cache
def diffusion_planner():
    """The same plant with the paper's method, which trains a diffusion model."""
    return pg.train_planner(furnace_logs(1000), TASK, method="safediffcon", steps=200, device="cpu")


def networks_only(monkeypatch):
    """Makes training keep its networks, whatever else fits better."""
    monkeypatch.setattr("pdeguard.control.models.select.NETWORK_WINS", (np.inf, np.inf))
    monkeypatch.setattr("pdeguard.control.models.parametric.candidates.Candidates.exact", False)
    monkeypatch.setattr("pdeguard.control.models.select.extend", lambda *_: None)


def spring(position, velocity, force):
    """A damped oscillator, of which only the position is logged."""
    positions = [position]
    for push in force.swapaxes(0, 1):
        velocity = 0.9 * velocity - 0.5 * positions[-1] + push
        positions.append(positions[-1] + velocity)
    return np.stack(positions, 1)
