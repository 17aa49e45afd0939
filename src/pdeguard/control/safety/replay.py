"""A loop's own predictor, run along logs that its model was not fitted to.

It follows each window's readings, learns a lasting disturbance as it goes, and predicts from each step on.
All is in codes.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from pdeguard.control.data.series import interpolated
from pdeguard.control.models.disturbance import learned, noise_of
from pdeguard.control.models.dynamics import Coded
from pdeguard.control.models.observer import Observer, window_of
from pdeguard.control.models.plant import PlantModel
from pdeguard.control.safety.hindcast import HeldOut

Array = np.ndarray

ORIGINS = 20  # the steps of a window that are predicted from, at most, and as many before them are followed


class Followed:
    """Windows, with the model's hidden state at some of their steps, and its error in the step after each."""

    @torch.no_grad()
    def __init__(self, plant: PlantModel, windows: HeldOut, followed: Sequence[int] = ()) -> None:
        """Unless the steps to be `followed` are given, they are those around the end of the history."""
        (history, steps), s = (plant.layout.history, plant.layout.steps), plant.layout.substeps
        coded = plant.coding.encode(windows.runs.to(plant.device), history)
        times = plant.times(-history, steps).repeat_interleave(s, 0).expand(len(windows), -1, -1)
        self.plant, self.windows, self.z, self.v = (
            plant,
            windows,
            _array(coded.z),
            torch.cat([coded.v, times], 2),
        )
        self._past = Coded(coded.z[:, ::s], self.v.unflatten(1, (-1, s)).mean(2))
        self._filled = interpolated(self._past.z)
        self._followed = followed or range(max(history - ORIGINS, 0), history + min(steps, ORIGINS))

    @cached_property
    @torch.no_grad()
    def states(self) -> dict[int, Tensor]:
        return {now: self.state(now, window_of(self.plant)) for now in self._followed}

    @cached_property
    @torch.no_grad()
    def errors(self) -> Array:
        s = self.plant.layout.substeps
        errors = [
            self.z[:, (now + 1) * s] - self.prediction(x, self.v[:, now * s : (now + 1) * s])[:, -1]
            for now, x in self.states.items()
        ]
        return np.stack(errors, 1)

    def state(self, now: int, known: int) -> Tensor:
        """At a step, from so many before it."""
        first, past = max(now - known, 0), self._past
        z = torch.cat([self._filled[:, first, None], past.z[:, first + 1 : now + 1]], 1)
        return self.plant.observe(Coded(z, past.v[:, first:now]))

    def prediction(self, x: Tensor, v: Tensor, drift: Array | None = None) -> Array:
        push = None if drift is None else torch.from_numpy(drift).to(v)
        return _array(self.plant.dynamics.simulate(x, v, push, self.windows.fold).mean)

    def moves(self) -> Array:
        """(windows, origins): the squared change of the controls' codes, or NaN at a window's first step."""
        v = _array(self._past.v[..., : self.plant.coding.control.rank])
        moves = np.square(np.diff(v, axis=1, prepend=np.nan)).sum(2)
        return moves[:, self.plant.layout.history :][:, :ORIGINS]

    def observer(self, reach: Array) -> Observer:
        """With those errors' size once the history is known, and their correlation from step to step."""
        errors = self.errors[:, min(self.plant.layout.history, ORIGINS) :]
        return Observer(self.plant, *noise_of(errors), reach)


@dataclass(frozen=True)
class Replay:
    predicted: Array  # (origins · windows, frames, r), NaN past a window's end
    errors: Array  # the same, and NaN where there was no reading
    count: float  # the independent origins that those are worth
    lengths: Array  # some numbers of known steps, from 0 to all that the predictor reads
    shifts: Array  # (lengths, windows, frames, r), what each changes in the prediction from all of them
    moves: Array  # (origins · windows,), the squared change of the controls' codes there, or NaN

    @classmethod
    @torch.no_grad()
    def of(cls, observer: Observer, logs: Followed) -> "Replay":
        layout, (count, _, r) = observer.plant.layout, logs.z.shape
        history, s, length = layout.history, layout.substeps, layout.history + layout.steps
        predicted, errors = np.full((2, min(layout.steps, ORIGINS), count, layout.steps * s, r), np.nan)
        lasting = learned(logs.errors, observer.noise, observer.persistence)
        for step, (now, x) in enumerate(logs.states.items()):
            if now >= history:
                run = logs.prediction(x, logs.v[:, now * s :], observer.drift(lasting[:, step]))
                at = now - history, slice(None), slice(run.shape[1])
                predicted[at], errors[at] = run, logs.z[:, now * s + 1 :] - run

        # These need no outcome, so they start from a window's end, under any of its inputs.
        enough = min(observer.window, length)
        lengths = np.unique(
            [0, min(history, enough), enough, *(2**power for power in range(enough.bit_length()))]
        )
        runs = np.stack(
            [logs.prediction(logs.state(length, known), logs.v[:, history * s :]) for known in lengths]
        )
        independent = min(len(errors), length * float(logs.windows.share.mean())) * count
        predicted, errors = (part.reshape(-1, *part.shape[2:]) for part in (predicted, errors))
        return cls(predicted, errors, independent, lengths, runs - runs[-1], logs.moves().T.ravel())

    def move_error(self, substeps: int) -> Array:
        """(r, r): the slope of Σ e eᵀ on a move's square, which shows how far the model's gains are off.

        The sum is over the first quarter of the horizon, since feedback mends the later steps.
        """
        errors = self.errors[:, substeps - 1 :: substeps]
        errors = errors[:, : -(-errors.shape[1] // 4)]
        read = np.isfinite(errors) & np.isfinite(self.moves)[:, None, None]
        moves = np.where(read, self.moves[:, None, None], 0)
        moves = (moves - moves.sum(0) / read.sum(0).clip(1)) * read
        errors = np.where(read, errors, 0)
        return np.tensordot(errors * moves / (np.square(moves).sum(0) + 1e-12), errors, ((0, 1), (0, 1)))


def _array(values: Tensor) -> Array:
    return values.double().cpu().numpy()
