"""From logs and a task to a model: dynamics, margin, diffusion, and its reweighted post-training."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from pdeguard.conformal.quantile import runs_needed
from pdeguard.control.data.logs import Logs
from pdeguard.control.data.runs import Batch, Layout, Runs
from pdeguard.control.model import Model
from pdeguard.control.models.balance import Balance
from pdeguard.control.models.codec import Codec
from pdeguard.control.models.coding import Coding
from pdeguard.control.models.dynamics import Coded
from pdeguard.control.models.identify import clock, identify, with_clock
from pdeguard.control.models.surrogate import Clock, Surrogate
from pdeguard.control.proposals.diffusion import Diffusion, Examples, known_of, target_of, tokens
from pdeguard.control.proposals.habits import Habits
from pdeguard.control.safety.frontier import Frontier
from pdeguard.control.safety.margin import Hindcast, Margin
from pdeguard.control.safety.support import Support
from pdeguard.control.task.actuators import Actuators
from pdeguard.control.task.criteria import Criteria
from pdeguard.control.task.sections import Task
from pdeguard.progress import announce
from pdeguard.training.budget import Budget, now
from pdeguard.training.loop import seeded

SAMPLE_VALUES = 2**26  # compression is fitted to about this many values
KEPT_VALUES = 2**24  # and this many of the calibration runs stay with the model
STEPWISE_SHARE = 0.45  # of the budget, at least, for a diffusion model with a token for each step
POST_TRAINING = 0.3  # of the diffusion model's budget


@dataclass(frozen=True)
class _Compressed(Batch):
    """All that training keeps of each logged run."""

    z: Tensor
    v: Tensor
    target: Tensor
    scores: Tensor
    cost: Tensor


def train(
    arrays: Mapping[str, Any],
    task: Task,
    budget: Budget,
    *,
    diffusion_share: float,
    seed: int,
    device: torch.device,
) -> Model:
    """Learn a model of the logged runs."""
    started, history, logs = now(), task.plant.history, Logs.of(arrays)
    layout = Layout.of(logs[:1].read(), history)
    criteria = Criteria(task, layout)
    share = max(diffusion_share, STEPWISE_SHARE) if tokens(criteria) > 1 else diffusion_share
    with seeded(seed):
        training, first, second = logs.split(arrays.get("start"), task.margin.coverage)
        ranges = logs.ranges()
        # The task's faults are found before the long work.
        Actuators.of(task, layout, ranges["control"], second[:100].read().control)
        coding, target = _fit_codecs(
            training[: max(logs.holding(SAMPLE_VALUES), 200)].read(), ranges, criteria
        )
        coding, target = coding.to(device), target.to(device)
        runs, checked = (_compress(part, coding, target, criteria) for part in (training, first))
        coded, held_out = Coded(runs.z, runs.v), Coded(checked.z, checked.v)
        times = clock(coded, held_out)
        coded, held_out = with_clock(coded, times), with_clock(held_out, times)

        # What follows training takes about as long as what came before it.
        budget = budget.less(seconds=1.0 + (now() - started))
        dynamics = identify(coded, held_out, history, budget.share(1 - share))
        surrogate = Surrogate(layout, history, coding, dynamics, Clock(times=times)).with_budget(task.budget)

        steering, final = (Hindcast.of(part.chunks(), surrogate, criteria) for part in (first, second))
        margin = Margin.calibrate(steering, final, criteria)
        both = Hindcast.join([steering, final])
        support = Support.fit(ranges, both.lost, both.novelty).to(device)

        which = torch.arange(len(coded), device=device)
        past = dynamics.recall(coded, which, torch.full_like(which, history))
        control, given = coded.v[:, history:].tensor_split([coding.control.rank], -1)
        examples = Examples(known_of(past, given, criteria), runs.target, control, coded.z[:, history + 1 :])
        weights = margin.post_training_weights(runs.scores, runs.cost, criteria)
        habits = Habits.fit(control, weights, keep_library=not task.objective.follows)
        diffusion = Diffusion.start(examples, target)
        budget = budget if budget.steps is None else budget.share(share)
        part = budget.share(1 - POST_TRAINING)
        diffusion.train(examples, torch.ones_like(weights), part, job="Learning how runs look", rate=5e-3)
        diffusion = replace(diffusion, pretrained=copy.deepcopy(diffusion.denoiser))
        part = budget.less(steps=part.steps or 0)
        diffusion.train(examples, weights, part, job="Reweighting toward safe runs", rate=2e-3)
    kept = max(logs.holding(KEPT_VALUES), 3 * runs_needed(task.margin.coverage) // 2)
    splits = first[: kept // 2 + 1].read(), second[:kept].read()
    frontier = Frontier.fit(Runs.join(list(splits)).to(device), criteria)
    return Model(criteria, surrogate, diffusion, habits, support, margin, frontier, splits)


def _fit_codecs(sample: Runs, ranges: dict[str, Tensor], criteria: Criteria) -> tuple[Coding, Codec]:
    """The compression of runs, and that of their targets."""
    task = criteria.task
    if task.budget:
        Balance.of(task.budget, criteria.layout).check(sample[:200])
    targets = criteria.with_own_target(sample.between(task.plant.history)).target
    rows = target_of(targets, sample.state, criteria).flatten(0, 1)
    return Coding.fit(sample, ranges, task.plant.history, criteria.needs_output), Codec.fit(
        rows, lost=1e-5, most=64
    )


@torch.no_grad()
def _compress(logs: Logs, coding: Coding, target: Codec, criteria: Criteria) -> _Compressed:
    history, pieces = criteria.task.plant.history, []
    for chunk in logs.chunks():
        chunk = chunk.to(target.mean.device)
        coded, planned = coding.encode(chunk, history), criteria.with_own_target(chunk.between(history))
        code = target.encode(target_of(planned.target, coded.z, criteria))
        pieces.append(_Compressed(coded.z, coded.v, code, criteria.scores(planned), criteria.cost(planned)))
        announce("Compressing the logs", sum(map(len, pieces)) / len(logs))
    return _Compressed.join(pieces)
