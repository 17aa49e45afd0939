"""The tokamak task: follow a logged run's βp and li while q95 stays at or above 4.98."""

from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from pdeguard.errors import InputError
from pdeguard.io.arrays import Arrays
from pdeguard.problems.plant import Plant, Policy, in_blocks
from pdeguard.problems.tokamak.kstar import HIGH, LOW, ActorPolicy, Kstar, read_actor, truncated
from pdeguard.problems.tokamak.weights import weights_folder
from pdeguard.training.threads import one_thread

STEPS, BLOCK = 121, 64
Q95, LIMIT = 1, 4.98
SETPOINT_RANGE = (1.06, 4.6, 0.85), (1.84, 6.4, 1.00)
SETPOINT_CHANGES = 31, 61, 91
PAPER_TEST = range(49950, 50000)


class Tokamak(Plant):
    """The KSTAR model under its feedback policy. Every run starts from the same state."""

    state_shape, control_shape = (3,), (9,)
    steps = STEPS
    piece = 2 * BLOCK

    def task(self) -> dict[str, Any]:
        lowest = [*LOW[:7].tolist(), 1.267, float(LOW[8])]  # the plant jumps when Rin falls to 1.265
        return {
            "objective": {"kind": "track", "channels": [0, 2], "weights": [2, 2]},
            "safety": {"min": LIMIT, "channels": [Q95]},
            "control": {"min": lowest, "max": HIGH.tolist(), "resolution": 0.001},
        }

    def draw(self, count: int, random: np.random.Generator) -> Arrays:
        runs = self.record(count, random)  # a feedback policy's actions exist only with their response
        return {"initial": runs["initial"], "control": runs["control"]}

    def respond(self, inputs: Mapping[str, np.ndarray]) -> Arrays:
        kstar = self._kstar

        def replay(control: np.ndarray) -> Arrays:
            return {"state": kstar.run(len(control), control.shape[1], lambda step, _: control[:, step])}

        self._check_start(inputs["initial"])
        return _in_blocks(replay, inputs["control"])

    def _check_start(self, initial: np.ndarray) -> None:
        start = self._kstar.start
        if (other := np.abs(initial - start).max(1) > 1e-3).any():
            raise InputError(
                f"The tokamak always starts from ({', '.join(f'{value:.4f}' for value in start)}), and "
                f"`initial` differs from that in {other.sum()} of {len(other)} cases. Use that start."
            )

    def steer(self, initial: np.ndarray, policy: Policy) -> Arrays:
        self._check_start(initial)
        control = np.empty((len(initial), STEPS, *self.control_shape), np.float32)

        def act(step: int, state: np.ndarray) -> np.ndarray:
            control[:, step] = policy(step, {"state": state})
            return control[:, step]  # as it is stored, so that a replay truncates it the same way

        return {"state": self._kstar.run(len(initial), STEPS, act), "control": control}

    def record(self, count: int, random: np.random.Generator) -> Arrays:
        return self._follow(random.uniform(*SETPOINT_RANGE, (count, 4, 3)))

    def pose(self, runs: Arrays) -> Arrays:
        """The target is the whole logged run, less its q95."""
        target = runs["state"].copy()
        target[..., Q95] = np.nan
        return {"initial": runs["initial"], "target": target}

    def episodes(self, numbers: Iterable[int]) -> Arrays:
        """The runs with these numbers in the SafeDiffCon data set, rebuilt from their seeds.

        The feedback amplifies rounding, so a state may differ from the published one by about 0.02.
        """
        draws = [np.random.RandomState(k).uniform(*SETPOINT_RANGE, (4, 3)) for k in numbers]
        return self._follow(np.array(draws))

    def paper_cases(self, count: int) -> Arrays:
        """The first of SafeDiffCon's 50 test cases."""
        return self.pose(self.episodes(PAPER_TEST[:count]))

    def _follow(self, setpoints: np.ndarray) -> Arrays:
        """The policy's runs through four set-points each."""
        actor, start = read_actor(self._weights), self._kstar.start

        def follow(setpoints: np.ndarray) -> Arrays:
            operator, initial = ActorPolicy(actor, len(setpoints)), np.tile(start, (len(setpoints), 1))

            def policy(step: int, seen: Arrays) -> np.ndarray:
                current = np.searchsorted(SETPOINT_CHANGES, step, side="right")
                return operator.act(seen["state"], setpoints[:, current])

            return {"initial": initial} | self.steer(initial, policy)

        return _in_blocks(follow, truncated(setpoints))

    @cached_property
    def _weights(self) -> Path:
        return weights_folder()

    @cached_property
    def _kstar(self) -> Kstar:
        return Kstar(self._weights)


def _in_blocks(work: Callable[[np.ndarray], Arrays], array: np.ndarray) -> Arrays:
    """Each block keeps torch to its own thread, so that the number of threads changes no rounding."""

    def alone(block: np.ndarray) -> Arrays:
        with one_thread():
            return work(block)

    return in_blocks(alone, BLOCK, array)
