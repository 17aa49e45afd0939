"""A jacket that warms a batch, which overshoots after the heater is cut. It needs no Gymnasium."""

import functools

import numpy as np

import pdeguard as pg

LIMIT, NOISE = 70.0, 0.05
TASK = {
    "objective": {"kind": "track", "channels": [1]},
    "safety": {"max": LIMIT, "channels": [1]},
    "control": {"min": 0, "max": 1},
    "plant": {"horizon": 8},
}


def advance(state, heat, loss=0.0):
    """Temperatures (..., 2) one step on, under the heater's share (..., 1)."""
    jacket, batch = state[..., 0], state[..., 1]
    return np.stack(
        [jacket + 20 * heat[..., 0] - 0.2 * (jacket - 20) - loss, batch + (jacket - batch) / 4], -1
    )


@functools.cache
def _trained():
    random = np.random.default_rng(0)
    control, states = random.uniform(0, 1, (100, 4, 1)).repeat(2, 1), [random.uniform(25, 75, (100, 2))]
    for heat in control.swapaxes(0, 1):
        states.append(advance(states[-1], heat))
    logs = {"state": np.stack(states, 1) + random.normal(0, NOISE, (100, 9, 2)), "control": control}
    return pg.train_planner(logs, TASK, steps=20, device="cpu")


def kettle_planner():
    """With a ledger of its own, and a margin wide enough that no test hangs on the noise."""
    return pg.Planner(_trained().model, _trained().using(margin_scale=5).settings)
