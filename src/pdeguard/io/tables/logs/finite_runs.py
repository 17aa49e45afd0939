"""Runs of one length that lack no reading, as `read_runs` returns them."""

import numpy as np

from pdeguard.errors import InputError
from pdeguard.io.arrays import Arrays
from pdeguard.io.columns import HELD

from .readings import Log, Readings
from .resampling import is_finite, resample, stretches_of
from .timeline import JITTER, SLACK, Timeline


def windows(log: Log, steps: int) -> Arrays:
    """Finite runs of `steps` steps that share none, their `start`, and `notes` on what was left out."""
    stretches = stretches_of(log)
    timeline = stretches.timeline
    arrays, known = resample(log, stretches, bridge=True)
    measured = np.all([is_finite(array) for role, array in arrays.items() if role not in HELD], 0)
    edges = np.flatnonzero(np.diff(np.r_[0, known[:-1] & measured[:-1] & measured[1:], 0]))
    starts = [start for begin, end in edges.reshape(-1, 2) for start in range(begin, end - steps + 1, steps)]
    if not starts:
        raise log.too_short(np.diff(edges)[::2].max(initial=0), steps)
    frames = np.add.outer(starts, np.arange(steps + 1))
    instants = stretches.instants[frames]
    used = len(starts) * steps * log.interval / log.span()
    log.notes.append(f"Cut {len(starts):,} runs of {steps} steps from {used:.0%} of the logged time.")
    runs = {role: array[frames[:, :-1] if role in HELD else frames] for role, array in arrays.items()}
    for role in runs.keys() - HELD:
        columns = np.moveaxis(runs[role].reshape(*frames.shape, -1), -1, 0)
        for signal, values in zip((s for s in log.signals if s.role == role), columns, strict=True):
            if (beyond := _overshoot(timeline, signal, instants, values)) > SLACK * np.ptp(values):
                log.notes.append(
                    f"Between resampled instants {signal.name!r} goes up to {beyond:.3g} beyond a run's "
                    "resampled range."
                )
    return runs | {"start": timeline.time_at(instants[:, 0]) / log.second, "notes": np.array(log.notes)}


def whole_runs(log: Log) -> Arrays:
    """Each experiment as one finite run. They must be of one length."""
    if not log.columns.interval and not log.columns.tag:
        _refuse_incomplete(log)
    stretches = stretches_of(log)
    arrays, _ = resample(log, stretches, bridge=True)
    runs = {role: stretches.split(role, array) for role, array in arrays.items()}
    if np.ptp(stretches.steps) or not all(np.isfinite(array).all() for array in runs.values()):
        raise InputError(
            f"{log.table.path} has gaps, or runs of several lengths. Set `window` under [table] to cut it."
        )
    return runs


def _refuse_incomplete(log: Log) -> None:
    """Refuse, naming the place, rows that are not runs of one length with every step and reading."""
    table, within = log.table, np.diff(log.experiment) == 0
    labels = np.array([table.path.name]) if log.labels is None else log.labels
    advance = np.diff(log.time)
    if (uneven := within & (np.abs(advance / log.sampling.period - 1) > JITTER)).any():
        row = log.rows[uneven.argmax() + 1]
        raise InputError(
            f"{table.place(row)}: {log.clock.column or 'the row'!r} advances by "
            f"{advance[uneven.argmax()]:g} in run {str(labels[log.run[row]])!r}, where it usually "
            f"advances by {log.sampling.period:g} ({uneven.sum():,} such rows). Add the missing steps, "
            "remove those runs, or set `window`."
        )
    lengths = np.bincount(log.run[log.rows])
    common = np.bincount(lengths).argmax()
    if (odd := lengths != common).any():
        raise InputError(
            f"Run {str(labels[odd.argmax()])!r} of {table.path} has {lengths[odd.argmax()]} rows, and "
            f"most have {common} ({odd.sum():,} of {len(labels):,} runs differ). Cut them to one length, "
            "remove those, or set `window`."
        )
    for signal in log.signals:
        wrong = np.zeros(len(table), bool)
        wrong[log.rows] = np.isnan(signal.values) & (np.r_[within, False] | (signal.role not in HELD))
        table.refuse(
            wrong, signal.name, "is `bad`, or not a finite number", "Fill it in, or remove that run."
        )


def _overshoot(timeline: Timeline, signal: Readings, instants: np.ndarray, resampled: np.ndarray) -> float:
    """How far the readings in a window go beyond the range of its resampled values, at most."""
    position = timeline.position
    window = (np.searchsorted(instants[:, 0], position, side="right") - 1).clip(0)
    inside = (position >= instants[window, 0]) & (position <= instants[window, -1]) & ~np.isnan(signal.values)
    beyond = np.maximum(signal.values - resampled.max(1)[window], resampled.min(1)[window] - signal.values)
    return float(beyond.max(initial=0, where=inside))
