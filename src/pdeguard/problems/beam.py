"""A slender beam, pinned at both ends and pushed at three points.

    m w_tt + EI w_xxxx + damping = Σ F_i δ(x − x_i)

The state is the deflection w in metres at the 15 inner points x = L j / 16. Velocities are not logged, so
one state does not settle the next: the plant has memory. Every run starts at rest, in the shape that an
earlier load gave it. The controls are forces in newtons, held for 30 ms. The 15 sine modes advance exactly.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from scipy.linalg import expm
from torch import Tensor

from pdeguard.io.arrays import Arrays
from pdeguard.problems.differentiable import DifferentiablePlant, wander

POINTS = 15
LENGTH = 2.0  # L, m
STIFFNESS = 200.0  # EI, N m²
DENSITY = 3.0  # m, kg/m
DAMPING = 0.04  # of each mode, as a share of critical damping
PUSHERS = (0.2, 0.45, 0.7)  # x_i / L
MAX_FORCE = 10.0
SECONDS = 0.03  # in a step
CLEARANCE = 0.018


class Beam(DifferentiablePlant):
    """Reach a target shape without touching the housing on either side."""

    state_shape = (POINTS,)
    control_shape = (len(PUSHERS),)
    steps = 20

    def __init__(self) -> None:
        n = np.arange(1, POINTS + 1)
        omega = (n * np.pi / LENGTH) ** 2 * np.sqrt(STIFFNESS / DENSITY)
        self._modes = np.sin(np.pi * np.outer(n, n) / (POINTS + 1))
        self._compliance = np.sin(np.pi * np.outer(PUSHERS, n)) * 2 / (DENSITY * LENGTH * omega**2)
        # One step of a mode's distance from its equilibrium, and of its velocity over ω.
        self._swing = expm(SECONDS * omega[:, None, None] * np.array([[0, 1], [-1, -2 * DAMPING]]))

    def task(self) -> dict[str, Any]:
        return {
            "objective": {"kind": "final"},
            "safety": [{"min": -CLEARANCE, "max": CLEARANCE}],
            "control": {"min": -MAX_FORCE, "max": MAX_FORCE},
        }

    def draw(self, count: int, random: np.random.Generator) -> Arrays:
        force = wander(random, count, self.steps + 1, np.full(len(PUSHERS), -MAX_FORCE), MAX_FORCE)
        return {"initial": force[:, 0] @ self._compliance @ self._modes, "control": force[:, 1:]}

    def simulate(self, inputs: Mapping[str, Tensor]) -> Tensor:
        w = inputs["initial"]
        modes = w.new_tensor(self._modes)
        (a, b), (c, d) = w.new_tensor(self._swing).movedim(0, -1)
        q, v = w @ modes * 2 / (POINTS + 1), torch.zeros_like(w)
        states = [w]
        for rest in (inputs["control"] @ w.new_tensor(self._compliance)).unbind(1):
            q, v = rest + a * (q - rest) + b * v, c * (q - rest) + d * v
            states.append(q @ modes)
        return torch.stack(states, 1)
