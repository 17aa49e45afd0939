"""A plain account of a trained model: its error, its margin, and whether the logs can support the task."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from pdeguard.control.data.cases import Cases
from pdeguard.control.data.runs import Runs, flat
from pdeguard.control.model import Model
from pdeguard.control.models.codec import affine, regress
from pdeguard.control.optimize.judge import Judge
from pdeguard.control.safety.margin import Hindcast

MOST_ACTUATORS = 64  # more values than this are a control field, whose values need not move apart
SPIKE = 100.0  # times the range of nearly all runs
LOCKED = 1e-3  # the share of an actuator's variance that is its own, below which it never moved alone


@dataclass(frozen=True)
class Account:
    """Figures from the held-out runs. `str` gives them in words."""

    held_out: int
    error: float  # root mean square, in the state's units
    relative_error: float  # beside the logs' spread, with each value on its own scale
    memory: int  # earlier steps that the dynamics read
    coverage: float
    margins: dict[str, float]  # for each limit, at a typical doubt
    effective_size: float
    safe_share: float  # after their first state
    inside_share: float
    obstacles: list[str]  # why the logs cannot support the task; empty where they can
    notes: list[str]

    def __str__(self) -> str:
        margins = ", ".join(f"{width:.3g} on {label}" for label, width in self.margins.items())
        lines = [
            f"Error on {self.held_out} held-out runs: {self.error:.3g} root mean square, "
            f"{100 * self.relative_error:.2g}% of the logs' spread.",
            f"Margin for {100 * self.coverage:g}% coverage, an estimate from logs: {margins} "
            f"(effective sample size {self.effective_size:.0f}).",
            f"{100 * self.safe_share:.0f}% of those runs stay safe, and {100 * self.inside_share:.0f}% are "
            "predicted inside the margin.",
            *self.notes,
            *(f"The logs may not support this task: {obstacle}" for obstacle in self.obstacles),
        ]
        return "\n".join(lines if self.obstacles else [*lines, "The logs support this task."])

    @classmethod
    @torch.no_grad()
    def of(cls, model: Model) -> "Account":
        surrogate, criteria, margin = model.surrogate, model.criteria, model.margin
        runs = model.held_out[1]
        hindcast = Hindcast.of(runs.chunks(), surrogate, criteria)
        safe = float((hindcast.score <= 0).all(1).double().mean())
        inside = float((hindcast.predicted_score + margin.width(hindcast.doubt) <= 0).all(1).double().mean())
        error, relative, effect = (
            torch.cat([_errors(model, chunk) for chunk in runs.chunks()]).mean(0).sqrt().tolist()
        )

        both = Runs.join(list(model.held_out))
        obstacles, notes = _spikes(model, both), _locked_actuators(model, both)
        if not relative < 0.5:
            obstacles.append(
                "the model misses much of what happens. Train longer, or log what else drives the plant."
            )
        if not effect > relative / 2:
            obstacles.append("the controls' effect is lost in the model's error. Log larger moves.")
        if not inside:
            cause = "the margin leaves no room" if safe else "none is safe, so every plan is an extrapolation"
            obstacles.append(f"no held-out run is inside the margin; {cause}.")
        elif inside < safe / 2 and (margin.typical > margin.size).any():
            obstacles.append(
                "the margin is wider than the spread of what it guards. Train longer, or log more runs."
            )
        if (memory := surrogate.dynamics.lags - 1) > surrogate.history:
            notes.append(
                f"The plant has memory: the model reads {memory} earlier steps. A case with no history is "
                "taken to start as the logged runs did; if they start in motion, set [plant] history."
            )
        notes += _unvisited_limits(model)
        widths = margin.typical.tolist()
        return cls(
            held_out=len(runs),
            error=error,
            relative_error=relative,
            memory=memory,
            coverage=model.task.margin.coverage,
            margins={side.label: width for side, width in zip(criteria.sides, widths, strict=True)},
            effective_size=float(margin.effective_size),
            safe_share=safe,
            inside_share=inside,
            obstacles=obstacles,
            notes=notes,
        )


def _errors(model: Model, runs: Runs) -> Tensor:
    """For each run: the squared error, the same standardised, and the effect of another control."""
    surrogate = model.surrogate
    situation = surrogate.situate(Cases.from_logs(runs, model.criteria))
    true = runs.between(surrogate.history).to(surrogate.device)
    own, other = (surrogate.predict(situation, c).runs for c in (true.control, true.control.roll(1, 0)))

    def distance(runs: Runs) -> Tensor:
        names = ["state", "output"] if model.criteria.needs_output else ["state"]
        gaps = (
            flat(getattr(runs, n) - getattr(own, n))[:, 1:] / getattr(surrogate.coding, n).scale
            for n in names
        )
        return torch.stack([gap.square().sum(2).mean(1) for gap in gaps]).mean(0)

    return torch.stack(
        [flat(own.state - true.state)[:, 1:].square().mean((1, 2)), distance(true), distance(other)], 1
    )


def _unvisited_limits(model: Model) -> list[str]:
    """A note for each limit whose reserve matters more than its margin."""
    margin = model.margin
    notable = torch.maximum(margin.typical, 0.01 * margin.size)
    return [
        f"Few held-out runs peak near {side.label}, so the error there is unknown, and plans keep a further "
        f"{reserve.min():.3g} clear of it."
        for side, reserve, least in zip(model.criteria.sides, Judge(model).reserves, notable, strict=True)
        if reserve.min() > least
    ]


def _spikes(model: Model, runs: Runs) -> list[str]:
    """An obstacle for each array with a value far beyond the rest, which sets the scale for them all."""
    found = []
    for name, frames in runs.tensors().items():
        if not frames.numel():
            continue
        values, logged = flat(frames), getattr(model.support, name).cpu()
        if values.shape[2] > MOST_ACTUATORS:  # a field's far cells seldom move, so it is judged whole
            values, logged = values.flatten(1)[..., None], torch.stack(logged.aminmax())[:, None]
        low, high = values.amin(1).double().quantile(0.02, 0), values.amax(1).double().quantile(0.98, 0)
        spiked = (high > low) & (logged[1] - logged[0] > SPIKE * (high - low))
        for i in spiked.nonzero().flatten().tolist()[:1]:
            found.append(
                f"`{name}` spans {logged[0, i]:.4g} to {logged[1, i]:.4g}, where nearly all runs keep within "
                f"{low[i]:.4g} to {high[i]:.4g}. Remove the runs with failed readings, and train again."
            )
    return found


def _locked_actuators(model: Model, runs: Runs) -> list[str]:
    """A note for each actuator that has settings, stood still, or only moved with the others or the state."""
    layout, coding = model.surrogate.layout, model.surrogate.coding
    count = math.prod(layout.control)
    if count > MOST_ACTUATORS:
        return []
    runs = runs.to(model.surrogate.device)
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
