"""Logs from a table: one series, or an experiment for each label in its `run` column."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from pdeguard.errors import InputError
from pdeguard.io.arrays import MAX_BYTES, Arrays, check_size
from pdeguard.io.columns import HELD, ROLES, Columns, key
from pdeguard.io.sentinels import without_sentinels
from pdeguard.io.tables import signals
from pdeguard.io.tables.annotations import logged_rows
from pdeguard.io.tables.clock import read_clock, read_labels, split_at_restarts
from pdeguard.io.tables.resampling import JITTER, SLACK, Hold, Sampling, Timeline
from pdeguard.io.tables.table import Table

MAX_SUBSTEPS = 60
LONG_GAP = 50  # intervals without a row, after which a new experiment begins: no model coasts so far


@dataclass(frozen=True)
class Signal:
    """One column or tag. `values` has an entry for each row, NaN where it is bad or was not `read`."""

    name: str
    role: str
    values: np.ndarray
    read: np.ndarray

    def on(self, rows: np.ndarray) -> "Signal":
        return replace(self, values=self.values[rows], read=self.read[rows])


class Log:
    """A table's readings in the order of their experiments and times, ready to be resampled."""

    def __init__(self, table: Table, columns: Columns) -> None:
        table = logged_rows(table)
        self.table, self.columns, self.notes = table, columns, list[str]()
        self.shapes = {role: _shape(table, columns, role) for role in ROLES}
        self.signals = list(self._read_signals())
        self.labels: np.ndarray | None
        self.labels, run = read_labels(table, columns)
        self.clock = read_clock(table, columns, run)
        self.run = np.zeros(len(table), int) if run is None else run
        if self.labels is not None and not (columns.interval or columns.tag):
            signals.refuse_repeats(table, self.run, self.clock.time, self.labels, "run")
        self._sort()
        self.signals = [self._without_clashes(signal) for signal in self.signals]

        # The rows set the log's rate, unless each signal has rows of its own.
        fastest = max((signal.read for signal in self.signals if signal.role not in HELD), key=np.sum)
        together = any((fastest & signal.read).any() for signal in self.signals if signal.role in HELD)
        self.beat = np.ones_like(fastest) if together else fastest
        self.sampling = Sampling.of(self.time[self.beat], self.experiment[self.beat])
        self.measured_period = Sampling.of(self.time[fastest], self.experiment[fastest]).period
        if np.isnan(self.measured_period):
            raise InputError(
                f"No run of {table.path} has readings at two times. Check that {columns.run!r} names the "
                "run, and that each row is a step."
            )
        # Times are in the clock's unit: so many make one step of a plan, and so many one second.
        spacing = float(f"{self.sampling.period:.6g}") if self.clock.column else 1.0
        self.interval = columns.interval if self.clock.in_seconds and columns.interval else spacing
        self.second = self.interval / (columns.interval or self.interval)
        usual_gap = (3 if self.clock.in_seconds else 1) * self.interval
        self.max_gap = columns.max_gap * self.second if columns.max_gap else usual_gap
        self.max_hold = columns.max_hold * self.second if columns.max_hold else self.max_gap

    def experiments(self) -> dict[str, Any]:
        """What `read_logs` returns: each stretch whole, at the log's own rate, with NaN for what it lacks."""
        rate = self.interval / max(self.measured_period, self.sampling.period)
        substeps = min(round(rate), MAX_SUBSTEPS) if rate > 2 - JITTER else 1
        steps = self._timeline(1)[2].sum()
        substeps = int(max(1, min(substeps, MAX_BYTES / 16 // max(1, 8 * steps * len(self.signals)))))
        timeline, first, steps = self._timeline(substeps)
        arrays, known = self._resample(timeline, first, steps, bridge=False)
        if not known.any() or np.isnan(arrays["state"]).all():
            raise self._too_short(0, 1)
        ends = np.cumsum(steps + 1).astype(int)
        logs: dict[str, Any] = {}
        for role, array in arrays.items():
            last = -1 if role in HELD else None
            if np.ptp(steps):
                logs[role] = [part[:last] for part in np.split(array, ends[:-1])]
            else:
                logs[role] = np.ascontiguousarray(array.reshape(len(steps), -1, *array.shape[1:])[:, :last])
        if len(first) > self.experiment[-1] + 1:
            self.notes.append(f"Long gaps split the log into {len(first):,} stretches.")
        logs |= {"substeps": substeps, "dated": self.clock.dated, "notes": self.notes}
        if self.clock.in_seconds or self.columns.interval:
            logs |= {"interval": self.columns.interval or self.interval}
            logs |= {"start": timeline.time_at(first) / self.second}
        return logs

    def windows(self, steps: int) -> Arrays:
        """Finite runs of `steps` steps that share none, their `start`, and `notes` on what was left out."""
        timeline, first, lengths = self._timeline(1)
        arrays, known = self._resample(timeline, first, lengths, bridge=True)
        measured = np.all([_finite(array) for role, array in arrays.items() if role not in HELD], 0)
        edges = np.flatnonzero(np.diff(np.r_[0, known[:-1] & measured[:-1] & measured[1:], 0]))
        starts = [
            start for begin, end in edges.reshape(-1, 2) for start in range(begin, end - steps + 1, steps)
        ]
        if not starts:
            raise self._too_short(np.diff(edges)[::2].max(initial=0), steps)
        frames = np.add.outer(starts, np.arange(steps + 1))
        instants = _instants(first, lengths)[frames]
        used = len(starts) * steps * self.interval / self._span()
        self.notes.append(f"Cut {len(starts):,} runs of {steps} steps from {used:.0%} of the logged time.")
        runs = {role: array[frames[:, :-1] if role in HELD else frames] for role, array in arrays.items()}
        for role in runs.keys() - HELD:
            columns = np.moveaxis(runs[role].reshape(*frames.shape, -1), -1, 0)
            for signal, values in zip((s for s in self.signals if s.role == role), columns, strict=True):
                if (beyond := _overshoot(timeline, signal, instants, values)) > SLACK * np.ptp(values):
                    self.notes.append(
                        f"Between resampled instants {signal.name!r} goes up to {beyond:.3g} beyond a run's "
                        "resampled range."
                    )
        return runs | {"start": timeline.time_at(instants[:, 0]) / self.second, "notes": np.array(self.notes)}

    def whole_runs(self) -> Arrays:
        """Each experiment as one finite run. They must be of one length."""
        if not self.columns.interval and not self.columns.tag:
            self._refuse_incomplete()
        timeline, first, steps = self._timeline(1)
        arrays, _ = self._resample(timeline, first, steps, bridge=True)
        if not np.ptp(steps):
            runs = {role: array.reshape(len(steps), -1, *array.shape[1:]) for role, array in arrays.items()}
            runs = {role: array[:, :-1] if role in HELD else array for role, array in runs.items()}
            if all(np.isfinite(array).all() for array in runs.values()):
                return runs
        raise InputError(
            f"{self.table.path} has gaps, or runs of several lengths. Set `window` under [table] to cut it."
        )

    def _refuse_incomplete(self) -> None:
        """Refuse, naming the place, rows that are not runs of one length with every step and reading."""
        table, within = self.table, np.diff(self.experiment) == 0
        labels = np.array([table.path.name]) if self.labels is None else self.labels
        advance = np.diff(self.time)
        if (uneven := within & (np.abs(advance / self.sampling.period - 1) > JITTER)).any():
            row = self.rows[uneven.argmax() + 1]
            raise InputError(
                f"{table.place(row)}: {self.clock.column or 'the row'!r} advances by "
                f"{advance[uneven.argmax()]:g} in run {str(labels[self.run[row]])!r}, where it usually "
                f"advances by {self.sampling.period:g} ({uneven.sum():,} such rows). Add the missing steps, "
                "remove those runs, or set `window`."
            )
        lengths = np.bincount(self.run[self.rows])
        common = np.bincount(lengths).argmax()
        if (odd := lengths != common).any():
            raise InputError(
                f"Run {str(labels[odd.argmax()])!r} of {table.path} has {lengths[odd.argmax()]} rows, and "
                f"most have {common} ({odd.sum():,} of {len(labels):,} runs differ). Cut them to one length, "
                "remove those, or set `window`."
            )
        for signal in self.signals:
            wrong = np.zeros(len(table), bool)
            wrong[self.rows] = np.isnan(signal.values) & (np.r_[within, False] | (signal.role not in HELD))
            table.refuse(
                wrong, signal.name, "is `bad`, or not a finite number", "Fill it in, or remove that run."
            )

    def _read_signals(self) -> Iterator[Signal]:
        table, columns = self.table, self.columns
        names = [
            (name, role)
            for role, shape in self.shapes.items()
            if shape is not None
            for name in columns.names(role) or signals.numbered(role, shape)
        ]
        if columns.tag:
            check_size(table.path, 16 * len(table) * len(names))
            index, tags = pd.factorize(table.text(columns.tag))
            keys = np.array([key(tag) for tag in tags])
            tagged = signals.read_readings(
                table, columns.value, np.isin(keys, [key(name) for name, _ in names])[index]
            )
        for name, role in names:
            read = (keys == key(name))[index] if columns.tag else table.filled(name)
            values = (
                np.where(read, tagged, np.nan) if columns.tag else signals.read_readings(table, name, read)
            )
            values, notes = without_sentinels(values, name, columns)
            self.notes += notes
            yield Signal(name, role, values, read)

    def _sort(self) -> None:
        """Set the `rows` that are used, in order, with their `time` and `experiment`."""
        time = self.clock.time
        used = np.isfinite(time)
        if not used.all():
            self.notes.append(
                f"Left out {(~used).sum():,} rows with no stamp, or one that a clock change makes ambiguous."
            )
        if self.columns.tag:
            used &= np.any([signal.read for signal in self.signals], 0)
        for signal in self.signals:
            if np.isnan(signal.values[used]).all():
                raise InputError(
                    f"{self.table.path} has 0 good readings of {signal.name!r} in {signal.read.sum():,} rows "
                    "that hold one. Check its name, its stamps, its notation, `bad` and `valid`."
                )
        rows = np.flatnonzero(used)
        rows = rows[self.run[rows].argsort(kind="stable")]
        run = np.cumsum(np.diff(self.run[rows], prepend=self.run[rows[0]]) != 0)
        fullest = max(self.signals, key=lambda signal: signal.role not in HELD and signal.read.sum())
        experiment = split_at_restarts(time[rows], run, fullest.values[rows])
        if restarts := experiment[-1] - run[-1]:
            if self.columns.tag and not all(
                np.bincount(experiment, s.read[rows]).all() for s in self.signals
            ):
                raise self._interleaved("its clock starts again")
            self.notes.append(f"The clock starts again {restarts:,} times. Each begins a new experiment.")
        order = np.lexsort((time[rows], experiment))
        self.rows, self.experiment = rows[order], experiment[order]
        self.time = time[self.rows]
        self.signals = [signal.on(self.rows) for signal in self.signals]

    def _without_clashes(self, signal: Signal) -> Signal:
        """Readings that disagree at one stamp are bad."""
        good = np.flatnonzero(~np.isnan(signal.values))
        repeated = (np.diff(self.time[good]) == 0) & (np.diff(self.experiment[good]) == 0)
        stamp = np.r_[0, np.cumsum(~repeated)]
        clashing = good[np.isin(stamp, stamp[1:][repeated & (np.diff(signal.values[good]) != 0)])]
        if 2 * len(clashing) > len(good):
            raise self._interleaved(f"most readings of {signal.name!r} share their stamp with another value")
        if (bad := signal.read.sum() - len(good)) or len(clashing):
            self.notes.append(
                f"Left out {bad + len(clashing):,} of {signal.read.sum():,} readings of {signal.name!r}: "
                f"{bad:,} bad, and {len(clashing):,} that disagree at one stamp."
            )
        signal.values[clashing] = np.nan
        return signal

    def _timeline(self, substeps: int) -> tuple[Timeline, np.ndarray, np.ndarray]:
        """The rows' positions, and the first instant and the steps of each stretch."""
        step = self.interval / substeps
        timeline = Timeline.of(self.time, self.experiment, self.beat, self.sampling, step)
        first, steps = timeline.stretches(max(self.max_gap / step, LONG_GAP * substeps), substeps)
        if not len(first):
            raise self._too_short(0, self.columns.window or 1)
        return timeline, first, steps

    def _resample(
        self, timeline: Timeline, first: np.ndarray, steps: np.ndarray, *, bridge: bool
    ) -> tuple[Arrays, np.ndarray]:
        """Each role at the instants of all stretches, and after which instants every held signal is known.

        Unless asked to `bridge` them, readings that an evenly sampled log lacks stay missing.
        """
        size = 8 * (steps + 1).sum() * (len(self.signals) + 8)  # with the work arrays
        check_size(f"{self.table.path} at steps of {self.interval:g} s", int(size))
        instants = _instants(first, steps)
        period, max_gap, max_hold = (
            np.array([self.sampling.period, self.max_gap, self.max_hold]) / timeline.step
        )
        hold, strict = Hold(max_hold, max_gap, 0), self.sampling.even and not bridge
        if strict:
            hold = Hold(max_hold, 0, max(period, round(period)) if period <= max_hold * (1 + JITTER) else 0)
        columns: dict[str, list[np.ndarray]] = {}
        for signal in self.signals:
            dense = 2 * signal.read.sum() > self.beat.sum() + 1
            if signal.role in HELD:
                # An empty cell is a lost reading, unless its column is logged only now and then.
                lost = strict and self.beat.all() and not self.columns.max_hold
                lost = lost and (dense or not self.clock.in_seconds)
                failed = np.isnan(signal.values) & (signal.read | lost)
                values = timeline.average(signal.values, failed, instants, hold)
                values[np.cumsum(steps + 1).astype(int) - 1] = np.nan
            else:
                # Only a slow signal that is read between the instants must be bridged to be seen at all.
                aligned = 2 * np.count_nonzero(timeline.position[signal.read] % 1) <= signal.read.sum()
                longest = min(max_gap, max(1.5 * period, 1)) if strict and (dense or aligned) else max_gap
                values = timeline.interpolate(signal.values, instants, longest)
            columns.setdefault(signal.role, []).append(values)
        arrays = {r: np.stack(v, -1).reshape(-1, *self.shapes[r] or ()) for r, v in columns.items()}
        return arrays, np.all([_finite(arrays[role]) for role in HELD if role in arrays], 0)

    def _span(self) -> float:
        return float(np.diff(self.time)[np.diff(self.experiment) == 0].sum())

    def _too_short(self, longest: int, needed: int) -> InputError:
        sparsest = min(self.signals, key=lambda signal: np.isfinite(signal.values).sum())
        return InputError(
            f"{self.table.path} spans {self._span() / self.second:,.6g} s, and its longest stretch without a "
            f"gap has {longest} steps of {self.interval / self.second:g} s, where a run needs {needed}. "
            f"{sparsest.name!r} has the fewest readings. Check that `time` is in seconds or dates, and "
            "`interval` and `window`; or raise `max_gap`, or `max_hold` for a control logged only on change."
        )

    def _interleaved(self, sign: str) -> InputError:
        return InputError(
            f"{self.table.path} seems to hold several experiments: {sign}. Label each in a column, and name "
            "that as `run` under [table]. If it is one series, export finer stamps."
        )


def _shape(table: Table, columns: Columns, role: str) -> tuple[int, ...] | None:
    """The shape of one reading of a role, or None if the table has none."""
    shape = (len(columns.names(role)),) if columns.names(role) else signals.numbered_shape(table, role)
    if shape is None and role in ("state", "control"):
        raise InputError(
            f"Name the {role} columns of {table.path} in the task file, as `{role} = [...]` under [table]. "
            f"The table starts with {table.names[:10]}."
        )
    return shape


def _instants(first: np.ndarray, steps: np.ndarray) -> np.ndarray:
    """The positions of the instants of all stretches, one after another."""
    frames = steps.astype(int) + 1
    return np.arange(frames.sum()) + np.repeat(first - (np.cumsum(frames) - frames), frames)


def _finite(array: np.ndarray) -> np.ndarray:
    return np.isfinite(array).reshape(len(array), -1).all(1)


def _overshoot(timeline: Timeline, signal: Signal, instants: np.ndarray, resampled: np.ndarray) -> float:
    """How far the readings in a window go beyond the range of its resampled values, at most."""
    position = timeline.position
    window = (np.searchsorted(instants[:, 0], position, side="right") - 1).clip(0)
    inside = (position >= instants[window, 0]) & (position <= instants[window, -1]) & ~np.isnan(signal.values)
    beyond = np.maximum(signal.values - resampled.max(1)[window], resampled.min(1)[window] - signal.values)
    return float(beyond.max(initial=0, where=inside))
