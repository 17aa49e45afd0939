"""Tell a lasting disturbance from noise. One-step errors are e = b + noise, where b drifts and may jump.

One Kalman filter of b runs for each guess at the time of its last jump, and they are weighted by how well
each has predicted (Adams and MacKay, 2007). So b is averaged over some time while nothing happens, and still
follows a jump within a step or two. The noise is taken to be the logs', or larger if e changes faster now.
"""

from dataclasses import astuple, dataclass
from functools import cached_property

import numpy as np

from pdeguard.jit import compiled

Array = np.ndarray

GUESSES = 12  # a guess must survive the steps that a faint jump takes to stand out, and each costs time
HAZARD = 0.005  # the chance of a jump in a step
UNFOLDS = 0.5  # of a jump's variance, in each next step: behind a lag, an upset shows by degrees
# These are of b, in standard deviations of the noise.
JUMP = 2.0  # of a jump, which may also be as large as the error
DRIFT = 0.03  # in a step: small, since its estimate's own noise widens the margin
OWN_DRIFT = 0.12  # the more, where errors persist: those are the model's, and change as the state moves
CHANCE = 4.0  # the factor by which that variance's estimate may fall short by chance
QUIETEST = 0.01  # the least that it is taken to be, since a coarse sensor may rest on one digit
FORGETTING = 0.1  # the weight of the newest change of e in the noise's variance


@dataclass(frozen=True)
class Disturbance:
    """All is in standard deviations of the logs' noise."""

    means: Array  # (guesses, r)
    variances: Array
    unfolding: Array  # what is left of each jump's variance
    scores: Array  # (guesses,), log weights
    last: Array  # (r,), the last e
    jitter: Array  # (r,), half the recent mean square of its changes

    @classmethod
    def none(cls, persistence: Array) -> "Disturbance":
        """b starts as uncertain as the logs' was: errors that share an offset correlate by its variance."""
        size = len(persistence)
        guesses, scores = np.zeros((GUESSES, size)), np.r_[0, np.full(GUESSES - 1, -1e3)]
        return cls(guesses, guesses + persistence, guesses, scores, np.zeros(size), np.ones(size))

    @cached_property
    def mean(self) -> Array:
        return np.exp(self.scores).dot(self.means)

    def after(self, error: Array, persistence: Array) -> "Disturbance":
        """Given one more error (r,), which is NaN where there was no reading.

        `persistence` is the correlation of the logs' errors from one step to the next.
        """
        parts = [
            part.copy()
            for part in (self.means, self.variances, self.unfolding, self.scores, self.last, self.jitter)
        ]
        _update(*parts, self.mean, error, persistence)
        return Disturbance(*parts)


def noise_of(errors: Array) -> tuple[Array, Array]:
    """The size (r,) of one-step errors (runs, steps, r), and their correlation from one step to the next."""
    pairs, squares = np.nansum(errors[:, 1:] * errors[:, :-1], (0, 1)), np.nansum(errors**2, (0, 1))
    size = np.sqrt(squares / np.isfinite(errors).sum((0, 1)).clip(1)) + 1e-6
    return size, (pairs / (squares + 1e-300)).clip(0)


def learned(errors: Array, noise: Array, persistence: Array) -> Array:
    """b (runs, steps + 1, r) before each of some runs' errors (runs, steps, r), and after the last."""
    start = Disturbance.none(persistence)
    return noise * _along(np.ascontiguousarray(errors / noise), persistence, *astuple(start))


@compiled
def _along(
    errors: Array,
    persistence: Array,
    means: Array,
    variances: Array,
    unfolding: Array,
    scores: Array,
    last: Array,
    jitter: Array,
) -> Array:
    b = np.zeros((len(errors), errors.shape[1] + 1, errors.shape[2]))
    for run in range(len(errors)):
        own = means.copy(), variances.copy(), unfolding.copy(), scores.copy(), last.copy(), jitter.copy()
        for t in range(errors.shape[1]):
            _update(*own, b[run, t], errors[run, t], persistence)
            for guess in range(len(scores)):
                b[run, t + 1] += np.exp(own[3][guess]) * own[0][guess]
    return b


@compiled
def _update(
    means: Array,
    variances: Array,
    unfolding: Array,
    scores: Array,
    last: Array,
    jitter: Array,
    before: Array,
    error: Array,
    persistence: Array,
) -> None:
    """In place. The least likely guess gives way to a jump now, from the mean `before`."""
    new = scores.argmin()
    for guess in range(len(scores)):
        scores[guess] = np.log(HAZARD) if guess == new else scores[guess] + np.log1p(-HAZARD)
    # The codes of a field err together, so all of them count as no more than a few independent ones.
    weight = min(1.0, 4 / len(error))
    for i in range(len(error)):
        read, size = np.isfinite(error[i]), max(jitter[i], 1.0)
        noise = min(size, max(CHANCE * jitter[i], QUIETEST))
        e = error[i] if read else before[i]
        for guess in range(len(scores)):
            unfolding[guess, i] *= UNFOLDS
            variances[guess, i] += (DRIFT + OWN_DRIFT * persistence[i]) ** 2 * size + unfolding[guess, i]
        means[new, i], variances[new, i] = before[i], max(JUMP**2 * noise, (e - before[i]) ** 2)
        unfolding[new, i] = variances[new, i]
        for guess in range(len(scores) if read else 0):
            surprise, spread = e - means[guess, i], noise + variances[guess, i]
            scores[guess] -= weight * (surprise**2 / spread + np.log(spread)) / 2
            means[guess, i] += variances[guess, i] / spread * surprise
            variances[guess, i] *= noise / spread
        if read:
            jitter[i] += FORGETTING * ((e - last[i]) ** 2 / 2 - jitter[i])
        last[i] = e
    top, total = scores.max(), 0.0
    for score in scores:
        total += np.exp(score - top)
    for guess in range(len(scores)):
        scores[guess] -= top + np.log(total)
