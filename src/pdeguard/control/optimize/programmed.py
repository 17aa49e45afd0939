"""Open-loop plans by quadratic programming. The margin depends on the plan, so the two are found in turn.

A plan that chatters to undo the model's lags leans on its least certain coefficients, and widens its own
margin. The program cannot see that, so such a plan is tried again at higher prices on its moves.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from pdeguard.control.data.runs import flat
from pdeguard.control.models.forecast import Forecast
from pdeguard.control.models.plant import Estimate
from pdeguard.control.optimize.problem import PlanningProblem
from pdeguard.control.optimize.quadratic import Instance, Program
from pdeguard.control.optimize.sqp import restored, solve
from pdeguard.control.safety.hindcast import risks

ROUNDS = 10  # of plan and margin in turn; most cases agree within three
RELAXATION, OVERSHOOT = 0.6, 1.025  # a wider margin gives a plan that needs less, so whole steps would swing
GROWTH = 2.0  # the most that a margin rises in one round, since a small retreat often calms the model
PRICES = 100, 1000, 10_000  # of moves, beside a closed loop's, whose chatter feedback corrects
WIDENED = 1.1  # times the usual margin, from which a calmer plan is worth a try


def instances(program: Program, estimate: Estimate, margins: np.ndarray, calm: float = 1.0) -> list[Instance]:
    """Each case on its own, with `margins` (cases, frames, limited values)."""

    def rows(values: Tensor | None) -> list:
        return [None] * len(estimate) if values is None else list(values.double().cpu().numpy())

    target = None if estimate.target is None else program.problem.criteria.read(estimate.target)
    in_force = None if estimate.in_force is None else estimate.in_force.reshape(len(estimate), -1)
    parts = zip(
        estimate.x[:, None],
        rows(estimate.given),
        margins,
        rows(target),
        rows(in_force),
        rows(estimate.phase),
        strict=True,
    )
    drift = np.zeros(len(program.matrix))
    return [
        Instance(x, given, drift, margin, wanted, current, int(phase or 0), calm=calm)
        for x, given, margin, wanted, current, phase in parts
    ]


def _margins(program: Program, estimate: Estimate, forecast: Forecast, usual: bool = False) -> np.ndarray:
    """The margins that plans with these forecasts, or `usual` ones, need at the limits."""
    problem, widths = program.problem, []
    for side, scale in zip(problem.criteria.sides, problem.margin.scales, strict=True):
        bound = side.sign * side.values(forecast).double() - side.excess(forecast)
        inflation = 1.0 if usual else scale.inflation(*risks(side, forecast))
        widths.append(scale.at_limit(bound, inflation, problem.margin_scale * problem.margin.quantile))
    return program.margins(widths, estimate.given.shape[1])


def programmed(
    program: Program, estimate: Estimate, code: Tensor, randoms: list[np.random.Generator], iterations: int
) -> tuple[Tensor, Tensor]:
    """Each case's best control (cases, steps, actuators) from the `code` to start at, and whether to try on.

    That is where the usual margin left room for a plan, but the plan's own did not, or was set by its
    amplification. A program answers that by retreating at the late steps, where only another path would help.
    """
    best, least, hopeful, amplified = _agreed(program, PRICES[0], estimate, code, randoms, iterations)
    rows = np.flatnonzero(hopeful)
    for price in PRICES[1:]:
        if not len(rows) or not len(rows := rows[_widened(program, estimate[rows], best[rows])]):
            break
        start = program.problem.plant.coding.control.encode(best[rows])
        calmer, cost, *_ = _agreed(program, price, estimate[rows], start, [None] * len(rows), iterations)
        best[rows] = calmer.where((cost < least[rows])[:, None, None], best[rows])
        least[rows] = cost.minimum(least[rows])
    return best, torch.from_numpy((least.isinf().cpu().numpy() | amplified) & hopeful)


def _predicted(program: Program, estimate: Estimate, control: Tensor) -> Forecast:
    plant = program.problem.plant
    return plant.predict(estimate, control.view(*control.shape[:2], *plant.layout.control))


def _leaning(program: Program, forecast: Forecast, margins: np.ndarray) -> np.ndarray:
    """(cases, frames, limited values): where plans press against these margins."""
    # Within 5%, since a plan aims a little inside its margin.
    return program.margins(program.problem.constraints(forecast)[0], margins.shape[1]) + 1.05 * margins > 0


def _widened(program: Program, estimate: Estimate, control: Tensor) -> np.ndarray:
    """Which plans lean on a margin that their own variance has widened."""
    forecast = _predicted(program, estimate, control)
    own, usual = (_margins(program, estimate, forecast, usual) for usual in (False, True))
    return (_leaning(program, forecast, own) & (own > WIDENED * usual)).any((1, 2))


def _amplifies(problem: PlanningProblem, forecast: Forecast) -> np.ndarray:
    """Which plans' amplification widens a margin by more than one round may."""
    ratios = (
        (forecast.amplification(side.watched, side.final) / scale.amplification).amax((1, 2))
        for side, scale in zip(problem.criteria.sides, problem.margin.scales, strict=True)
    )
    return torch.stack(list(ratios)).amax(0).cpu().numpy() > GROWTH**2


