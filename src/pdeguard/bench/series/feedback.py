"""Plans from one series that was logged under feedback, replayed on the true plant."""

import time
from dataclasses import dataclass
from typing import Any

import numpy as np

from pdeguard.bench.options import Options
from pdeguard.bench.series.arx_plans import plan_with_arx
from pdeguard.bench.table import Comparison, Row, Table
from pdeguard.errors import unknown
from pdeguard.problems.process.catalogue import DEVELOPMENT, HELD_BACK, process_named
from pdeguard.problems.process.logs import Arrays, CaseSet, logged_runs
from pdeguard.problems.process.policies import POLICIES
from pdeguard.workflows.control import train_planner

MINUTES = 2.0
CASES, QUICK_CASES, REPEATS = 128, 8, 32
OURS, PEER = "pdeguard", "ARX"
MOST_UNSAFE, LEAST_ACCEPTED, MOST_COST_RATIO = 0.02, 0.9, 1.2


@dataclass(frozen=True)
class Outcome:
    """What came of one method's plans. J counts every case, with the best effort for one that is refused."""

    accepted: float  # a share of the cases
    unsafe: float  # a share of the accepted plans' replays, and 0 where none was accepted
    cost: float
    seconds: float  # of processor time, to train and to plan


def prepare(plant: str, policy: str, seed: int = 0, cases: int = CASES) -> tuple[dict[str, Any], CaseSet]:
    """A plant's logs under a policy, and test cases from later operation under the same one."""
    if policy not in POLICIES:
        raise unknown("policy", policy, POLICIES)
    process = process_named(plant)
    return logged_runs(process, POLICIES[policy], seed), CaseSet.draw(process, POLICIES[policy], cases, seed)


def score(case_set: CaseSet, plans: Arrays, seconds: float = 0.0, seed: int = 0) -> Outcome:
    """Replay each plan's `best_effort` several times, with fresh upsets."""
    readings, accepted = case_set.replay(plans["best_effort"], REPEATS, seed), plans["accepted"]
    unsafe = ~(case_set.process.excess(readings[accepted]) <= 0).all(-1)
    cost = float(case_set.process.cost(readings).mean())
    return Outcome(float(accepted.mean()), float(unsafe.sum() / max(unsafe.size, 1)), cost, seconds)


def run_feedback(plant: str, policy: str, **options: Any) -> dict[str, Outcome]:
    """Each method's outcome on one plant under one policy, with any of the keywords of `Options`."""
    return _run(plant, policy, Options(**options))


def bench_feedback(options: Options) -> Table:
    rows: list[Row] = []
    figures: dict[str, dict[str, float | str]] = {}
    for plant in options.chosen_plants(DEVELOPMENT, HELD_BACK):
        for policy in process_named(plant).policies[: 1 if options.quick else None]:
            outcomes = _run(plant, policy, options)
            for method, outcome in outcomes.items():
                figures[f"{plant}, {policy}: {method}"] = {
                    "accepted": outcome.accepted,
                    "unsafe": outcome.unsafe,
                    "J": outcome.cost,
                    "seconds": outcome.seconds,
                }
            if OURS in outcomes:
                rows += _rows(plant, policy, outcomes)
    notes = [
        f"Each plan is replayed {REPEATS} times from its case's true hidden state, with fresh upsets.",
        "Unsafe is a share of accepted plans. J counts every case, with the best effort where it is refused.",
        "Acceptance and J have targets only where the control also moved by itself in the logs.",
    ]
    return Table("Plans from one series", rows, notes, comparisons=[Comparison("Methods", figures)])


def _run(plant: str, policy: str, options: Options) -> dict[str, Outcome]:
    runs, case_set = prepare(plant, policy, options.seed, QUICK_CASES if options.quick else CASES)
    outcomes = {}
    for method in options.chosen([OURS, PEER]):
        start = time.process_time()
        if method == PEER:
            plans = plan_with_arx(runs, case_set, options.seed)
        else:
            planner = train_planner(runs, case_set.process.task(), **options.training(MINUTES))
            plans = planner.plan(case_set.cases(), options.seed)
        outcomes[method] = score(case_set, plans, time.process_time() - start, options.seed)
    return outcomes


def _rows(plant: str, policy: str, outcomes: dict[str, Outcome]) -> list[Row]:
    ours, excited = outcomes[OURS], POLICIES[policy].excited

    def row(key: str, what: str, value: float, target: tuple[str, float] | None) -> Row:
        return Row(f"{plant}_{policy}_{key}", f"{plant}, {policy}: {what}", value, target=target)

    rows = [
        row("unsafe", "unsafe", ours.unsafe, ("≤", MOST_UNSAFE)),
        row("accepted", "accepted", ours.accepted, ("≥", LEAST_ACCEPTED) if excited else None),
    ]
    if PEER in outcomes:
        ratio = float(np.divide(ours.cost, outcomes[PEER].cost))
        rows.append(row("cost_ratio", "J ÷ ARX's", ratio, ("≤", MOST_COST_RATIO) if excited else None))
    return rows
