"""Try a baseline on a plant: choose its settings on validation cases, and step the simulator for it."""

import time
from collections.abc import Mapping

import numpy as np

from pdeguard.baselines.baseline import Baseline, Driver
from pdeguard.bench.control.replays import Trial, judged
from pdeguard.bench.control.study import Study
from pdeguard.io.arrays import Arrays
from pdeguard.progress import announce


def steered(baseline: Baseline, settings: Mapping[str, float], study: Study, cases: Arrays) -> Trial:
    """The plant under a baseline, which never refuses. Only the baseline's own time is counted."""

    def attempt(cases: Arrays) -> Trial:
        driver, seconds = Driver(baseline, cases, settings), []

        def policy(step: int, seen: Arrays) -> np.ndarray:
            start = time.perf_counter()
            control = driver(step, seen)
            seconds.append(time.perf_counter() - start)
            announce("Steering", (step + 1) / study.plant.steps)
            return control

        runs = cases | study.plant.steer(cases["initial"], policy)
        runs |= {"best_effort": runs["control"], "accepted": np.ones(len(cases["initial"]), bool)}
        return Trial(runs, *judged(baseline, runs), sum(seconds))

    return study.trial(cases, baseline.model.criteria, attempt)


def tuned(name: str, baseline: Baseline, study: Study, validation: Arrays) -> dict[str, float]:
    """The settings with the lowest J among those as safe as the paper's method was, or else the safest."""
    candidates = baseline.candidates()
    if len(candidates) == 1 or study.quick:
        return candidates[0]
    allowed = float(study.published(name).get("R_sample", "0").removesuffix("%")) / 100

    def rank(settings: dict[str, float]) -> tuple[float, float]:
        trial = steered(baseline, settings, study, validation)
        return max(float((~trial.safe).mean()), allowed), float(np.nan_to_num(trial.cost.mean(), nan=np.inf))

    return min(candidates, key=rank)
