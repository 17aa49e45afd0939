"""Fit the dynamics to logs: find how much memory the plant has, then train for as long as it helps."""

import copy
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from pdeguard.control.models.codec import affine, regress
from pdeguard.control.models.dynamics import Coded, Dynamics, transitions
from pdeguard.control.models.recurrent import Recurrent
from pdeguard.control.models.stepper import Stepper
from pdeguard.errors import TrainingError
from pdeguard.training.budget import Budget, now
from pdeguard.training.loop import fit

JOB = "Learning the dynamics"
ROWS = 768  # logged steps in each member's batch
LONGEST_ROLLOUT = 32
RATE = 1e-2
RACE_SHARES = 0.04, 0.1  # of the budget, for each model in the first two stages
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

    Noisy logs thus stop before they are learned by heart. In the first two stages the kinds of model race.
    """
    lags, steps = _lags(runs, held_out), max(200, 4 * runs.v[..., 0].numel() // ROWS)
    school = _School(runs, held_out, history, budget)
    field = [school.entrant(Stepper.start(runs, p)) for p in sorted({1, lags})]
    field = [school.train(entrant, 1, steps, RACE_SHARES[0]) for entrant in field]
    if min(entrant.error for entrant in field) > POOR:
        field.append(school.train(school.entrant(Recurrent.start(runs, lags)), 1, steps, RACE_SHARES[0]))
    best, stage = min(field, key=_Entrant.standing), 2
    if len(field := [entrant for entrant in field if entrant.standing() <= 1.7 * best.standing()]) > 1:
        field = [school.train(entrant, 2, 4 * steps, RACE_SHARES[1]) for entrant in field]
        best, stage = min(field, key=_Entrant.standing), 3
    while (left := school.steps_left(best)) >= 1:
        length = steps * 4 ** (stage - 1)
        last = left < 3 * length
        before, best = best, school.train(best, stage, None if last else length)
        if last or best.error > 0.98 * before.error:
            break
        stage += 1
    if not best.error < torch.inf:
        raise TrainingError(f"{JOB} diverged: its held-out error is not finite. Look for extreme values.")
    return best.model.eval().requires_grad_(False)


@dataclass(frozen=True)
class _Entrant:
    model: Dynamics
    error: float
    pace: float = 1.0  # seconds a step

    def standing(self) -> float:
        """Its error with a handicap. Lags flatter a half-trained model, and a recurrent one starts slowly."""
        return self.error * (
            0.8 if isinstance(self.model, Recurrent) else 0.75 if self.model.lags == 1 else 1
        )


@dataclass
class _School:
    """Trains entrants out of one budget."""

    runs: Coded
    held_out: Coded
    history: int
    budget: Budget

    def entrant(self, model: Dynamics) -> _Entrant:
        return _Entrant(model, rollout_error(model, self.held_out, self.history))

    def train(self, entrant: _Entrant, stage: int, steps: int | None, share: float = 1.0) -> _Entrant:
        """The entrant after one more stage, or as it was if that did not help."""
        model, start, part = copy.deepcopy(entrant.model), now(), self.budget.share(share)
        taken = _train(model, self.runs, self.history, part.at_most(steps) if steps else part, stage)
        self.budget, pace = self.budget.less(steps=taken), max(now() - start, 1e-6) / taken
        return replace(min(entrant, self.entrant(model), key=lambda one: one.error), pace=pace)

    def steps_left(self, entrant: _Entrant) -> float:
        return (self.budget.seconds or 0.0) / entrant.pace if self.budget.steps is None else self.budget.steps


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
        which = torch.randint(len(runs), (count,)).to(device)
        # Starts are drawn past both ends and clamped, so that the first and last steps get their share.
        step = torch.randint(first - length // 2, steps - length + length // 2 + 1, (count,))
        step = step.clamp(first, steps - length).to(device)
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
