"""The planning problem by L-BFGS through the model, for any plant and task. From a proposal w₀ it minimises

    J + penalty + variance + λ ‖w − w₀‖²,

where the variance counts as it does in the mean of the members' J, and the norm is the logs' own.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from pdeguard.control.data.runs import padded
from pdeguard.control.models.forecast import Forecast
from pdeguard.control.models.plant import Estimate
from pdeguard.control.optimize.lbfgs import minimise
from pdeguard.control.optimize.problem import PlanningProblem
from pdeguard.control.proposals.diffusion import tokens

ROUNDS, HARDENING = 4, 10.0  # a case still outside its margin is tried again with stiffer penalties
TRUST_REGION = 3.0  # λ, in errors of the predicted J: a move by the logs' own spread must gain more than that
HALF_NOISED = 0.55  # the diffusion time at which a run's outline is kept, and its detail drawn again

Predictor = Callable[[Estimate, Tensor], Forecast]


def refine(problem: PlanningProblem, estimate: Estimate, code: Tensor, iterations: int) -> Tensor:
    """A better control code (cases, steps, m) for each case."""
    code = code.clone()
    if problem.diffusion and tokens(problem.criteria) > 1:
        # A long run has many ways to fit the model's errors, so further descent would raise the true J.
        code, iterations = _descend_among_runs(problem, estimate, code, iterations // 8), -(-iterations // 5)
    pending = torch.arange(len(code), device=code.device)
    for attempt in range(ROUNDS):
        rows, count = padded(pending), len(pending)
        part = estimate[rows]
        better = descend(problem, part, code[rows], iterations, HARDENING**attempt)
        code[pending] = better[:count]
        pending = pending[~problem.accepts(problem.realise(part, better))[:count]]
        if not len(pending):
            break
    return code


def descend(
    problem: PlanningProblem,
    estimate: Estimate,
    start: Tensor,
    iterations: int,
    hardening: float,
    predict: Predictor | None = None,
    cost: Callable[[Forecast], Tensor] | None = None,
    proceed: Callable[[], bool] = lambda: True,
) -> Tensor:
    """Search in coordinates where the logged controls vary about equally.

    `predict` and `cost` replace the problem's, and `proceed` allows each iteration.
    """
    spread = problem.plant.coding.control.spread
    spread = (spread * spread.max()).sqrt()
    return _search(
        problem,
        estimate,
        start,
        lambda change: start + change * spread,
        len(spread),
        iterations,
        hardening,
        predict,
        cost,
        proceed,
    )


def _descend_among_runs(
    problem: PlanningProblem, estimate: Estimate, start: Tensor, iterations: int
) -> Tensor:
    """Minimises over δ at the run D(x_t + δ, t), where D is the denoiser and x_t the proposal, half noised.

    Long logs made under feedback lie on a thin, curved set, off which the members are wrong together.
    The denoiser keeps large moves on that set.
    """
    diffusion, t = problem.diffusion, start.new_full((1, 1, 1), HALF_NOISED)
    assert diffusion is not None
    context = diffusion.context_of(estimate, problem.criteria)
    noised = t * diffusion.encode(start, problem.plant.simulate(estimate, start).mean, context)

    def code(change: Tensor) -> Tensor:
        clean = diffusion.denoiser(noised + change, t, context)
        return diffusion.control(clean, context, (start.shape[1], start.shape[2]))

    return _search(problem, estimate, start, code, noised.shape[2], iterations, 1.0)


def _search(
    problem: PlanningProblem,
    estimate: Estimate,
    start: Tensor,
    code: Callable[[Tensor], Tensor],
    width: int,
    iterations: int,
    hardening: float,
    predict: Predictor | None = None,
    cost: Callable[[Forecast], Tensor] | None = None,
    proceed: Callable[[], bool] = lambda: True,
) -> Tensor:
    """Minimise over `code(change)`. A change is (cases, steps, width)."""
    forecast_of, cost_of = predict or problem.plant.predict_code, cost or problem.cost
    in_time = problem.prior.in_time[:, -start.shape[1] :].double()

    def moved(x: Tensor) -> Tensor:
        return code((x.view(len(x), width, -1).double() @ in_time).float().mT)

    # A far target must not outweigh the limits.
    weight = 1 / cost_of(forecast_of(estimate, start)).abs().nan_to_num(1.0).clamp_min(1)

    def total(x: Tensor) -> Tensor:
        control = moved(x)
        forecast = forecast_of(estimate, control)
        distance = TRUST_REGION * problem.scale.resolution * problem.prior.distance(control - start)
        variance = forecast.spread.sum(2).mean(1)
        return (
            weight * cost_of(forecast) + problem.penalty(estimate, forecast, hardening) + variance + distance
        )

    size = len(in_time) * width
    return moved(minimise(total, start.new_zeros(len(start), size), iterations, 0.3 * size**0.5, proceed))
