"""A table's readings of each signal, in the order of their experiments and times."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from pdeguard.errors import InputError
from pdeguard.io.arrays import check_size
from pdeguard.io.columns import HELD, ROLES, Columns, key
from pdeguard.io.sentinels import without_sentinels
from pdeguard.io.tables import signals
from pdeguard.io.tables.annotations import logged_rows
from pdeguard.io.tables.table import DataTable

from .clock import read_clock, read_labels, split_at_restarts
from .timeline import Sampling


@dataclass(frozen=True)
class Readings:
    """One column or tag. `values` has an entry for each row, NaN where it is bad or was not `read`."""

    name: str
    role: str
    values: np.ndarray
    read: np.ndarray

    def on(self, rows: np.ndarray) -> "Readings":
        return replace(self, values=self.values[rows], read=self.read[rows])


class Log:
    """The `signals` on the table's `rows` that are used, each row with its `time` and `experiment`."""

    def __init__(self, table: DataTable, columns: Columns) -> None:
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

    def span(self) -> float:
        """The logged time of all experiments together, in the clock's unit."""
        return float(np.diff(self.time)[np.diff(self.experiment) == 0].sum())

    def too_short(self, longest: int, needed: int) -> InputError:
        """The error for a log whose longest stretch has fewer steps than are `needed`."""
        sparsest = min(self.signals, key=lambda signal: np.isfinite(signal.values).sum())
        return InputError(
            f"{self.table.path} spans {self.span() / self.second:,.6g} s, and its longest stretch without a "
            f"gap has {longest} steps of {self.interval / self.second:g} s, where a run needs {needed}. "
            f"{sparsest.name!r} has the fewest readings. Check that `time` is in seconds or dates, and "
            "`interval` and `window`; or raise `max_gap`, or `max_hold` for a control logged only on change."
        )

    def _read_signals(self) -> Iterator[Readings]:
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
            yield Readings(name, role, values, read)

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

    def _without_clashes(self, signal: Readings) -> Readings:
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

    def _interleaved(self, sign: str) -> InputError:
        return InputError(
            f"{self.table.path} seems to hold several experiments: {sign}. Label each in a column, and name "
            "that as `run` under [table]. If it is one series, export finer stamps."
        )


def _shape(table: DataTable, columns: Columns, role: str) -> tuple[int, ...] | None:
    """The shape of one reading of a role, or None if the table has none."""
    shape = (len(columns.names(role)),) if columns.names(role) else signals.numbered_shape(table, role)
    if shape is None and role in ("state", "control"):
        raise InputError(
            f"Name the {role} columns of {table.path} in the task file, as `{role} = [...]` under [table]. "
            f"The table starts with {table.names[:10]}."
        )
    return shape
