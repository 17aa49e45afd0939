"""Plans for actuators with only a few settings. Descent cannot move those, so neighbours are tried."""

from collections.abc import Callable

import torch
from torch import Tensor

from pdeguard.control.models.forecast import Forecast
from pdeguard.control.models.plant import Estimate
from pdeguard.control.optimize.descent import descend
from pdeguard.control.optimize.problem import PlanningProblem

SWEEPS = 3  # over all steps, since a switch at one step changes what is best at those before it
ITERATIONS = 15  # of descent on the other actuators after each, which start near their best
SAFETY = 100.0  # the weight of a missed margin beside J


def settle(
    problem: PlanningProblem, estimate: Estimate, code: Tensor, proceed: Callable[[], bool] = lambda: True
) -> Tensor:
    """A control's code with each such actuator on its settings, and the others adjusted to them.

    `proceed` allows each try.
    """
    actuators, plant = problem.actuators, problem.plant
    stepped, codec = actuators.increment > 0, plant.coding.control
    if not actuators.stepped:
        return code
    control = _dither(problem, codec.decode(code.nan_to_num(0.0, 0.0, 0.0), torch.float64))
    for _ in range(SWEEPS):
        for step in range(control.shape[1]):
            if not proceed():
                return codec.encode(control)
            control = _best(problem, estimate, control[:, None] + _moves(actuators.increment, control, step))
        if not stepped.all():

            def held(code: Tensor, settings: Tensor = control) -> Tensor:
                return settings.where(stepped, codec.decode(code, torch.float64))

            def predict(estimate: Estimate, code: Tensor) -> Forecast:
                return plant.predict_code(estimate, codec.encode(held(code)))

            start = codec.encode(control)
            # The limits are stiffer than at first, since rounding may have broken them.
            adjusted = held(descend(problem, estimate, start, ITERATIONS, 10.0, predict, proceed=proceed))
            control = _best(problem, estimate, torch.stack([control, adjusted], 1))
    return codec.encode(control)


def _dither(problem: PlanningProblem, control: Tensor) -> Tensor:
    """Round each step and carry the remainder to the next, so that the running total is kept."""
    steps, owed = [], torch.zeros_like(control[:, 0])
    for wanted in control.unbind(1):
        steps.append(problem.actuators.nearest(wanted + owed))
        owed = (wanted + owed - steps[-1]).where(problem.actuators.increment > 0, 0)
    return torch.stack(steps, 1)


def _moves(increment: Tensor, control: Tensor, step: int) -> Tensor:
    """No change; one setting up or down at this step; and the same, undone one or two steps later."""
    times = torch.eye(control.shape[1]).to(control)[step : step + 3]
    in_time = torch.cat([times[:1], times[:1] - times[1:]])
    moves = (in_time[:, None, :, None] * increment.diag()[increment > 0][:, None]).flatten(0, 1)
    return torch.cat([torch.zeros_like(moves[:1]), moves, -moves])


def _best(problem: PlanningProblem, estimate: Estimate, options: Tensor) -> Tensor:
    """Each case's best among its options (cases, options, steps, values), within the actuators' limits."""
    repeated = estimate.repeat(options.shape[1])
    control = problem.actuators.project(options.flatten(0, 1), repeated.in_force)
    forecast = problem.plant.predict(
        repeated, control.view(*control.shape[:2], *problem.plant.layout.control)
    )
    missed = (-problem.slack(forecast)[0] / problem.margin.size).relu().sum(-1) + ~problem.accepts(forecast)
    score = problem.cost(forecast) + SAFETY * missed
    best = score.nan_to_num(torch.inf).view(options.shape[:2]).argmin(1)
    return control.view_as(options)[torch.arange(len(best), device=best.device), best]
