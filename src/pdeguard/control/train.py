"""From logs and a task to a model: identify the plant, calibrate the margin, and learn proposals if they are
needed.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from pdeguard.conformal.quantile import runs_needed
from pdeguard.control import safediffcon
from pdeguard.control.data.cases import Cases
from pdeguard.control.data.logs import Logs
from pdeguard.control.data.marks import distinctive, marks_of
from pdeguard.control.data.runs import Batch, Runs, flat
from pdeguard.control.data.series import interpolated
from pdeguard.control.model import Findings, Model, calibration, held_out_pieces
from pdeguard.control.models.balance import Balance
from pdeguard.control.models.codec import Codec
from pdeguard.control.models.coding import Coding, fits_program
from pdeguard.control.models.plant import PlantModel
from pdeguard.control.models.select import PLENTIFUL, identify, needs_substeps
from pdeguard.control.proposals.diffusion import Examples, given_of, target_of, tokens
from pdeguard.control.proposals.prior import ControlPrior
from pdeguard.control.safety.bias import with_errors
from pdeguard.control.safety.diagnostics import obstacles_of
from pdeguard.control.safety.hindcast import HeldOut
from pdeguard.control.safety.support import Support
from pdeguard.control.settings import Method
from pdeguard.control.task.actuators import Actuators
from pdeguard.control.task.criteria import Criteria
from pdeguard.control.task.sections import Function, Task
from pdeguard.errors import InputError
from pdeguard.progress import announce
from pdeguard.training.budget import Budget, now
from pdeguard.training.loop import seeded

SAMPLE_VALUES = 2**26  # compression is fitted to about this many values
KEPT_VALUES = 2**24  # and this many of the held-out windows stay with the model
STEPWISE_SHARE = 0.45  # of the budget, at least, for a diffusion model with a token for each step


@dataclass(frozen=True)
class _Logged(Batch):
    """What proposals are learned from."""

    x: Tensor
    given: Tensor
    target: Tensor
    control: Tensor
    z: Tensor
    scores: Tensor
    cost: Tensor


def train(
    arrays: Mapping[str, Any],
    task: Task,
    budget: Budget,
    method: Method,
    *,
    module: Function | None,
    seed: int,
    device: torch.device,
) -> Model:
    """Learn from RUNS. `module` is the user's own model of one step, if there is one."""
    started = now()
    with seeded(seed):
        substeps = 1 if module or not method.settings.refinement else int(arrays.get("substeps", 1))
        logs, criteria, ranges, sample, coding = _prepared(arrays, task, substeps, device)
        if substeps > 1 and not needs_substeps(logs, coding, criteria):
            logs, criteria, ranges, sample, coding = _prepared(arrays, task, 1, device)
        plentiful = logs.shares.sum() >= PLENTIFUL and logs.substeps == 1
        if not (plentiful or method.settings.refinement):
            raise InputError(
                f"A diffusion model needs {PLENTIFUL} independent runs, and these logs are worth "
                f"{logs.shares.sum():.0f}. Use the default method."
            )
        share = max(method.diffusion_share, STEPWISE_SHARE * (plentiful and tokens(criteria) > 1))

        # What follows training takes about as long as what came before it.
        budget = budget.less(seconds=1.0 + (now() - started))
        found = identify(logs, coding, criteria, budget, 1 - share, module)
        kept = max(logs.holding(KEPT_VALUES), 3 * runs_needed(task.margin.coverage) // 2)
        held_out = HeldOut.join(list(held_out_pieces(logs, found.unseen, found.fold, task, kept)))
        plant = with_errors(found.plant, held_out)
        margin, scale, totals = calibration(
            held_out_pieces(logs, found.unseen, found.fold, task), plant, criteria
        )
        support = Support.fit(ranges, totals).to(device)
        obstacles = obstacles_of(held_out, plant, criteria, support) + found.obstacles
        interval = arrays.get("interval", task.table and task.table.interval)
        findings = Findings(found.feedback, obstacles, None if interval is None else float(interval))

        # A quadratic program needs no proposal.
        programmed = method.settings.refinement and plant.dynamics.compiled and fits_program(criteria, coding)
        proposing = plentiful and not programmed
        targets = target_of(
            criteria.with_own_target(sample.between(logs.history)).target, sample.state, criteria
        )
        target = Codec.fit(targets.flatten(0, 1), unexplained=1e-5, most=64).to(device)
        logged = _logged(
            logs[logs.spaced(int(4 * logs.shares.sum()) if proposing else 500)], plant, target, criteria
        )
        weights = safediffcon.post_training_weights(
            logged.scores, None if task.objective.follows else logged.cost, margin, scale
        )
        prior = ControlPrior.fit(logged.control, weights, proposing and not task.objective.follows)
        diffusion = None
        if proposing:
            examples = Examples(logged.x, logged.given, logged.target, logged.control, logged.z)
            diffusion = safediffcon.learn(
                examples,
                target,
                weights if method.settings.post_training else None,
                budget if budget.steps is None else budget.share(share),
            )
    marked = logs[logs.spaced(min(int(2 * logs.shares.sum()) + 1, 1000, logs.holding(KEPT_VALUES)))].read()
    marks = distinctive(marks_of(marked, support.state, support.control))
    return Model(
        criteria,
        plant,
        found.reference,
        found.loop_stack,
        diffusion,
        prior,
        support,
        margin,
        scale,
        held_out,
        marks,
        findings,
    )


def _prepared(
    arrays: Mapping[str, Any], task: Task, substeps: int, device: torch.device
) -> tuple[Logs, Criteria, dict[str, Tensor], Runs, Coding]:
    """The logs as windows, the task bound to them, their ranges, a sample, and its compression.

    The task's faults are found here, before the long work.
    """
    logs = Logs.of(arrays, task.plant.history or None, task.horizon, substeps)
    logs.check_size()
    criteria, ranges = Criteria(task, logs.layout), logs.ranges()
    fine = logs[logs.spaced(min(max(logs.holding(SAMPLE_VALUES), 200), int(4 * logs.shares.sum())))].read()
    sample = fine.coarsened(substeps).map(interpolated)
    Actuators.of(task, criteria.layout, ranges["control"], fine.control[:200])
    if task.budget:
        Balance.of(task.budget, criteria.layout).check(sample[:200])
    coding = Coding.fit(fine, ranges, criteria.layout, criteria.needs_output)
    return logs, criteria, ranges, sample, coding.to(device)


@torch.no_grad()
def _logged(logs: Logs, plant: PlantModel, target: Codec, criteria: Criteria) -> _Logged:
    pieces, coding, layout = [], plant.coding, plant.layout
    for chunk in logs.chunks():
        estimate = plant.estimate(Cases.from_logs(chunk, criteria))
        runs = criteria.with_own_target(
            chunk.to(plant.device).coarsened(layout.substeps).map(interpolated).between(layout.history)
        )
        x, given = estimate.x.float(), given_of(estimate.given, criteria)
        z = torch.cat([coding.state.encode(flat(runs.state)), coding.output.encode(flat(runs.output))], -1)[
            :, 1:
        ]
        codes = (
            target.encode(target_of(runs.target, x, criteria)),
            coding.control.encode(flat(runs.control)),
            z,
        )
        pieces.append(_Logged(x, given, *codes, criteria.scores(runs), criteria.cost(runs)))
        announce("Reading the runs", sum(map(len, pieces)) / len(logs))
    return _Logged.join(pieces)
