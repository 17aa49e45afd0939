"""The part b of a model's one-step error that is a function of the state and the inputs.

Logged controls move about, so b averages out along a logged run. A plan holds still, and then b adds up.
With e a step's error, and e′ that of the most alike step in another part of the logs, b² = E[e e′]: the two
share their bias, and not their noise. In many dimensions no two steps are alike, and this finds no bias.
"""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from pdeguard.control.models.observer import window_of
from pdeguard.control.models.plant import PlantModel
from pdeguard.control.safety.hindcast import HeldOut
from pdeguard.control.safety.replay import ORIGINS, Followed

WINDOWS = 400  # with ORIGINS steps each, they resolve a bias of a quarter of the error
SURE = 3.0  # standard errors that b² is lowered by, so that noise alone leaves none


@torch.no_grad()
def with_errors(plant: PlantModel, held_out: HeldOut) -> PlantModel:
    """With the root mean squares of e and b, for each code, in one of the model's steps."""
    layout, s = plant.layout, plant.layout.substeps
    steps = layout.history + np.unique(np.linspace(0, layout.steps - 1, ORIGINS).astype(int))
    logs = Followed(plant, held_out[:: len(held_out) // WINDOWS + 1], steps.tolist())
    following, stops = logs.z[:, (steps + 1) * s], plant.dynamics.stops
    first, x = layout.history * s, logs.state(layout.history, window_of(plant))
    run = plant.dynamics.followed(x, logs.v[:, first:], torch.from_numpy(logs.z[:, first + 1 :]).to(logs.v))
    predicted = following - logs.errors if run is None else run[:, steps - first].double().cpu().numpy()
    errors = following - (predicted if stops is None else predicted.clip(*stops))
    now = np.concatenate([logs.z[:, steps * s], logs.v[:, steps * s].cpu()], 2)
    size = torch.from_numpy(errors).square().nanmean((0, 1)).nan_to_num().sqrt().float()
    return replace(plant, error=size / s, bias=_shared(now, predicted, errors) / s)


def _shared(now: np.ndarray, predicted: np.ndarray, errors: np.ndarray) -> Tensor:
    """√E[e e′], from arrays (windows, steps, ·). The prediction tells steps apart by their hidden state."""
    rows, r = np.concatenate([now, predicted, errors], 2, dtype=np.float32), errors.shape[2]
    window, step = np.nonzero(np.isfinite(rows).all(2))
    # Windows that overlap hold the same step, which must count once.
    _, once = np.unique(now[window, step], axis=0, return_index=True)
    steps, early = rows[window[once], step[once]], window[once] < len(rows) / 2
    first, second = torch.from_numpy(steps[early]), torch.from_numpy(steps[~early])
    if min(len(first), len(second)) < 2:
        return torch.zeros(r)
    products = first[:, -r:] * second[torch.cdist(first[:, :-r], second[:, :-r]).argmin(1), -r:]
    return (products.mean(0) - SURE * products.std(0) / len(products) ** 0.5).relu().sqrt()
