"""Blocked cross-validation. Each of five members is fitted without one stretch of time, and scored on it."""

from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np

FOLDS = 5  # each member sees most of the logs, and a plan rolls out all of them
# From the members' variance to that of a prediction's error: the jackknife's factor, and the square of what
# Student's t with so few degrees of freedom adds to a 99% interval.
JACKKNIFE = (FOLDS - 1) * (4.60 / 2.58) ** 2
SCORED_VALUES = 2**19  # in the windows that candidates are compared on


@lru_cache(maxsize=4)
def every_member(cases: int) -> tuple[np.ndarray, np.ndarray]:
    """The case and the member of each path, for every member on every case."""
    return np.divmod(np.arange(cases * FOLDS), FOLDS)


@dataclass(frozen=True)
class Folds:
    """Coded logs end to end, and their windows of `history` and then `horizon` steps, in time order."""

    z: np.ndarray  # (rows, r), NaN where there was no reading
    v: np.ndarray  # (rows, m), the inputs of the step after each row; the controls come first
    age: np.ndarray  # (rows,), the steps since the experiment began
    starts: np.ndarray  # (windows,), their first rows
    history: int
    horizon: int
    controls: int
    longest: int  # the most earlier steps that a model may read

    @cached_property
    def fold(self) -> np.ndarray:
        """Of each window."""
        return np.arange(len(self.starts)) * FOLDS // len(self.starts)

    @cached_property
    def excluded(self) -> np.ndarray:
        """(FOLDS, rows): the readings that each member may not be fitted to, which its windows predict."""
        rows, present = np.arange(len(self.z)), self.starts + self.history
        spans = (present[self.fold == fold][[0, -1]] for fold in range(FOLDS))
        return np.stack([(rows > first) & (rows <= last + self.horizon) for first, last in spans])

    @cached_property
    def scored(self) -> np.ndarray:
        """The windows that candidates are compared on."""
        length = self.history + self.horizon
        return self.spaced(np.clip(SCORED_VALUES // (length * self.z.shape[1]), 100, 1000))

    @cached_property
    def shuffled(self) -> tuple[np.ndarray, np.ndarray]:
        """A few windows' histories and inputs, with logged controls in a random order after the history."""
        z, v = self.cut(self.spaced(32))
        rows = np.random.default_rng(0).integers(len(self.v), size=(len(z), self.horizon))
        v[:, self.history :, : self.controls] = self.v[rows, : self.controls]
        return z[:, : self.history + 1], v

    def spaced(self, most: int) -> np.ndarray:
        """At most so many windows, spread evenly."""
        return np.linspace(0, len(self.starts) - 1, min(most, len(self.starts))).round().astype(int)

    def rows(self, windows: np.ndarray) -> np.ndarray:
        """(windows, history + horizon + 1)."""
        return self.starts[windows, None] + np.arange(self.history + self.horizon + 1)

    def cut(self, windows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Their readings, of which the first is never missing, and their inputs."""
        rows = self.rows(windows)
        z = self.z[rows]
        z[:, 0] = self.held[rows[:, 0]]
        return z, self.v[rows[:, :-1]]

    @cached_property
    def held(self) -> np.ndarray:
        """The readings, with the one before standing in for each that is missing."""
        missing = np.isnan(self.z)
        last = np.maximum.accumulate(np.where(missing, 0, np.arange(len(self.z))[:, None]))
        return np.nan_to_num(np.take_along_axis(self.z, last, 0))

    @cached_property
    def range(self) -> tuple[np.ndarray, np.ndarray]:
        """The least and the greatest of each reading."""
        return self.held.min(0), self.held.max(0)

    @cached_property
    def stops(self) -> np.ndarray:
        """(2, r): the least and the greatest value of a reading that saturates there, and ±∞ for the others.

        Such a reading arrives at speed and then stays exactly, while one that settles arrives slowly.
        """
        stops = np.outer([-np.inf, np.inf], np.ones(self.z.shape[1]))
        speed, inner = np.abs(np.diff(self.held, axis=0)), self.age[2:, None] >= 2
        for side, extreme in enumerate(self.range):
            at = self.z == extreme
            arrivals, stays = at[2:] & ~at[1:-1] & inner, at[2:] & at[1:-1] & inner
            fast = arrivals & (speed[:-1] > speed.mean(0) / 4)
            stuck = (2 * fast.sum(0) > arrivals.sum(0)) & (stays.sum(0) > 2 * arrivals.sum(0) + 4)
            stops[side, stuck] = extreme[stuck]
        return stops

    def lagged(self, values: np.ndarray, rows: np.ndarray, lags: int) -> np.ndarray:
        """(rows, lags · n): the values at each row and those before it, newest first."""
        return values[rows[:, None] - np.arange(lags)].reshape(len(rows), -1)

    def transitions(self, memory: int, most: int) -> np.ndarray:
        """At most so many rows that have `memory` steps before them and one after, spread evenly."""
        rows = np.flatnonzero(self.age > memory) - 1
        return rows[np.linspace(0, len(rows) - 1, min(most, len(rows))).astype(int)]
