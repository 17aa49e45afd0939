"""The closed loop's margin, which covers only what feedback cannot correct in time:

    margin at step k = Q · c · √max(1, recent / 2) · s[min(k, reaction) + lost].

s is the open-loop error out of fold, with as much of the past as is known. `reaction` is the first step by
which the controls can outweigh it, and `lost` the steps since the last reading.
Q is the Gaussian quantile for a miss in α = (1 − coverage) / 5 of the steps. `recent` is the mean of the last
few (error / s)², and c holds the long-run share of misses to α while the plant drifts:
log c moves by γ (miss − α), as in adaptive conformal inference (Gibbs and Candès, 2021).
"""

from dataclasses import dataclass

import numpy as np
from scipy.special import ndtri

Array = np.ndarray

STEPS_AT_LIMIT = 5  # a loop's coverage is that of a stay of so many steps
MOST_RESERVE = 0.1
LEARNING_RATE, FORGETTING = 0.1, 0.15  # γ, and the weight of the newest error in `recent`


@dataclass(frozen=True)
class Adaptation:
    inflation: float = 0.0  # log c
    square: float = 1.0  # the recent mean of (error / s)²


@dataclass(frozen=True)
class LoopMargin:
    error: Array  # s, (frames, limited values)
    reaction: Array  # (limited values,), a frame
    ignorance: Array  # by what s grows where only so many steps of the past are known
    reserve: float  # the share of the controls' range that correcting an error of one margin takes
    miss_rate: float
    substeps: int

    @classmethod
    def of(
        cls, error: Array, authority: Array, ignorance: Array, coverage: float, substeps: int
    ) -> "LoopMargin":
        """`authority` is how far the controls can move each value by each frame.

        One beyond them reacts never.
        """
        rate = (1 - coverage) / STEPS_AT_LIMIT
        able = authority >= -ndtri(rate) * error
        reaction = np.where(able.any(0), able.argmax(0), (authority / error).argmax(0))
        reaction = reaction - reaction % substeps + substeps - 1
        needed = (-ndtri(rate) * error / (authority + 1e-300))[reaction, np.arange(len(reaction))]
        return cls(
            error, reaction, ignorance, float(min(np.median(needed) / 2, MOST_RESERVE)), rate, substeps
        )

    def widths(self, frames: int, known: int, lost: int, adapted: Adaptation) -> Array:
        """(frames, limited values), in physical units, given so many `known` steps of the past."""
        ahead = np.minimum(np.arange(frames)[:, None], self.reaction) + lost * self.substeps
        error = self.error[np.minimum(ahead, len(self.error) - 1), np.arange(len(self.reaction))]
        error = error * self.ignorance[min(known, len(self.ignorance) - 1)]
        # By chance alone, the recent mean square often reaches 2.
        return self._quantile(adapted) * max(1, adapted.square / 2) ** 0.5 * error

    def after(self, errors: Array, adapted: Adaptation) -> Adaptation:
        """Given the limited values' errors (toward their limits) in one step, NaN where unread."""
        if not len(scaled := (errors / self.error[self.substeps - 1])[np.isfinite(errors)]):
            return adapted
        missed = scaled.max() > self._quantile(adapted)
        inflation = max(adapted.inflation + LEARNING_RATE * (missed - self.miss_rate), 0.0)
        return Adaptation(
            float(inflation), float(adapted.square + FORGETTING * (np.square(scaled).mean() - adapted.square))
        )

    def _quantile(self, adapted: Adaptation) -> float:
        return float(max(-ndtri(self.miss_rate), 0) * np.exp(adapted.inflation))
