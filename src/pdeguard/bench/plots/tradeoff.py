"""J against the unsafe share: a planner as its margin varies, and other methods as points."""

from collections.abc import Mapping
from itertools import cycle

from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter

from pdeguard.report.page import AFTER, BEFORE, TRUTH

Point = tuple[float, float]  # the unsafe share, and J


def tradeoff(curve: Mapping[float, Point], others: Mapping[str, Point]) -> Figure:
    """`curve` has a point for each multiple of the calibrated margin."""
    figure = Figure(figsize=(8, 4.8), layout="constrained")
    axes = figure.subplots()
    ours = {f"margin ×{scale:g}": curve[scale] for scale in sorted(curve)}
    axes.plot(*zip(*ours.values(), strict=True), "o-", color=AFTER, label="default")
    for name, point in ours.items():
        axes.annotate(name, point, xytext=(7, 3), textcoords="offset points", fontsize=8, color=AFTER)
    for (name, point), marker in zip(others.items(), cycle("s^vD<>PX*h")):
        axes.plot(*point, marker, color=BEFORE, markeredgecolor=TRUTH, label=name)
    axes.set_xscale("symlog", linthresh=0.01)
    axes.xaxis.set_major_formatter(FuncFormatter(lambda share, _: f"{share:.0%}"))
    positive = all(cost > 0 for _, cost in (*ours.values(), *others.values()))
    axes.set(xlim=(-0.001, 1.3), xlabel="unsafe share", ylabel="J", yscale="log" if positive else "linear")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(frameon=False, loc="outside right upper")
    return figure
