"""The training loop that every network shares."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

import torch
from torch import Tensor, nn

from pdeguard.errors import TrainingError
from pdeguard.progress import announce
from pdeguard.training import team
from pdeguard.training.budget import Budget, now
from pdeguard.training.checkpoint import FitState, journal
from pdeguard.training.soap import Soap
from pdeguard.training.threads import Race, one_thread

WARM_UP = 30  # steps
PATIENCE = 10  # steps in a row with no finite gradient

_RACE = Race()  # shared, since a short fit has no time to find out how busy the machine is


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed the CPU's generator for a block, and give the caller's random state back afterwards.

    Random numbers are drawn there and then moved, so that a seed means the same on every device.
    """
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


def fit(
    model: nn.Module,
    loss: Callable[[float], Tensor],
    budget: Budget,
    *,
    job: str,
    rate: float = 3e-3,
    weight_decay: float = 0.0,
) -> int:
    """Lower `loss` until the budget is spent, and return the number of steps taken.

    Arguments:
        model: The module whose parameters change. It is left in evaluation mode.
        loss: Draws a batch and returns a scalar, given the share of the budget used so far.
        budget: The time or the steps that it may take.
        job: A name for the progress bar, the checkpoint and any error.
        rate: The learning rate, which falls linearly to zero over the budget.
        weight_decay: The share of each weight that a step removes, for each unit of learning rate.
    """
    parameters = [
        parameter for parameter in model.parameters() if parameter.requires_grad and parameter.numel()
    ]
    optimiser, record, seed = Soap(parameters, weight_decay), journal(), int(torch.randint(2**31, ()))
    start, seconds, failures = now(), budget.seconds, 0
    # The number of threads changes the rounding, which a budget in steps must repeat.
    first, later = (nullcontext, nullcontext) if seconds is None else (one_thread, _RACE.step)

    def gradient(step: int, done: float) -> float:
        """Each step of each process has its own seed, so a checkpoint needs no random state."""
        torch.default_generator.manual_seed(seed + step * team.size() + team.rank())
        model.zero_grad()
        value = loss(done)
        value.backward()
        for parameter in parameters:
            parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
        value = value.detach()
        team.average([value, *(parameter.grad for parameter in parameters if parameter.grad is not None)])
        return float(value)

    with seeded(seed):
        model.train()
        with first():
            at, stored = record.begin(FitState(job, gradient(0, 0.0)))
        if stored:
            model.load_state_dict({name: stored[name] for name in model.state_dict()})
            optimiser.restore(stored)
        while at.done < 1:
            with later() if at.step else first():
                value = gradient(at.step, at.done) if at.step else at.first_loss
                limit = 3 * at.usual_norm or 1e30
                norm = float(nn.utils.clip_grad_norm_(parameters, limit))
                failures = 0 if math.isfinite(norm + value) else failures + 1
                if not failures:
                    optimiser.step(rate * min((at.step + 1) / WARM_UP, 1 - at.done))
                    at.usual_norm = 0.9 * at.usual_norm + 0.1 * min(norm, limit) if at.usual_norm else norm
            at.step, at.seconds = at.step + 1, now() - start
            at.done = max(
                0.0 if budget.steps is None else at.step / max(budget.steps, 1),
                0.0 if seconds is None else at.seconds / max(seconds, 1e-9),
            )
            if failures >= PATIENCE or (at.done >= 1 and failures == at.step):
                raise TrainingError(
                    f"{job} diverged at step {at.step}: the loss is {value:.3g} and its gradient's norm "
                    f"{norm:.3g}. Look for extreme values in the data."
                )
            if at.done >= 1 or record.due:
                record.keep(model.state_dict() | (optimiser.tensors() if at.done < 1 else {}))
            announce(job, min(at.done, 1.0))
    model.zero_grad()
    model.eval()
    return at.step
