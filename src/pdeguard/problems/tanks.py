"""Four tanks in a cascade, each draining into the next through an orifice.

    A_i h_i' = c_{i−1} √h_{i−1} − c_i √h_i + pump_i − leak_i

The state is the four levels h in metres. The controls are two pumps in litres per second, which feed the
first and the third tank, are held for a minute, and can change only so fast. `leak` (runs, steps, 4), in
litres per second, is an input that the logs do not have: a disturbance that nobody measures.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from pdeguard.io.arrays import Arrays
from pdeguard.problems.differentiable import DifferentiablePlant, runge_kutta, wander

AREA = (1000.0, 700.0, 1200.0, 800.0)  # litres for each metre of level
ORIFICE = (10.0, 10.0, 15.0, 15.0)  # c, litres per second at a level of one metre
FEEDS = ((1.0, 0.0, 0.0, 0.0), (0.0, 0.0, 1.0, 0.0))
MAX_FLOW = (20.0, 10.0)
RATE = (5.0, 2.5)
SECONDS = 60.0  # in a step
SUBSTEPS = 6
LOWEST, HIGHEST = 0.2, 2.0


class Tanks(DifferentiablePlant):
    """Reach target levels with no tank running low or nearing its brim."""

    state_shape = (len(AREA),)
    control_shape = (len(FEEDS),)
    steps = 16
    optional: Mapping[str, tuple[int, ...]] = {"leak": state_shape}

    def task(self) -> dict[str, Any]:
        return {
            "objective": {"kind": "final"},
            "safety": [{"min": LOWEST, "max": HIGHEST}],
            "control": {"min": 0.0, "max": list(MAX_FLOW), "rate": list(RATE)},
        }

    def draw(self, count: int, random: np.random.Generator) -> Arrays:
        flows = wander(random, count, self.steps + 1, np.zeros(len(FEEDS)), MAX_FLOW)
        for k in range(self.steps):
            flows[:, k + 1] = flows[:, k + 1].clip(flows[:, k] - RATE, flows[:, k] + RATE)
        levels = random.uniform(0.35, 1.75, (count, len(AREA)))
        return {"initial": levels, "control": flows[:, 1:], "current_control": flows[:, 0]}

    def simulate(self, inputs: Mapping[str, Tensor]) -> Tensor:
        h = inputs["initial"]
        area, orifice = h.new_tensor(AREA), h.new_tensor(ORIFICE)

        def slope(h: Tensor, supply: Tensor) -> Tensor:
            outflow = orifice * h.clamp(min=1e-18).sqrt()  # the root has no slope at an empty tank
            return (supply + pad(outflow[:, :-1], (1, 0)) - outflow) / area

        states = [h]
        for supply in (inputs["control"] @ h.new_tensor(FEEDS) - inputs.get("leak", 0.0)).unbind(1):
            for _ in range(SUBSTEPS):
                h = runge_kutta(slope, h, SECONDS / SUBSTEPS, supply).clamp(min=0)
            states.append(h)
        return torch.stack(states, 1)
