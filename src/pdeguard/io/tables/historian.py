"""Runs from what a plant historian exports: one long series with uneven stamps, gaps and bad values.

States and outputs are interpolated to even instants. A control or disturbance holds from one reading to the
next, and a step gets its average over time, which keeps the amount that was fed or pumped. Windows are cut
only from the stretches of time that every signal covers.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd

from pdeguard.errors import InputError
from pdeguard.io.arrays import Arrays, check_size
from pdeguard.io.columns import ROLES, Columns, key
from pdeguard.io.tables.dates import read_seconds
from pdeguard.io.tables.signals import is_bad
from pdeguard.io.tables.table import Table

HELD = ("control", "disturbance")
SLACK = 1e-4  # of an interval: stamps this close to an instant differ from it by rounding


@dataclass(frozen=True)
class Signal:
    """The good readings of one tag, in time order, and the times of its bad ones."""

    name: str
    role: str
    time: np.ndarray
    value: np.ndarray
    failures: np.ndarray

    def gaps(self, max_gap: float, max_hold: float) -> np.ndarray:
        """The (start, end) of each stretch in which the signal is unknown."""
        failed = np.diff(np.searchsorted(self.failures, self.time)) > 0
        longest = np.where(failed, max_gap, max_hold) if self.role in HELD else max_gap
        unknown = np.r_[True, np.diff(self.time) > longest, True]
        return np.c_[np.r_[-np.inf, self.time], np.r_[self.time, np.inf]][unknown]

    def resample(self, instants: np.ndarray) -> np.ndarray:
        """The values at `instants` (windows, steps + 1), or for a held signal over the steps between."""
        if self.role not in HELD:
            return np.interp(instants, self.time, self.value)
        amount = np.r_[0, np.cumsum((self.value[:-1] - self.value[0]) * np.diff(self.time))]
        average = self.value[0] + np.diff(np.interp(instants, self.time, amount)) / np.diff(instants)
        # A value that held for a whole step is kept exactly.
        changes = np.r_[0, np.flatnonzero(np.diff(self.value)) + 1]
        margin = SLACK * np.diff(instants)
        first = np.searchsorted(self.time[changes[1:]], instants[:, :-1] + margin)
        last = np.searchsorted(self.time[changes[1:]], instants[:, 1:] - margin)
        return np.where(first == last, self.value[changes[first]], average)

    def overshoot(self, instants: np.ndarray, resampled: np.ndarray) -> float:
        """How far the readings in a window go beyond the range of its resampled values, at most."""
        window = (np.searchsorted(instants[:, 0], self.time, side="right") - 1).clip(0)
        inside = (self.time >= instants[window, 0]) & (self.time <= instants[window, -1])
        beyond = np.maximum(self.value - resampled.max(1)[window], resampled.min(1)[window] - self.value)
        return float(beyond.max(initial=0, where=inside))


def read_series(table: Table, columns: Columns, interval: float, steps: int) -> Arrays:
    """Windows of `steps` steps in time order, their `start` in seconds, and `notes` on what was left out."""
    seconds = read_seconds(table, columns)
    notes: list[str] = []
    if undated := (~np.isfinite(seconds)).sum():
        notes.append(f"Left out {undated:,} rows with no stamp, or one that a clock change makes ambiguous.")
    signals = list(_signals(table, columns, seconds, notes))

    max_gap = columns.max_gap or 3 * interval
    longest = max_gap + SLACK * interval, (columns.max_hold or max_gap) + SLACK * interval
    gaps = {signal.name: signal.gaps(*longest) for signal in signals}
    stretches = _between(np.concatenate(list(gaps.values())))
    origin, end = min(signal.time[0] for signal in signals), max(signal.time[-1] for signal in signals)
    first = np.ceil((stretches[:, 0] - origin) / interval - SLACK)
    lengths = (np.floor((stretches[:, 1] - origin) / interval + SLACK) - first).clip(0)
    counts = lengths // steps
    worst = max(gaps, key=lambda name: len(gaps[name]))
    gap_note = f"{worst!r} has the most gaps over {max_gap:g} s: {len(gaps[worst]) - 2:,}."
    if not counts.any():
        raise InputError(
            f"{table.path} spans {end - origin:,.6g} s, and its longest stretch without a gap has "
            f"{lengths.max(initial=0):.0f} steps of {interval:g} s, where a run needs {steps}. {gap_note} "
            "Check that `time` is in seconds or dates, shorten `window`, or raise `max_gap`."
        )
    check_size(f"{table.path} at steps of {interval:g} s", int(8 * counts.sum() * (steps + 1) * len(signals)))
    starts = np.concatenate([k + steps * np.arange(count) for k, count in zip(first, counts, strict=True)])
    instants = origin + interval * (starts[:, None] + np.arange(steps + 1))
    used = len(starts) * steps * interval / (end - origin)
    notes.append(f"Cut {len(starts):,} runs of {steps} steps from {used:.0%} of the logged time. {gap_note}")

    resampled: dict[str, list[np.ndarray]] = {}
    for signal in signals:
        values = signal.resample(instants)
        resampled.setdefault(signal.role, []).append(values)
        if signal.role not in HELD and (beyond := signal.overshoot(instants, values)) > SLACK * np.ptp(
            values
        ):
            notes.append(
                f"Between resampled instants {signal.name!r} goes up to {beyond:.3g} beyond a run's "
                "resampled range. Limits are checked only at those instants."
            )
    runs = {role: np.stack(values, -1) for role, values in resampled.items()}
    return runs | {"start": instants[:, 0], "notes": np.array(notes)}


def _between(gaps: np.ndarray) -> np.ndarray:
    """The (start, end) of the stretches that no gap touches."""
    gaps = gaps[gaps[:, 0].argsort()]
    stretches = np.c_[np.maximum.accumulate(gaps[:-1, 1]), gaps[1:, 0]]
    return stretches[stretches[:, 0] < stretches[:, 1]]


def _signals(table: Table, columns: Columns, seconds: np.ndarray, notes: list[str]) -> Iterator[Signal]:
    for role, name, rows, values in _readings(table, columns):
        time, values = seconds[rows], values[rows]
        dated = np.isfinite(time)
        good = dated & np.isfinite(values) & ~is_bad(values, name, columns)
        readings = pd.DataFrame({"time": time[good], "value": values[good]}).drop_duplicates()
        clashing = readings.duplicated("time", keep=False)
        failures = np.sort(np.r_[time[dated & ~good], readings["time"][clashing]])
        readings = readings[~clashing].sort_values("time")
        if len(readings) < 2:
            raise InputError(
                f"{table.path} has {len(readings)} good readings of {name!r} in {len(time):,} rows that hold "
                "one. Check its name and stamps, that it holds plain numbers, and `bad` and `valid`."
            )
        if len(failures):
            notes.append(
                f"Left out {len(failures):,} of {len(time):,} readings of {name!r}: "
                f"{(dated & ~good).sum():,} bad, and {clashing.sum():,} that disagree at one stamp."
            )
        yield Signal(name, role, readings["time"].to_numpy(), readings["value"].to_numpy(), failures)


def _readings(table: Table, columns: Columns) -> Iterator[tuple[str, str, np.ndarray, np.ndarray]]:
    """Each signal's role and name, which rows hold a reading of it, and the column of those readings."""
    signals = [(role, name) for role in ROLES for name in columns.names(role)]
    if columns.tag is None:
        for role, name in signals:
            yield role, name, table.filled(name), _values(table, name, True)
        return
    index, tags = pd.factorize(table.text(columns.tag))
    keys = np.array([key(tag) for tag in tags])
    values = _values(table, columns.value, np.isin(keys, [key(name) for _, name in signals])[index])
    for role, name in signals:
        yield role, name, (keys == key(name))[index], values


def _values(table: Table, name: str, wanted: np.ndarray | bool) -> np.ndarray:
    """Words are bad readings. A number in another notation, such as `(1.5)`, is an error: it is not bad."""
    values = table.numbers(name, strict=False)
    if (unread := np.isnan(values) & wanted).any():
        table.refuse(unread & table.matches(name, r"^\PL*\pN\PL*$"), name, "is not a plain number")
    return values
