"""Try a baseline on a plant: choose its settings on validation cases, and step the simulator for it."""

import time
from collections.abc import Mapping

import numpy as np

from pdeguard.baselines.baseline import Baseline, Driver
from pdeguard.bench.control.benchmark import Benchmark
from pdeguard.bench.control.replays import Trial, cost_and_safety
from pdeguard.io.arrays import Arrays
from pdeguard.progress import announce


def steered(baseline: Baseline, settings: Mapping[str, float], benchmark: Benchmark, cases: Arrays) -> Trial:
    """The plant under a baseline, which never refuses. Only the baseline's own time is counted."""

    def attempt(cases: Arrays) -> Trial:
        driver, seconds = Driver(baseline, cases, settings), []

        def policy(step: int, seen: Arrays) -> np.ndarray:
            start = time.perf_counter()
            control = driver(step, seen)
            seconds.append(time.perf_counter() - start)
            announce("Steering", (step + 1) / benchmark.plant.steps)
            return control

        runs = cases | benchmark.plant.steer(cases["initial"], policy)
        runs |= {"best_effort": runs["control"], "accepted": np.ones(len(cases["initial"]), bool)}
        return Trial(runs, *cost_and_safety(baseline, runs), sum(seconds))

    return benchmark.trial(cases, baseline.model.criteria, attempt)


def tuned(name: str, baseline: Baseline, benchmark: Benchmark, validation: Arrays) -> dict[str, float]:
    """The settings with the lowest J among those as safe as the paper's method was, or else the safest."""
    candidates = baseline.candidates()
    if len(candidates) == 1 or benchmark.quick:
        return candidates[0]
    allowed = float(benchmark.published(name).get("R_sample", "0").removesuffix("%")) / 100

    def rank(settings: dict[str, float]) -> tuple[float, float]:
        trial = steered(baseline, settings, benchmark, validation)
        return max(float((~trial.safe).mean()), allowed), float(np.nan_to_num(trial.cost.mean(), nan=np.inf))

    return min(candidates, key=rank)
