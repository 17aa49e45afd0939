"""Refinement: descent on the control through the learned dynamics, from a proposal."""

from collections.abc import Callable

import torch
from torch import Tensor

from pdeguard.control.data.runs import padded
from pdeguard.control.models.forecast import Forecast
from pdeguard.control.models.surrogate import Situation
from pdeguard.control.optimize.judge import Judge
from pdeguard.control.optimize.lbfgs import minimise
from pdeguard.control.proposals.diffusion import tokens

ROUNDS, HARDENING = 4, 10.0  # a case still outside its margin is tried again with stiffer penalties
LEASH = 3.0  # the price of moving from the proposal by the logs' own spread, in errors of the predicted J
DOUBT = 1.0  # with 1, the ensemble's variance counts as it does in the mean of the members' J
HALF_NOISED = 0.55

Predictor = Callable[[Situation, Tensor], Forecast]


def refine(judge: Judge, situation: Situation, code: Tensor, iterations: int) -> Tensor:
    """A better control code for each case."""
    surrogate, code = judge.model.surrogate, code.clone()
    if tokens(judge.model.criteria) > 1:  # a step through the denoiser costs about two without it
        code, iterations = _descend_among_runs(judge, situation, code, iterations // 4), -(-iterations // 2)
    pending = torch.arange(len(code), device=code.device)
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
    judge: Judge, situation: Situation, start: Tensor, iterations: int, hardening: float, predict: Predictor
) -> Tensor:
    """Search in coordinates where the logged controls vary about equally."""
    spread = judge.model.surrogate.coding.control.spread
    spread = (spread * spread.max()).sqrt()
    return _search(
        judge,
        situation,
        start,
        lambda change: start + change * spread,
        len(spread),
        iterations,
        hardening,
        predict,
    )


def _descend_among_runs(judge: Judge, situation: Situation, start: Tensor, iterations: int) -> Tensor:
    """Search over half-noised runs, and judge each as the denoiser mends it.

    Long logs made under feedback lie on a thin, curved set, off which the dynamics are wrong together.
    The denoiser keeps large moves on that set.
    """
    model, context = judge.model, judge.model.context(situation)
    diffusion, t = model.diffusion, start.new_full((1, 1, 1), HALF_NOISED)
    z, _, _ = model.surrogate.roll(situation, start)
    noised = t * diffusion.encode(start, z, context)

    def code(change: Tensor) -> Tensor:
        clean = diffusion.denoiser(noised + change, t, context)
        return diffusion.control(clean, context, (start.shape[1], start.shape[2]))

    return _search(
        judge, situation, start, code, noised.shape[2], iterations, 1.0, model.surrogate.predict_code
    )


def _search(
    judge: Judge,
    situation: Situation,
    start: Tensor,
    code: Callable[[Tensor], Tensor],
    width: int,
    iterations: int,
    hardening: float,
    predict: Predictor,
) -> Tensor:
    """Minimise J with penalties over `code(change)`. A change is (cases, steps, width)."""
    model, in_time = judge.model, judge.model.habits.in_time[:, -start.shape[1] :].double()

    def moved(x: Tensor) -> Tensor:
        return code((x.view(len(x), width, -1).double() @ in_time).float().mT)

    def shortfall(forecast: Forecast) -> Tensor:
        return model.margin.shortfall(model.criteria.cost(forecast))

    # A far target must not outweigh the limits.
    urge = 1 / shortfall(predict(situation, start)).abs().nan_to_num(1.0).clamp_min(1)

    def cost(x: Tensor) -> Tensor:
        control = moved(x)
        forecast = predict(situation, control)
        leash = LEASH * judge.resolution * model.habits.distance(control - start)
        caution = DOUBT * forecast.doubt.square() + leash
        return urge * shortfall(forecast) + judge.strain(situation, forecast, hardening) + caution

    size = len(in_time) * width
    return moved(minimise(cost, start.new_zeros(len(start), size), iterations, longest=0.3 * size**0.5))
