"""Tell a lasting disturbance from noise.

One-step errors are e = b + noise, where b drifts a little and may jump.

One Kalman filter of b runs for each guess at the time of its last jump, and they are weighted by how well
each has predicted (Adams and MacKay, 2007). So b is averaged over a long time while nothing happens, and
still follows a jump within a step or two.
"""

from dataclasses import dataclass

import numpy as np

GUESSES = 12
HAZARD = 0.02  # the chance of a jump in a step
JUMP, DRIFT = 2.0, 0.02  # of b, in standard deviations of the noise; a jump may also be as large as the error


@dataclass(frozen=True)
class Disturbance:
    """Each guess's b and its variance (guesses, r), in standard deviations of the noise, and its log weight.
    """

    means: np.ndarray
    variances: np.ndarray
    scores: np.ndarray

    @classmethod
    def none(cls, size: int) -> "Disturbance":
        return cls(np.zeros((GUESSES, size)), np.zeros((GUESSES, size)), np.r_[0, np.full(GUESSES - 1, -1e3)])

    @property
    def mean(self) -> np.ndarray:
        return np.exp(self.scores) @ self.means

    def after(self, error: np.ndarray) -> "Disturbance":
        """Given one more error (r,), which is NaN where there was no reading."""
        means, variances, scores = (
            self.means.copy(),
            self.variances + DRIFT**2,
            self.scores + np.log1p(-HAZARD),
        )
        read, new, before = np.isfinite(error), scores.argmin(), self.mean
        error = np.where(read, error, before)
        means[new], variances[new], scores[new] = (
            before,
            np.maximum(JUMP**2, np.square(error - before)),
            np.log(HAZARD),
        )
        surprise, spread = (error - means) * read, 1 + variances * read
        # The codes of a field err together, so all of them count as no more than a few independent ones.
        scores -= (np.square(surprise) / spread + np.log(spread)).sum(1) / 2 * min(1, 4 / len(error))
        scores -= scores.max()
        return Disturbance(
            means + variances / spread * surprise, variances / spread, scores - np.log(np.exp(scores).sum())
        )
