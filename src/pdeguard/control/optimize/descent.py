"""The planning problem by L-BFGS through the model, for any plant and task. From a proposal w₀ it minimises

    J + penalty + variance + λ ‖w − w₀‖²,

where the variance counts as it does in the mean of the members' J, and the norm is the logs' own.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from pdeguard.control.data.runs import padded
from pdeguard.control.models.forecast import Forecast
from pdeguard.control.models.plant import Estimate
from pdeguard.control.optimize.curvature import Curvature
from pdeguard.control.optimize.lbfgs import Point, Search, minimise
from pdeguard.control.optimize.problem import PlanningProblem
from pdeguard.control.proposals.diffusion import tokens

# A case still outside its margin is tried again with stiffer penalties, and with its amplification in view.
ROUNDS, HARDENING = 4, 10.0
TRUST_REGION = 3.0  # λ, in errors of the predicted J: a move by the logs' own spread must gain more than that
STRETCH = 6  # iterations from one Gauss-Newton Hessian, which itself costs one or two
SLIGHT = 0.1  # of the error of a predicted J, most of which nearby plans share
HALF_NOISED = 0.55  # the diffusion time at which a run's outline is kept, and its detail drawn again

Predict = Callable[[Estimate, Tensor], Forecast]


def refine(problem: PlanningProblem, estimate: Estimate, code: Tensor, iterations: int) -> Tensor:
    """A better control code (cases, steps, m) for each case."""
    pending, curvature = torch.arange(len(code), device=code.device), Curvature(problem)
    code = code.clone()
    if problem.diffusion and tokens(problem.criteria) > 1:
        # A long run has many ways to fit the model's errors, so further descent does little for the true J.
        code = _descend_among_runs(problem, estimate[padded(pending)], code, iterations // 8)
        iterations = -(-iterations // 5)
    for attempt in range(ROUNDS):
        part, predict = estimate[padded(pending)], partial(problem.plant.predict_code, amplified=attempt > 0)
        merit = _Merit.of(problem, part, code[pending], HARDENING**attempt, predict)
        code[pending] = _converged(merit, iterations, curvature if curvature.pays else None)
        pending = pending[~problem.accepts(problem.realise(estimate[pending], code[pending]))]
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


def _converged(whole: "_Merit", iterations: int, curvature: Curvature | None) -> Tensor:
    """Descent in stretches, each from its own Gauss-Newton Hessian if there is a `curvature`.

    A case stops once what is left to gain is slight beside J's own error. With the Hessian, that is far less
    than the last stretch gained. Without it, gains may keep their pace to the last iteration.
    """
    search = Search(Point.at(whole.total, whole.origin), 0 if curvature else iterations, whole.longest)
    x, merit, error = whole.origin, whole, whole.problem.scale.resolution
    pending = torch.arange(len(x), device=x.device)
    for left in range(iterations, 0, -STRETCH):
        before, length = search.point, min(STRETCH, left)
        if curvature:
            search = Search(before, length, whole.longest, merit.rows(curvature, before.x))
        after = search.lowered(merit.total, length)
        gain = before.value - after.value
        going = gain > error
        if not curvature:  # a stretch that gains nothing is still backtracking
            going = (gain * (left - length) / length > SLIGHT * error / whole.hardening) | (gain == 0)
        x[pending], pending = after.x, pending[going]
        if not len(pending):
            break
        if not going.all():
            search.keep(going)
            merit = whole[pending]
    return whole.moved(x)


def _descend_among_runs(
    problem: PlanningProblem, estimate: Estimate, start: Tensor, iterations: int
) -> Tensor:
    """Minimises over δ at the run D(x_t + δ, t), where D is the denoiser and x_t the proposal, half noised.

    Long logs made under feedback lie on a thin, curved set, off which the members are wrong together.
    The denoiser keeps large moves on that set.
    """
    diffusion, t = problem.diffusion, start.new_full((1, 1, 1), HALF_NOISED)
    assert diffusion is not None
    context = diffusion.context_of(estimate, problem.criteria)[: len(start)]
    z = problem.plant.simulate(estimate, _filled(start, estimate)).mean[: len(start)]
    noised = t * diffusion.encode(start, z, context)

    def code(change: Tensor) -> Tensor:
        clean = diffusion.denoiser(noised + change, t, context)
        return diffusion.control(clean, context, (start.shape[1], start.shape[2]))

    search = replace(_Merit.of(problem, estimate, start, 1.0), code=code, width=noised.shape[2])
    return search.moved(minimise(search.total, search.origin, iterations, search.longest))


def _filled(cases: Tensor, estimate: Estimate) -> Tensor:
    """With the last case repeated, as in a padded `estimate`."""
    if len(cases) == len(estimate):
        return cases
    return torch.cat([cases, cases[-1:].detach().expand(len(estimate) - len(cases), *cases.shape[1:])])


@dataclass(frozen=True)
class _Merit:
    """The total above, over x (cases, width · steps), in which the logged controls vary about equally.

    The `estimate` may be padded. Its padding is only evaluated, and never descends: rounding would part it
    from the case that it repeats, and then each copy would be rolled out.
    """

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
        weight = 1 / cost(predict(estimate, _filled(start, estimate))).abs().nan_to_num(1.0).clamp_min(1)
        spread, in_time = problem.plant.coding.control.spread, problem.prior.in_time[:, -start.shape[1] :]
        spread = (spread * spread.max()).sqrt()
        return cls(
            problem, estimate, start, hardening, predict, cost, weight, spread, in_time.double(), len(spread)
        )

    def __getitem__(self, cases: Tensor) -> "_Merit":
        rows = padded(cases)
        return replace(self, estimate=self.estimate[rows], start=self.start[cases], weight=self.weight[rows])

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

    def rows(self, curvature: Curvature, x: Tensor) -> Tensor:
        """R of the Gauss-Newton Hessian in x."""
        code = _filled(self.moved(x), self.estimate)
        slopes = curvature.rows(self.estimate, code, self.weight, self.hardening, len(x))
        return ((slopes * self.spread).mT @ self.in_time.T.float()).flatten(-2)

    def total(self, x: Tensor) -> Tensor:
        problem, control = self.problem, _filled(self.moved(x), self.estimate)
        forecast = self.predict(self.estimate, control)
        change = control - _filled(self.start, self.estimate)
        distance = TRUST_REGION * problem.scale.resolution * problem.prior.distance(change)
        penalty = problem.penalty(self.estimate, forecast, self.hardening)
        total = self.weight * self.cost(forecast) + penalty + forecast.spread.sum(2).mean(1) + distance
        return total[: len(x)]
