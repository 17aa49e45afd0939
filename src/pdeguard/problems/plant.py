"""What every built-in control problem provides."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np

from pdeguard.conservation.compiled.threads import side_by_side
from pdeguard.control.data.runs import Layout, Runs
from pdeguard.control.task.criteria import Criteria
from pdeguard.control.task.sections import Task
from pdeguard.errors import InputError
from pdeguard.io.arrays import Arrays, joined, numeric, require
from pdeguard.progress import announce

LOGS, CASES = 0, 1  # separate random streams, so that no seed puts a test case among the logs
OUTCOMES = ("state", "control", "output")

# From a step's number, and the `state` and any `output` of each run at its start, to its controls.
Policy = Callable[[int, Arrays], np.ndarray]
Mapper = Callable[..., Iterator[Arrays]]  # as `map`, but perhaps on other machines


def in_blocks(work: Callable[..., Arrays], size: int, *arrays: np.ndarray) -> Arrays:
    """`work(*arrays)`, done `size` runs at a time, on as many threads as the caller has allowed torch."""
    starts = range(0, len(arrays[0]), size)
    return joined(side_by_side(work, [tuple(array[i : i + size] for array in arrays) for i in starts]))


class Plant(ABC):
    """A simulator, the policy that made its logs, and its task."""

    state_shape: tuple[int, ...]
    control_shape: tuple[int, ...]
    steps: int  # of a logged run; the simulator takes any number
    needed: Mapping[str, tuple[int, ...]] = {}  # further inputs, with their shape at one step
    optional: Mapping[str, tuple[int, ...]] = {}
    piece = 1000  # runs that are drawn together

    @abstractmethod
    def task(self) -> dict[str, Any]:
        """The task, as a task file would give it."""

    @abstractmethod
    def draw(self, count: int, random: np.random.Generator) -> Arrays:
        """The `initial` state, the `control` and any further inputs of logged runs."""

    @abstractmethod
    def respond(self, inputs: Mapping[str, np.ndarray]) -> Arrays:
        """The true `state`, and `output` where there is one, for inputs such as `draw` returns."""

    def steer(self, initial: np.ndarray, policy: Policy) -> Arrays:
        """The `control` that a feedback policy applies, and the response to it.

        This serves a plant that has no further inputs, and remembers nothing but its state.
        """
        states, controls = [initial], []
        for step in range(self.steps):
            controls.append(policy(step, {"state": states[-1]}))
            response = self.respond({"initial": states[-1], "control": controls[-1][:, None]})
            states.append(response["state"][:, 1])
        return {"state": np.stack(states, 1), "control": np.stack(controls, 1)}

    def record(self, count: int, random: np.random.Generator) -> Arrays:
        """Up to `count` logged runs, with their inputs."""
        inputs = self.draw(count, random)
        return inputs | self.respond(inputs)

    def instructive(self, runs: Arrays) -> np.ndarray:
        """The runs that start and end safe but are unsafe between, so that copying one always fails."""
        logged = Runs.of(runs)
        criteria = Criteria(Task.of(self.task()), Layout.of(logged))
        ends = criteria.safe(logged.between(0, 0)) & criteria.safe(logged.between(self.steps))
        return (ends & ~criteria.safe(logged)).numpy()

    def pose(self, runs: Arrays) -> Arrays:
        """Test cases from recorded runs."""
        keep = self.instructive(runs)
        cases = {name: array[keep] for name, array in runs.items() if name not in OUTCOMES}
        return cases | {"target": runs["state"][keep, -1]}

    def logs(self, count: int, seed: int, run: Mapper = map) -> Iterator[Arrays]:
        """RUNS, in pieces."""
        for runs in self._pieces(count, seed, LOGS, run):
            yield {name: runs[name] for name in ("state", "control", "output", "disturbance") if name in runs}

    def cases(self, count: int, seed: int, run: Mapper = map) -> Arrays:
        """CASES."""
        return joined(self._pieces(count, seed, CASES, run))

    def replay(self, plans: Mapping[str, np.ndarray], run: Mapper = map) -> Arrays:
        """PLANS with the true response added. It is NaN for a refused case, whose control is NaN."""
        inputs = self._checked(plans)
        applied = np.asarray(np.isfinite(inputs["control"]).reshape(len(inputs["control"]), -1).all(1))
        rows = applied if applied.any() else np.arange(len(applied)) == 0  # one run still gives the shapes
        blocks = np.array_split(np.flatnonzero(rows), -(-rows.sum() // self.piece))
        pieces = ({name: np.nan_to_num(array[block]) for name, array in inputs.items()} for block in blocks)
        response = joined(run(self.respond, pieces))
        replay = dict(plans)
        for name, array in response.items():
            replay[name] = np.full((len(applied), *array.shape[1:]), np.nan, array.dtype)
            replay[name][applied] = array[: applied.sum()]
        return replay

    def _pieces(self, count: int, seed: int, stream: int, run: Mapper) -> Iterator[Arrays]:
        """Each piece has its own generator, so the first runs are the same however many are asked for."""
        if count < 1:
            raise InputError(f"The number of runs must be at least 1, not {count}.")
        done, job = 0, "Drawing test cases" if stream == CASES else "Simulating logged runs"
        for runs in run(partial(self._piece, seed, stream), itertools.count()):
            yield {name: array[: count - done] for name, array in runs.items()}
            done += len(runs["initial"])
            announce(job, min(done / count, 1))
            if done >= count:
                break

    def _piece(self, seed: int, stream: int, index: int) -> Arrays:
        runs = self.record(self.piece, np.random.default_rng([seed, stream, index]))
        return self.pose(runs) if stream == CASES else runs

    def _checked(self, inputs: Mapping[str, np.ndarray]) -> Arrays:
        require(inputs, ["initial", "control", *self.needed], "The input")
        leading = (*np.shape(inputs["control"]), 1, 1)[:2]
        per_step = {"control": self.control_shape, **self.needed, **self.optional}
        shapes = {name: (*leading, *shape) for name, shape in per_step.items() if name in inputs}
        shapes["initial"] = (leading[0], *self.state_shape)
        arrays = {name: numeric(inputs[name], name, allow_nan=name == "control") for name in shapes}
        for name, shape in shapes.items():
            if arrays[name].shape != shape or not arrays[name].size:
                raise InputError(f"`{name}` has shape {arrays[name].shape}, and this plant needs {shape}.")
        return arrays
