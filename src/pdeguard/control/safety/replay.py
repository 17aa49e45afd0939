"""A loop's own predictor, run along logs that its model was not fitted to.

It follows each window's readings, learns a lasting disturbance as it goes, and predicts from each step on.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from pdeguard.control.data.series import interpolated
from pdeguard.control.models.disturbance import Disturbance
from pdeguard.control.models.dynamics import Coded
from pdeguard.control.models.observer import Observer
from pdeguard.control.safety.hindcast import HeldOut

Array = np.ndarray

ORIGINS = 20  # the steps of a window that are predicted from, at most, and as many before them are followed


@dataclass(frozen=True)
class Replay:
    """All is in codes."""

    predicted: Array  # (origins · windows, frames, r), NaN past a window's end
    errors: Array  # the same, and NaN where there was no reading
    count: float  # the independent origins that those are worth
    lengths: Array  # some numbers of known steps, from 0 to all that the predictor reads
    shifts: Array  # (lengths, windows, frames, r), what each changes in the prediction from all of them

    @classmethod
    @torch.no_grad()
    def of(cls, observer: Observer, windows: HeldOut) -> "Replay":
        plant, history, steps = observer.plant, observer.plant.layout.history, observer.plant.layout.steps
        s, count = plant.layout.substeps, len(windows)
        coded = plant.coding.encode(windows.runs.to(plant.device), history)
        times = plant.times(-history, steps).repeat_interleave(s, 0).expand(count, -1, -1)
        z, v = coded.z, torch.cat([coded.v, times], 2)
        readings, filled, inputs = z[:, ::s], interpolated(z[:, ::s]), v.unflatten(1, (-1, s)).mean(2)

        def prediction(now: int, known: int, coming: Tensor, lasting: Array) -> Array:
            first = max(now - known, 0)
            past = torch.cat([filled[:, first, None], readings[:, first + 1 : now + 1]], 1)
            x = plant.observe(Coded(past, inputs[:, first:now]))
            drift = torch.from_numpy(observer.drift(lasting)).to(z)
            return _array(plant.dynamics.simulate(x, coming, drift, windows.fold).mean)

        true, origins = _array(z), min(steps, ORIGINS)
        predicted, errors = np.full((2, origins, count, steps * s, true.shape[2]), np.nan)
        disturbances = [Disturbance.none(true.shape[2])] * count
        for now in range(max(history - ORIGINS, 0), history + origins):
            lasting = np.array([observer.lasting(disturbance) for disturbance in disturbances])
            run = prediction(
                now, observer.window, v[:, now * s : None if now >= history else (now + 1) * s], lasting
            )
            error = true[:, now * s + 1 :][:, : run.shape[1]] - run
            if now >= history:
                predicted[now - history, :, : run.shape[1]], errors[now - history, :, : run.shape[1]] = (
                    run,
                    error,
                )
            own = (error[:, s - 1] + lasting) / observer.noise
            disturbances = [
                disturbance.after(row) for disturbance, row in zip(disturbances, own, strict=True)
            ]

        # These need no outcome, so they start from a window's end, under any of its inputs.
        enough = min(observer.window, history + steps)
        lengths = np.unique(
            [0, min(history, enough), enough, *(2**power for power in range(enough.bit_length()))]
        )
        runs = np.stack(
            [prediction(history + steps, known, v[:, history * s :], 0 * lasting) for known in lengths]
        )
        independent = min(origins, (history + steps) * float(windows.share.mean())) * count
        predicted, errors = (part.reshape(-1, *part.shape[2:]) for part in (predicted, errors))
        return cls(predicted, errors, independent, lengths, runs - runs[-1])


def _array(values: Tensor) -> Array:
    return values.double().cpu().numpy()
