"""A plain account of a trained model: its error, its margin, and whether the logs can support the task."""

import math
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from pdeguard.conformal.quantile import runs_needed
from pdeguard.control.data.cases import Cases
from pdeguard.control.data.runs import Runs, flat
from pdeguard.control.data.series import interpolated
from pdeguard.control.models.codec import affine, regress
from pdeguard.control.models.physics import Physics
from pdeguard.control.models.plant import PlantModel
from pdeguard.control.safety.hindcast import HeldOut, Hindcast
from pdeguard.control.safety.support import Support
from pdeguard.control.task.criteria import Criteria

if TYPE_CHECKING:
    from pdeguard.control.model import Model

MOST_ACTUATORS = 64  # more values than this are a control field, whose values need not move apart
SPIKE = 100.0  # times the range of nearly all runs
LOCKED = 1e-3  # the share of an actuator's variance that is its own, below which it never moved alone


@dataclass(frozen=True)
class Account:
    """Figures from windows of the logs that the model was not fitted to. `str` gives them in words.

    Attributes:
        held_out: The runs as long as a plan that those windows add up to.
        error: The root-mean-square error of the state over the horizon, in its units.
        relative_error: The same beside the logs' spread, with each value on its own scale.
        memory: The earlier steps that the model reads.
        coverage: The chance with which the margins are meant to hold.
        margins: For each limit, a usual plan's margin at its widest step.
        effective_size: The independent runs that the windows are worth.
        safe_share: The share of the windows that keep the limits after their first state.
        inside_share: The share that are predicted to stay inside the margin.
        obstacles: Why the logs cannot support a plan. With any, every case is refused.
        model: The kind of model that was chosen.
        feedback: Whether the logs were found to be made under feedback.
        parameters: For `dynamics=`, each fitted parameter's value, and `parameter_errors` its standard error.
        notes: Further sentences on the model and the logs.
    """

    held_out: int
    error: float
    relative_error: float
    memory: int
    coverage: float
    margins: dict[str, float]
    effective_size: float
    safe_share: float
    inside_share: float
    obstacles: list[str]
    notes: list[str]
    model: str
    feedback: bool
    parameters: dict[str, float | list] = field(default_factory=dict)
    parameter_errors: dict[str, float | list] = field(default_factory=dict)

    def __str__(self) -> str:
        margins = ", ".join(f"{width:.3g} on {label}" for label, width in self.margins.items())
        fitted = (
            f"{name} = {_digits(value, 5)} ± {_digits(self.parameter_errors[name], 2)}"
            for name, value in self.parameters.items()
        )
        lines = [
            f"Model: {'; '.join([self.model, *fitted])}.",
            f"Error on {self.held_out} held-out runs: {self.error:.3g} root mean square, "
            f"{100 * self.relative_error:.2g}% of the logs' spread.",
            f"Margin for {100 * self.coverage:g}% coverage, an estimate from logs: up to {margins} "
            f"(effective sample size {self.effective_size:.0f}).",
            f"{100 * self.safe_share:.0f}% of those runs stay safe, and "
            f"{100 * self.inside_share:.0f}% are "
            "predicted inside the margin.",
            *self.notes,
            *(
                f"The logs may not support this task, so plans are refused: {obstacle}"
                for obstacle in self.obstacles
            ),
        ]
        return "\n".join(lines if self.obstacles else [*lines, "The logs support this task."])

    @classmethod
    @torch.no_grad()
    def of(cls, model: "Model") -> "Account":
        plant, criteria, margin = model.plant, model.criteria, model.margin
        hindcast = Hindcast.of(model.held_out.pieces(), plant, criteria)
        safe = inside = torch.ones(len(model.held_out), dtype=torch.bool, device=plant.device)
        for side, runs, scale in zip(criteria.sides, hindcast.sides, margin.scales, strict=True):
            upper = runs.predicted + margin.quantile * scale.of_logged(runs)
            safe, inside = (
                kept & ~(values > side.sign * side.bound).any((1, 2))
                for kept, values in ((safe, runs.true), (inside, upper))
            )
        error, relative = _errors(model.held_out, plant, criteria)

        notes = _locked_actuators(model)
        if model.findings.feedback:
            notes.append(
                "The controls answer the readings, so models were compared on one-step errors, which "
                "feedback does not bias."
            )
        if (substeps := plant.layout.substeps) > 1:
            notes.append(f"The model takes {substeps} steps to each of a plan's, and limits hold at all.")
        if margin.effective_size < runs_needed(coverage := model.task.margin.coverage):
            notes.append(
                f"The logs hold too few independent runs to count off {100 * coverage:g}% of them, so the "
                "margin takes its tail from Gaussian errors, or from the worst window if that is larger."
            )
        if (memory := plant.memory) > model.task.plant.history and plant.layout.history:
            notes.append(f"The model reads {memory} steps of history. A case with less gets a wider margin.")
        elif memory > model.task.plant.history:
            notes.append(
                f"The plant has memory: the model reads {memory} earlier steps. A case with no history is "
                "taken to start as the logged runs did; if they start in motion, set [plant] history."
            )
        if not inside.any() or (inside.sum() < safe.sum() / 2 and (margin.typical > margin.size).any()):
            notes.append(
                "The margin leaves little room, so expect refusals. Train for longer, log more, or shorten "
                "[plant] horizon."
            )
        for side, scale in zip(criteria.sides, margin.scales, strict=True):
            gap = side.sign * side.bound - float(scale.frontier.max())
            if gap > scale.error.max() + 0.1 * scale.spread.max():
                notes.append(
                    f"Few held-out runs peak near {side.label}, so over the last {gap:.3g} the margin widens."
                )
        fitted = plant.dynamics.parameters() if isinstance(plant.dynamics, Physics) else {}
        return cls(
            held_out=round(float(model.held_out.share.sum())),
            error=error,
            relative_error=relative,
            memory=plant.memory,
            coverage=coverage,
            margins={
                side.label: width for side, width in zip(criteria.sides, margin.typical.tolist(), strict=True)
            },
            effective_size=margin.effective_size,
            safe_share=float(safe.double().mean()),
            inside_share=float(inside.double().mean()),
            obstacles=list(model.findings.obstacles),
            notes=notes,
            model=plant.dynamics.description,
            feedback=model.findings.feedback,
            parameters={name: value.tolist() for name, (value, _) in fitted.items()},
            parameter_errors={name: spread.tolist() for name, (_, spread) in fitted.items()},
        )


