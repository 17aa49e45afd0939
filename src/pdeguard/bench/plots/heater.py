"""A heater's log, beside its runs under two controllers."""

import numpy as np
from matplotlib.figure import Figure

from pdeguard.report.page import AFTER, BEFORE, LIMIT, TRUTH

Run = tuple[np.ndarray, np.ndarray]  # the temperature in °C and the power in %, each (steps,)


def loops_figure(log: Run, runs: dict[str, Run], set_points: np.ndarray, limit: float) -> Figure:
    """Of the two named `runs`, the second is drawn as ours. Both follow `set_points` (steps,)."""
    figure = Figure(figsize=(11, 4.6), layout="constrained")
    logged, closed = figure.subplots(2, 2, sharex="col", width_ratios=(2, 3), height_ratios=(2, 1)).T
    for panel, values, unit in zip(logged, log, ("temperature (°C)", "power (%)"), strict=True):
        panel.plot(values, color=TRUTH, lw=0.6)
        panel.set_ylabel(unit)
    for (name, run), colour in zip(runs.items(), (BEFORE, AFTER), strict=True):
        for panel, values in zip(closed, run, strict=True):
            panel.plot(values, color=colour, lw=1.4, label=name)
    closed[0].plot(set_points, color=TRUTH, ls="--", lw=1, drawstyle="steps-post", label="set-point")
    closed[0].axhline(limit, color=LIMIT, lw=1, label="limit")
    closed[0].legend(frameon=False, loc="lower right", fontsize="small")
    for (top, bottom), title in ((logged, "The log"), (closed, "Closed loop")):
        top.set_title(title)
        bottom.set_xlabel("step")
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
    return figure
