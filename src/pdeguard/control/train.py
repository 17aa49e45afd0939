"""From logs and a task to a model: dynamics, margin, diffusion, and its reweighted post-training."""

import time
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from pdeguard.conformal.quantile import runs_needed
from pdeguard.control.actuators import Actuators
from pdeguard.control.balance import Balance
from pdeguard.control.batches import Layout, Runs, tensor
from pdeguard.control.cases import Cases
from pdeguard.control.coding import Coding
from pdeguard.control.criteria import Criteria
from pdeguard.control.diffusion import Diffusion, Examples
from pdeguard.control.dynamics import Coded
from pdeguard.control.identify import clock, identify, with_clock
from pdeguard.control.margin import Hindcast, Margin
from pdeguard.control.model import Habits, Model, conditions
from pdeguard.control.support import Support, logged_range
from pdeguard.control.surrogate import Clock, Surrogate
from pdeguard.control.task import Task
from pdeguard.errors import InputError
from pdeguard.training.budget import Budget
from pdeguard.training.loop import seeded

FEWEST_TO_TRAIN, FEWEST_TO_STEER = 40, 20
HELD_OUT_BYTES = 2**26  # calibration runs beyond what the coverage needs stop at this size
MOST_EXAMPLES = 40_000  # for the diffusion model
POST_TRAINING = 0.3  # of the diffusion model's budget


def train(
    arrays: Mapping[str, Any],
    task: Task,
    budget: Budget,
    *,
    diffusion_share: float,
    seed: int,
    device: torch.device,
) -> Model:
    """Learn a model of the logged runs. Where they have a `start` time, they are split by it."""
    started, history = time.monotonic(), task.plant.history
    everything = Runs.of(arrays)
    layout = Layout.of(everything, history)
    criteria = Criteria(task, layout)
    with seeded(seed):
        runs, first, second = split(everything, arrays.get("start"), task.margin.coverage)
        Actuators.of(
            task, layout, logged_range(everything.control)
        )  # faults of the task come before the work
        few = criteria.with_own_target(first.between(history))
        criteria.cost(few), criteria.scores(few)
        if task.budget:
            Balance.of(task.budget, layout).check(first)

        coding = Coding.fit(runs, history).to(device)
        coded, checked = (
            Coded.join([coding.encode(chunk.to(device), history) for chunk in part.chunks()])
            for part in (runs, first)
        )
        times = clock(coded, checked)
        coded, checked = with_clock(coded, times), with_clock(checked, times)
        # What follows training passes over the same data as what came before it.
        budget = budget.less(seconds=1.5 + 2 * (time.monotonic() - started))
        dynamics = identify(coded, checked, history, budget.share(1 - diffusion_share))
        surrogate = Surrogate(layout, history, coding, dynamics, Clock(times=times)).with_budget(task.budget)

        steering, final = (Hindcast.of(part, surrogate, criteria) for part in (first, second))
        margin = Margin.calibrate(steering, final, criteria)
        both = Hindcast.join([steering, final])
        support = Support.fit(everything, both.lost, both.novelty).to(device)

        runs, coded = runs[:MOST_EXAMPLES], coded[:MOST_EXAMPLES]
        control = coded.v[:, history:, : coding.control.rank]
        given = [conditions(surrogate.situate(Cases.from_logs(c, criteria)), criteria) for c in runs.chunks()]
        known, target = (torch.cat(parts) for parts in zip(*given, strict=True))
        examples = Examples(known, target, control, coded.z[:, history + 1 :])
        weights = margin.post_training_weights(runs, criteria).to(device)
        diffusion = Diffusion.start(examples)
        budget = budget if budget.steps is None else budget.share(diffusion_share)
        job, part = "Learning the runs' distribution", budget.share(1 - POST_TRAINING)
        diffusion.train(examples, torch.ones_like(weights), part, job=job, rate=5e-3)
        job, part = "Reweighting it toward safe runs", budget.less(steps=part.steps or 0)
        diffusion.train(examples, weights, part, job=job, rate=2e-3)
    return Model(criteria, surrogate, diffusion, _habits(control), support, margin, (first, second))


def split(runs: Runs, start: Any, coverage: float) -> tuple[Runs, Runs, Runs]:
    """Runs to train on, to steer by, and to calibrate on.

    Windows of one time series are split in time, with one left out at each cut, since neighbours leak.
    """
    count, needed, gap = len(runs), runs_needed(coverage), int(start is not None)
    if count < (fewest := needed + FEWEST_TO_TRAIN + FEWEST_TO_STEER + 2 * gap):
        raise InputError(
            f"A {100 * coverage:g}% margin needs at least {needed} calibration runs, so {fewest} runs in all, "
            f"and there are {count}. Add {fewest - count} more, or lower the coverage in [margin]."
        )
    room = HELD_OUT_BYTES // sum(value[0].nbytes for value in runs.tensors().values())
    steering = max(FEWEST_TO_STEER, min(count // 20, 500, room // 4))
    final = max(needed, min(count // 3, 3 * needed // 2), min(3 * count // 20, max(2000, 5 * needed), room))
    training = count - steering - final - 2 * gap
    if start is None:
        order = torch.randperm(count)
    else:
        order = tensor({"start": start}, "start", "RUNS").flatten().argsort(stable=True)
        if len(order) != count:
            raise InputError(f"`start` has {len(order)} times for {count} runs. Give one for each, or none.")
    shuffled = order[:training][torch.randperm(training)]
    return runs[shuffled], runs[order[training + gap :][:steering]], runs[order[-final:]]


def _habits(control: Tensor) -> Habits:
    series = (control / control.std((0, 1))).mT.flatten(0, 1).double()
    variance, basis = torch.linalg.eigh(series.T @ series / len(series))
    return Habits(in_time=((basis * (variance.clamp_min(0) + 1e-3).sqrt()) @ basis.T).float())
