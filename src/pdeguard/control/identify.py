"""Fit the dynamics to logs: find how much memory the plant has, then train for as long as it helps."""

import copy
import itertools

import torch
from torch import Tensor

from pdeguard.control.codec import affine, regress
from pdeguard.control.dynamics import Coded, Dynamics, transitions
from pdeguard.control.recurrent import Recurrent
from pdeguard.control.stepper import Stepper
from pdeguard.errors import TrainingError
from pdeguard.training.budget import Budget, now
from pdeguard.training.loop import fit

JOB = "Learning the dynamics"
ROWS = 768  # logged steps in each member's batch
LONGEST_ROLLOUT = 32
RATE = 1e-2
RACE_SHARES = 0.04, 0.1  # of the budget, for each model in the first two stages
LEAD = 0.75  # memory must bring the error down to this share
POOR = 0.03  # an error, beside a typical state's 1, at which a hidden state is worth a try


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

    Noisy logs thus stop before they are learned by heart. In the first two stages models with memory race
    one without, and win only by a clear lead: memory also flatters a model that is merely half trained.
    """
    lags = _lags(runs, held_out)
    models: list[Dynamics] = [Stepper.start(runs, p) for p in sorted({1, lags})]
    errors = [rollout_error(model, held_out, history) for model in models]
    steps, pace = max(200, 4 * runs.v[..., 0].numel() // ROWS), 0.0
    for stage in itertools.count(1):
        last = len(models) == 1 and stage > 1 and _left(budget, pace) < 3 * steps
        before, racing = errors[0], len(models) > 1
        share = RACE_SHARES[stage - 1] if racing or stage == 1 else 1.0
        for i, model in enumerate(models):  # a recurrent model may join the list on the way
            part = budget if last else budget.share(share).at_most(steps)
            trained, start = copy.deepcopy(model), now()
            taken = _train(trained, runs, history, part, stage)
            budget, pace = budget.less(steps=taken), max(now() - start, 1e-6) / taken
            if (error := rollout_error(trained, held_out, history)) < errors[i]:
                models[i], errors[i] = trained, error
            if stage == 1 and i == int(lags > 1) and min(errors) > POOR:
                models.append(Recurrent.start(runs, lags))
                errors.append(torch.inf)
        handicapped = [error if i else LEAD * error for i, error in enumerate(errors)]
        leading = [
            i for i, error in enumerate(handicapped) if error <= min(handicapped) * (1.5 if stage == 1 else 1)
        ]
        leading = leading if stage == 1 else leading[:1]
        models, errors, steps = [models[i] for i in leading], [errors[i] for i in leading], 4 * steps
        if last or _left(budget, pace) < 1 or (stage > 1 and not racing and errors[0] > 0.98 * before):
            break
    if not min(errors) < torch.inf:
        raise TrainingError(f"{JOB} diverged: its held-out error is not finite. Look for extreme values.")
    return models[errors.index(min(errors))].eval().requires_grad_(False)


def _left(budget: Budget, pace: float) -> float:
    """The steps that the budget still holds, at `pace` seconds each."""
    return budget.steps if budget.steps is not None else (budget.seconds or 0.0) / pace


@torch.no_grad()
def rollout_error(model: Dynamics, runs: Coded, history: int) -> float:
    """The mean over runs of the root-mean-square error of the ensemble's whole rollout."""
    runs = runs[:500]
    which = torch.arange(len(runs), device=runs.z.device)
    z = model.eval()(model.recall(runs, which, torch.full_like(which, history)), runs.v[:, history:])
    return float(_distance(z.mean(0), runs.z[:, history + 1 :]).nan_to_num(torch.inf))


def _distance(predicted: Tensor, true: Tensor) -> Tensor:
    """Taking the root run by run keeps a few violent runs from ruling the fit."""
    return ((predicted - true).square().sum(-1).mean(-1) + 1e-14).sqrt().mean()


def _train(model: Dynamics, runs: Coded, history: int, budget: Budget, stage: int) -> int:
    steps, device, earliest = runs.v.shape[1], runs.z.device, min(history, model.lags - 1)

    def rollouts(done: float) -> tuple[int, int]:
        """Their earliest start and their length."""
        if isinstance(model, Recurrent):  # whole plans, and a few later starts for the closed loop
            return (
                (history, steps - history)
                if torch.rand(()) < 0.85
                else (earliest, (steps - earliest + 1) // 2)
            )
        return earliest, round(min(steps - earliest, LONGEST_ROLLOUT) ** min(1.0, done + 0.3 * (stage > 1)))

    def loss(done: float) -> Tensor:
        first, length = rollouts(done)
        count = model.members * max(ROWS // length, 16)
        which = torch.randint(len(runs), (count,), device=device)
        # Starts are drawn past both ends and clamped, so that the first and last steps get their share.
        step = torch.randint(first - length // 2, steps - length + length // 2 + 1, (count,), device=device)
        step = step.clamp(first, steps - length)
        ahead = step[:, None] + torch.arange(length, device=device)
        past = model.recall(runs, which, step).map(lambda part: part.unflatten(0, (model.members, -1)))
        z = model(past, runs.v[which[:, None], ahead].unflatten(0, (model.members, -1)))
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
