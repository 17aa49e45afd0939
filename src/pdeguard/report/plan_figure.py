"""The picture of one plan: its case's history, the prediction with its margin, the limits and the target."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor

from pdeguard.control.data.cases import Cases
from pdeguard.control.data.runs import INPUTS, READINGS, Selection, flat
from pdeguard.control.planner import Planner
from pdeguard.control.task.criteria import Side, scheduled
from pdeguard.report.page import AFTER, BEFORE, LIMIT, TRUTH
from pdeguard.report.signals import (
    FAINT,
    INPUT,
    MOST_SIGNALS,
    TARGET,
    Signal,
    TimeAxis,
    draw_field,
    draw_readings,
    entitle,
    grid,
    signals_of,
    with_legend,
)

HISTORY = 2  # horizons of it that are drawn, at most

Panel = tuple[str, Callable[[Axes], None]]  # a title, and what draws it


def plotted_signals(planner: Planner, role: str) -> list[Signal]:
    """As many of a role's signals as a picture holds. Those that the task reads are the last to go."""
    criteria, signals = planner.model.criteria, signals_of(planner, role)
    read = np.zeros(criteria.layout.size(role))
    for watched in (criteria.wanted, *(side.watched for side in criteria.sides)):
        if isinstance(watched, Selection) and watched.of == role:
            read[_positions(planner, watched)] += 1
    kept = sorted(signals, key=lambda signal: -read[signal.index].max())[:MOST_SIGNALS]
    return [signal for signal in signals if signal in kept]


@dataclass(frozen=True)
class _Watched:
    """A side's values (frames, values) in one plan, and the far edge of their margin, as in the verdict."""

    side: Side
    predicted: np.ndarray
    edge: np.ndarray