def _agreed(
    program: Program,
    price: float,
    estimate: Estimate,
    code: Tensor,
    randoms: Sequence[np.random.Generator | None],
    iterations: int,
) -> tuple[Tensor, Tensor, np.ndarray, np.ndarray]:
    """The best controls, their J or ∞ if none is accepted, whether the usual margin left room, and whether a
    plan that amplifies errors was turned down.
    """
    problem = program.problem
    forecast = problem.realise(estimate, code)
    control = flat(forecast.runs.control).clone()
    best, least = (
        control.clone(),
        torch.full((len(code),), torch.inf, dtype=torch.float64, device=code.device),
    )
    margins, pending = _margins(program, estimate, forecast, usual=True), np.arange(len(code))
    hopeful, amplified = np.ones(len(code), bool), np.zeros(len(code), bool)
    for round_ in range(ROUNDS):
        part = estimate[pending]
        for i, case in zip(pending.tolist(), instances(program, part, margins[pending], price), strict=True):
            plan = control[i].cpu().numpy()
            # A nonlinear model's first plan starts far off, so it gets several searches.
            for _ in range(1 if round_ or program.dynamics.affine else 3):
                solution = solve(program, case, plan, iterations, random=None if round_ else randoms[i])
                plan = solution.control
            if solution.slack.min() < 0 and not program.dynamics.affine:
                solution = restored(program, case, solution, iterations)
            # A plan that misses even the usual margin by a tenth is not helped by a wider one.
            hopeful[i] &= bool(round_) or (solution.slack > -0.1 * margins[i]).all()
            control[i] = torch.from_numpy(solution.control)
        within = problem.actuators.project(control[pending], part.in_force, settings=False)
        forecast = _predicted(program, part, within)
        cost = problem.cost(forecast).double().where(problem.accepts(forecast), torch.inf)
        amplified[pending] |= cost.isinf().cpu().numpy() & _amplifies(problem, forecast)
        better = (cost < least[pending]) | least[pending].isinf()
        best[pending], least[pending] = (
            within.where(better[:, None, None], best[pending]),
            cost.minimum(least[pending]),
        )
        before, needed = margins[pending], _margins(program, part, forecast)
        # An accepted plan is done unless a margin that it leans on was much wider than it needed.
        wasted = (_leaning(program, forecast, before) & (before > 1.08 * needed)).any((1, 2))
        after = np.minimum(before + RELAXATION * (OVERSHOOT * needed - before), GROWTH * before)
        margins[pending] = np.where(
            least[pending, None, None].isinf().cpu(), np.maximum(after, before), after
        )
        pending = pending[(cost.isinf().cpu().numpy() | wasted) & hopeful[pending]]
        if not len(pending):
            break
    return best, least, hopeful, amplified
