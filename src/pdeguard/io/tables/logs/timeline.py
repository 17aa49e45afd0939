"""Readings at any stamps, brought to even instants.

Times become positions, counted in steps along one axis on which the experiments lie end to end. At instant k
a measured signal has the linear interpolant of its readings. A control or disturbance u holds from one
reading to the next, and step k gets ∫ u dt from k to k + 1, which keeps the amount that was fed or pumped.
Either is NaN where its readings lie too far apart.
"""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

JITTER = 0.2  # of a logger's period: how far the spacing of two stamps may be from a whole number of them
DRIFT = 0.01  # how much faster or slower than its nominal rate a logger may run
NEAR = 0.05  # of a step: a stamp this close to an instant was read at it
SLACK = 1e-4  # of a step: what rounding may add to a length of time


class Sampling(NamedTuple):
    """The usual spacing of a log's stamps, and whether they keep to it but for jitter and lost rows."""

    period: float
    even: bool

    @classmethod
    def of(cls, time: np.ndarray, experiment: np.ndarray) -> Self:
        """From stamps in order within each experiment. The period is NaN if none has two."""
        spacing = np.diff(time)[np.diff(experiment) == 0]
        spacing = spacing[spacing > 0]
        if not len(spacing):
            return cls(np.nan, False)
        median = float(np.quantile(spacing, 0.5, method="lower"))
        single = spacing[np.abs(spacing / median - 1) <= JITTER]
        period = float(single.mean())
        # Jitter cancels over many rows, whereas stamps that are truly uneven wander off.
        wander = np.cumsum(single / period - 1)
        steady = np.abs(wander[16:] - wander[:-16]) <= JITTER
        even = all(10 * held.sum() >= 9 * len(held) for held in (_on_beat(spacing / period), steady))
        return cls(period if even else median, even)


@dataclass(frozen=True)
class Timeline:
    """The `position` of each row in steps. The rows are sorted by `experiment`, and then by `time`."""

    position: np.ndarray
    time: np.ndarray
    experiment: np.ndarray
    step: float

    @classmethod
    def of(
        cls, time: np.ndarray, experiment: np.ndarray, beat: np.ndarray, sampling: Sampling, step: float
    ) -> Self:
        """Where the `beat` rows are evenly sampled in time with the steps, they are counted and not timed."""
        first = np.diff(experiment, prepend=-1) != 0
        anchor, period = first.copy(), sampling.period / step
        ratio = max(period, 1 / period)
        if sampling.even and abs(ratio - round(ratio)) <= min(DRIFT * ratio, JITTER / 2):
            period = round(ratio) if period > 1 else 1 / round(ratio)
            rows = np.flatnonzero(beat)
            regular = _on_beat(np.diff(time[rows]) / sampling.period) & (np.diff(experiment[rows]) == 0)
            anchor[rows[1:][regular]] = anchor[rows[:-1][regular]] = True
        ticks = np.round(np.diff(time[anchor], prepend=time[0]) / sampling.period)
        ticks = np.cumsum(np.where(first[anchor], 0, ticks))
        ticks -= ticks[first[anchor]][experiment[anchor]]
        latest = np.cumsum(anchor) - 1
        position = ticks[latest] * period + (time - time[anchor][latest]) / step
        near = np.abs(position - position.round()) <= NEAR * min(period, 1)
        position = np.where(near, position.round(), position)
        lengths = np.ceil(np.maximum.reduceat(position, np.flatnonzero(first))) + 2
        position += (np.cumsum(lengths) - lengths)[experiment]
        return cls(np.maximum.accumulate(position), time, experiment, step)

    def stretches(self, longest_gap: float, substeps: int) -> tuple[np.ndarray, np.ndarray]:
        """The first instant of each stretch of rows with no longer gap, and its steps in whole intervals."""
        apart = (np.diff(self.position) > longest_gap + SLACK) | (np.diff(self.experiment) != 0)
        first, last = np.flatnonzero(np.r_[True, apart]), np.flatnonzero(np.r_[apart, True])
        origin = self.position[np.searchsorted(self.experiment, self.experiment[first])]
        start = origin + substeps * np.ceil((self.position[first] - origin) / substeps)
        steps = substeps * np.floor((self.position[last] - start) / substeps)
        return start[steps > 0], steps[steps > 0]

    def time_at(self, instants: np.ndarray) -> np.ndarray:
        """The time of some instants, by their experiment's own clock."""
        row = np.searchsorted(self.position, instants, side="right") - 1
        return self.time[row] + (instants - self.position[row]) * self.step

    def interpolate(self, values: np.ndarray, instants: np.ndarray, max_gap: float) -> np.ndarray:
        """A measured signal at `instants`, from its value on each row, which is NaN where it has none."""
        position, values, experiment = self._readings(values)
        before = (np.searchsorted(position, instants, side="right") - 1).clip(0)
        bridged = np.r_[(np.diff(position) <= max_gap + SLACK) & (np.diff(experiment) == 0), False]
        known = (position[before] == instants) | (bridged[before] & (position[before] < instants))
        return np.where(known, np.interp(instants, position, values), np.nan)

    def average(
        self, values: np.ndarray, failed: np.ndarray, instants: np.ndarray, hold: "Hold"
    ) -> np.ndarray:
        """A held signal over the step that follows each of `instants`. `failed` marks its bad readings."""
        position, values, experiment = self._readings(values)
        end = self.position[np.searchsorted(self.experiment, experiment, side="right") - 1]
        following = np.minimum(np.r_[position[1:], np.inf], end)
        failures = np.r_[self.position[failed], np.inf]
        failure = failures[np.searchsorted(failures, position, side="right")]
        longest = np.where(failure < following, hold.over_failure, hold.longest)
        until = np.where(following - position <= longest + SLACK, following, position + hold.least)
        if not hold.over_failure:
            known_until_failure = (failure < following) & (failure - position <= hold.longest + SLACK)
            until = np.where(known_until_failure, failure, until)
        until = np.minimum(until, following)

        first = (np.searchsorted(position, instants, side="right") - 1).clip(0)
        last = (np.searchsorted(position, instants + 1) - 1).clip(0)
        holes = np.r_[0, np.cumsum(until[:-1] < position[1:] - SLACK)]
        known = (position[first] <= instants) & (holes[first] == holes[last])
        known &= until[last] >= instants + 1 - SLACK
        rise = values - values[0]
        amount = np.r_[0, np.cumsum(rise * (until - position))]
        mean = values[0] + amount[last] + rise[last] * (instants + 1 - position[last])
        mean -= amount[first] + rise[first] * (instants - position[first])
        changes = np.r_[0, np.cumsum(np.diff(values) != 0)]  # a value that held for a whole step stays exact
        return np.where(known, np.where(changes[first] == changes[last], values[first], mean), np.nan)

    def _readings(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The position, value and experiment of each good reading; of several at one position, the last."""
        rows = np.flatnonzero(~np.isnan(values))
        rows = rows[np.diff(self.position[rows], append=np.inf) > 0]
        return self.position[rows], values[rows], self.experiment[rows]


class Hold(NamedTuple):
    """For how many steps a control's reading stands."""

    longest: float  # until the next reading, if that comes within so many
    over_failure: float  # the same where a bad reading lies between
    least: float  # otherwise


def _on_beat(periods: np.ndarray) -> np.ndarray:
    """Which spacings are a whole number of periods, but for jitter."""
    return np.abs(periods - periods.round().clip(1)) <= JITTER
