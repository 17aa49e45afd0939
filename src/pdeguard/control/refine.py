"""Refinement: descent on the control through the learned dynamics, from a proposal."""

from collections.abc import Callable

import torch
from torch import Tensor

from pdeguard.control.judge import Judge
from pdeguard.control.lbfgs import minimise
from pdeguard.control.surrogate import Prediction, Situation

ROUNDS, HARDENING = 4, 10.0  # a case still outside its margin is tried again with stiffer penalties
LEASH = 1e-5  # the price of moving from the proposal by the logs' own spread
DOUBT = 1.0  # with 1, the ensemble's variance counts as it does in the mean of the members' J

Predictor = Callable[[Situation, Tensor], Prediction]


def refine(judge: Judge, situation: Situation, code: Tensor, iterations: int) -> Tensor:
    """A better control code for each case."""
    surrogate = judge.model.surrogate
    code, pending = code.clone(), torch.arange(len(code), device=code.device)
    for attempt in range(ROUNDS):
        part = situation[pending]
        code[pending] = descend(
            judge, part, code[pending], iterations, HARDENING**attempt, surrogate.predict_code
        )
        pending = pending[~judge.accepts(judge.realise(part, code[pending]))]
        if not len(pending):
            break
    return code


def descend(
    judge: Judge, situation: Situation, start: Tensor, iterations: int, stiffness: float, predict: Predictor
) -> Tensor:
    """Minimise J with penalties, in coordinates where the logged controls vary about equally."""
    model = judge.model
    in_time, spread = model.habits.in_time[-start.shape[1] :], model.surrogate.coding.control.spread
    spread = (spread * spread[0]).sqrt()

    def code(x: Tensor) -> Tensor:
        return start + in_time @ x.view(len(x), in_time.shape[1], -1) * spread

    def shortfall(prediction: Prediction) -> Tensor:
        return model.margin.shortfall(model.criteria.cost(prediction.runs))

    # A far target must not outweigh the limits.
    urge = 1 / shortfall(predict(situation, start)).abs().nan_to_num(1.0).clamp_min(1)

    def cost(x: Tensor) -> Tensor:
        prediction = predict(situation, code(x))
        caution = DOUBT * prediction.doubt.square() + LEASH * x.square().mean(1)
        return urge * shortfall(prediction) + stiffness * judge.strain(situation, prediction) + caution

    size = in_time.shape[1] * len(spread)
    return code(minimise(cost, start.new_zeros(len(start), size), iterations, longest=0.3 * size**0.5))
