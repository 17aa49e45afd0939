"""Predictions with their bands, and how they compare with logs that the model has not seen."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pdeguard.control.data.cases import Cases, shaped
from pdeguard.control.data.logs import Logs
from pdeguard.control.data.runs import READINGS, Runs, flat, tensor
from pdeguard.control.data.series import interpolated
from pdeguard.control.model import Model
from pdeguard.control.models.forecast import Forecast
from pdeguard.control.models.select import reference_of
from pdeguard.control.safety.hindcast import PIECE_VALUES, HeldOut
from pdeguard.errors import InputError
from pdeguard.io.arrays import Arrays, check_size, joined

LONGEST_PREDICTION = 100_000  # steps
MOST_WINDOWS, WINDOW_VALUES = 2000, 2**24  # that are predicted, which bounds the time and the memory
SHOWN, MOST_RESPONSES = 12, 8  # windows that are kept whole, and controls whose step responses are
STEP = 0.1  # of a control's range, for its step response


@torch.no_grad()
def predict(model: Model, arrays: Mapping[str, Any]) -> Arrays:
    """PREDICTION, but for the cases' own arrays."""
    layout = model.plant.layout
    count, steps = (*tensor(arrays, "control", "CASES", allow_nan=True).shape, 0, 0)[:2]
    if not 0 < steps <= LONGEST_PREDICTION:
        raise InputError(
            f"`control` must be (cases, steps, ...) with 1 to {LONGEST_PREDICTION:,} steps, and has {steps}."
        )
    values = (steps + 1) * layout.substeps * (layout.size("state") + layout.size("output"))
    check_size(f"{count:,} predictions of {steps:,} steps", 32 * count * values)
    # A case's control may end sooner than another's.
    cases = Cases.of(arrays, model.criteria, steps)
    control = shaped(arrays, "control", (len(cases), steps, *layout.control), allow_nan=True)
    ended = flat(control).isnan().any(2)
    if (
        bad := ended[:, 0]
        | (ended.int().diff(dim=1) < 0).any(1)
        | (flat(cases.forecast).isnan().any(2) & ~ended).any(1)
    ).any():
        raise InputError(
            f"Case {int(bad.nonzero()[0])} lacks a control or a disturbance at some step. Give "
            "each up to its last."
        )
    cases, control = replace(cases, forecast=interpolated(cases.forecast)), interpolated(control)
    histories = torch.tensor([model.counted_history(history) for history in cases.history.tolist()])
    order, pieces = histories.argsort(stable=True), []
    for history in histories.unique().tolist():
        for rows in (histories == history).nonzero().flatten().split(max(1, PIECE_VALUES // values)):
            pieces.append(_predict(model, cases[rows], control[rows], history))
    result = {name: array[order.argsort().numpy()] for name, array in joined(pieces).items()}
    for name in result.keys() - {"flagged", "reason"}:
        result[name][:, 1:][ended.numpy()] = np.nan
    return result


def _predict(model: Model, cases: Cases, control: Tensor, history: int) -> Arrays:
    plant, support = model.plant, model.support
    estimate = plant.estimate(cases)
    forecast = plant.as_read(plant.predict(estimate, control.to(plant.device)))
    known = cases.latest(plant.memory)
    reasons = support.objections(
        replace(known, control=torch.cat([known.control, control], 1)),
        estimate.reconstruction_error,
        model.task,
    )
    for i in support.strays(forecast).nonzero().flatten().tolist():
        reasons[i] = reasons[i] or "outside the logs: the predicted run is unlike any logged"
    if model.findings.obstacles:
        reasons = [f"the logs cannot support it: {model.findings.obstacles[0].removesuffix('.')}"] * len(
            cases
        )
    return _banded(model, forecast, history) | {
        "flagged": np.array([bool(reason) for reason in reasons]),
        "reason": np.array(reasons),
    }


def _banded(model: Model, forecast: Forecast, history: int) -> Arrays:
    arrays, substeps = {}, model.plant.layout.substeps
    for edge, margin in zip(("upper", "lower"), model.band(history), strict=True):
        for side, width in zip(margin.sides, margin.widths(forecast), strict=True):
            mean = getattr(forecast.runs, side.name).double()
            width = (
                torch.nn.functional.pad(width[:, substeps - 1 :: substeps].double(), (0, 0, 1, 0))
                .nan_to_num()
                .clamp_max(1e300)
            )
            arrays[f"predicted_{side.name}"] = mean.cpu().numpy()
            arrays[f"{edge}_{side.name}"] = (mean + side.sign * width.view_as(mean)).cpu().numpy()
    return arrays


@dataclass(frozen=True)
class Validation:
    """How a model predicts logs over its horizon. `str` gives it in words, and `figures()` as plain values.

    Errors are root mean squares of the state, in its units.

    Attributes:
        windows: The stretches of the logs that were predicted. They overlap in a series.
        error, arx_error, hold_error: Of the model, of ARX on the same logs, and of holding the last value.
        coverage: What each edge of the band should hold with over a whole horizon.
        upper_missed, lower_missed: The share of the windows that pass that edge at some step and value.
        half_width: The band's mean.
        feedback: Whether the training logs were made under feedback.
        seen: Whether these logs hold some that the model was trained on, which flatters it.
        names: One for each value of the state and then of the output.
        errors: For "model", "ARX" and "hold", the error (steps, values) along the horizon.
        examples: A few windows: `measured` (windows, history + steps + 1, values), `control`, and
            `predicted`, `lower` and `upper` (windows, steps + 1, values).
        step_responses: (controls, steps + 1, values), from those windows, per unit of each control.
    """

    windows: int
    horizon: int
    error: float
    arx_error: float
    hold_error: float
    coverage: float
    upper_missed: float
    lower_missed: float
    half_width: float
    feedback: bool
    seen: bool
    model: str
    names: list[str] = field(repr=False)
    errors: Arrays = field(repr=False)
    examples: Arrays = field(repr=False)
    step_responses: np.ndarray = field(repr=False)

    def figures(self) -> dict[str, Any]:
        """The single figures, and the errors along the horizon for the state as a whole."""
        single = {part.name: getattr(self, part.name) for part in fields(self) if part.repr}
        states = [name.startswith("state") for name in self.examples["roles"]]
        along = {name: np.sqrt(np.nanmean(error[:, states] ** 2, 1)) for name, error in self.errors.items()}
        return single | {
            "error_by_step": {
                name: [None if np.isnan(x) else x for x in error.tolist()] for name, error in along.items()
            }
        }

    def __str__(self) -> str:
        lines = [
            f"Model: {self.model}.",
            f"{'Feedback' if self.feedback else 'No feedback'} was found in its training logs.",
            f"Error over {self.horizon} steps, on {self.windows:,} windows: {self.error:.3g} root mean "
            f"square, beside {self.arx_error:.3g} for ARX and {self.hold_error:.3g} for holding "
            "the last reading.",
            f"Readings rise above the {100 * self.coverage:g}% band, which is ±{self.half_width:.3g} on "
            f"average, in {self.upper_missed:.1%} of the windows, and fall below it in "
            f"{self.lower_missed:.1%}.",
        ]
        if self.error > 1.1 * min(self.arx_error, self.hold_error):
            lines.append(
                "A simpler rule predicts better. Check these logs' units, and if they are right, train on "
                "these logs too."
            )
        if max(self.upper_missed, self.lower_missed) > 2 * (1 - self.coverage) + 0.05:
            lines.append(
                "The band is missed more often than it should be. Calibrate with these runs, or "
                "train on them too."
            )
        if self.seen:
            lines.append(
                "The model was trained on some of these logs, which flatters it. Validate on later ones."
            )
        return "\n".join(lines)

    @classmethod
    @torch.no_grad()
    def of(cls, model: Model, arrays: Mapping[str, Any]) -> "Validation":
        logs = Logs.like(arrays, model.plant.layout, shorter=True)
        layout, count = logs.layout, model.plant.layout.size("state")
        plant, criteria = replace(model.plant, layout=layout), type(model.criteria)(model.task, layout)
        arx = replace(
            plant, dynamics=model.reference or reference_of(model.held_out.runs, model.plant), balance=None
        )
        windows = logs[logs.spaced(min(MOST_WINDOWS, max(logs.holding(WINDOW_VALUES), SHOWN)))].read()
        parts = []
        for piece in HeldOut(windows, torch.full((len(windows),), -1), torch.ones(len(windows))).pieces():
            bands = _banded(model, plant.hindcast(piece.runs, criteria)[1], layout.history)
            runs, peer = piece.runs.coarsened(layout.substeps), arx.hindcast(piece.runs, criteria)[1].runs
            edges = {
                edge: _side_by_side({name: bands.get(f"{edge}_{name}") for name in READINGS})
                for edge in ("predicted", "lower", "upper")
            }
            parts.append(
                edges
                | {
                    "measured": _side_by_side(vars(runs)),
                    "ARX": _side_by_side(vars(peer)),
                    "control": flat(runs.control).numpy(),
                }
            )
        found = joined(parts)
        true = found["measured"][:, layout.history :]
        held = interpolated(torch.from_numpy(found["measured"][:, : layout.history + 1]))[:, -1:].numpy()
        squares = {
            name: np.square(guess - true)[:, 1:]
            for name, guess in (("model", found["predicted"]), ("ARX", found.pop("ARX")), ("hold", held))
        }
        counted = np.isfinite(true[:, 1:]).sum(0)
        shown = np.linspace(0, len(true) - 1, min(SHOWN, len(true))).astype(int)
        roles = np.repeat(READINGS, [layout.size(name) for name in READINGS])
        error, arx_error, hold_error = (
            float(np.sqrt(np.nanmean(square[..., :count]))) for square in squares.values()
        )
        return cls(
            windows=len(true),
            horizon=layout.steps,
            error=error,
            arx_error=arx_error,
            hold_error=hold_error,
            coverage=model.task.margin.coverage,
            upper_missed=float((true > found["upper"])[:, 1:].any((1, 2)).mean()),
            lower_missed=float((true < found["lower"])[:, 1:].any((1, 2)).mean()),
            half_width=float((found["upper"] - found["lower"])[:, 1:, :count].mean() / 2),
            feedback=model.findings.feedback,
            seen=model.has_seen(logs),
            model=model.plant.dynamics.description,
            names=[label for name in READINGS for label in model.task.labels(name, layout.size(name))],
            errors={
                name: np.sqrt(np.nansum(square, 0) / np.where(counted, counted, np.nan))
                for name, square in squares.items()
            },
            examples={name: array[shown] for name, array in found.items()} | {"roles": roles},
            step_responses=_step_responses(
                model,
                Cases.from_logs(windows[torch.from_numpy(shown)], criteria),
                windows[torch.from_numpy(shown)].coarsened(layout.substeps).between(layout.history),
            ),
        )


def _step_responses(model: Model, cases: Cases, runs: Runs) -> np.ndarray:
    """Each control is held at its first value in these windows, a little above it and a little below."""
    plant, (low, high) = model.plant, model.support.control
    estimate, held = (
        plant.estimate(cases),
        flat(runs.control)[:, :1].expand(-1, runs.steps, -1).to(plant.device).double(),
    )
    responses = []
    for i in range(min(len(low), MOST_RESPONSES)):
        step = STEP * (high - low) * (torch.arange(len(low), device=low.device) == i)
        above, below = (
            _side_by_side(vars(plant.predict(estimate, (held + sign * step / 2).view_as(runs.control)).runs))
            for sign in (1, -1)
        )
        responses.append((above - below).mean(0) / (float(step[i]) or np.inf))
    return np.stack(responses)


def _side_by_side(arrays: Mapping[str, Any]) -> np.ndarray:
    """The state's values and then the output's: (runs, frames, values)."""
    return np.concatenate(
        [
            flat(torch.as_tensor(arrays[name])).double().cpu().numpy()
            for name in READINGS
            if arrays[name] is not None
        ],
        2,
    )