def obstacles_of(held_out: HeldOut, plant: PlantModel, criteria: Criteria, support: Support) -> list[str]:
    """What these windows show to be wrong with the logs, whatever the limits."""
    found = _spikes(support, held_out.runs.map(interpolated))
    # A few windows to each of their lengths say as much as all.
    sample = held_out[:: len(held_out) // min(500, int(4 * held_out.share.sum()) + 50) + 1]
    if not _effect(sample, plant, criteria) > _errors(sample, plant, criteria)[1] / 2:
        found.append(
            "the controls' effect is lost in the model's error. Log a test in which the controls, or their "
            "set-points, take larger random steps, or log what else drives the plant."
        )
    return found


@torch.no_grad()
def _errors(held_out: HeldOut, plant: PlantModel, criteria: Criteria) -> list[float]:
    """The root-mean-square error, and the same standardised."""
    layout, rows = plant.layout, []
    for piece in held_out.pieces():
        predicted = plant.hindcast(piece.runs, criteria, piece.fold)[1].runs
        true = piece.runs.to(plant.device).coarsened(layout.substeps).between(layout.history)
        error = flat(predicted.state - true.state)[:, 1:].double().square().nanmean((1, 2))
        rows.append(torch.stack([error, _distance(predicted, true, plant, criteria)], 1))
    return torch.cat(rows).nanmean(0).sqrt().tolist()


@torch.no_grad()
def _effect(held_out: HeldOut, plant: PlantModel, criteria: Criteria) -> float:
    """The standardised root-mean-square effect of another window's control."""
    layout, rows = plant.layout, []
    for piece in held_out.pieces():
        estimate = plant.estimate(Cases.from_logs(piece.runs, criteria))
        control = piece.runs.to(plant.device).coarsened(layout.substeps).between(layout.history).control
        own, other = (plant.predict(estimate, c).runs for c in (control, control.roll(len(control) // 2, 0)))
        rows.append(_distance(own, other, plant, criteria))
    return float(torch.cat(rows).nanmean().sqrt())


def _distance(first: Runs, second: Runs, plant: PlantModel, criteria: Criteria) -> Tensor:
    """(runs,), their standardised mean square difference."""
    names = ["state", "output"] if criteria.needs_output else ["state"]
    gaps = (
        flat(getattr(first, n) - getattr(second, n))[:, 1:] / getattr(plant.coding, n).scale for n in names
    )
    return torch.stack([gap.square().nanmean(1).nansum(1) for gap in gaps]).mean(0)


def _digits(value: float | list, digits: int) -> str:
    return np.array2string(
        np.array(value), formatter={"float_kind": lambda x: f"{x:.{digits}g}"}, max_line_width=10**6
    )


def _spikes(support: Support, runs: Runs) -> list[str]:
    """An obstacle for each array with a value far beyond the rest, which sets the scale for them all."""
    found = []
    for name, frames in runs.tensors().items():
        if not frames.numel():
            continue
        values, logged = flat(frames), getattr(support, name).cpu()
        if values.shape[2] > MOST_ACTUATORS:  # a field's far cells seldom move, so it is judged whole
            values, logged = values.flatten(1)[..., None], torch.stack(logged.aminmax())[:, None]
        low, high = values.amin(1).double().quantile(0.1, 0), values.amax(1).double().quantile(0.9, 0)
        spiked = (high > low) & (logged[1] - logged[0] > SPIKE * (high - low))
        for i in spiked.nonzero().flatten().tolist()[:1]:
            found.append(
                f"`{name}` spans {logged[0, i]:.4g} to {logged[1, i]:.4g}, where nearly all runs keep within "
                f"{low[i]:.4g} to {high[i]:.4g}. Give the range of good readings as [table] valid, "
                "and train again."
            )
    return found


def _locked_actuators(model: "Model") -> list[str]:
    """A note for each actuator that has settings, stood still, or only moved with the others or the state."""
    layout, coding = model.plant.layout, model.plant.coding
    count = math.prod(layout.control)
    if count > MOST_ACTUATORS:
        return []
    runs = model.held_out.runs.map(interpolated).to(model.plant.device)
    controls = coding.control.standardise(flat(runs.control)).flatten(0, 1)
    known = [coding.state.encode(flat(runs.state[:, :-1])), coding.disturbance.encode(flat(runs.disturbance))]
    names = list(getattr(model.task.table, "control", None) or range(count))
    notes = []
    for i, (low, high) in enumerate(model.support.control.T.tolist()):
        own, others = controls[:, i : i + 1], torch.cat([controls[:, :i], controls[:, i + 1 :]], 1)

        def follows(inputs: Tensor, own: Tensor = own) -> bool:
            return bool((own - affine(inputs, regress(inputs, own, ridge=1e-9))).var() < LOCKED * own.var())

        if increment := float(model.actuators.increment[i]):
            notes.append(
                f"Plans hold actuator {names[i]} to settings {increment:g} apart. If it can take the values "
                "between, and acts in proportion there, give it 0 in [control] increment."
            )
        if low == high:
            how = f"it stays at {low:g}"
        elif follows(others):
            how = "it follows the other actuators"
        elif follows(torch.cat([others, torch.cat(known, -1).flatten(0, 1)], 1)):
            how = "it follows the state or the disturbances"
        else:
            continue
        notes.append(
            f"Actuator {names[i]} never moved on its own in the logs: {how}, so its own effect is unknown."
        )
    return notes
