"""A counter-flow heat exchanger, in which hot water warms a product that must not scorch.

    M_h H_t + F_h H_x = −(UA / c) (H − P),      M_p P_t − F_p P_x = (UA / c) (H − P),      0 < x < 1

The state (24, 2) holds H and P in kelvin, in 24 well-mixed cells; hot water enters the first cell and product
the last. The controls are the hot flow F_h in kg/s, which also sets UA, and its inlet temperature. The
measured disturbance is the product's feed temperature. Each is held for 15 seconds.
"""

from collections.abc import Mapping
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from pdeguard.io.arrays import Arrays
from pdeguard.problems.differentiable import DifferentiablePlant, runge_kutta, wander

CELLS = 24
HOT_MASS, PRODUCT_MASS = 30.0, 40.0  # M, kg
PRODUCT_FLOW = 0.5  # F_p, kg/s
LOW, HIGH = (0.2, 340.0), (1.0, 420.0)
FEED = (283.0, 303.0)
SECONDS = 15.0  # in a step
SUBSTEPS = 12  # stable for a hot flow below 1.3 kg/s
SCORCH = 360.0

Flow = TypeVar("Flow", np.ndarray, Tensor)


def transfer(flow: Flow) -> Flow:
    """UA / c in kg/s: the hot film, which goes as F_h^0.8, in series with the wall and the other film."""
    film = 2.5 * abs(flow) ** 0.8
    return film * 2.0 / (film + 2.0)


def steady_state(control: np.ndarray, feed: np.ndarray) -> np.ndarray:
    """The state that controls (runs, 2) and feed temperatures (runs, 1) settle to."""
    flow, inlet = control[:, :1], control[:, 1:]
    a, b = transfer(flow) / (CELLS * flow), transfer(flow) / (CELLS * PRODUCT_FLOW)
    gap = ((1 + b) / (1 + a)) ** np.arange(CELLS)  # H − P is geometric along the cells
    gap *= (inlet - feed) / (1 + a + b * gap.sum(1, keepdims=True))
    hot = inlet - a * gap.cumsum(1)
    return np.stack([hot, hot - gap], -1)


class Exchanger(DifferentiablePlant):
    """Reach a target temperature profile while the product stays below its limit."""

    state_shape = (CELLS, 2)
    control_shape = (2,)
    steps = 12
    needed: Mapping[str, tuple[int, ...]] = {"disturbance": (1,)}

    def task(self) -> dict[str, Any]:
        return {
            "objective": {"kind": "final"},
            "safety": [{"max": SCORCH, "channels": [1]}],
            "control": {"min": list(LOW), "max": list(HIGH)},
        }

    def draw(self, count: int, random: np.random.Generator) -> Arrays:
        control = wander(random, count, self.steps + 1, LOW, HIGH)
        feed = wander(random, count, self.steps + 1, FEED[:1], FEED[1:])
        initial = steady_state(control[:, 0], feed[:, 0])
        return {"initial": initial, "control": control[:, 1:], "disturbance": feed[:, 1:]}

    def simulate(self, inputs: Mapping[str, Tensor]) -> Tensor:
        def slope(u: Tensor, flow: Tensor, inlet: Tensor, feed: Tensor, conductance: Tensor) -> Tensor:
            hot, product = u
            heat = conductance * (hot - product)
            cooling = CELLS * flow * hot.diff(prepend=inlet) + heat
            warming = CELLS * PRODUCT_FLOW * product.diff(append=feed) + heat
            return torch.stack([cooling / -HOT_MASS, warming / PRODUCT_MASS])

        u = inputs["initial"].movedim(-1, 0).contiguous()
        states = [u]
        for control, feed in zip(inputs["control"].unbind(1), inputs["disturbance"].unbind(1), strict=True):
            flow, inlet = control.split(1, -1)
            held = flow, inlet, feed, transfer(flow)
            for _ in range(SUBSTEPS):
                u = runge_kutta(slope, u, SECONDS / SUBSTEPS, *held)
            states.append(u)
        return torch.stack(states, 2).movedim(0, -1).contiguous()
