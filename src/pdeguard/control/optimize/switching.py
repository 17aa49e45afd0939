"""Plans for actuators with only a few settings. Descent cannot move those, so neighbours are tried."""

import torch
from torch import Tensor

from pdeguard.control.models.forecast import Forecast
from pdeguard.control.models.surrogate import Situation
from pdeguard.control.optimize.judge import Judge
from pdeguard.control.optimize.refine import descend

SWEEPS, ITERATIONS = 3, 15
SAFETY = 100.0  # the weight of a missed margin beside J


def settle(judge: Judge, situation: Situation, code: Tensor) -> Tensor:
    """A control's code with each such actuator on its settings, and the others adjusted to them."""
    actuators, surrogate = judge.model.actuators, judge.model.surrogate
    stepped, codec = actuators.increment > 0, surrogate.coding.control
    if not actuators.stepped:
        return code
    control = _dither(judge, codec.decode(code.nan_to_num(0.0, 0.0, 0.0), torch.float64))
    for _ in range(SWEEPS):
        for step in range(control.shape[1]):
            control = _best(judge, situation, control[:, None] + _moves(actuators.increment, control, step))
        if not stepped.all():

            def held(code: Tensor, settings: Tensor = control) -> Tensor:
                return settings.where(stepped, codec.decode(code, torch.float64))

            def predict(situation: Situation, code: Tensor) -> Forecast:
                return surrogate.predict_code(situation, codec.encode(held(code)))

            adjusted = held(descend(judge, situation, codec.encode(control), ITERATIONS, 10.0, predict))
            control = _best(judge, situation, torch.stack([control, adjusted], 1))
    return codec.encode(control)


def _dither(judge: Judge, control: Tensor) -> Tensor:
    """Round each step and carry the remainder to the next, so that the running total is kept."""
    steps, owed = [], torch.zeros_like(control[:, 0])
    for wanted in control.unbind(1):
        steps.append(judge.model.actuators.nearest(wanted + owed))
        owed = (wanted + owed - steps[-1]).where(judge.model.actuators.increment > 0, 0)
    return torch.stack(steps, 1)


def _moves(increment: Tensor, control: Tensor, step: int) -> Tensor:
    """No change; one setting up or down at this step; and the same, undone one or two steps later."""
    times = torch.eye(control.shape[1]).to(control)[step : step + 3]
    in_time = torch.cat([times[:1], times[:1] - times[1:]])
    moves = (in_time[:, None, :, None] * increment.diag()[increment > 0][:, None]).flatten(0, 1)
    return torch.cat([torch.zeros_like(moves[:1]), moves, -moves])


def _best(judge: Judge, situation: Situation, options: Tensor) -> Tensor:
    """Each case's best among its options (cases, options, steps, values), within the actuators' limits."""
    model, repeated = judge.model, situation.repeat(options.shape[1])
    control = model.actuators.project(options.flatten(0, 1), repeated.in_force)
    forecast = model.surrogate.predict(
        repeated, control.view(*control.shape[:2], *model.surrogate.layout.control)
    )
    missed = (-judge.slack(forecast) / model.margin.size).relu().sum(-1) + ~judge.accepts(forecast)
    score = model.margin.shortfall(model.criteria.cost(forecast)) + SAFETY * missed
    best = score.nan_to_num(torch.inf).view(options.shape[:2]).argmin(1)
    return control.view_as(options)[torch.arange(len(best), device=best.device), best]
