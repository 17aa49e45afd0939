"""A page that plots each plan against its limits."""

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from pdeguard.control.data.cases import Cases
from pdeguard.control.data.runs import Runs
from pdeguard.control.planner import Planner
from pdeguard.io.arrays import Arrays
from pdeguard.io.atomic import PathLike
from pdeguard.report.page import AFTER, BEFORE, LIMIT, Section, write_page

ALONE = 12  # plans with a picture of their own; all are in the overview and the table
MOST_LINES = 10  # actuators; a control with more is drawn as its range


def write_plans_page(path: PathLike, planner: Planner, plans: Arrays, assurance: str) -> None:
    """An overview of all the plans, a table of their verdicts, and the first few one by one."""
    criteria, accepted = planner.model.criteria, plans["accepted"]
    cases = Cases.of(plans, criteria)
    state = torch.from_numpy(plans["predicted_state"])
    output = torch.from_numpy(plans.get("predicted_output", np.empty((*state.shape[:2], 0))))
    runs = Runs(state, torch.from_numpy(plans["best_effort"]), output, cases.forecast, cases.target)
    # For each side, the watched value nearest to the bound, at each step.
    nearest = [side.bound + side.sign * side.excess(runs, first=0).amax(2).numpy() for side in criteria.sides]
    labels = plans.get("case", np.arange(len(accepted))).astype(str)

    def draw(rows: np.ndarray, with_control: bool) -> Figure:
        count = len(nearest) + with_control
        columns = min(count, 3)
        figure = Figure(figsize=(3.7 * max(columns, 2), 2.7 * -(-count // columns)), layout="constrained")
        panels = [figure.add_subplot(-(-count // columns), columns, i + 1) for i in range(count)]
        for panel, side, values in zip(panels, criteria.sides, nearest, strict=False):
            steps = np.arange(state.shape[1])[-values.shape[1] :]
            for kept, colour in ((True, AFTER), (False, BEFORE)):
                if len(chosen := rows[accepted[rows] == kept]):
                    panel.plot(
                        steps,
                        values[chosen].T,
                        ".-",
                        color=colour,
                        ms=3,
                        lw=1,
                        alpha=max(len(rows) ** -0.4, 0.1),
                    )
            panel.axhline(side.bound, color=LIMIT, lw=1.5)
            panel.set_title(side.label, parse_math=False)
        if with_control:
            _draw_control(panels[-1], planner, plans["best_effort"][rows[0]])
        for panel in panels:
            panel.set_xlabel("step")
            panel.spines[["top", "right"]].set_visible(False)
        return figure

    figures = ("predicted_cost", "margin", "slack")
    table = [["case", "verdict", *(name.replace("_", " ") for name in figures)]]
    for i, label in enumerate(labels):
        table.append(
            [label, plans["reason"][i] or "accepted", *(f"{plans[name][i]:.3g}" for name in figures)]
        )
    summary = f"{accepted.sum():,} of {len(accepted):,} cases have a plan."
    overview = (
        "The predicted value nearest to each limit (the red line). Refused cases' best efforts are orange."
    )
    alone = [
        (draw(np.array([i]), True), f"Case {row[0]}: {row[1]}.") for i, row in enumerate(table[1 : ALONE + 1])
    ]
    sections = [
        Section("All plans", [summary, assurance], [(draw(np.arange(len(accepted)), False), overview)]),
        Section(f"The first {len(alone)}, one by one", figures=alone),
        Section("Verdicts", table=table),
    ]
    write_page(path, "Plans", sections)


def _draw_control(panel: Axes, planner: Planner, control: np.ndarray) -> None:
    """Each actuator as a share of its range, since their units differ."""
    low, high = (limit.cpu().numpy() for limit in (planner.model.actuators.low, planner.model.actuators.high))
    shares = (control.reshape(len(control), -1) - low) / np.where(high > low, high - low, np.inf)
    names = getattr(planner.task.table, "control", None) or [f"actuator {i}" for i in range(len(low))]
    if len(low) > MOST_LINES:
        shares, names = np.stack([shares.max(1), shares.min(1)], 1), ["highest", "lowest"]
    lines = [panel.stairs(share, baseline=None, lw=1.5) for share in shares.T]
    for text in panel.legend(lines, names, frameon=False, fontsize="small").get_texts():
        text.set_parse_math(False)
    panel.set(title="Control, as a share of its range", ylim=(-0.05, 1.05))
