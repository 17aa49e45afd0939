"""A page on which to judge a model: how it predicts logs that it was not trained on."""

from dataclasses import replace

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from pdeguard.control.planner import Planner
from pdeguard.control.validation import Validation
from pdeguard.io.atomic import PathLike
from pdeguard.report.page import AFTER, BEFORE, LIMIT, TRUTH, Section, write_page
from pdeguard.report.signals import (
    FAINT,
    INPUT,
    MOST_SIGNALS,
    Signal,
    TimeAxis,
    draw_field,
    draw_readings,
    entitle,
    grid,
    left_out,
    obstacle_sections,
    signals_of,
    with_legend,
)

__all__ = ["validation_sections", "write_validation_page"]

COLUMNS = 3  # windows, or controls, side by side
FEW_ROWS = 4  # a plant with no more panels to a window gets two pictures of windows
PEERS = {
    "model": ("model", AFTER, "-"),
    "ARX": ("ARX", BEFORE, "--"),
    "hold": ("last reading held", FAINT, ":"),
}
WIDE = 10  # the ratio of errors past which their axis is logarithmic


def write_validation_page(path: PathLike, planner: Planner, validation: Validation) -> None:
    """Write the page of what `planner.validate` returned."""
    write_page(path, "Validation", validation_sections(planner, validation))


def validation_sections(planner: Planner, validation: Validation) -> list[Section]:
    """Any obstacle, the findings, predictions beside readings, step responses, and the planner's account."""
    clock, offset = TimeAxis.of(planner), planner.model.plant.layout.size("state")
    # A validation holds the output's values after the state's.
    outputs = [replace(signal, index=signal.index + offset) for signal in signals_of(planner, "output")]
    states = signals_of(planner, "state")
    readings, controls = states[:MOST_SIGNALS] + outputs[:MOST_SIGNALS], signals_of(planner, "control")

    errors = [["error over the horizon", *(label for label, _, _ in PEERS.values()), "model ÷ ARX"]]
    for signal in states + outputs:
        model, arx, hold = (_rms(validation.errors[peer][:, signal.index]) for peer in PEERS)
        ratio = f"{model / arx:.2f}" if arx > 0 else ""
        errors.append(
            [signal.name, *(f"{x:.3g}" if x >= 0 else "no reading" for x in (model, arx, hold)), ratio]
        )
    caption = (
        "Root-mean-square error along the horizon, in each signal's own unit. ARX is a linear model fitted "
        "by least squares to the same training logs. Coverage is the share of windows that stay within an "
        "edge of the band at every step and value."
    )
    windows = (
        f"Each prediction starts at time 0 and runs for {clock.span(validation.horizon)}, from the logged "
        "inputs and any history, which lies on grey. The windows are spread evenly over the logs."
    )
    return [
        *obstacle_sections(planner),
        Section(
            "Findings",
            str(validation).splitlines(),
            [(_scores(validation, readings, clock), caption)],
            errors,
        ),
        Section(
            "Measured against predicted",
            [windows, *left_out(len(readings), len(states + outputs), "measured signals")],
            _windows(validation, readings, controls[:MOST_SIGNALS], clock),
        ),
        _step_responses(planner, validation, readings, clock),
        _account(planner),
    ]


