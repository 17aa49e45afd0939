"""What a model knows of a plant's sensors. An audit reaches into the model here and nowhere else."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from pdeguard.control.certify.digits import least_gap
from pdeguard.control.certify.plausibility import Sensors, Watch
from pdeguard.control.data.cases import Cases
from pdeguard.control.data.runs import Runs, Selection, flat
from pdeguard.control.data.series import interpolated

if TYPE_CHECKING:
    from pdeguard.control.model import Model

HELD_OUT_VALUES = 2**22  # enough to measure the model's error on


def measured(model: Model) -> list[str]:
    """Which of "state" and "output" the plant has."""
    return [name for name in ("state", "output") if model.criteria.layout.size(name)]


@torch.no_grad()
def predict(model: Model, cases: Cases, control: Tensor) -> Runs:
    """The model's runs under a control (cases, steps, ...), on the CPU."""
    runs = model.plant.predict(model.plant.estimate(cases), control.to(model.plant.device)).runs
    return runs.map(lambda value: value.cpu().double())


def sensors_of(model: Model) -> dict[str, Sensors]:
    """The logged ranges and the held-out errors of the state, and of the output if there is one."""
    layout = model.criteria.layout
    logs = model.held_out[:: len(model.held_out) // max(16, HELD_OUT_VALUES // layout.values) + 1]
    true = logs.runs.coarsened(layout.substeps).map(interpolated).between(layout.history)
    with torch.no_grad():
        predicted = model.plant.hindcast(logs.runs, model.criteria, logs.fold)[1].runs.map(
            lambda value: value.cpu().double()
        )
    found = {}
    for name in measured(model):
        error = flat(getattr(true, name) - getattr(predicted, name))[:, 1:].flatten(0, 1).abs().numpy()
        labels = model.task.labels(name, error.shape[1])
        logged = getattr(model.support, name).cpu().double().numpy()
        resolution = least_gap(flat(getattr(true, name)).double().numpy())
        found[name] = Sensors(logged, np.median(error, 0), error.max(0), resolution, np.array(labels))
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
