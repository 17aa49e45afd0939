"""What the pages on control share: a plant's signals by name, its clock, and a grid of panels to draw in."""

import math
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from pdeguard.control.planner import Planner
from pdeguard.report.page import TRUTH, Section

TARGET, INPUT, FAINT = "#009E73", "#7B5AA6", "#888888"
MOST_SIGNALS = 12  # of one role on a page; more values than this with no names are a field
MOST_COMPONENTS = 4  # a field's axis that is no longer than this counts components, and is not space
UNITS = (("days", 86400), ("h", 3600), ("min", 60), ("s", 1), ("ms", 1e-3))
WIDTH = 10.0  # inches


@dataclass(frozen=True, eq=False)
class Signal:
    """What one panel can show of a role: one value, or a field along one or two axes."""

    name: str
    role: str
    index: np.ndarray  # positions in a flat frame of the role, with 0, 1 or 2 axes


def signals_of(planner: Planner, role: str) -> list[Signal]:
    """All of a role's signals. Of a field in three dimensions, that is its middle plane."""
    shape = getattr(planner.model.plant.layout, role)
    size = math.prod(shape)
    named = len(getattr(planner.task.table, role, ())) == size
    if named or size <= MOST_SIGNALS:
        names = planner.task.labels(role, size) if named or size > 1 else [role]
        return [Signal(name, role, np.array(i)) for i, name in enumerate(names)]
    short = [axis for axis, length in enumerate(shape) if length <= MOST_COMPONENTS]
    index = np.moveaxis(np.arange(size).reshape(shape), short, range(len(short)))
    components, signals = index.reshape(-1, *index.shape[len(short) :]), []
    for i, cells in enumerate(components):
        name = f"{role} component {i}" if len(components) > 1 else role
        if cells.ndim > 2:
            name, cells = f"{name}, middle plane", cells[tuple(length // 2 for length in cells.shape[:-2])]
        signals.append(Signal(name, role, np.asarray(cells)))
    return signals


def left_out(shown: int, count: int, what: str) -> list[str]:
    """A sentence for a page that draws only some of them."""
    return [f"{shown} of the {count:,} {what} are drawn."] if shown < count else []


@dataclass(frozen=True)
class TimeAxis:
    """The time axis, in a unit that suits the horizon, or in steps where their length is not known."""

    step: float
    unit: str

    @classmethod
    def of(cls, planner: Planner) -> "TimeAxis":
        if not (interval := planner.model.findings.interval):
            return cls(1.0, "steps")
        span = interval * planner.model.plant.layout.steps
        unit, seconds = next((pair for pair in UNITS if span >= 3 * pair[1]), UNITS[-1])
        return cls(interval / seconds, unit)

    def times(self, first: int, last: int) -> np.ndarray:
        """Of these steps and all between."""
        return self.step * np.arange(first, last + 1)

    def span(self, steps: int) -> str:
        return f"{steps} steps" + ("" if self.unit == "steps" else f" ({steps * self.step:.3g} {self.unit})")

    def label(self, panel: Axes) -> None:
        panel.set_xlabel(f"time ({self.unit})")
        panel.xaxis.set_major_locator(MaxNLocator("auto", steps=[1, 2, 5, 10], integer=self.unit == "steps"))

    def frame(self, panel: Axes, start: float, end: float) -> None:
        """A labelled axis between these times, on grey before 0."""
        self.label(panel)
        pad = 0.02 * (end - start)
        panel.set_xlim(start - pad, end + pad)
        if start < 0:
            panel.axvspan(start - pad, 0, color="#F2F2F2", zorder=-1)


def grid(count: int, columns: int, height: float = 2.2) -> tuple[Figure, list[Axes]]:
    """So many panels, row by row, each `height` inches tall with its labels."""
    rows = -(-count // columns)
    top, title, below, beside = 0.35, 0.3, 0.5, 0.75  # inches; a layout engine would double the drawing time
    tall = top + rows * height
    figure = Figure(figsize=(WIDTH, tall))
    cells = figure.add_gridspec(
        rows,
        columns,
        left=beside / WIDTH,
        right=0.985,
        top=1 - (top + title) / tall,
        bottom=below / tall,
        hspace=(title + below) / (height - title - below),
        wspace=beside / (0.985 * WIDTH / columns - beside),
    )
    panels = [figure.add_subplot(cells[i]) for i in range(count)]
    for panel in panels:
        panel.spines[["top", "right"]].set_visible(False)
        panel.tick_params(labelsize=9)
        panel.xaxis.label.set_fontsize(9)
        panel.yaxis.label.set_fontsize(9)
        panel.ticklabel_format(useOffset=False, scilimits=(-5, 7))
    return figure, panels


def entitle(panel: Axes, title: str) -> None:
    """A title that fits its panel. It may hold a user's text, which is never read as a formula."""
    room = int(14 * WIDTH * panel.get_position().width)
    lines = textwrap.wrap(title, room, max_lines=2, placeholder="…")
    panel.set_title("\n".join(lines), loc="left", fontsize=10 if len(lines) < 2 else 8, parse_math=False, y=1)


def with_legend(figure: Figure) -> Figure:
    """The figure with one legend above all its panels."""
    entries: dict[str, Artist] = {}
    for panel in figure.axes:
        handles, labels = panel.get_legend_handles_labels()
        entries |= dict(zip(labels, handles, strict=True))
    if entries:
        figure.legend(
            list(entries.values()), list(entries), loc="upper center", ncols=8, frameon=False, fontsize=9
        )
    return figure


def draw_readings(panel: Axes, x: np.ndarray, values: np.ndarray) -> None:
    """With a dot for each, so that one between two missing ones is seen."""
    panel.plot(x, values, ".-", color=TRUTH, lw=0.7, ms=3, label="measured")


def draw_field(
    panel: Axes, values: np.ndarray, *, times: np.ndarray | None = None, like: np.ndarray | None = None
) -> None:
    """A map of a field with two axes, or of (time, position) with the `times` of its first and last edges.

    Its colours span the values of `like`, and are centred on zero if those have both signs.
    """
    span = np.ma.masked_invalid(values if like is None else like).compressed()
    low, high = (span.min(), span.max()) if span.size else (0, 1)
    signed, reach = min(-low, high) > 0.1 * max(-low, high), max(-low, high)
    image = panel.imshow(
        values if times is None else values.T,
        cmap="RdBu_r" if signed else "viridis",
        vmin=-reach if signed else low,
        vmax=reach if signed else high,
        origin="lower",
        aspect="auto",
        interpolation="nearest",
        extent=None if times is None else (times[0], times[-1], -0.5, values.shape[1] - 0.5),
    )
    panel.set_ylabel("" if times is None else "position")
    bar = panel.figure.colorbar(image, ax=panel, fraction=0.2, pad=0.03, aspect=16)
    bar.ax.tick_params(labelsize=8)


def obstacle_sections(planner: Planner) -> Sequence[Section]:
    """What opens a page whose planner refuses every case."""
    obstacles = [text[0].upper() + text[1:] for text in planner.model.findings.obstacles]
    return [Section("The logs cannot support a plan, so every case is refused", obstacles)] * bool(obstacles)