def _scores(validation: Validation, readings: list[Signal], clock: TimeAxis) -> Figure:
    """The error of each signal, and then the band's coverage."""
    count = len(readings) + 1
    figure, panels = grid(count, 2 if count in (2, 4) else COLUMNS, 2.8)
    for panel, signal in zip(panels, readings, strict=False):
        curves = [[_rms(step) for step in validation.errors[peer][:, signal.index]] for peer in PEERS]
        for curve, (label, colour, dashes) in zip(curves, PEERS.values(), strict=True):
            panel.plot(
                clock.times(1, validation.horizon), curve, dashes, color=colour, marker=".", ms=3, label=label
            )
        if 0 < WIDE * _rms(curves[0]) < _rms(curves[1:]):
            panel.set_yscale("log")
        else:
            panel.set_ylim(bottom=0)
        panel.set_xlim(left=0)
        entitle(panel, f"Error of {signal.name}")
        clock.label(panel)

    panel, nominal = panels[-1], 100 * validation.coverage
    held = [100 * (1 - missed) for missed in (validation.lower_missed, validation.upper_missed)]
    bars = panel.barh(["lower\nedge", "upper\nedge"], held, 0.5, color=AFTER, alpha=0.35)
    panel.bar_label(bars, [f"{share:.1f}%" for share in held], label_type="center")
    panel.axvline(nominal, color=LIMIT, lw=1.8, label=f"nominal coverage, {nominal:g}%")
    panel.set(xlim=(0, 102), xlabel="% of the windows")
    entitle(panel, "Real coverage of the band")
    return with_legend(figure)


def _windows(
    validation: Validation, readings: list[Signal], controls: list[Signal], clock: TimeAxis
) -> list[tuple[Figure, str]]:
    """A column for each window, and rows for each signal."""
    examples = validation.examples
    rows = sum(1 + signal.index.ndim + (signal.index.ndim > 1) for signal in readings) + len(controls)
    count = min(len(examples["measured"]), COLUMNS * (2 if rows <= FEW_ROWS else 1))
    chosen, figures = np.linspace(0, len(examples["measured"]) - 1, count).round().astype(int), []
    for first in range(0, count, COLUMNS):
        windows = chosen[first : first + COLUMNS]
        figure, panels = grid(rows * len(windows), len(windows), 2.4 if readings[0].index.ndim else 2.1)
        for column, window in enumerate(windows):
            _Window(validation, window, clock).draw(panels[column :: len(windows)], readings, controls)
        caption = f"Windows {first + 1} to {first + len(windows)} of {count}, one in each column."
        figures.append((with_legend(figure), caption))
    return figures


class _Window:
    """One of a validation's examples, with no more history than horizon."""

    def __init__(self, validation: Validation, row: int, clock: TimeAxis) -> None:
        self.examples, self.clock, steps = validation.examples, clock, validation.horizon
        self.band = f"{100 * validation.coverage:g}% band"
        self.measured, self.control = (
            self.examples["measured"][row, -2 * steps - 1 :],
            self.examples["control"][row, -2 * steps :],
        )
        self.lower, self.predicted, self.upper = (
            self.examples[name][row] for name in ("lower", "predicted", "upper")
        )
        self.times, self.ahead = clock.times(steps - len(self.control), steps), clock.times(0, steps)

    def draw(self, column: list[Axes], readings: list[Signal], controls: list[Signal]) -> None:
        panels = iter(column)

        def titled(title: str) -> Axes:
            entitle(panel := next(panels), title)
            return panel

        for signal in readings:
            name, index = signal.name, signal.index
            if not index.ndim:
                self._draw_value(titled(name), index)
                continue
            # A field is followed in time where it moves most.
            moves = np.nansum(np.diff(self.examples["measured"][..., index], axis=1) ** 2, (0, 1))
            cell = np.unravel_index(moves.argmax(), index.shape)
            self._draw_value(titled(f"{name} at [{', '.join(map(str, cell))}]"), index[cell])
            measured, predicted = self.measured[-1, index], self.predicted[-1, index]
            if index.ndim == 1:
                panel, x = titled(f"{name} at the last step"), np.arange(index.size)
                self._draw_band(panel, x, (-1, index))
                draw_readings(panel, x, measured)
                panel.set_xlabel("position")
            else:
                like = np.stack([measured, predicted])
                draw_field(titled(f"{name}, measured at the last step"), measured, like=like)
                draw_field(titled(f"{name}, predicted"), predicted, like=like)
                draw_field(titled("predicted − measured"), predicted - measured)
        for signal in controls:
            values = self.control[:, signal.index]
            if signal.index.ndim > 1:
                draw_field(titled(f"{signal.name}, mean"), values.mean(0))
                continue
            panel = titled(signal.name)
            if signal.index.ndim:
                draw_field(panel, values, times=self.times)
            else:
                panel.stairs(values, self.times, baseline=None, color=INPUT, lw=1.2, label="logged control")
                logged = self.examples["control"][..., signal.index]  # every window gets the same scale
                panel.update_datalim([(0, logged.min()), (0, logged.max())])
            self.clock.frame(panel, self.times[0], self.times[-1])

    def _draw_value(self, panel: Axes, index: np.ndarray) -> None:
        self._draw_band(panel, self.ahead, (slice(None), index))
        draw_readings(panel, self.times, self.measured[:, index])
        later = self.measured[-len(self.ahead) + 1 :, index]
        if (outside := (later < self.lower[1:, index]) | (later > self.upper[1:, index])).any():
            panel.plot(self.ahead[1:][outside], later[outside], ".", color=LIMIT, label="outside the band")
        self.clock.frame(panel, self.times[0], self.times[-1])

    def _draw_band(self, panel: Axes, x: np.ndarray, at: tuple) -> None:
        panel.fill_between(x, self.lower[at], self.upper[at], color=AFTER, alpha=0.22, lw=0, label=self.band)
        panel.plot(x, self.predicted[at], color=AFTER, lw=1.8, label="predicted")


