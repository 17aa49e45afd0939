"""A page that plots plans against their limits."""

import numpy as np
import torch
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from pdeguard.control.data.cases import Cases
from pdeguard.control.data.runs import Runs
from pdeguard.control.planner import Planner
from pdeguard.io.arrays import Arrays
from pdeguard.io.atomic import PathLike
from pdeguard.io.columns import ROLES
from pdeguard.report.page import AFTER, BEFORE, LIMIT, Section, write_page
from pdeguard.report.plan_figure import PlanFigure, plotted_signals
from pdeguard.report.signals import (
    MOST_SIGNALS,
    TimeAxis,
    entitle,
    grid,
    left_out,
    obstacle_sections,
    signals_of,
    with_legend,
)

__all__ = ["plan_sections", "write_plans_page"]

ALONE = 12  # plans with a picture of their own; all are in the overview and the table


def write_plans_page(path: PathLike, planner: Planner, plans: Arrays, assurance: str) -> None:
    """Write the page of the PLANS that `planner` made. `assurance` says what is known of their safety."""
    write_page(path, "Plans", plan_sections(planner, plans, assurance))


def plan_sections(planner: Planner, plans: Arrays, assurance: str) -> list[Section]:
    """Any obstacle, an overview of all the plans, some of them one by one, and a table of the verdicts."""
    criteria, accepted = planner.model.criteria, plans["accepted"]
    cases, control = Cases.of(plans, criteria), torch.from_numpy(plans["best_effort"])
    labels, figures = plans.get("case", np.arange(len(accepted))), ("predicted_cost", "margin", "slack")
    verdicts = [
        [str(labels[i]), f"refused, {why}" if why else "accepted", *(f"{plans[n][i]:.3g}" for n in figures)]
        for i, why in enumerate(plans["reason"])
    ]
    summary = [
        f"{accepted.sum():,} of {len(accepted):,} cases have a plan, "
        f"of {TimeAxis.of(planner).span(criteria.layout.steps)}.",
        assurance,
        *left_out(MOST_SIGNALS, len(criteria.sides), "limits"),
    ]
    overview = "For each case and limit, the predicted value that is nearest to the limit."

    # The first of each verdict, in equal numbers as far as there are enough.
    rank = np.where(accepted, accepted.cumsum(), (~accepted).cumsum())
    alone = []
    for i in sorted(rank.argsort(kind="stable")[:ALONE].tolist()):
        figure = PlanFigure(planner, cases[i : i + 1], control[i : i + 1], accepted[i]).figure()
        title = f"Case {labels[i]}: {'accepted' if accepted[i] else 'refused'}"
        reason = [] if accepted[i] else [f"Reason: {plans['reason'][i]}."]
        caption = "Predicted cost {}; margin {}, and slack {} beyond it.".format(*verdicts[i][2:])
        alone.append(Section(title, reason, [(figure, caption)]))
    guide = [
        "A plan starts at time 0, and any history lies on grey. The margin is the band from the prediction "
        "toward a limit: a plan is accepted only if that band stays inside the limit.",
        *left_out(len(alone), len(accepted), "cases"),
    ]
    for role in ROLES:
        guide += left_out(len(plotted_signals(planner, role)), len(signals_of(planner, role)), f"{role}s")
    meaning = "The margin is that of the tightest limit, and the slack is the room that is left beyond it."
    return [
        *obstacle_sections(planner),
        Section("All plans", summary, [(_overview(planner, plans, cases), overview)]),
        Section("One by one", guide),
        *alone,
        Section(
            "Verdicts", [meaning], table=[["case", "verdict", "predicted cost", "margin", "slack"], *verdicts]
        ),
    ]


def _overview(planner: Planner, plans: Arrays, cases: Cases) -> Figure:
    """Cases differ in their phase, so a limit with a schedule is drawn as the distance to it."""
    sides, clock, accepted = (
        planner.model.criteria.sides[:MOST_SIGNALS],
        TimeAxis.of(planner),
        plans["accepted"],
    )
    state, control = torch.from_numpy(plans["predicted_state"]), torch.from_numpy(plans["best_effort"])
    output = torch.from_numpy(plans.get("predicted_output", np.empty((*state.shape[:2], 0))))
    runs = Runs(state, control, output, cases.forecast, cases.target, cases.in_force, cases.phase)
    figure, panels = grid(len(sides), min(len(sides), 2 if len(sides) == 4 else 3), 3.0)
    for panel, side in zip(panels, sides, strict=True):
        constant = len(side.schedule) == 1
        bound = side.bound if constant else 0.0
        nearest = bound + side.sign * side.excess(runs, first=0).amax(2).numpy()
        entitle(panel, side.label if constant else f"{side.name}, minus its scheduled limit")
        for rows, colour, label in (
            (accepted, AFTER, "accepted"),
            (~accepted, BEFORE, "refused: best effort"),
        ):
            if not rows.any():
                continue
            if nearest.shape[1] == 1:
                panel.plot(rows.nonzero()[0], nearest[rows, 0], ".", color=colour, label=label)
            else:
                lines = np.stack(np.broadcast_arrays(clock.times(0, runs.steps), nearest[rows]), 2)
                faint = max(rows.sum() ** -0.3, 0.1)
                panel.add_collection(LineCollection(list(lines), colors=colour, lw=1.2, alpha=faint))
                panel.plot([], [], color=colour, label=label)
        panel.axhline(bound, color=LIMIT, lw=1.8, label="limit")
        panel.autoscale()
        if nearest.shape[1] == 1:
            panel.set_xlabel("case, by its row")
            panel.xaxis.set_major_locator(MaxNLocator(integer=True))
        else:
            clock.label(panel)
    return with_legend(figure)
