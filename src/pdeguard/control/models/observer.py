"""The running estimate of one plant, from its readings as they come.

All is NumPy, since a step must be quick. On such small arrays `dot` takes half as long as `@`.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from scipy.linalg import block_diag
from torch import Tensor

from pdeguard.control.data.logs import LONGEST_HISTORY
from pdeguard.control.models.codec import FEW, Codec
from pdeguard.control.models.disturbance import Disturbance
from pdeguard.control.models.plant import PlantModel

Array = np.ndarray


@dataclass(frozen=True)
class Affine:
    """A codec, for flat values."""

    mean: Array
    analysis: Array  # (values, rank)
    synthesis: Array

    @classmethod
    def of(cls, codec: Codec) -> "Affine":
        parts = (
            codec.mean,
            codec.basis * codec.gain / codec.scale[:, None],
            (codec.basis / codec.gain).T * codec.scale,
        )
        return cls(*(part.double().cpu().numpy() for part in parts))

    def encode(self, values: Array) -> Array:
        return (values - self.mean).dot(self.analysis)

    def decode(self, code: Array) -> Array:
        return code.dot(self.synthesis) + self.mean


@dataclass(frozen=True)
class Track:
    """The recent past as codes, and what has been learned of a lasting disturbance."""

    z: Array  # (steps + 1, r); a reading that was lost is the prediction of it
    v: Array  # (steps, m)
    disturbance: Disturbance


def window_of(plant: PlantModel) -> int:
    """The steps that a loop remembers. An observer gains from as long a past as it was fitted with."""
    return plant.memory and max(plant.memory, min(plant.layout.history + plant.layout.steps, LONGEST_HISTORY))


@dataclass(frozen=True)
class Observer:
    plant: PlantModel
    noise: Array  # (r,), the codes' error in one step
    persistence: Array  # (r,), the correlation of that error with the next
    reach: Array  # (2, r), the box of codes that the model is asked about

    @cached_property
    def codecs(self) -> dict[str, Affine]:
        return {
            name: Affine.of(codec)
            for name, codec in vars(self.plant.coding).items()
            if isinstance(codec, Codec)
        }

    @cached_property
    def sensors(self) -> Affine:
        """The codec of the state's values and then the output's."""
        state, output = self.codecs["state"], self.codecs["output"]
        return Affine(
            np.concatenate([state.mean, output.mean]),
            block_diag(state.analysis, output.analysis),
            block_diag(state.synthesis, output.synthesis),
        )

    @cached_property
    def clock(self) -> Array:
        return self.plant.clock.double().cpu().numpy()

    @cached_property
    def window(self) -> int:
        return window_of(self.plant)

    def given(self, disturbance: Array, step: int) -> Array:
        """The inputs (steps, ·) that no plan can move, from this step on."""
        if not (disturbance.size or self.clock.size):
            return disturbance
        times = self.clock.take(
            np.arange(len(disturbance)) + (self.plant.layout.history + step), 0, mode="clip"
        )
        return np.concatenate([self.codecs["disturbance"].encode(disturbance), times], 1)

    def state(self, track: Track) -> Tensor:
        """The hidden state. Readings past the logs count as the nearest within them."""
        z, v = np.minimum(np.maximum(track.z, self.reach[0]), self.reach[1]), track.v
        if (substeps := self.plant.layout.substeps) > 1:  # on a line between the readings
            between = np.linspace(z[:-1], z[1:], substeps, endpoint=False, axis=1)
            z, v = np.concatenate([between.reshape(-1, z.shape[1]), z[-1:]]), v.repeat(substeps, 0)
        return self.plant.dynamics.latest(z, v, self._device)

    def expect(self, x: Tensor, v: Array, drift: Array | None = None) -> Array:
        """The next reading's code, after one step's inputs."""
        held = v[None, None].repeat(self.plant.layout.substeps, 1)
        return self.plant.dynamics.mean(x, held, np.zeros(len(self.noise)) if drift is None else drift)[0, -1]

    def lasting(self, disturbance: Disturbance) -> Array:
        """The part of a step's error that is expected to recur."""
        return disturbance.mean * self.noise

    def drift(self, lasting: Array) -> Array:
        """The same (..., r) for each of the model's steps."""
        return lasting if self.plant.layout.substeps == 1 else lasting @ self._per_substep.T

    def code(self, readings: Array, expected: Array) -> tuple[Array, Array | None]:
        """The code of readings, with the `expected` in place of any NaN; and then, which of it is unread."""
        missing, count = np.isnan(readings), len(self.codecs["state"].mean)
        if not missing.any():
            return self.sensors.encode(readings), None
        unread = [
            part @ (codec.analysis != 0)
            if len(part) <= FEW
            else np.full(len(codec.synthesis), part.mean() >= 0.5)
            for codec, part in (
                (self.codecs["state"], missing[:count]),
                (self.codecs["output"], missing[count:]),
            )
        ]
        filled = np.where(missing, self.sensors.decode(expected), readings)
        return self.sensors.encode(filled), np.concatenate(unread)

    def advance(self, track: Track, v: Array, z: Array, error: Array) -> Track:
        """One step on, given the `error` of the model's own prediction of z."""
        old = max(len(track.v) - self.window + 1, 0)
        return Track(
            np.concatenate([track.z, z[None]])[old:],
            np.concatenate([track.v, v[None]])[old:],
            track.disturbance.after(error / self.noise, self.persistence),
        )

    def at_rest(self) -> tuple[Tensor, Array]:
        """The hidden state at the mean logged reading, and the mean logged input."""
        r, m = (
            len(self.noise),
            len(self.codecs["control"].synthesis) + len(self.codecs["disturbance"].synthesis),
        )
        v = np.zeros(m + self.clock.shape[1])
        return self.state(Track(np.zeros((1, r)), v[None][:0], Disturbance.none(self.persistence))), v

    @cached_property
    def _device(self) -> torch.device:
        return self.plant.device

    @cached_property
    def _per_substep(self) -> Array:
        x, v = self.at_rest()
        response = np.stack([self.expect(x, v, push) - self.expect(x, v) for push in np.diag(self.noise)], 1)
        return np.linalg.pinv(response / self.noise)
