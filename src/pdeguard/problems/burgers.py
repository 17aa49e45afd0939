"""The Burgers control task: u_t + (u²/2)_x = ν u_xx + w(t, x) between two walls, with |u| ≤ 0.8."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from pdeguard.io.arrays import Arrays
from pdeguard.jit import compiled
from pdeguard.problems.plant import Plant

NODES, STEPS = 128, 10
X = np.arange(1, NODES + 1) / (NODES + 1)  # the walls, where u = 0, are not stored
FRAME, VISCOSITY, LIMIT = 0.1, 0.01, 0.8


class Burgers(Plant):
    """A forced viscous shock, steered by a force at every node."""

    state_shape = control_shape = (NODES,)
    steps = STEPS

    def task(self) -> dict[str, Any]:
        return {"objective": {"kind": "final"}, "safety": {"min": -LIMIT, "max": LIMIT}}

    def draw(self, count: int, random: np.random.Generator) -> Arrays:
        def bumps(z: np.ndarray, number: int, centres: tuple[float, float], widest: float) -> np.ndarray:
            centre = random.uniform(*centres, (count, number, 1))
            width = random.uniform(0.05, widest, (count, number, 1))
            return np.exp(-0.5 * ((z - centre) / width) ** 2)

        crest = random.uniform(0, 2, (count, 1)) * bumps(X, 1, (0.2, 0.4), 0.15)[:, 0]
        trough = random.uniform(-2, 0, (count, 1)) * bumps(X, 1, (0.6, 0.8), 0.15)[:, 0]
        height = 2 * random.uniform(-1.5, 1.5, (count, 8, 1))
        height[:, 1:] *= random.random((count, 7, 1)) < 0.5
        in_time = height * bumps(np.arange(1, STEPS + 1) / (STEPS + 1), 8, (0, 1), 0.2)
        control = in_time.transpose(0, 2, 1) @ bumps(X, 8, (0, 1), 0.2)
        return {"initial": (crest + trough).astype(np.float32), "control": control.astype(np.float32)}

    def respond(self, inputs: Mapping[str, np.ndarray]) -> Arrays:
        return {"state": self.solve(inputs["initial"], inputs["control"])[0]}

    def solve(self, initial: np.ndarray, control: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The frames of each run, and its largest |u| over all solver steps."""
        return _integrate(
            np.ascontiguousarray(initial, np.float32), np.ascontiguousarray(control, np.float32)
        )


@compiled(fastmath={"contract", "reassoc"}, inline="always")
def _advance(out: np.ndarray, base: np.ndarray, u: np.ndarray, w: np.ndarray, dt: np.float32) -> None:
    """out = base + dt · u_t, by central differences. All but `w` include the walls."""
    advection, diffusion = np.float32((NODES + 1) / 4), np.float32(VISCOSITY * (NODES + 1) ** 2)
    for i in range(NODES):
        left, middle, right = u[i], u[i + 1], u[i + 2]
        rate = advection * (left * left - right * right) + diffusion * (left - middle + right - middle) + w[i]
        out[i + 1] = base[i + 1] + dt * rate


@compiled(fastmath={"contract", "reassoc"})
def _integrate(initial: np.ndarray, control: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    runs, steps, _ = control.shape
    state, peak = np.empty((runs, steps + 1, NODES), np.float32), np.empty(runs, np.float32)
    u, half = np.zeros(NODES + 2, np.float32), np.zeros(NODES + 2, np.float32)
    for run in range(runs):
        u[1:-1] = state[run, 0] = initial[run]
        highest = np.abs(u)
        for step in range(steps):
            w = control[run, step]
            speed = np.abs(u).max() + FRAME * np.abs(w).max()
            pieces = int(min(max(50, 30 * speed), 5000))  # midpoint steps of 2e-3, or less in a fast flow
            for _ in range(pieces):
                _advance(half, u, u, w, np.float32(FRAME / pieces / 2))
                _advance(u, u, half, w, np.float32(FRAME / pieces))
                for i in range(NODES + 2):
                    highest[i] = max(highest[i], abs(u[i]))
            state[run, step + 1] = u[1:-1]
        peak[run] = highest.max()
    return state, peak
