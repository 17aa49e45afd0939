"""Fit the dynamics to logs: find how much memory the plant has, then train for as long as it helps."""

import copy
import itertools
import time

import torch
from torch import Tensor

from pdeguard.control.codec import affine, regress
from pdeguard.control.dynamics import MEMBERS, Coded, Dynamics, transitions
from pdeguard.errors import TrainingError
from pdeguard.training.budget import Budget
from pdeguard.training.loop import fit

JOB = "Learning the dynamics"
ROWS = 768  # logged steps in each member's batch
LONGEST_ROLLOUT = 32
RATE = 1e-2


def clock(runs: Coded, held_out: Coded) -> Tensor:
    """Inputs (steps, 6) that tell the time, for a plant that changes with it. For any other, (steps, 0)."""
    steps = runs.v.shape[1]
    waves = torch.cos(torch.pi * torch.arange(1, 7) * (torch.arange(steps)[:, None] + 0.5) / steps) / 3**0.5
    waves = waves.to(runs.v)
    lags = min(2, steps)  # so that memory is not mistaken for a clock
    timed = _linear_error(with_clock(runs, waves), with_clock(held_out, waves), lags, lags - 1)
    return waves if timed < 0.7 * _linear_error(runs, held_out, lags, lags - 1) else waves[:, :0]


def with_clock(runs: Coded, times: Tensor) -> Coded:
    return Coded(runs.z, torch.cat([runs.v, times.expand(len(runs), -1, -1)], -1))


def identify(runs: Coded, held_out: Coded, history: int, budget: Budget) -> Dynamics:
    """Train in stages of growing length, and keep the last that lowered the error on held-out runs.

    Noisy logs thus stop before they are learned by heart. In the first stage a model with memory races
    one without, and wins only by a clear lead: memory also flatters a model that is merely half trained.
    """
    rows = runs.v[..., 0].numel()
    width = 128 if rows >= 20_000 and runs.z.shape[-1] > 12 else 64
    models = [Dynamics.start(runs, lags, width) for lags in sorted({1, _lags(runs, held_out)})]
    errors = [rollout_error(model, held_out, history) for model in models]
    steps, pace = max(200, 6 * rows // ROWS), 0.0
    for stage in itertools.count(1):
        last = stage > 1 and _left(budget, pace) < 3 * steps
        before = errors[0]
        for i, model in enumerate(models):
            part = budget if last else budget.share(1.0 if stage > 1 else 0.05).at_most(steps)
            trained, start = copy.deepcopy(model), time.monotonic()
            taken = _train(trained, runs, history, part, stage)
            budget, pace = budget.less(steps=taken), (time.monotonic() - start) / taken
            if (error := rollout_error(trained, held_out, history)) < errors[i]:
                models[i], errors[i] = trained, error
        winner = int(errors[-1] < 0.6 * errors[0])
        models, errors, steps = [models[winner]], [errors[winner]], 4 * steps
        if last or _left(budget, pace) < 1 or (stage > 1 and errors[0] > 0.98 * before):
            break
    if not errors[0] < torch.inf:
        raise TrainingError(f"{JOB} diverged: its held-out error is not finite. Look for extreme values.")
    return models[0].eval().requires_grad_(False)


def _left(budget: Budget, pace: float) -> float:
    """The steps that the budget still holds, at `pace` seconds each."""
    return budget.steps if budget.steps is not None else (budget.seconds or 0.0) / pace


@torch.no_grad()
def rollout_error(model: Dynamics, runs: Coded, history: int) -> float:
    """The mean over runs of the root-mean-square error of the ensemble's whole rollout."""
    runs = runs[:500]
    which = torch.arange(len(runs), device=runs.z.device)
    z, _ = model.eval()(model.recall(runs, which, torch.full_like(which, history)), runs.v[:, history:])
    return float(_distance(z.mean(0), runs.z[:, history + 1 :]).nan_to_num(torch.inf))


def _distance(predicted: Tensor, true: Tensor) -> Tensor:
    """Taking the root run by run keeps a few violent runs from ruling the fit."""
    return ((predicted - true).square().sum(-1).mean(-1) + 1e-14).sqrt().mean()


def _train(model: Dynamics, runs: Coded, history: int, budget: Budget, stage: int) -> int:
    """Train on rollouts that start anywhere in a run, and lengthen as training goes on."""
    steps, device = runs.v.shape[1], runs.z.device
    earliest = min(history, model.lags - 1)
    longest = min(steps - earliest, LONGEST_ROLLOUT)

    def loss(done: float) -> Tensor:
        length = round(longest ** min(1.0, done if stage == 1 else 0.3 + done))
        count = MEMBERS * max(ROWS // length, 1)
        which = torch.randint(len(runs), (count,), device=device)
        # Starts are drawn past both ends and clamped, so that the first and last steps get their share.
        now = torch.randint(earliest - length // 2, steps - length + length // 2 + 1, (count,), device=device)
        now = now.clamp(earliest, steps - length)
        ahead = now[:, None] + torch.arange(length, device=device)
        past = model.recall(runs, which, now).map(lambda part: part.unflatten(0, (MEMBERS, -1)))
        z, _ = model(past, runs.v[which[:, None], ahead].unflatten(0, (MEMBERS, -1)))
        return _distance(z.flatten(0, 1), runs.z[which[:, None], ahead + 1])

    return fit(model, loss, budget, job=f"{JOB}, stage {stage}", rate=RATE)


def _lags(runs: Coded, held_out: Coded) -> int:
    """The shortest memory with which a linear model predicts a step nearly as well as with any."""
    steps, size = runs.v.shape[1], runs.z.shape[-1] + runs.v.shape[-1]
    options = [p for p in (1, 2, 3, 4, 6, 8, 12, 16) if p <= (steps + 1) // 2 and (p <= 2 or p * size <= 160)]
    errors = [_linear_error(runs, held_out, lags, options[-1] - 1) for lags in options]
    return next(
        lags for lags, error in zip(options, errors, strict=True) if error <= 1.5 * min(errors) + 1e-8
    )


def _linear_error(runs: Coded, held_out: Coded, lags: int, first: int) -> float:
    coefficients = regress(*transitions(runs, lags, first), ridge=1e-9)
    features, following = transitions(held_out, lags, first)
    return float((affine(features, coefficients) - following).square().sum(-1).mean()) + 1e-12
