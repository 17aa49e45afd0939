"""What a model knows of a plant's sensors and actuators. An audit reaches into the model only here."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from pdeguard.control.certify.digits import SINGLE, least_gap, saving_unit, span_of
from pdeguard.control.certify.plausibility import Sensors, Watch
from pdeguard.control.data.cases import Cases
from pdeguard.control.data.runs import READINGS, Runs, Selection, flat
from pdeguard.control.data.series import interpolated
from pdeguard.control.task.criteria import spread

if TYPE_CHECKING:
    from pdeguard.control.model import Model

ROUNDING, COARSEST_ROUNDING = 1e-3, 0.02  # of an actuator's logged range
HELD_OUT_VALUES = 2**22  # enough to measure the model's error on


def measured(model: Model) -> list[str]:
    """Which of "state" and "output" the plant has."""
    return [name for name in ("state", "output") if model.criteria.layout.size(name)]


@torch.no_grad()
def predict(model: Model, cases: Cases, control: Tensor) -> Runs:
    """The model's runs under a control (cases, steps, ...), on the CPU."""
    runs = model.plant.predict(model.plant.estimate(cases), control.to(model.plant.device)).runs
    return runs.map(lambda value: value.cpu().double())


@torch.no_grad()
def predict_each_step(model: Model, runs: Runs) -> Runs:
    """Each frame after the first, from the frames before it. Readings past the logs count as the nearest."""
    within = {
        name: flat(interpolated(values)).clamp(*getattr(model.support, name).cpu().double()).view_as(values)
        for name, values in vars(runs).items()
        if name in READINGS
    }
    plant, frames = model.plant, [runs.between(0, 0)]
    given = Runs(**within, control=runs.control, disturbance=runs.disturbance)
    for step in range(runs.steps):
        past, now = given.between(max(step - plant.memory, 0), step), given.between(step, step + 1)
        estimate = plant.estimate(Cases(**past.tensors(), forecast=now.disturbance), elapsed=step)
        frames.append(plant.predict(estimate, now.control.to(plant.device)).runs.between(1))
    joined = {
        name: torch.cat([getattr(part, name).cpu().double() for part in frames], 1) for name in READINGS
    }
    return Runs(**joined, control=runs.control, disturbance=runs.disturbance)


def sensors_of(model: Model, steps: int | None = None) -> dict[str, Sensors]:
    """The logged ranges and the held-out errors of the state, and of the output if there is one.

    The typical error is that of predictions up to so many `steps` ahead, or over the whole horizon.
    """
    layout = model.criteria.layout
    logs = model.held_out[:: len(model.held_out) // max(16, HELD_OUT_VALUES // layout.values) + 1]
    true = logs.runs.coarsened(layout.substeps).map(interpolated).between(layout.history)
    with torch.no_grad():
        predicted = model.plant.hindcast(logs.runs, model.criteria, logs.fold)[1].runs.map(
            lambda value: value.cpu().double()
        )
    found = {}
    for name in measured(model):
        error = flat(getattr(true, name) - getattr(predicted, name))[:, 1:].abs().numpy()
        labels = model.task.labels(name, error.shape[2])
        logged = getattr(model.support, name).cpu().double().numpy()
        resolution = least_gap(flat(getattr(true, name)).double().numpy())
        typical, worst = np.median(error[:, :steps], (0, 1)), error.max((0, 1))
        found[name] = Sensors(logged, typical, worst, resolution, np.array(labels))
    return found


def watches_of(model: Model, name: str) -> list[Watch]:
    """What each limit reads of the state or the output. A Python score may read anything, either way."""
    watches = []
    for side in model.criteria.sides:
        if not isinstance(side.watched, Selection):
            watches += [Watch(slice(None), 1), Watch(slice(None), -1)]
        elif side.watched.of == name:
            index = side.watched.index
            watches.append(Watch(index if isinstance(index, slice) else index.numpy(), side.sign))
    return watches


def altered(model: Model, control: Tensor, planned: Tensor) -> Tensor:
    """The rows whose control differs from the plan by more than a plant's rounding of set-points."""
    control, planned = flat(control), flat(planned)
    span = torch.from_numpy(span_of(model.support.control.cpu().double().numpy()))
    gap = (control - planned).abs()
    shape = model.criteria.layout.control
    stated = spread(model.task.control.resolution or 0.0, shape, "[control] resolution").flatten()
    saved = torch.from_numpy(sum(saving_unit(part.numpy(), span.numpy()) for part in (control, planned)))
    near = gap <= torch.maximum(stated, ROUNDING * span) + saved
    single = SINGLE * control.abs()
    place = 10 ** (COARSEST_ROUNDING * span).log10().floor()
    for unit in (place, place / 10):  # rounded or cut to some decimal place
        near |= (gap <= unit) & ((control - unit * (control / unit).round()).abs() < 1e-3 * unit + single)
    return ~near.flatten(1).all(1)
