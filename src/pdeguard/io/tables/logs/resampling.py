"""A log at even instants, in stretches that have no long gap."""

from typing import Any, NamedTuple

import numpy as np

from pdeguard.io.arrays import MAX_BYTES, Arrays, check_size
from pdeguard.io.columns import HELD

from .readings import Log
from .timeline import JITTER, Hold, Timeline

MAX_SUBSTEPS = 60
LONG_GAP = 50  # intervals without a row, after which a new experiment begins: no model coasts so far


class Stretches(NamedTuple):
    """The `first` instant of each stretch of a log on its `timeline`, and its number of `steps`."""

    timeline: Timeline
    first: np.ndarray
    steps: np.ndarray

    @property
    def instants(self) -> np.ndarray:
        """The positions of the instants of all stretches, one after another."""
        frames = self.steps.astype(int) + 1
        return np.arange(frames.sum()) + np.repeat(self.first - (np.cumsum(frames) - frames), frames)

    def split(self, role: str, array: np.ndarray) -> Any:
        """A role's values at `instants`, as (runs, frames, ...), or as a list if the lengths differ."""
        last = -1 if role in HELD else None
        if np.ptp(self.steps):
            return [part[:last] for part in np.split(array, np.cumsum(self.steps + 1).astype(int)[:-1])]
        return np.ascontiguousarray(array.reshape(len(self.steps), -1, *array.shape[1:])[:, :last])


def experiments(log: Log) -> dict[str, Any]:
    """What `read_logs` returns: each stretch whole, at the log's own rate, with NaN for what it lacks."""
    rate = log.interval / max(log.measured_period, log.sampling.period)
    substeps = min(round(rate), MAX_SUBSTEPS) if rate > 2 - JITTER else 1
    stretches = stretches_of(log)
    room = MAX_BYTES / 16 // max(1, 8 * stretches.steps.sum() * len(log.signals))
    if (substeps := int(max(1, min(substeps, room)))) > 1:
        stretches = stretches_of(log, substeps)
    arrays, known = resample(log, stretches, bridge=False)
    if not known.any() or np.isnan(arrays["state"]).all():
        raise log.too_short(0, 1)
    if len(stretches.first) > log.experiment[-1] + 1:
        log.notes.append(f"Long gaps split the log into {len(stretches.first):,} stretches.")
    logs = {role: stretches.split(role, array) for role, array in arrays.items()}
    logs |= {"substeps": substeps, "dated": log.clock.dated, "notes": log.notes}
    if log.clock.in_seconds or log.columns.interval:
        logs["interval"] = log.columns.interval or log.interval
        logs["start"] = stretches.timeline.time_at(stretches.first) / log.second
    return logs


def stretches_of(log: Log, substeps: int = 1) -> Stretches:
    """The stretches of a log, with so many steps in each interval."""
    step = log.interval / substeps
    timeline = Timeline.of(log.time, log.experiment, log.beat, log.sampling, step)
    first, steps = timeline.stretches(max(log.max_gap / step, LONG_GAP * substeps), substeps)
    if not len(first):
        raise log.too_short(0, log.columns.window or 1)
    return Stretches(timeline, first, steps)


def resample(log: Log, stretches: Stretches, *, bridge: bool) -> tuple[Arrays, np.ndarray]:
    """Each role at the instants of all stretches, and after which instants every held signal is known.

    Unless asked to `bridge` them, readings that an evenly sampled log lacks stay missing.
    """
    timeline, _, steps = stretches
    size = 8 * (steps + 1).sum() * (len(log.signals) + 8)  # with the work arrays
    check_size(f"{log.table.path} at steps of {log.interval:g} s", int(size))
    instants = stretches.instants
    period, max_gap, max_hold = np.array([log.sampling.period, log.max_gap, log.max_hold]) / timeline.step
    hold, strict = Hold(max_hold, max_gap, 0), log.sampling.even and not bridge
    if strict:
        hold = Hold(max_hold, 0, max(period, round(period)) if period <= max_hold * (1 + JITTER) else 0)
    columns: dict[str, list[np.ndarray]] = {}
    for signal in log.signals:
        dense = 2 * signal.read.sum() > log.beat.sum() + 1
        if signal.role in HELD:
            # An empty cell is a lost reading, unless its column is logged only now and then.
            dropped = strict and log.beat.all() and not log.columns.max_hold
            dropped = dropped and (dense or not log.clock.in_seconds)
            failed = np.isnan(signal.values) & (signal.read | dropped)
            values = timeline.average(signal.values, failed, instants, hold)
            values[np.cumsum(steps + 1).astype(int) - 1] = np.nan
        else:
            # Only a slow signal that is read between the instants must be bridged to be seen at all.
            aligned = 2 * np.count_nonzero(timeline.position[signal.read] % 1) <= signal.read.sum()
            longest = min(max_gap, max(1.5 * period, 1)) if strict and (dense or aligned) else max_gap
            values = timeline.interpolate(signal.values, instants, longest)
        columns.setdefault(signal.role, []).append(values)
    arrays = {r: np.stack(v, -1).reshape(-1, *log.shapes[r] or ()) for r, v in columns.items()}
    return arrays, np.all([is_finite(arrays[role]) for role in HELD if role in arrays], 0)


def is_finite(array: np.ndarray) -> np.ndarray:
    """Whether all the values of each instant are."""
    return np.isfinite(array).reshape(len(array), -1).all(1)
