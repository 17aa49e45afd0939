"""The last word on a control: brought within its limits, predicted again, and accepted or refused."""

import numpy as np
import torch
from torch import Tensor

from pdeguard.control.data.cases import Cases
from pdeguard.control.data.runs import Runs
from pdeguard.control.models.plant import Estimate
from pdeguard.control.optimize.problem import PlanningProblem
from pdeguard.control.task.criteria import Side
from pdeguard.io.arrays import Arrays

OUT_OF_REACH = "the control now in force is more than one step's rate outside its range"
UNLIKE_LOGS = "outside the logs: the best plan found needs states or controls unlike any logged"


def unsupported(obstacles: list[str]) -> str:
    return f"the logs cannot support a plan: {obstacles[0].removesuffix('.')}"


def starts_unsafe(side: Side, excess: float) -> str:
    return f"starts unsafe: it passes {side.label} by {excess:.3g}"


def missed_margin(side: Side, slack: float, margin: float) -> str:
    return (
        f"no plan inside the margin: the best found misses {side.label} by {-slack:.3g}, "
        f"counting its margin of {margin:.3g}"
    )


def verdict(
    problem: PlanningProblem, cases: Cases, estimate: Estimate, control: Tensor, obstacles: list[str]
) -> Arrays:
    """The arrays of PLANS, but for the cases' own and `plan_id`. With `obstacles`, every case is refused."""
    prediction = problem.plant.predict(estimate, problem.actuators.project(control, estimate.in_force))
    runs, (slacks, margins) = prediction.runs, problem.slack(prediction)
    tightest = (slacks / problem.margin.size).nan_to_num(-torch.inf).argmin(1, keepdim=True)
    margin, slack = (values.gather(1, tightest)[:, 0].cpu() for values in (margins, slacks))

    reasons = _objections(problem, cases, estimate)
    if obstacles:
        reasons = [unsupported(obstacles)] * len(cases)
    for i in (~problem.accepts(prediction)).nonzero().flatten().tolist():
        if reasons[i]:
            continue
        reasons[i] = UNLIKE_LOGS
        if not slack[i] >= 0:
            side = problem.criteria.sides[int(tightest[i])]
            reasons[i] = missed_margin(side, float(slack[i]), float(margin[i]))
    accepted = np.array([not reason for reason in reasons])
    best_effort = runs.control.cpu().numpy()
    released = best_effort.copy()
    released[~accepted] = np.nan
    outputs = {"predicted_output": runs.output.cpu().numpy()} if runs.output.numel() else {}
    return {
        "control": released,
        "best_effort": best_effort,
        "accepted": accepted,
        "reason": np.array(reasons),
        "predicted_state": runs.state.cpu().numpy(),
        **outputs,
        "predicted_cost": problem.criteria.cost(runs).cpu().numpy(),
        "margin": margin.numpy(),
        "slack": slack.numpy(),
    }


def _objections(problem: PlanningProblem, cases: Cases, estimate: Estimate) -> list[str]:
    """Why each case must be refused whatever its plan, or an empty text."""
    found: list[list[str]] = [[] for _ in range(len(cases))]
    output = estimate.output.cpu().double().where(cases.output[:, -1:].isnan(), cases.output[:, -1:])
    first = Runs(
        cases.state[:, -1:], cases.control[:, :0], output, cases.disturbance[:, :0], phase=cases.phase
    )
    for side in (side for side in problem.criteria.sides if side.from_start):
        excess = side.excess(first, first=0).amax((1, 2))
        for i in (excess > 0).nonzero().flatten().tolist():
            found[i] = [starts_unsafe(side, float(excess[i]))]
    for i, reason in enumerate(
        problem.support.objections(
            cases.latest(problem.plant.memory), estimate.reconstruction_error, problem.criteria.task
        )
    ):
        found[i] = [reason, *found[i]] if reason else found[i]
    if estimate.in_force is not None and len(problem.actuators.rate):
        for i in problem.actuators.out_of_reach(estimate.in_force).nonzero().flatten().tolist():
            found[i].append(OUT_OF_REACH)
    return ["; ".join(reasons) for reasons in found]