class PlanFigure:
    """One `case`, a batch of one, under a `control` (1, steps, ...). Arrays are flat: (frames, values)."""

    @torch.no_grad()
    def __init__(self, planner: Planner, case: Cases, control: Tensor, accepted: bool) -> None:
        model, plant = planner.model, planner.model.plant
        self.planner, self.criteria, self.clock = planner, model.criteria, TimeAxis.of(planner)
        self.colour, self.accepted = AFTER if accepted else BEFORE, accepted
        forecast = plant.predict(plant.estimate(case), control.to(plant.device))
        widths = model.margin_with(int(case.history)).widths(forecast)
        self.watched = []
        for side, width in zip(self.criteria.sides, widths, strict=True):
            values = side.values(forecast)
            edge = values + side.sign * planner.settings.margin_scale * width
            self.watched.append(_Watched(side, _first(values), _first(edge)))

        self.case = case = case.latest(HISTORY * plant.layout.steps)
        self.past = {role: _first(getattr(case, role)) for role in READINGS + INPUTS}
        self.future = {role: _first(getattr(forecast.runs, role)) for role in READINGS + INPUTS}
        self.ahead = self.clock.times(0, plant.layout.steps)
        self.before = self.clock.times(-case.control.shape[1], 0)
        known = np.isfinite(self.past["state"]).any(1)
        self.start = self.before[known.argmax()]

    def figure(self) -> Figure:
        readings = [signal for role in READINGS for signal in plotted_signals(self.planner, role)]
        single = {(signal.role, int(signal.index)) for signal in readings if not signal.index.ndim}
        panels = [panel for signal in readings for panel in self._reading(signal)]
        alone = [
            one for one in self.watched if not (cells := self._cells(one.side.watched)) or set(cells) - single
        ]
        panels += [(_limit_title(one), partial(self._draw_nearest, one)) for one in alone[:MOST_SIGNALS]]
        objective = self.criteria.objective
        if objective.reduce and objective.of in READINGS:
            panels.append((f"{objective.reduce} of {objective.of}: the objective", self._draw_reduced))
        panels += [self._input(signal) for role in INPUTS for signal in plotted_signals(self.planner, role)]

        maps = any(signal.index.ndim > 1 for signal in readings)
        figure, axes = grid(len(panels), 3 if maps or len(panels) > 8 else 2, 2.6 if maps else 2.3)
        for panel, (title, draw) in zip(axes, panels, strict=True):
            entitle(panel, title)
            draw(panel)
        return with_legend(figure)

    def _reading(self, signal: Signal) -> list[Panel]:
        """One panel for a value. A field has one for its course, or for its start, and one for its end."""
        past, future = (part[signal.role][:, signal.index] for part in (self.past, self.future))
        if signal.index.ndim == 0:
            return [(signal.name, partial(self._draw_value, signal))]
        if signal.index.ndim == 1:
            edges = np.array([self.before[0], self.ahead[-1]]) + self.clock.step * np.array([-0.5, 0.5])
            return [
                (signal.name, partial(self._draw_course, np.r_[past[:-1], future], edges)),
                (f"{signal.name} at the last step", partial(self._draw_profile, signal)),
            ]
        maps = {"now": future[0], "predicted at the last step": future[-1]}
        if np.isfinite(target := self._target(signal)[0][-1]).any():
            maps["target"] = target
        like = np.stack(list(maps.values()))
        return [
            (f"{signal.name}, {when}", partial(draw_field, values=maps[when], like=like)) for when in maps
        ]

    def _input(self, signal: Signal) -> Panel:
        past, future = (part[signal.role][:, signal.index] for part in (self.past, self.future))
        if signal.index.ndim == 0:
            return signal.name, partial(self._draw_input, signal)
        if signal.index.ndim == 1:
            edges = np.array([self.before[0], self.ahead[-1]])
            return signal.name, partial(self._draw_course, np.r_[past, future], edges)
        return f"{signal.name}, mean over the plan", partial(draw_field, values=future.mean(0))

    def _draw_value(self, signal: Signal, panel: Axes) -> None:
        past, future = (part[signal.role][:, signal.index] for part in (self.past, self.future))
        self._draw_run(panel, past, future)
        self._draw_target(panel, *self._target(signal))
        cell = (signal.role, int(signal.index))
        for one in self.watched:
            if cell in (cells := self._cells(one.side.watched)):
                column = cells.index(cell)
                self._draw_margin(panel, future[0], one.predicted[:, column], one.edge[:, column])
                self._draw_bound(panel, one.side, label="limit", color=LIMIT, lw=1.8)
        for side in self.criteria.preferred:
            if cell in self._cells(side.watched):
                self._draw_bound(panel, side, label="preferred", color=FAINT, lw=1.2, ls="--")

    def _draw_nearest(self, one: _Watched, panel: Axes) -> None:
        """At each step, the value nearest to the limit, and the nearest edge of any value's margin."""
        side, watched = one.side, one.side.watched
        if not isinstance(watched, Selection):  # a score's values need not be steps
            x = np.arange(one.edge.shape[1])
            panel.vlines(x, one.predicted[0], one.edge[0], self.colour, alpha=0.25, lw=6, label="margin")
            panel.plot(x, one.predicted[0], ".", color=self.colour, label="predicted")
            panel.axhline(side.bound, color=LIMIT, lw=1.8, label="limit")
            panel.set_xlabel("value of the score")
            return
        past, future, predicted, edge = (
            side.sign * np.fmax.reduce(side.sign * values, 1)
            for values in (*self._picked(watched), one.predicted, one.edge)
        )
        self._draw_run(panel, past, future)
        self._draw_margin(panel, future[0], predicted, edge)
        self._draw_bound(panel, side, label="limit", color=LIMIT, lw=1.8)

    def _draw_reduced(self, panel: Axes) -> None:
        self._draw_run(panel, *(values[:, 0] for values in self._picked(self.criteria.wanted)))
        if self.case.target is not None:
            band = 0.0 if self.criteria.band is None else float(self.criteria.band)
            self._draw_target(panel, _first(self.criteria.read(self.case.target))[:, 0], np.array(band))

    def _draw_input(self, signal: Signal, panel: Axes) -> None:
        past, future = (part[signal.role][:, signal.index] for part in (self.past, self.future))
        if len(past):
            panel.stairs(past, self.before, baseline=None, color=TRUTH, lw=0.9)
        if signal.role == "control":
            label, actuators = "plan" if self.accepted else "best effort", self.planner.model.actuators
            ends = [float(end[int(signal.index)]) for end in (actuators.low, actuators.high)]
            panel.hlines(ends, 0, self.ahead[-1], FAINT, ":", lw=1, label="range")
            panel.stairs(future, self.ahead, baseline=None, color=self.colour, lw=1.8, label=label)
            if self.case.in_force is not None:
                panel.plot(0, self.case.in_force.flatten()[int(signal.index)].item(), ".", color=TRUTH)
        else:
            panel.stairs(future, self.ahead, baseline=None, color=INPUT, lw=1.8, label="forecast")
        self.clock.frame(panel, self.start, self.ahead[-1])

    def _draw_course(self, values: np.ndarray, edges: np.ndarray, panel: Axes) -> None:
        draw_field(panel, values, times=edges)
        self.clock.frame(panel, self.start, self.ahead[-1])

    def _draw_profile(self, signal: Signal, panel: Axes) -> None:
        future, x = self.future[signal.role][:, signal.index], np.arange(signal.index.size)
        target, band = self._target(signal)
        panel.plot(x, future[0], color=TRUTH, lw=0.7, label="now")
        panel.plot(x, future[-1], color=self.colour, lw=1.8, label="predicted")
        _draw_target_line(panel, x, target[-1], band)
        panel.set_xlabel("position")

    def _draw_run(self, panel: Axes, past: np.ndarray, future: np.ndarray) -> None:
        draw_readings(panel, self.before, past)
        panel.plot(self.ahead, future, color=self.colour, lw=1.8, label="predicted")
        self.clock.frame(panel, self.start, self.ahead[-1])

    def _draw_margin(self, panel: Axes, now: float, predicted: np.ndarray, edge: np.ndarray) -> None:
        """Its frames are the model's steps, which may be finer than the plan's, or the last step alone."""
        if len(edge) == 1:
            panel.vlines(self.ahead[-1], predicted, edge, self.colour, alpha=0.25, lw=8, label="margin")
        else:
            x = np.linspace(0, self.ahead[-1], len(edge) + 1)
            low, high = np.r_[now, predicted], np.r_[now, edge]
            panel.fill_between(x, low, high, color=self.colour, alpha=0.25, lw=0, label="margin")

    def _draw_bound(self, panel: Axes, side: Side, **style: object) -> None:
        bounds = scheduled(side.schedule, self.case.phase, torch.arange(len(self.ahead) - 1))[0].numpy()
        if side.final:
            panel.plot(self.ahead[-1], bounds[-1], marker="_", ms=16, mew=2, **style)  # type: ignore[arg-type]
        else:
            panel.stairs(bounds, self.ahead, baseline=None, **style)  # type: ignore[arg-type]

    def _draw_target(self, panel: Axes, target: np.ndarray, band: np.ndarray) -> None:
        if len(target) > 1:
            _draw_target_line(panel, self.ahead[1:], target, band)
        elif np.isfinite(target[0]):
            panel.plot(self.ahead[-1], target[0], "x", color=TARGET, mew=2, ms=8, label="target")
            panel.vlines(self.ahead[-1], target - band, target + band, TARGET, lw=4, alpha=0.4)

    def _target(self, signal: Signal) -> tuple[np.ndarray, np.ndarray]:
        """A signal's target (frames, ...), which is NaN where the objective reads none, and its band."""
        criteria, size = self.criteria, self.criteria.layout.size(signal.role)
        target, band = np.full((1, size), np.nan), np.zeros(size)
        if (
            self.case.target is not None
            and criteria.wanted.of == signal.role
            and not criteria.objective.reduce
        ):
            read, positions = (
                _first(criteria.read(self.case.target)),
                _positions(self.planner, criteria.wanted),
            )
            target = target.repeat(len(read), 0)
            target[:, positions], band[positions] = (
                read,
                0 if criteria.band is None else criteria.band.numpy(),
            )
        return target[:, signal.index], band[signal.index]

    def _picked(self, selection: Selection) -> list[np.ndarray]:
        """A selection's past and its prediction."""
        parts = (torch.from_numpy(part[selection.of])[None] for part in (self.past, self.future))
        return [_first(selection.pick(part)) for part in parts]

    def _cells(self, watched: object) -> list[tuple[str, int]]:
        """The role and position of each watched value; none for a sum or a score."""
        if not isinstance(watched, Selection) or watched.summing is not None:
            return []
        return [(watched.of, position) for position in _positions(self.planner, watched).tolist()]


def _draw_target_line(panel: Axes, x: np.ndarray, target: np.ndarray, band: np.ndarray) -> None:
    if np.isfinite(target).any():
        panel.plot(x, target, "--", color=TARGET, lw=1.4, label="target")
        if band.any():
            panel.fill_between(x, target - band, target + band, color=TARGET, alpha=0.15, lw=0)


def _limit_title(one: _Watched) -> str:
    several = isinstance(one.side.watched, Selection) and one.edge.shape[1] > 1
    return one.side.label + (f": its {'highest' if one.side.sign > 0 else 'lowest'} value" if several else "")


def _positions(planner: Planner, selection: Selection) -> np.ndarray:
    return torch.arange(planner.model.plant.layout.size(selection.of))[selection.index].numpy()


def _first(frames: Tensor) -> np.ndarray:
    return flat(frames)[0].double().cpu().numpy()
