"""The running estimate of one plant, from its readings as they come.

All is NumPy, since a step must be quick.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from pdeguard.control.data.logs import LONGEST_HISTORY
from pdeguard.control.models.codec import FEW, Codec
from pdeguard.control.models.disturbance import Disturbance
from pdeguard.control.models.dynamics import Coded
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
        return (values - self.mean) @ self.analysis

    def decode(self, code: Array) -> Array:
        return code @ self.synthesis + self.mean


@dataclass(frozen=True)
class Track:
    """The recent past as codes, and what has been learned of a lasting disturbance."""

    z: Array  # (steps + 1, r); a reading that was lost is the prediction of it
    v: Array  # (steps, m)
    disturbance: Disturbance


@dataclass(frozen=True)
class Observer:
    plant: PlantModel
    noise: Array  # (r,), the codes' error in one step
    reach: Array  # (2, r), the box of codes that the model is asked about

    @cached_property
    def codecs(self) -> dict[str, Affine]:
        return {
            name: Affine.of(codec)
            for name, codec in vars(self.plant.coding).items()
            if isinstance(codec, Codec)
        }

    @cached_property
    def clock(self) -> Array:
        return self.plant.clock.double().cpu().numpy()

    @cached_property
    def window(self) -> int:
        """An observer gains from as long a past as it was fitted with."""
        plant = self.plant
        return plant.memory and max(
            plant.memory, min(plant.layout.history + plant.layout.steps, LONGEST_HISTORY)
        )

    def given(self, disturbance: Array, step: int) -> Array:
        """The inputs (steps, ·) that no plan can move, from this step on."""
        times = (self.plant.layout.history + step + np.arange(len(disturbance))).clip(0, len(self.clock) - 1)
        return np.concatenate([self.codecs["disturbance"].encode(disturbance), self.clock[times]], 1)

    def state(self, track: Track) -> Tensor:
        """The hidden state. Readings past the logs count as the nearest within them."""
        past = (
            torch.from_numpy(part)[None].to(self.plant.device, torch.float32)
            for part in (track.z.clip(*self.reach), track.v)
        )
        with torch.no_grad():
            return self.plant.observe(Coded(*past))

    def readings(self, z: Array) -> Array:
        """The state's values and then the output's."""
        rank = len(self.codecs["state"].synthesis)
        return np.concatenate(
            [self.codecs["state"].decode(z[..., :rank]), self.codecs["output"].decode(z[..., rank:])], -1
        )

    def expect(self, x: Tensor, v: Array, drift: Array | None = None) -> Array:
        """The next reading's code, after one step's inputs."""
        held = v[None, None].repeat(self.plant.layout.substeps, 1)
        return self.plant.dynamics.mean(x, held, np.zeros(len(self.noise)) if drift is None else drift)[0, -1]

    def lasting(self, track: Track) -> Array:
        """The part of a step's error that is expected to recur."""
        return track.disturbance.mean * self.noise

    def drift(self, track: Track) -> Array:
        """The same for each of the model's steps."""
        return (
            self.lasting(track)
            if self.plant.layout.substeps == 1
            else self._per_substep @ self.lasting(track)
        )

    def code(self, readings: Array, expected: Array) -> tuple[Array, Array]:
        """The code of readings, with the `expected` in place of any NaN, and where it was read."""
        missing, count = np.isnan(readings), len(self.codecs["state"].mean)
        if missing.any():
            readings = np.where(missing, self.readings(expected), readings)
        codes, read = [], []
        for codec, part in (
            (self.codecs["state"], slice(count)),
            (self.codecs["output"], slice(count, None)),
        ):
            codes.append(codec.encode(readings[part]))
            lost = missing[part]
            read.append(
                ~lost @ (codec.analysis != 0)
                if len(lost) <= FEW
                else np.full(len(codes[-1]), lost.mean() < 0.5)
            )
        return np.concatenate(codes), np.concatenate(read)

    def advance(self, track: Track, v: Array, z: Array, error: Array) -> Track:
        """One step on, given the `error` of the model's own prediction of z."""
        kept = len(track.v) - self.window + 1
        z, v = (np.concatenate([past, [now]])[max(kept, 0) :] for past, now in ((track.z, z), (track.v, v)))
        return replace(track, z=z, v=v, disturbance=track.disturbance.after(error / self.noise))

    @cached_property
    def _per_substep(self) -> Array:
        r, m = (
            len(self.noise),
            len(self.codecs["control"].synthesis) + len(self.codecs["disturbance"].synthesis),
        )
        x, v = self.state(Track(np.zeros((1, r)), np.zeros((0, m)), Disturbance.none(r))), np.zeros(m)
        response = np.stack([self.expect(x, v, push) - self.expect(x, v) for push in np.diag(self.noise)], 1)
        return np.linalg.pinv(response / self.noise)
