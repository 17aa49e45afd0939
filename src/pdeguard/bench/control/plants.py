"""Plants that the planner was not designed around, all with the same defaults."""

import time

import numpy as np
import torch
from torch import Tensor

from pdeguard.bench.control.replays import Trial, cost_and_safety
from pdeguard.bench.options import Options
from pdeguard.bench.table import Row, Table
from pdeguard.control.controller import Controller
from pdeguard.control.data.runs import Runs
from pdeguard.control.optimize.lbfgs import minimise
from pdeguard.control.planner import Planner
from pdeguard.io.arrays import Arrays, joined
from pdeguard.problems.catalogue import plant_named
from pdeguard.problems.differentiable import DifferentiablePlant, wander
from pdeguard.progress import announce
from pdeguard.workflows.control import calibrate, train_planner

LOGS, CASES, ORACLE_CASES, LOOP_CASES = 3000, 500, 50, 60
LEAK = 1.5  # litres per second, in or out of each tank


def bench_plant(name: str, options: Options) -> Table:
    """Train on 3,000 logs, and replay the plans for cases whose logged run is unsafe between its ends."""
    plant = plant_named(name)
    assert isinstance(plant, DifferentiablePlant)
    seed, cases = options.seed, 2 if options.quick else CASES
    logs, tests = joined(plant.logs(300 if options.quick else LOGS, seed)), plant.cases(cases, seed)
    start = time.monotonic()
    planner = train_planner(logs, plant.task(), **options.training())
    minutes = (time.monotonic() - start) / 60
    trial = Trial.of(planner, plant, tests)
    idle, few = _idle_cost(planner, plant, trial.replay), trial[:ORACLE_CASES]
    rows = [
        *trial.rows("default", name, unsafe=trial.accepted // 100, refused=cases // 20),
        Row("relative_J", "J ÷ J of doing nothing", trial.cost.mean() / idle, target=("≤", 0.005)),
        Row(
            "oracle_ratio",
            f"J ÷ J through the true simulator, {len(few.cost)} cases",
            few.cost.mean() / _oracle(planner, plant, few),
        ),
        Row("rollout_error", "rollout error on held-out runs", planner.account.error),
        Row("margin", "median margin", float(np.median(trial.replay["margin"]))),
        Row("training_minutes", "training, minutes", minutes, target=("≤", 4)),
    ]
    if planner.task.budget:
        rows += _without_budget(planner, plant, tests, trial)
    if "leak" in plant.optional:
        rows += _closed_loop(planner, plant, trial[:LOOP_CASES], seed)
    notes = [
        "Every figure comes from the simulator's response. J counts a refused case by its best effort.",
        "Doing nothing is the better of holding the control nearest zero, and the middle of the range.",
    ]
    return Table(f"Safe control: {name}", rows, notes)


def _idle_cost(planner: Planner, plant: DifferentiablePlant, plans: Arrays) -> float:
    low, high = (limit.cpu().numpy() for limit in (planner.model.actuators.low, planner.model.actuators.high))
    costs = []
    for level in (np.clip(0, low, high), (low + high) / 2):
        held = plans | {"control": np.broadcast_to(level, plans["control"].shape)}
        costs.append(cost_and_safety(planner, held | plant.respond(held))[0].mean())
    return min(costs)


def _oracle(planner: Planner, plant: DifferentiablePlant, trial: Trial) -> float:
    """J after descent through the true simulator from our plans, with no margin. It flatters the simulator,
    since the limits are only penalties."""
    criteria, actuators = planner.model.criteria, planner.model.actuators
    inputs = plant.tensors(trial.replay | {"control": trial.replay["best_effort"]})
    start, target = inputs["control"], torch.from_numpy(trial.replay["target"])
    size = actuators.size.cpu()
    stiffness = 100 * float(planner.model.scale.size) / planner.model.margin.size.cpu() ** 2
    in_force = torch.from_numpy(trial.replay["current_control"]) if planner.task.control.rate else None

    def runs(x: Tensor) -> Runs:
        control = start + size * x.view_as(start)
        device = actuators.low.device
        control = actuators.project(
            control.to(device), None if in_force is None else in_force.to(device)
        ).cpu()
        state = plant.simulate(inputs | {"control": control})
        return Runs(state, control, state[..., :0], control[..., :0], target)

    def cost(x: Tensor) -> Tensor:
        true = runs(x)
        return criteria.cost(true) + criteria.scores(true).relu().square() @ stiffness

    best = minimise(cost, torch.zeros_like(start).flatten(1), iterations=100, longest=1.0)
    return float(criteria.cost(runs(best)).mean())


def _without_budget(planner: Planner, plant: DifferentiablePlant, cases: Arrays, trial: Trial) -> list[Row]:
    """The same networks, with the conserving update turned off and the margin worked out again."""
    plain = calibrate(planner, planner.task.model_copy(update={"budget": None}))
    other, balance = Trial.of(plain, plant, cases), planner.model.plant.balance
    assert balance is not None

    def imbalance(plans: Arrays) -> float:
        runs = Runs.of({"state": plans["predicted_state"], "control": plans["best_effort"]}).to(
            balance.weights.device
        )
        totals = balance.totals(runs.state[:, :1], runs.control, runs.disturbance)
        return float((runs.state[:, 1:].flatten(2).double() @ balance.weights / totals - 1).abs().max())

    return [
        Row("imbalance", "largest relative error of the predicted total", imbalance(trial.replay)),
        *other.rows("no_budget", "without the budget")[:-1],
        Row("no_budget_rollout_error", "  rollout error on held-out runs", plain.account.error),
        Row("no_budget_margin", "  median margin", float(np.median(other.replay["margin"]))),
        Row(
            "no_budget_imbalance", "  largest relative error of the predicted total", imbalance(other.replay)
        ),
    ]


def _closed_loop(planner: Planner, plant: DifferentiablePlant, trial: Trial, seed: int) -> list[Row]:
    """Both loops meet the same leaks, which the logs never had and no case forecasts."""
    count, tanks = len(trial.cost), plant.optional["leak"]
    leak = wander(
        np.random.default_rng(seed), count, plant.steps, np.full(tanks, -LEAK), np.full(tanks, LEAK)
    )
    opened = trial.replay | {"control": trial.replay["best_effort"], "leak": leak}
    closed, seconds, alarms = opened | {"control": opened["control"].copy()}, [], 0
    for case in range(count):
        controller = Controller(
            planner, {name: closed[name][case] for name in ("initial", "target", "current_control")}
        )
        state = closed["initial"][case]
        for step in range(plant.steps):
            start = time.perf_counter()
            action = controller.step(state)
            seconds.append(time.perf_counter() - start)
            closed["control"][case, step], alarms = action.best_effort, alarms + (not action.accepted)
            move = {
                "initial": state[None],
                "control": action.best_effort[None, None],
                "leak": leak[case, step][None, None],
            }
            state = plant.respond(move)["state"][0, 1]
        announce("Closing the loop", (case + 1) / count)
    (open_cost, open_safe), (cost, safe) = (
        cost_and_safety(planner, run | plant.respond(run)) for run in (opened, closed)
    )
    unsafe = int((~open_safe).sum())
    return [
        Row("open_loop_J", f"with unmeasured leaks, open loop: J on {count} cases", open_cost.mean()),
        Row("open_loop_unsafe", "  unsafe", unsafe),
        Row("closed_loop_J", "with the same leaks, closed loop: J", cost.mean()),
        Row("closed_loop_unsafe", "  unsafe", int((~safe).sum()), target=("≤", unsafe - 1)),
        Row("closed_loop_alarms", "  share of steps that found no safe plan", alarms / len(seconds)),
        Row(
            "closed_loop_ms",
            "  one step, ms (95th percentile)",
            1e3 * np.quantile(seconds, 0.95),
            target=("≤", 50),
        ),
    ]
