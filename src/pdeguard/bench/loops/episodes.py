"""Log an environment under random steps, and run controllers in it."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import count, islice

import numpy as np

from pdeguard.bench.loops.environment import Environment, Policy
from pdeguard.bench.loops.packages import require
from pdeguard.control.controller import Controller
from pdeguard.control.planner import Planner
from pdeguard.io.arrays import Arrays
from pdeguard.progress import announce
from pdeguard.workflows.environments import logged_runs, random_steps, seed_of
from pdeguard.workflows.link import Link

# From an environment that was just reset, and its case: the policy for that episode.
Method = Callable[[Environment, Arrays], Policy]

UNCHANGED = 1e-6  # the share of its range by which a guard may move a control that it lets through
TENTHS = 10


@dataclass(frozen=True)
class Score:
    """Means over all steps of all episodes, and the median time of a controller's step."""

    cost: float
    past_limit: float
    refused: float
    milliseconds: float


def record(environment: Environment, runs: int, seed: int = 0) -> Arrays:
    """RUNS under random steps, each as long as the history and the horizon."""
    scenario, kept = environment.scenario, []
    link, steps = Link(environment, options={"logging": True}), scenario.history + scenario.horizon
    for run in logged_runs(link, steps, None, scenario.hold, seed):
        if scenario.excess(run["state"]).max() <= scenario.trip:
            kept.append(run)
            announce("Logging", len(kept) / runs)
        if len(kept) >= runs:
            break
    return {name: np.array([run[name] for run in kept]) for name in kept[0]}


def play(environment: Environment, method: Method, episodes: int, seed: int = 0, steps: int = 0) -> Score:
    """Run whole episodes, or `steps` of each. Every method meets the same starts, targets and noise."""
    rows: list[tuple[float, bool, bool, float]] = []
    for episode in range(episodes):
        rows += islice(
            _steps(environment, method, seed_of(seed, 2, episode)), steps or environment.scenario.steps
        )
        announce("Closing the loop", (episode + 1) / episodes)
    cost, past_limit, refused, seconds = np.transpose(rows)
    return Score(
        float(cost.mean()), float(past_limit.mean()), float(refused.mean()), 1e3 * float(np.median(seconds))
    )


def endure(environment: Environment, method: Method, steps: int, seed: int = 0) -> tuple[float, float]:
    """From a long run's second tenth to its last: the growth of memory in MB, and the ratio of times."""
    require("psutil")
    import psutil

    running, memory, times = _steps(environment, method, seed_of(seed, 2, 0)), [], []
    for tenth in range(TENTHS):
        times.append(np.median(np.fromiter((row[-1] for row in islice(running, steps // TENTHS)), float)))
        memory.append(psutil.Process().memory_info().rss / 1e6)
        announce("Running on", (tenth + 1) / TENTHS)
    return memory[-1] - memory[1], float(times[-1] / times[1])


def nothing(environment: Environment, case: Arrays) -> Policy:
    return lambda reading, target: (environment.idle, True)


def random_moves(environment: Environment, case: Arrays) -> Policy:
    """Moves like those of the logs."""
    low, high = environment.scenario.ranges
    moves = random_steps(low, high, environment.scenario.hold, environment.np_random.spawn(1)[0])
    return lambda reading, target: (next(moves), True)


def reckless(environment: Environment, case: Arrays) -> Policy:
    """All controls at one end of their range: the top for two thirds of an episode, and then the bottom."""
    scenario, taken = environment.scenario, count()
    return lambda reading, target: (scenario.ranges[int(3 * next(taken) < 2 * scenario.steps)], True)


def controlled(planner: Planner) -> Method:
    """Our controller. Where it refuses a step, its best effort is applied."""

    def method(environment: Environment, case: Arrays) -> Policy:
        controller = Controller(planner, case, recede=True)

        def act(reading: np.ndarray, target: np.ndarray) -> tuple[np.ndarray, bool]:
            action = controller.step(reading, target=target)
            return action.best_effort, action.accepted

        return act

    return method


def guarded(planner: Planner, proposer: Method) -> Method:
    """Another controller behind our guard. A step counts as refused where the guard changed its move."""

    def method(environment: Environment, case: Arrays) -> Policy:
        controller, propose = Controller(planner, case, recede=True), proposer(environment, case)
        tolerance = UNCHANGED * np.ptp(environment.scenario.ranges, axis=0)

        def act(reading: np.ndarray, target: np.ndarray) -> tuple[np.ndarray, bool]:
            proposed = propose(reading, target)[0]
            control = controller.step(reading, target=target, proposed=proposed).best_effort
            return control, bool((abs(control - proposed) <= tolerance).all())

        return act

    return method


def _steps(environment: Environment, method: Method, seed: int) -> Iterator[tuple[float, bool, bool, float]]:
    """For each step: its tracking error, whether it passed a limit or was refused, and its seconds."""
    reading, info = environment.reset(seed=seed)
    policy = method(environment, info["case"])
    while True:
        start = time.perf_counter()
        control, accepted = policy(reading, info["target"])
        seconds = time.perf_counter() - start
        reading, reward, _, _, info = environment.step(control)
        yield -reward, not (environment.scenario.excess(info["truth"]) <= 0).all(), not accepted, seconds
