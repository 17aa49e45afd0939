"""The last word on a control: brought within its limits, predicted again, and accepted or refused."""

import numpy as np
import torch
from torch import Tensor

from pdeguard.control.data.cases import Cases
from pdeguard.control.data.runs import Runs
from pdeguard.control.models.surrogate import Situation
from pdeguard.control.optimize.judge import Judge
from pdeguard.io.arrays import Arrays


def verdict(judge: Judge, cases: Cases, situation: Situation, code: Tensor) -> Arrays:
    """The arrays of PLANS, but for the cases' own and `plan_id`."""
    model = judge.model
    prediction = judge.realise(situation, code.nan_to_num(0.0, 0.0, 0.0))
    runs, margins, slacks = prediction.runs, judge.margins(prediction), judge.slack(prediction)
    tightest = (slacks / model.margin.size).nan_to_num(-torch.inf).argmin(1, keepdim=True)
    margin, slack = (values.gather(1, tightest)[:, 0].cpu() for values in (margins, slacks))

    reasons = _objections(judge, cases, situation)
    for i in (~judge.accepts(prediction)).nonzero().flatten().tolist():
        if reasons[i]:
            continue
        reasons[i] = "outside the logs: the best plan found needs states or controls unlike any logged"
        if not slack[i] >= 0:
            side = model.criteria.sides[int(tightest[i])]
            reasons[i] = (
                f"no plan inside the margin: the best found misses {side.label} by {-slack[i]:.3g}, "
                f"counting its margin of {margin[i]:.3g}"
            )
    accepted = np.array([not reason for reason in reasons])
    best_effort = runs.control.cpu().numpy()
    control = best_effort.copy()
    control[~accepted] = np.nan
    outputs = {"predicted_output": runs.output.cpu().numpy()} if runs.output.numel() else {}
    return {
        "control": control,
        "best_effort": best_effort,
        "accepted": accepted,
        "reason": np.array(reasons),
        "predicted_state": runs.state.cpu().numpy(),
        **outputs,
        "predicted_cost": model.criteria.cost(runs).cpu().numpy(),
        "margin": margin.numpy(),
        "slack": slack.numpy(),
    }


def _objections(judge: Judge, cases: Cases, situation: Situation) -> list[str]:
    """Why each case must be refused whatever its plan, or an empty text."""
    model = judge.model
    found: list[list[str]] = [[] for _ in range(len(cases))]
    output = situation.output.cpu().double().where(cases.output[:, -1:].isnan(), cases.output[:, -1:])
    first = Runs(cases.state[:, -1:], cases.control[:, :0], output, cases.disturbance[:, :0])
    for side in (side for side in model.criteria.sides if side.from_start):
        excess = side.excess(first, first=0).amax((1, 2))
        for i in (excess > 0).nonzero().flatten().tolist():
            found[i] = [f"starts unsafe: it passes {side.label} by {excess[i]:.3g}"]
    for i, reason in enumerate(model.support.objections(cases, situation, model.task)):
        found[i] = [reason, *found[i]] if reason else found[i]
    if situation.in_force is not None:
        for i in model.actuators.out_of_reach(situation.in_force).nonzero().flatten().tolist():
            found[i].append("the control now in force is more than one step's rate outside its range")
    return ["; ".join(reasons) for reasons in found]
