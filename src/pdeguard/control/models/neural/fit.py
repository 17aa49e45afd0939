"""Fit networks to logs: find how much memory the plant has, then train for as long as it helps."""

import copy
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from pdeguard.control.data.series import interpolated
from pdeguard.control.models.codec import affine, regress
from pdeguard.control.models.dynamics import Coded
from pdeguard.control.models.neural.network import Network, aligned, transitions
from pdeguard.control.models.neural.predictor import Predictor
from pdeguard.control.models.neural.recurrent import Recurrent
from pdeguard.control.models.neural.stepper import Stepper
from pdeguard.errors import TrainingError
from pdeguard.training.budget import Budget, now
from pdeguard.training.loop import fit

JOB = "Learning the dynamics"
ROWS = 768  # logged steps in each member's batch
LONGEST_ROLLOUT = 32  # steps trained through; longer ones cost time and give noisy gradients
RATE = 1e-2  # the peak learning rate, which whitened inputs let every plant share
RACE_SHARES = 0.04, 0.1  # of the budget, for each model in the first two stages
POOR = 0.03  # an error, beside a typical state's 1, at which a hidden state is worth a try


def fit_network(
    runs: Coded, held_out: Coded, history: int, delay: tuple[int, ...], feedback: bool, budget: Budget
) -> Network:
    """Train in stages of growing length, and keep the last that lowered the error on held-out runs.

    Noisy logs thus stop before they are learned by heart. In the first two stages the kinds of model race.
    """
    runs, held_out = (Coded(interpolated(part.z), part.v) for part in (runs, held_out))
    lags = _lags(aligned(runs, delay), aligned(held_out, delay), history, max(delay))
    # The first stage is four passes over the logs, or enough steps for the optimiser to warm up.
    steps = max(200, 4 * runs.v[..., 0].numel() // ROWS)
    trainer = _Trainer(runs, held_out, history, budget)
    racing = [trainer.candidate(Stepper.start(runs, p, delay)) for p in sorted({1, lags})]
    racing = [trainer.train(candidate, 1, steps, RACE_SHARES[0]) for candidate in racing]
    best, stage = min(racing, key=_Candidate.score), 2
    # Logs made under feedback flatter a network that reads the inputs alone, so that is tried last.
    for kind in (Predictor, Recurrent) if feedback else (Recurrent,):
        if best.error > POOR and not isinstance(best.model, Recurrent):
            hidden = trainer.candidate(kind.start(runs, lags, delay))
            racing.append(trainer.train(hidden, 1, steps, RACE_SHARES[0]))
            best = min(racing, key=_Candidate.score)
    # The first stage is short, so it rules out only those that are far behind.
    if len(racing := [candidate for candidate in racing if candidate.score() <= 1.7 * best.score()]) > 1:
        racing = [trainer.train(candidate, 2, 4 * steps, RACE_SHARES[1]) for candidate in racing]
        best, stage = min(racing, key=_Candidate.score), 3
    while (left := trainer.steps_left(best)) >= 1:
        length = steps * 4 ** (stage - 1)
        last = left < 3 * length
        before, best = best, trainer.train(best, stage, None if last else length)
        # The next stage would take four times as long, which a gain under 2% does not justify.
        if last or best.error > 0.98 * before.error:
            break
        stage += 1
    if not best.error < torch.inf:
        raise TrainingError(f"{JOB} diverged: its held-out error is not finite. Look for extreme values.")
    return best.model.eval().requires_grad_(False)


@dataclass(frozen=True)
class _Candidate:
    model: Network
    error: float
    pace: float = 1.0  # seconds a step

    def score(self) -> float:
        """Its error with a handicap. Lags flatter a half-trained model, and a recurrent one starts slowly."""
        return self.error * (
            0.8 if isinstance(self.model, Recurrent) else 0.75 if self.model.lags == 1 else 1
        )


@dataclass
class _Trainer:
    """Trains candidates out of one budget."""

    runs: Coded
    held_out: Coded
    history: int
    budget: Budget

    def candidate(self, model: Network) -> _Candidate:
        return _Candidate(model, rollout_error(model, self.held_out, self.history))

    def train(self, candidate: _Candidate, stage: int, steps: int | None, share: float = 1.0) -> _Candidate:
        """The candidate after one more stage, or as it was if that did not help."""
        model, start, part = copy.deepcopy(candidate.model), now(), self.budget.share(share)
        taken = _train(model, self.runs, self.history, part.at_most(steps) if steps else part, stage)
        self.budget, pace = self.budget.less(steps=taken), max(now() - start, 1e-6) / taken
        return replace(min(candidate, self.candidate(model), key=lambda one: one.error), pace=pace)

    def steps_left(self, candidate: _Candidate) -> float:
        return (
            (self.budget.seconds or 0.0) / candidate.pace if self.budget.steps is None else self.budget.steps
        )


@torch.no_grad()
def rollout_error(model: Network, runs: Coded, history: int) -> float:
    """The mean over runs of the root-mean-square error of the ensemble's whole rollout."""
    runs = runs[:500]
    which = torch.arange(len(runs), device=runs.z.device)
    past = model.recall(runs, which, torch.full_like(which, history))
    z = model.eval()(*model.felt(past, runs.v[:, history:]))
    return float(_distance(z.mean(0), runs.z[:, history + 1 :]).nan_to_num(torch.inf))


def _distance(predicted: Tensor, true: Tensor) -> Tensor:
    """Taking the root run by run keeps a few violent runs from ruling the fit."""
    return ((predicted - true).square().sum(-1).mean(-1) + 1e-14).sqrt().mean()


def _train(model: Network, runs: Coded, history: int, budget: Budget, stage: int) -> int:
    steps, device, earliest = runs.v.shape[1], runs.z.device, min(history, model.memory)

    def rollouts(done: float) -> tuple[int, int]:
        """Their earliest start and their length."""
        if isinstance(model, Recurrent):  # whole plans, and a few later starts for the closed loop
            return (
                (history, steps - history)
                if torch.rand(()) < 0.85
                else (earliest, (steps - earliest + 1) // 2)
            )
        # Rollouts lengthen as a stage goes on, since a poor model's long ones give wild gradients.
        return earliest, round(min(steps - earliest, LONGEST_ROLLOUT) ** min(1.0, done + 0.3 * (stage > 1)))

    def each(batch: Tensor) -> Tensor:
        return batch.unflatten(0, (model.members, -1))

    def loss(done: float) -> Tensor:
        first, length = rollouts(done)
        count = model.members * max(ROWS // length, 16)
        which = torch.randint(len(runs), (count,)).to(device)
        # Starts are drawn past both ends and clamped, so that the first and last steps get their share.
        step = torch.randint(first - length // 2, steps - length + length // 2 + 1, (count,))
        step = step.clamp(first, steps - length).to(device)
        ahead = step[:, None] + torch.arange(length, device=device)
        past, v = model.felt(model.recall(runs, which, step), runs.v[which[:, None], ahead])
        true = runs.z[which[:, None], ahead + 1]
        return _distance(model.fitted(past.map(each), each(v), each(true)).flatten(0, 1), true)

    return fit(model, loss, budget, job=f"{JOB}, stage {stage}", rate=RATE)


def _lags(runs: Coded, held_out: Coded, history: int, delay: int) -> int:
    """The shortest memory with which a linear model predicts a step nearly as well as with any."""
    steps, size = runs.v.shape[1], runs.z.shape[-1] + runs.v.shape[-1]
    longest = max(history - delay, 0) + 1 if history else (steps + 1) // 2
    # Many values get few lags, since the network's input, and its time, grow with their product.
    options = [p for p in (1, 2, 3, 4, 6, 8, 12, 16, 24, 32) if p <= longest and (p <= 2 or p * size <= 160)]
    errors = [_linear_error(runs, held_out, lags, options[-1] - 1) for lags in options]
    return next(
        lags for lags, error in zip(options, errors, strict=True) if error <= 1.5 * min(errors) + 1e-8
    )


def _linear_error(runs: Coded, held_out: Coded, lags: int, first: int) -> float:
    coefficients = regress(*transitions(runs, lags, first), ridge=1e-9)
    features, following = transitions(held_out, lags, first)
    return float((affine(features, coefficients) - following).square().sum(-1).mean()) + 1e-12
