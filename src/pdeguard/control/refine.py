"""Refinement: descent on the control through the learned dynamics, from a proposal."""

from collections.abc import Callable

import torch
from torch import Tensor

from pdeguard.control.batches import padded
from pdeguard.control.forecast import Forecast
from pdeguard.control.judge import Judge
from pdeguard.control.lbfgs import minimise
from pdeguard.control.surrogate import Situation

ROUNDS, HARDENING = 4, 10.0  # a case still outside its margin is tried again with stiffer penalties
LEASH = 3.0  # the price of moving from the proposal by the logs' own spread, in errors of the predicted J
DOUBT = 1.0  # with 1, the ensemble's variance counts as it does in the mean of the members' J

Predictor = Callable[[Situation, Tensor], Forecast]


def refine(judge: Judge, situation: Situation, code: Tensor, iterations: int) -> Tensor:
    """A better control code for each case."""
    surrogate = judge.model.surrogate
    code, pending = code.clone(), torch.arange(len(code), device=code.device)
    for attempt in range(ROUNDS):
        rows, count = padded(pending), len(pending)
        part = situation[rows]
        better = descend(judge, part, code[rows], iterations, HARDENING**attempt, surrogate.predict_code)
        code[pending] = better[:count]
        pending = pending[~judge.accepts(judge.realise(part, better))[:count]]
        if not len(pending):
            break
    return code


def descend(
    judge: Judge, situation: Situation, start: Tensor, iterations: int, stiffness: float, predict: Predictor
) -> Tensor:
    """Minimise J with penalties, in coordinates where the logged controls vary about equally."""
    model = judge.model
    in_time, spread = (
        model.habits.in_time[:, -start.shape[1] :].double(),
        model.surrogate.coding.control.spread,
    )
    spread = (spread * spread.max()).sqrt()

    def code(x: Tensor) -> Tensor:
        return start + (x.view(len(x), len(spread), -1).double() @ in_time).float().mT * spread

    def shortfall(forecast: Forecast) -> Tensor:
        return model.margin.shortfall(model.criteria.cost(forecast))

    leash = LEASH * model.margin.cost_error / model.margin.cost_size
    # A far target must not outweigh the limits.
    urge = 1 / shortfall(predict(situation, start)).abs().nan_to_num(1.0).clamp_min(1)

    def cost(x: Tensor) -> Tensor:
        moved = code(x)
        forecast = predict(situation, moved)
        caution = DOUBT * forecast.doubt.square() + leash * model.habits.distance(moved - start)
        return urge * shortfall(forecast) + stiffness * judge.strain(situation, forecast) + caution

    size = len(in_time) * len(spread)
    return code(minimise(cost, start.new_zeros(len(start), size), iterations, longest=0.3 * size**0.5))
