"""The closed loop's margin. k steps ahead, with no feedback, it is

    Q √(g² s²[k + unread] − spared · R),   with g² = max(c², recent − 1).

Feedback holds it to its value at `reaction`, the first step by which the controls can outweigh one step's
error.

s² is the mean square error of the loop's predictor in `replay.py`, with as much of the past as is known, and
R the part of it that is the sensor's noise and not the plant's doing. An upset cannot be told from that noise
until it is as large, and a loop that stays at a limit will meet one. So `spared` falls from 1 to 0 as `stay`
grows, the recent share of steps that the margin held back.

Q is the Gaussian quantile for a miss in α = (1 − coverage) / 5 of the steps. `recent` is the mean of the last
few (error / s)², and c holds the long-run share of misses to α while the plant drifts:
log c moves by γ (miss − α), as in adaptive conformal inference (Gibbs and Candès, 2021).
It starts one miss below 0, and c is at least 1: a single miss may be chance.
"""

from dataclasses import dataclass
from functools import cached_property, lru_cache
from math import exp

import numpy as np
from scipy.special import ndtri

from pdeguard.control.models.disturbance import JUMP
from pdeguard.control.safety.errors import Errors

Array = np.ndarray

STEPS_AT_LIMIT = 5  # a loop's coverage is that of a stay of so many steps
LEARNING_RATE = 0.1  # γ: each miss widens the margin by a tenth
FORGETTING = 0.15  # the weight of the newest error in `recent`, which so answers within a few steps
STAYING = 0.05  # the weight of the newest step in `stay`
SHORT_STAY, LONG_STAY = 0.2, 0.5  # five steps at a limit pass the first, and fourteen the second


@dataclass(frozen=True)
class Adaptation:
    inflation: float = -LEARNING_RATE  # log c
    square: float = 1.0  # the recent mean of (error / s)²
    stay: float = 0.0

    @property
    def factor(self) -> float:
        """c, of at least 1."""
        return exp(max(self.inflation, 0.0))

    @property
    def settled(self) -> float:
        """0 on a brief visit to a limit, and 1 once the loop stays there."""
        return min(max((self.stay - SHORT_STAY) / (LONG_STAY - SHORT_STAY), 0), 1)

    def staying(self, held_back: bool) -> "Adaptation":
        return Adaptation(self.inflation, self.square, self.stay + STAYING * (held_back - self.stay))


@dataclass(frozen=True, eq=False)
class LoopMargin:
    errors: Errors
    lengths: Array  # of the known past, as in `Replay`
    reaction: Array  # (limited values,), a frame
    usual: Array  # the error in one step of each value that is monitored
    miss_rate: float
    scale: float
    substeps: int

    @classmethod
    def of(
        cls,
        errors: Errors,
        lengths: Array,
        authority: Array,
        usual: Array,
        coverage: float,
        scale: float,
        substeps: int,
    ) -> "LoopMargin":
        """Where the controls hardly ever outweigh the error, they react by doing half as well as they can."""
        rate, ratio = (1 - coverage) / STEPS_AT_LIMIT, authority / np.sqrt(errors.total[-1, substeps - 1])
        reaction = (ratio >= np.minimum(-ndtri(rate), ratio.max(0) / 2)).argmax(0)
        return cls(
            errors, lengths, reaction - reaction % substeps + substeps - 1, usual, rate, scale, substeps
        )

    def widths(self, frames: int, known: int, unread: int, adapted: Adaptation) -> tuple[Array, Array]:
        """With feedback and without it: (frames, limited values), given so many `known` steps of the past."""
        # By chance alone, the recent mean square often reaches 2. Both answer the same errors.
        growth = max(adapted.factor**2, adapted.square - 1)
        return self._widths(frames, known, unread, growth, 1 - adapted.settled)

    def leeway(self, adapted: Adaptation) -> float:
        """The share of the margin that another controller's move may use up, and be left alone.

        One step at a limit needs only the quantile of the coverage itself. A stay needs the whole margin.
        """
        return self._visit * max(1 - adapted.stay / SHORT_STAY, 0)

    def standoff(self, adapted: Adaptation) -> float:
        """What multiplies the margin of a guard, which has no target that the room would cost.

        Held at a limit for good, it will meet an upset there. So it makes room for the filter's usual jump.
        """
        return 1 + JUMP / self._quantile * adapted.settled

    def noise_in(self, surprises: Array) -> Array:
        """How much of each limited value's surprise toward its limit is taken for the sensor's noise."""
        share, most = self._noise_terms
        return np.fmax(np.minimum(share * surprises, most), 0)

    def uncorrected_noise(self, frames: int) -> Array:
        """(frames, limited values): the most noise that a prediction carries until the controls react."""
        return (np.arange(frames)[:, None] < self.reaction) * self._noise_terms[1]

    def after(self, errors: Array, adapted: Adaptation) -> Adaptation:
        """Given the monitored values' errors (toward their limits) in one step, NaN where unread."""
        if not len(scaled := (errors / self.usual)[np.isfinite(errors)]):
            return adapted
        missed = scaled.max() > self._quantile * adapted.factor
        inflation = max(adapted.inflation + LEARNING_RATE * (float(missed) - self.miss_rate), -LEARNING_RATE)
        square = adapted.square + FORGETTING * (float(scaled.dot(scaled)) / len(scaled) - adapted.square)
        return Adaptation(inflation, square, adapted.stay)

    @lru_cache(maxsize=1)  # noqa: B019  (they seldom change from step to step)
    def _widths(
        self, frames: int, known: int, unread: int, growth: float, spared: float
    ) -> tuple[Array, Array]:
        total = self.errors.total[self.lengths.searchsorted(known, "right") - 1]
        total = total.take(np.arange(len(total)) + unread * self.substeps, 0, mode="clip")
        widths = self.scale * self._quantile * np.sqrt(growth * total - spared * self.errors.noise)
        reacting = widths[self.reaction, np.arange(len(self.reaction))]
        return np.minimum(widths[:frames], reacting), widths[:frames]

    @cached_property
    def _quantile(self) -> float:
        return float(-ndtri(self.miss_rate))

    @cached_property
    def _visit(self) -> float:
        return 1 - float(max(-ndtri(STEPS_AT_LIMIT * self.miss_rate), 0)) / self._quantile

    @cached_property
    def _noise_terms(self) -> tuple[Array, Array]:
        noise = self.errors.noise
        return noise / self.errors.total[-1, self.substeps - 1], self._quantile * np.sqrt(noise)
