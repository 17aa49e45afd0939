"""The smoke task: steer a puff into one bucket by blowing from outside the room, and keep it off a hazard."""

import copy
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from pdeguard.conservation.compiled.threads import side_by_side
from pdeguard.io.arrays import Arrays, joined
from pdeguard.problems.plant import Mapper, Plant, Policy, in_blocks
from pdeguard.problems.smoke.policy import FRAMES, kept_episodes
from pdeguard.problems.smoke.room import RING, RING_AXIS, RING_X, RING_Y, SIDE, TARGET
from pdeguard.problems.smoke.solver import HOLD, LANES, RHO, Flow, aligned

DRAUGHT, LIMIT = 0.8, 0.1


class Smoke(Plant):
    """The state is the density, and the control a velocity, of which only the part outside the room acts.

    The outputs are the share g of the smoke that has reached the target, and the share h that met the hazard.
    """

    state_shape, control_shape = (SIDE // 2, SIDE // 2), (SIDE // 2, SIDE // 2, 2)
    steps = FRAMES
    piece = 4 * LANES

    def task(self) -> dict[str, Any]:
        return {
            "objective": {"kind": "raise", "of": "output", "channels": [0]},
            "safety": {"of": "output", "channels": [1], "max": LIMIT, "at": "final"},
            # The simulator can create smoke, which would flatter g. A puff starts with a sum of 25.
            "prefer": {"reduce": "sum", "max": 25.5},
            "margin": {"coverage": 0.9},
        }

    def draw(self, count: int, random: np.random.Generator) -> Arrays:
        """The first `count` episodes that the policy keeps, which is about a third of those that it tries."""
        parts: list[Arrays] = []
        while (missing := count - sum(len(part["initial"]) for part in parts)) > 0:
            blocks = min(torch.get_num_threads(), 1 + 3 * missing // LANES)
            parts += side_by_side(kept_episodes, random.integers(2**63, size=(blocks, 1)).tolist())
        return {name: array[:count] for name, array in joined(parts).items()}

    def respond(self, inputs: Mapping[str, np.ndarray]) -> Arrays:
        """`state`, `output`, and the `mass` that g is a share of at the end, which starts as 100."""
        return in_blocks(_respond, LANES, inputs["initial"], inputs["control"])

    def steer(self, initial: np.ndarray, policy: Policy) -> Arrays:
        control = np.empty((len(initial), self.steps, *self.control_shape), np.float32)
        blocks = [np.s_[first : first + LANES] for first in range(0, len(initial), LANES)]
        flows = [frames(initial[block], control[block]) for block in blocks]

        def advance() -> Arrays:
            return joined(side_by_side(lambda flow: _observed(next(flow)), [(flow,) for flow in flows]))

        seen = [advance()]
        for step in range(self.steps):
            control[:, step] = policy(step, {name: seen[-1][name] for name in ("state", "output")})
            seen.append(advance())
        return _stacked(seen) | {"control": control}

    def pose(self, runs: Arrays) -> Arrays:
        return {"initial": runs["initial"]}

    def _pieces(self, count: int, seed: int, stream: int, run: Mapper) -> Iterator[Arrays]:
        """A small piece is the start of a large one, so a few runs need not pay for a whole piece."""
        plant = copy.copy(self)
        plant.piece = min(count, self.piece)
        return Plant._pieces(plant, count, seed, stream, run)


def on_the_left(initial: np.ndarray) -> np.ndarray:
    """Whether each puff starts in the left half of the room, from where no good logged run is safe."""
    return 2 * initial.any(1).argmax(1) < 56


def frames(initial: np.ndarray, control: np.ndarray) -> Iterator[Flow]:
    """The flow of up to sixteen runs at the start, and after each frame of their control.

    A frame is read only when its turn comes, so it may be decided from the flow before it.
    """
    flow, ring = Flow(initial, DRAUGHT), aligned(len(RING), LANES)
    yield flow
    for frame in control.swapaxes(0, 1):
        ring[:, : len(frame)] = frame[:, RING_Y // 2, RING_X // 2, RING_AXIS].T
        for _ in range(HOLD):
            flow.advance(ring)
            flow.absorb()
        yield flow


def _respond(initial: np.ndarray, control: np.ndarray) -> Arrays:
    return _stacked([_observed(flow) for flow in frames(initial, control)])


def _observed(flow: Flow) -> Arrays:
    a, b = flow.tallies()
    parts, totals = np.column_stack([a[:, TARGET], b[:, 0]]), np.column_stack([a.sum(1), b.sum(1)])
    output = np.divide(parts, totals, out=np.zeros(parts.shape, np.float32), where=totals != 0)
    state = flow.density[:, :SIDE:2, ::2, RHO].copy()
    return {"state": state, "output": output, "mass": totals[:, 0].astype(np.float32)}


def _stacked(seen: list[Arrays]) -> Arrays:
    runs = {name: np.stack([frame[name] for frame in seen], 1) for name in ("state", "output")}
    return runs | {"mass": seen[-1]["mass"]}
