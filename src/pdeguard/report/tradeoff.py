"""J against the unsafe share: a planner as its margin varies, and other methods as points."""

from collections.abc import Mapping

from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter

from pdeguard.report.page import AFTER, BEFORE

Point = tuple[float, float]  # the unsafe share, and J


def tradeoff(curve: Mapping[float, Point], others: Mapping[str, Point]) -> Figure:
    """`curve` has a point for each multiple of the calibrated margin."""
    figure = Figure(figsize=(8, 4.8), layout="constrained")
    axes = figure.subplots()
    ours = {f"×{scale:g}": curve[scale] for scale in sorted(curve)}
    styles = (
        (ours, "o-", AFTER, "default, by the multiple of its margin"),
        (others, "s", BEFORE, "other methods"),
    )
    for points, marker, colour, label in (style for style in styles if style[0]):
        axes.plot(*zip(*points.values(), strict=True), marker, color=colour, label=label, clip_on=False)
        for name, point in points.items():
            axes.annotate(name, point, xytext=(6, 4), textcoords="offset points", fontsize=9)
    axes.set_xscale("symlog", linthresh=0.01)
    axes.xaxis.set_major_formatter(FuncFormatter(lambda share, _: f"{share:.0%}"))
    positive = all(cost > 0 for _, cost in (*ours.values(), *others.values()))
    axes.set(xlim=(-0.001, 1.3), xlabel="unsafe share", ylabel="J", yscale="log" if positive else "linear")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(frameon=False, loc="outside upper center", ncols=2)
    return figure
