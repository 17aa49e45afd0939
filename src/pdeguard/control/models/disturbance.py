"""Tell a lasting disturbance from noise. One-step errors are e = b + noise, where b drifts and may jump.

One Kalman filter of b runs for each guess at the time of its last jump, and they are weighted by how well
each has predicted (Adams and MacKay, 2007). So b is averaged over some time while nothing happens, and still
follows a jump within a step or two. The noise is taken to be the logs', or larger if e changes faster now.
"""

from dataclasses import dataclass

import numpy as np

GUESSES = 12
HAZARD = 0.02  # the chance of a jump in a step
JUMP, DRIFT = 2.0, 0.1  # of b, in standard deviations of the noise; a jump may also be as large as the error
FORGETTING = 0.1  # the weight of the newest change of e in the noise's variance


@dataclass(frozen=True)
class Disturbance:
    """All is in standard deviations of the logs' noise."""

    means: np.ndarray  # (guesses, r)
    variances: np.ndarray
    scores: np.ndarray  # (guesses,), log weights
    last: np.ndarray  # (r,), the last e
    jitter: np.ndarray  # (r,), half the recent mean square of its changes

    @classmethod
    def none(cls, size: int) -> "Disturbance":
        guesses, scores = np.zeros((GUESSES, size)), np.r_[0, np.full(GUESSES - 1, -1e3)]
        return cls(guesses, guesses + DRIFT, scores, np.zeros(size), np.ones(size))

    @property
    def mean(self) -> np.ndarray:
        return np.exp(self.scores) @ self.means

    def after(self, error: np.ndarray) -> "Disturbance":
        """Given one more error (r,), which is NaN where there was no reading."""
        read, new, before, noise = np.isfinite(error), self.scores.argmin(), self.mean, self.jitter.clip(1)
        error = np.where(read, error, before)
        means, variances, scores = (
            self.means.copy(),
            self.variances + DRIFT**2 * noise,
            self.scores + np.log1p(-HAZARD),
        )
        means[new], variances[new] = before, np.maximum(JUMP**2 * noise, np.square(error - before))
        scores[new] = np.log(HAZARD)
        surprise, spread = (error - means) * read, noise + variances * read
        # The codes of a field err together, so all of them count as no more than a few independent ones.
        scores -= (np.square(surprise) / spread + np.log(spread)).sum(1) / 2 * min(1, 4 / len(error))
        scores -= scores.max()
        return Disturbance(
            means + variances / spread * surprise,
            variances / spread * noise,
            scores - np.log(np.exp(scores).sum()),
            error,
            self.jitter + FORGETTING * read * (np.square(error - self.last) / 2 - self.jitter),
        )
