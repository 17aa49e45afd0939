"""The planning problem by L-BFGS through the model, for any plant and task. From a proposal w₀ it minimises

    J + penalty + variance + λ ‖w − w₀‖²,

where the variance counts as it does in the mean of the members' J, and the norm is the logs' own.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from pdeguard.control.data.runs import padded
from pdeguard.control.models.forecast import Forecast
from pdeguard.control.models.plant import Estimate
from pdeguard.control.optimize.curvature import Curvature
from pdeguard.control.optimize.lbfgs import Point, lowered, minimise
from pdeguard.control.optimize.problem import PlanningProblem
from pdeguard.control.proposals.diffusion import tokens

ROUNDS, HARDENING = 4, 10.0  # a case still outside its margin is tried again with stiffer penalties
TRUST_REGION = 3.0  # λ, in errors of the predicted J: a move by the logs' own spread must gain more than that
BETWEEN = 6  # iterations from one Gauss-Newton Hessian, which itself costs one or two
HALF_NOISED = 0.55  # the diffusion time at which a run's outline is kept, and its detail drawn again

Predict = Callable[[Estimate, Tensor], Forecast]


def refine(problem: PlanningProblem, estimate: Estimate, code: Tensor, iterations: int) -> Tensor:
    """A better control code (cases, steps, m) for each case."""
    pending, curvature = torch.arange(len(code), device=code.device), Curvature(problem)
    code = code.clone()
    if problem.diffusion and tokens(problem.criteria) > 1:
        # A long run has many ways to fit the model's errors, so further descent does little for the true J.
        rows = padded(pending)
        code = _descend_among_runs(problem, estimate[rows], code[rows], iterations // 8)[: len(code)]
        iterations = -(-iterations // 5)
    for attempt in range(ROUNDS):
        rows, count = padded(pending), len(pending)
        part = estimate[rows]
        if curvature.pays:
            better = _descend_curved(curvature, part, code[rows], count, iterations, HARDENING**attempt)
        else:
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
    predict: Predict | None = None,
    cost: Callable[[Forecast], Tensor] | None = None,
    proceed: Callable[[], bool] = lambda: True,
) -> Tensor:
    """`predict` and `cost` replace the problem's, and `proceed` allows each iteration."""
    search = _Merit.of(problem, estimate, start, hardening, predict, cost)
    return search.moved(minimise(search.total, search.origin, iterations, search.longest, proceed))


def _descend_curved(
    curvature: Curvature, estimate: Estimate, start: Tensor, count: int, iterations: int, hardening: float
) -> Tensor:
    """A few iterations from each Gauss-Newton Hessian. A case stops once they gain under J's own error.

    Cases past the first `count` are padding.
    """
    problem = curvature.problem
    whole = _Merit.of(problem, estimate, start, hardening)
    best, pending = Point.at(whole.total, whole.origin), torch.arange(count, device=start.device)
    for done in range(0, iterations, BETWEEN):
        cases, count = padded(pending), len(pending)
        search, before = whole[cases], best[cases]
        slopes = curvature.rows(search.estimate, search.moved(before.x), search.weight, hardening, count)
        rows = search.pulled_back(slopes)[padded(torch.arange(count))]
        after = lowered(search.total, before, min(BETWEEN, iterations - done), search.longest, rows=rows)
        for name, values in after.tensors().items():
            getattr(best, name)[pending] = values[:count]
        pending = pending[(before.value - after.value > problem.scale.resolution)[:count]]
        if not len(pending):
            break
    return whole.moved(best.x)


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

    search = replace(_Merit.of(problem, estimate, start, 1.0), code=code, width=noised.shape[2])
    return search.moved(minimise(search.total, search.origin, iterations, search.longest))


@dataclass(frozen=True)
class _Merit:
    """The total above, over x (cases, width · steps), in which the logged controls vary about equally."""

    problem: PlanningProblem
    estimate: Estimate
    start: Tensor
    hardening: float
    predict: Predict
    cost: Callable[[Forecast], Tensor]
    weight: Tensor  # of each case's J
    spread: Tensor  # of each component of a change (cases, steps, width)
    in_time: Tensor
    width: int
    code: Callable[[Tensor], Tensor] | None = None  # of a change, where that is not simply added

    @classmethod
    def of(
        cls,
        problem: PlanningProblem,
        estimate: Estimate,
        start: Tensor,
        hardening: float,
        predict: Predict | None = None,
        cost: Callable[[Forecast], Tensor] | None = None,
    ) -> "_Merit":
        predict, cost = predict or problem.plant.predict_code, cost or problem.cost
        # A far target must not outweigh the limits.
        weight = 1 / cost(predict(estimate, start)).abs().nan_to_num(1.0).clamp_min(1)
        spread, in_time = problem.plant.coding.control.spread, problem.prior.in_time[:, -start.shape[1] :]
        spread = (spread * spread.max()).sqrt()
        return cls(
            problem, estimate, start, hardening, predict, cost, weight, spread, in_time.double(), len(spread)
        )

    def __getitem__(self, cases: Tensor) -> "_Merit":
        return replace(
            self, estimate=self.estimate[cases], start=self.start[cases], weight=self.weight[cases]
        )

    @property
    def origin(self) -> Tensor:
        return self.start.new_zeros(len(self.start), len(self.in_time) * self.width)

    @property
    def longest(self) -> float:
        # A third of a logged spread in each component: the model's slopes change little over that.
        return 0.3 * (len(self.in_time) * self.width) ** 0.5

    def moved(self, x: Tensor) -> Tensor:
        change = (x.view(len(x), self.width, -1).double() @ self.in_time).float().mT
        return self.code(change) if self.code else self.start + change * self.spread

    def pulled_back(self, slopes: Tensor) -> Tensor:
        """Slopes in the control's code (..., steps, m), as slopes in x."""
        return ((slopes * self.spread).mT @ self.in_time.T.float()).flatten(-2)

    def total(self, x: Tensor) -> Tensor:
        problem, control = self.problem, self.moved(x)
        forecast = self.predict(self.estimate, control)
        distance = TRUST_REGION * problem.scale.resolution * problem.prior.distance(control - self.start)
        penalty = problem.penalty(self.estimate, forecast, self.hardening)
        return self.weight * self.cost(forecast) + penalty + forecast.spread.sum(2).mean(1) + distance
