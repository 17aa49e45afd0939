"""The training loop that every network shares."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from pdeguard.errors import TrainingError
from pdeguard.progress import announce
from pdeguard.training.budget import Budget
from pdeguard.training.soap import Soap

WARM_UP = 30  # steps
PATIENCE = 10  # steps in a row with no finite gradient


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed torch's generators for a block, and give the caller's random state back afterwards."""
    with torch.random.fork_rng(devices=range(torch.cuda.device_count())):
        torch.manual_seed(seed)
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

    `loss(done)` draws a batch and scores it; `done` is the share of the budget used so far.
    The learning rate falls linearly to zero over the budget.
    """
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimiser = Soap(parameters, weight_decay)
    start, seconds = time.monotonic(), budget.seconds
    step, failures, done, usual = 0, 0, 0.0, torch.inf
    model.train()
    while done < 1:
        model.zero_grad()
        value = loss(done)
        value.backward()
        norm = float(nn.utils.clip_grad_norm_(parameters, min(3 * usual, 1e30)))
        if norm < torch.inf and value.isfinite():
            optimiser.step(rate * min((step + 1) / WARM_UP, 1 - done))
            usual = 0.9 * usual + 0.1 * min(norm, 3 * usual) if 0 < usual < torch.inf else norm or torch.inf
            failures = 0
        else:
            failures += 1
        step += 1
        done = max(
            0.0 if budget.steps is None else step / max(budget.steps, 1),
            0.0 if seconds is None else (time.monotonic() - start) / max(seconds, 1e-9),
        )
        if failures >= PATIENCE or (done >= 1 and failures == step):
            raise TrainingError(
                f"{job} diverged at step {step}: the loss is {value.item():.3g} and its gradient's norm "
                f"{norm:.3g}. Look for extreme values in the data."
            )
        announce(job, min(done, 1.0))
    model.zero_grad()
    model.eval()
    return step