def _step_responses(
    planner: Planner, validation: Validation, readings: list[Signal], clock: TimeAxis
) -> Section:
    """A column for each control, and a row for each signal."""
    controls, responses = signals_of(planner, "control"), validation.step_responses
    count = planner.model.plant.layout.size("control")
    names = [signal.name for signal in controls]
    if len(controls) < count:  # a field, whose neighbouring values act alike
        names, responses = planner.task.labels("control", count), responses[-COLUMNS:]
        names = names[len(validation.step_responses) - len(responses) :]
    times, figures = clock.times(0, validation.horizon), []
    for first in range(0, len(responses), COLUMNS):
        shown = list(zip(names[first:], responses[first : first + COLUMNS], strict=False))
        count_here = len(readings) * len(shown)
        figure, panels = grid(
            count_here, len(shown) if len(shown) > 1 else min(max(count_here, 2), COLUMNS), 2.4
        )
        pairs = ((signal, name, response[:, signal.index]) for signal in readings for name, response in shown)
        for panel, (signal, name, values) in zip(panels, pairs, strict=True):
            entitle(panel, f"{name} → {signal.name}" + ", last step" * (signal.index.ndim > 1))
            if signal.index.ndim > 1:
                draw_field(panel, values[-1])
                continue
            if signal.index.ndim:
                draw_field(panel, values, times=times[[0, -1]] + clock.step * np.array([-0.5, 0.5]))
            else:
                panel.axhline(0, color=TRUTH, lw=0.5)
                panel.plot(times, values, color=AFTER, lw=1.8)
            clock.label(panel)
        figures.append((figure, f"The response to {', '.join(name for name, _ in shown)}."))
    guide = (
        "The model's change in each signal, per unit of a small step in one control at time 0, averaged over "
        "some windows. Compare its sign, dead time and size with what you know of the plant."
    )
    return Section("Step responses", [guide, *left_out(len(responses), count, "controls")], figures)


def _account(planner: Planner) -> Section:
    """With a table of any parameters that were fitted."""
    account, table = planner.account, []
    for name, value in account.parameters.items():
        errors = np.array(account.parameter_errors[name])
        for at, number in np.ndenumerate(np.array(value)):
            table.append([f"{name}{list(at) if at else ''}", f"{number:.5g}", f"{errors[at]:.2g}"])
    lines = [*planner.notes, *str(replace(account, parameters={})).splitlines()]
    header = ["fitted parameter", "value", "standard error"]
    return Section("The account of its training", lines, table=[header, *table] if table else ())


def _rms(values: np.ndarray | list) -> float:
    """Of those that are known; NaN if none is."""
    known = np.ma.masked_invalid(values).compressed()
    return float(np.sqrt(np.mean(known**2))) if known.size else np.nan
