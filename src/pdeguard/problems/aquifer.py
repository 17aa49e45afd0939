"""An unconfined aquifer in a closed basin, with five wells around a wetland.

    S h_t = ∇·(K h ∇h) + R − Σ Q_i δ(x − x_i)

The state is the water table h, in metres above the bedrock, on 20 × 20 cells of 100 m. The controls are the
pumping rates Q in m³/day, each held for 10 days. Water moves only across the faces between cells, so the
stored volume S Σ h Δx² changes by recharge less pumping, to rounding.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from pdeguard.io.arrays import Arrays
from pdeguard.problems.differentiable import DifferentiablePlant, wander

CELLS = 20
WIDTH = 100.0  # of a cell, m
YIELD = 0.15  # S
RECHARGE = 8e-4  # R, m/day
DAYS = 10.0  # in a step
SUBSTEPS = 12  # stable for a water table below 40 m
WELLS = ((7, 8), (11, 13), (13, 7), (3, 15), (16, 16))
MAX_PUMPING = 1200.0
WETLAND = ((8, 12), (8, 12))
FLOOR = 19.0


class Aquifer(DifferentiablePlant):
    """Reach a target water table without drawing the wetland below its floor."""

    state_shape = (CELLS, CELLS)
    control_shape = (len(WELLS),)
    steps = 12

    def __init__(self) -> None:
        centres = (np.arange(CELLS) + 0.5) / CELLS
        y, x = np.meshgrid(centres, centres, indexing="ij")
        gravel = np.exp(-(((y - 0.45 - 0.2 * np.sin(5 * x)) / 0.15) ** 2))  # a buried river bed
        clay = np.exp(-((x - 0.25) ** 2 + (y - 0.15) ** 2) / 0.2**2)
        self.conductivity = 4.0 * np.exp(gravel - 1.2 * clay)  # K, m/day
        self._cosines = np.cos(np.pi * np.arange(3)[:, None] * centres)

    def task(self) -> dict[str, Any]:
        return {
            "objective": {"kind": "final"},
            "safety": [{"min": FLOOR, "region": [list(span) for span in WETLAND]}],
            "control": {"min": 0.0, "max": MAX_PUMPING},
            "budget": {
                "weights": YIELD * WIDTH**2,
                "control": [-DAYS] * len(WELLS),
                "constant": RECHARGE * (CELLS * WIDTH) ** 2 * DAYS,
            },
        }

    def draw(self, count: int, random: np.random.Generator) -> Arrays:
        relief = 0.2 * random.standard_normal((count, 3, 3))
        relief[:, 0, 0] = random.uniform(19.5, 21.0, count)
        pumping = wander(random, count, self.steps, np.zeros(len(WELLS)), MAX_PUMPING)
        return {"initial": self._cosines.T @ relief @ self._cosines, "control": pumping}

    def simulate(self, inputs: Mapping[str, Tensor]) -> Tensor:
        h = inputs["initial"]
        dt = DAYS / SUBSTEPS
        rise = dt / (YIELD * WIDTH**2)  # of a cell in one substep, for each m³/day that enters it
        resistance = 1 / h.new_tensor(self.conductivity)
        # K h ∇h = K ∇h² / 2, and K on a face is the harmonic mean of its two cells.
        across_y = rise / (resistance[1:] + resistance[:-1])
        across_x = rise / (resistance[:, 1:] + resistance[:, :-1])
        wells = h.new_zeros(len(WELLS), CELLS, CELLS)
        for well, cell in zip(wells, WELLS, strict=True):
            well[cell] = 1

        states = [h]
        for pumping in inputs["control"].unbind(1):
            source = rise * (RECHARGE * WIDTH**2 - torch.tensordot(pumping, wells, 1))
            for _ in range(SUBSTEPS):
                square = h * h.abs()  # the sign lets an overdrawn cell fill again
                flow_y = pad(across_y * square.diff(dim=1), (0, 0, 1, 1))
                flow_x = pad(across_x * square.diff(dim=2), (1, 1))
                h = h + source + flow_y.diff(dim=1) + flow_x.diff(dim=2)
            states.append(h)
        return torch.stack(states, 1)
