"""Train a field model on a population of solutions."""

import copy
import itertools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from pdeguard.errors import InputError
from pdeguard.fields.data import Solutions, draw, random_layout
from pdeguard.fields.model import FieldModel, Units, new_network
from pdeguard.training.budget import Budget
from pdeguard.training.loop import fit, seeded

__all__ = ["train"]

FUNCTIONS, TARGETS = 32, 96  # in a batch
CHECKS = 20  # times that a network is scored on held-out functions
FARTHEST = 3.0  # how far from the mean a measurement may lie, beside the farthest value in training
Batch = tuple[Tensor, Tensor]
Penalty = Callable[[FieldModel, int], Tensor | float]


def train(
    solutions: Solutions,
    kind: str,
    budget: Budget,
    *,
    seed: int,
    device: torch.device,
    penalty: Penalty | None = None,
) -> FieldModel:
    """A model of that `kind`. It sees points of each solution, and neither its total nor its parameters.

    `penalty(model, step)` is added to the loss.
    """
    with seeded(seed):
        network = new_network(kind).to(device)
        model = FieldModel(kind, network, _units(solutions))
        shown, held = solutions.split()
        checks = [draw(held or shown, random_layout(FUNCTIONS), TARGETS) for _ in range(8)]
        members: list[Any] = list(getattr(network, "members", [network]))
        steps = 0
        for index, member in enumerate(members):
            # Time is shared out as it goes; steps are shared out at the start.
            share = budget.share(1 / (len(members) - (index if budget.steps is None else 0)))
            job = f"Training the field model {index + 1}/{len(members)}".removesuffix(" 1/1")
            job += "" if penalty is None else ", with a penalty"
            steps += _fit(replace(model, network=member), shown, checks if held else [], share, job, penalty)
        errors, variances = _errors(model, checks)
    widen = max(1.0, float((errors.abs() / variances.sqrt()).quantile(0.95)) / 1.96)
    training = {"steps": steps, "seed": seed, "held_out_mse": float(errors.square().mean())}
    return replace(model, widen=widen, training=training)


def _units(solutions: Solutions) -> Units:
    u = draw(solutions, random_layout(512), 256)[1][..., 2]
    if not u.std() > 1e-12 * u.abs().max():
        raise InputError(f"The solutions are {u.mean():.6g} almost everywhere, so there is nothing to learn.")
    return Units(
        centre=[*((knots[0] + knots[-1]) / 2 for knots in solutions.domain), float(u.mean())],
        scale=[*((knots[-1] - knots[0]) / 2 for knots in solutions.domain), float(u.std())],
        reach=FARTHEST * float((u - u.mean()).abs().max() / u.std()),
        knots=[list(knots) for knots in solutions.domain],
    )


def _fit(
    model: FieldModel,
    solutions: Solutions,
    checks: list[Batch],
    budget: Budget,
    job: str,
    penalty: Penalty | None,
) -> int:
    """Train one network. A finite set can be learned by heart, so keep the best weights on `checks`."""
    network: Any = model.network
    best, best_weights, checked = math.inf, None, 0
    step = itertools.count()

    def keep_if_best() -> None:
        nonlocal best, best_weights
        if checks and (error := float(_errors(model, checks)[0].square().mean())) < best:
            best, best_weights = error, copy.deepcopy(network.state_dict())

    def loss(done: float) -> Tensor:
        nonlocal checked
        if int(done * CHECKS) > checked:
            checked = int(done * CHECKS)
            keep_if_best()
        batch = draw(solutions, random_layout(FUNCTIONS), TARGETS)
        misfit = network.loss(*(model.units.standard(part).to(model.device) for part in batch), done)
        return misfit if penalty is None else misfit + penalty(model, next(step))

    if hasattr(network, "enough_steps"):
        budget = budget.at_most(network.enough_steps)
    steps = fit(network, loss, budget, job=job, rate=network.rate)
    keep_if_best()
    if best_weights:
        network.load_state_dict(best_weights)
    return steps


def _errors(model: FieldModel, checks: list[Batch]) -> tuple[Tensor, Tensor]:
    """The error and the predicted variance at each target."""
    errors, variances = [], []
    for context, targets in checks:
        mean, variance = model.belief(context, targets[:, None, :, :2]).moments()
        errors.append(mean[:, 0].cpu() - targets[..., 2])
        variances.append(variance[:, 0].cpu())
    return torch.cat(errors), torch.cat(variances)
