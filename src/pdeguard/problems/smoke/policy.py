"""The policy behind the smoke logs: blow the puff along four straight legs, roughly towards the target."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np
from scipy.special import ndtri

from pdeguard.io.arrays import Arrays
from pdeguard.jit import compiled
from pdeguard.problems.smoke.room import IN_RING, RING, RING_AXIS, RING_X, RING_Y, SIDE
from pdeguard.problems.smoke.solver import HOLD, LANES, Flow, aligned

STEPS, FRAMES = 256, 31
DRAUGHT, JITTER = 0.2, np.float32(0.1)
KEPT_MASS = 85, 115  # of the 100 at the start

_LOGGED = np.flatnonzero((RING_Y % 2 == 0) & (RING_X % 2 == 0))  # among the ring's entries


@dataclass(frozen=True)
class Route:
    """Five waypoints (x, y), and for each of the legs between them a velocity and a first step."""

    waypoints: np.ndarray
    velocities: np.ndarray
    starts: np.ndarray

    @classmethod
    def draw(cls, random: np.random.RandomState) -> "Route":
        x, y = (value + value % 2 for value in (random.randint(22, 98), random.randint(22, 26)))
        side = (20, 56) if x < 56 else (64, 100)
        onward = [random.randint(*span) for span in (side, side, (50, 71), (56, 64))]
        waypoints = np.array([[x, *onward], [y, 40, 50, 64, 112]]).T
        legs = np.diff(waypoints, axis=0)
        lengths = np.hypot(*legs.T)
        durations = STEPS * lengths / lengths.sum()
        mean = [random.uniform(2, 5), 5] * legs / durations[:, None]
        held = HOLD * ((durations[:3].astype(int) + HOLD // 2) // HOLD)
        return cls(waypoints, random.normal(mean.T, abs(mean.T) / 4).T, np.r_[0, held.cumsum()])

    def puff(self) -> np.ndarray:
        """The initial density, (64, 64)."""
        x, y = self.waypoints[0] // 2
        density = np.zeros((SIDE // 2, SIDE // 2), np.float32)
        density[y : y + 5, x : x + 5] = 1
        return density


def fly(routes: Sequence[Route], noise: Callable[[], np.ndarray]) -> tuple[np.ndarray, Flow]:
    """The logged part of the controls, (routes, 31, entries), and the flow after the last step.

    `noise()` gives a step's standard normal numbers, (ring entries, 16).
    """
    flow = Flow(np.array([route.puff() for route in routes]), DRAUGHT)
    starts = np.array([route.starts for route in routes])
    control, logged = aligned(len(RING), LANES), []
    for step in range(STEPS):
        normal, turning = noise(), starts == step
        _jitter(flow.velocity.reshape(-1, LANES), normal, control)
        for run, leg in np.argwhere(turning):
            w = routes[run].velocities[leg, RING_AXIS]
            control[:, run] = w + abs(w) / 10 * normal[:, run]
        if step % HOLD == 0:
            logged.append(control[_LOGGED, : len(routes)].T)
        flow.advance(control)
        flow.absorb(skip=turning[:, 1:].any(1))
    return np.stack(logged[:FRAMES], axis=1), flow


def kept_episodes(seed: int) -> Arrays:
    """Of sixteen episodes, the `initial` and `control` of those that lose or create little smoke."""
    bits = np.random.PCG64(seed)
    random = np.random.RandomState(bits)
    routes = [Route.draw(random) for _ in range(LANES)]
    logged, flow = fly(routes, lambda: normals(bits))
    mass = flow.tallies()[0].sum(1)
    kept = (KEPT_MASS[0] < mass) & (mass < KEPT_MASS[1])
    control = np.zeros((kept.sum(), FRAMES, SIDE // 2, SIDE // 2, 2), np.float32)
    control[:, :, IN_RING[::2, ::2]] = logged[kept]
    return {"initial": np.array([route.puff() for route in routes])[kept], "control": control}


def normals(bits: np.random.BitGenerator) -> np.ndarray:
    """Noise for one step, drawn from 2¹⁶ normal quantiles, which is far cheaper than NumPy's own."""
    return _look_up(_quantiles(), bits.random_raw(len(RING) * LANES // 4).view(np.uint16)).reshape(-1, LANES)


@cache
def _quantiles() -> np.ndarray:
    return ndtri((np.arange(2**16) + 0.5) / 2**16).astype(np.float32)


@compiled
def _look_up(table: np.ndarray, indices: np.ndarray) -> np.ndarray:
    return table[indices]


@compiled(fastmath={"contract"})
def _jitter(velocity: np.ndarray, normal: np.ndarray, control: np.ndarray) -> None:
    for k, face in enumerate(RING):
        for lane in range(control.shape[1]):
            control[k, lane] = velocity[face, lane] + JITTER * normal[k, lane]
