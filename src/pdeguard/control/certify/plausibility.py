"""Which readings the plant could not have given.

A certificate counts a run as safe on the word of its sensors. These tests compare the readings r with the
logged range, with the model's prediction p, and with the model's error on held-out logs. A plant may differ
from its model, so a large r − p is no fault in itself: each test looks for the shape of one kind of fault.
Nothing here knows how the runs were controlled.
"""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from pdeguard.control.certify.digits import SINGLE, last_place, least_gap, span_of

OUTSIDE = 1.0  # spans past the logged range; a plant that has drifted may leave it, but not by its width
JUMP = 0.5  # spans by which r − p changes in one step
SHIFT, RESCALING = 0.25, 0.4  # the least that other units move readings: of the span, or of their size
MISFIT = 0.2  # the share of r − p that a change of units leaves unexplained
LUCK = 1e4  # the odds against equal readings that are too long for luck
CLOSE = 1e-3  # of the model's error; a noiseless plant beats noisy logs by the root of their length at most
PAST_LUCK = 30  # log odds
SAMPLED = 2048  # values of a frame that are enough to tell a copy


@dataclass(frozen=True)
class Sensors:
    """What the logs say of each value in a frame of the state, or of the output, in physical units."""

    logged: np.ndarray  # (2, values): the lowest and the highest
    typical_error: np.ndarray  # (values,): the model's median absolute error on held-out runs
    worst_error: np.ndarray  # (values,): its largest
    resolution: np.ndarray  # (values,): the least gap between two logged readings
    names: np.ndarray  # (values,)

    def __getitem__(self, index: np.ndarray | slice) -> "Sensors":
        return Sensors(*(part[..., index] for part in vars(self).values()))


@dataclass(frozen=True)
class Watch:
    """The values of a frame that one limit reads, and its sign: 1 for a maximum, −1 for a minimum."""

    index: np.ndarray | slice
    sign: int


def implausible(
    readings: np.ndarray, predicted: np.ndarray, sensors: Sensors, watches: Sequence[Watch]
) -> np.ndarray:
    """Why the plant could not have given each run's readings, or an empty text: (runs,).

    Arguments:
        readings: (runs, frames, values), from the first frame on. NaN is passed over.
        predicted: The model's prediction of them, from the first frame or from the one before each.
        sensors: The logged range and the model's error.
        watches: The values on which safety depends. The others need only be in range.
    """
    reasons = np.full(len(readings), "", object)

    def note(faults: np.ndarray, values: np.ndarray, some: Sensors, cause: str) -> None:
        for run in np.flatnonzero(faults.any((1, 2)) & (reasons == "")):
            step, value = np.argwhere(faults[run])[0]
            low, high = some.logged[:, value]
            reasons[run] = (
                f"{some.names[value]} reads {values[run, step + 1, value]:.6g} at step {step + 1}, {cause} "
                f"(the logs cover {low:.4g} to {high:.4g})"
            )

    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # on values that are all NaN
        outside = "far outside the logs"
        note(_outside(readings, predicted, sensors, _pooled_span(sensors)), readings, sensors, outside)
        for watch in watches:
            r, p, some = readings[..., watch.index], predicted[..., watch.index], sensors[watch.index]
            # A cell of a field may have been still in the logs, and yet move as its neighbours did.
            span = np.maximum(span_of(some.logged), _pooled_span(some) / 4)
            note(_outside(r, p, some, span), r, some, outside)
            note(_frozen(r, p, some, span), r, some, "frozen while the plant should move")
            note(_other_units(r, p, some, span), r, some, "as if in other units")
            note(_jumps(r, p, some, span), r, some, "a jump that the controls do not explain")
            note(_over_range(r, p, some, span, watch.sign), r, some, "where its sensor's range seems to end")
    return reasons


def copied(
    readings: np.ndarray, predicted: np.ndarray, sensors: Sensors, watches: Sequence[Watch]
) -> np.ndarray:
    """Whether each run follows its prediction more closely than the model can: (runs,).

    The arguments are those of `implausible`. A rounded copy of an exact model's prediction cannot be told
    from the truth, and passes.
    """
    found = np.zeros(len(readings), bool)
    sample = slice(None, None, 1 + readings.shape[2] // SAMPLED)
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        for index in (sample, *(watch.index for watch in watches)):
            found |= _copied(readings[..., index], predicted[..., index], sensors[index])
    return found


def followed(readings: np.ndarray, predicted: np.ndarray, sensors: Sensors) -> np.ndarray:
    """Whether each run is a copy of predictions that were made one step ahead: (runs,).

    A loop that has learned its offset predicts most steps very well, so it takes all of them to show a copy.
    """
    span, error = span_of(sensors.logged), (sensors.typical_error - sensors.resolution / 2).clip(0)
    r, p = readings[:, 1:], predicted[:, 1:]
    near = np.maximum(last_place(r, span / 10) / 2 + SINGLE * (np.abs(p) + span), CLOSE * error)
    telling = np.abs(p - readings[:, :-1]) > error + sensors.resolution
    log_odds = np.where(telling & ~np.isnan(r), np.log1p(error / 10 / near), 0).sum((1, 2))
    return (log_odds > PAST_LUCK) & ~(np.abs(r - p) > near).any((1, 2))


# Each test below takes r and p with their first frame, and marks the faulty readings after it.


def _outside(r: np.ndarray, p: np.ndarray, sensors: Sensors, span: np.ndarray) -> np.ndarray:
    low, high = np.fmin(sensors.logged[0], p), np.fmax(sensors.logged[1], p)
    return ((r < low - OUTSIDE * span) | (r > high + OUTSIDE * span))[:, 1:]


def _jumps(r: np.ndarray, p: np.ndarray, sensors: Sensors, span: np.ndarray) -> np.ndarray:
    """A dropout, or a code such as 0 for over-range, that lies inside the logs."""
    change = np.abs(np.diff(r - p, axis=1))
    usual = 8 * np.nanmedian(change, (0, 1))  # 5.4 standard deviations of Gaussian noise
    return change > JUMP * span + np.maximum(2 * sensors.worst_error, usual)


def _other_units(r: np.ndarray, p: np.ndarray, sensors: Sensors, span: np.ndarray) -> np.ndarray:
    """r = a p + b, far from r = p, from the first step on. A plant that differs departs gradually."""
    r, p = r[:, 1:], np.where(np.isnan(r), np.nan, p)[:, 1:]
    departure, misfit = _rms(r - p), _affine_residual(r, p)
    far = departure > sensors.worst_error + np.minimum(SHIFT * span, RESCALING * _rms(p)) + least_gap(r)
    explained = np.fmax(_rms(misfit), _rms(misfit[:, :1])) < MISFIT * departure
    return ~np.isnan(r) & far & explained


def _frozen(r: np.ndarray, p: np.ndarray, sensors: Sensors, span: np.ndarray) -> np.ndarray:
    """Equal readings in a row, over which the prediction moves by more than the sensor could miss."""
    same, p = r[:, 1:] == r[:, :-1], p.clip(*sensors.logged)
    if not same.any():
        return same
    ties, moved = np.zeros(same.shape, int), np.zeros(same.shape)
    count, low, high = ties[:, 0], p[:, 0], p[:, 0]
    for step in range(same.shape[1]):
        tied, now = same[:, step], p[:, step + 1]
        low, high = np.where(tied, np.minimum(low, now), now), np.where(tied, np.maximum(high, now), now)
        count = np.where(tied, count + 1, 0)
        ties[:, step], moved[:, step] = count, high - low

    resolution = least_gap(r[:, 1:])
    # A coarse sensor may rest while the model is off by as much as it is elsewhere in this replay.
    mismatch = np.nan_to_num(np.nanmedian(np.where(same, np.nan, np.abs(r - p)[:, 1:]), (0, 1)))
    missed = 2 * resolution + np.minimum(2 * mismatch, 100 * resolution) + SINGLE * span
    # A plant does rest where it started, and against a stop. There only the worst error will do.
    waiting = ties == np.arange(1, same.shape[1] + 1)[:, None]
    resting = waiting | _at_stop(r[:, 1:], sensors, span)
    error = 2 * np.where(resting, sensors.worst_error, sensors.typical_error)
    frozen = (moved > missed + error) & (ties * np.log(moved / resolution) > np.log(LUCK))
    frozen &= ~waiting | (2 * ties > same.shape[1])  # a shorter wait may be dead time
    # A sensor that is seen to freeze often is not believed in any run where it stands still.
    return frozen | ((frozen.any(1).mean(0) > 0.1) & same)


def _over_range(r: np.ndarray, p: np.ndarray, sensors: Sensors, span: np.ndarray, sign: int) -> np.ndarray:
    """Readings that pile up at their extreme on the limit's side, although their predictions differ."""
    start, r, p = r[:, :1], r[:, 1:], p[:, 1:]
    extreme, resolution = sign * np.nanmax(sign * r, (0, 1)), least_gap(r)
    at = (r == extreme) & (r != start)
    near = (np.abs(r - extreme) < 10.5 * resolution) & (r != extreme)
    piled = at.sum((0, 1)) > 2 + near.sum((0, 1))
    varied = np.nanstd(np.where(at, p, np.nan), (0, 1)) > resolution + sensors.typical_error / 2
    return at & piled & varied & ~_at_stop(extreme, sensors, span)


def _copied(r: np.ndarray, p: np.ndarray, sensors: Sensors) -> np.ndarray:
    error = (sensors.typical_error - sensors.resolution / 2).clip(0)  # what the logs' rounding leaves of it
    telling = (np.abs(np.diff(p, axis=1)) > error / 10) & ~np.isnan(r[:, 1:])  # rest is easily predicted
    r, p = r[:, 1:], p[:, 1:]
    unit, gap = last_place(r, span_of(sensors.logged) / 10), np.abs(r - p)
    rounding = unit / 2 + SINGLE * np.abs(p)

    # Of the predictions that lie near a rounding boundary, a true error sends many across it. So count the
    # readings that do not round from their prediction, against what an error of CLOSE would give.
    near = telling & (rounding - np.abs(p - unit * np.round(p / unit)) < error)
    allowed = (CLOSE * error / unit).clip(1 / 200, 1 / 2)[near].sum()
    shifted = [_affine_residual(r, p)] if r[..., 0].size >= 16 else []
    for residual in (r - p, *shifted):
        misses = (telling & (np.abs(residual) > np.maximum(rounding, CLOSE * error))).sum()
        if misses + 1 / 4 < allowed or _jitter(np.where(telling, residual / error, np.nan), unit / error):
            return telling.any((1, 2))
    if _all_digits(r[telling]):
        if telling.sum() >= 16 and (r == p)[telling].all():
            return telling.any((1, 2))
        single = np.array_equal(r, r.astype(np.float32), equal_nan=True)
        last_bit = (SINGLE if single else np.finfo(float).eps) * np.abs(r) / 2
        rounding = np.where((r == p) & (r != 0), last_bit, rounding)

    # Single runs, against the error that the others show.
    shown = np.minimum(error, np.nanmean(gap, (0, 1))) / 10
    log_odds = np.where(telling, np.log1p(shown / rounding), 0).sum((1, 2))
    return (log_odds > PAST_LUCK) & ~(gap > rounding).any((1, 2))


def _jitter(residual: np.ndarray, unit: np.ndarray) -> bool:
    """Whether a residual, in typical errors, is slight white noise. A model's error lasts for some steps."""
    products, size = residual[:, 1:] * residual[:, :-1], np.nanmedian(np.abs(residual))
    signs = np.sign(products[np.isfinite(products)])
    return len(signs) >= 100 and np.nanmedian(unit) < size < 0.1 and abs(signs.mean()) < 0.1


def _all_digits(values: np.ndarray) -> bool:
    return any(float(f"{value:.12g}") != value for value in values[:100])


def _at_stop(r: np.ndarray, sensors: Sensors, span: np.ndarray) -> np.ndarray:
    """Whether readings lie at an end of the logged range, as those of an empty or a full tank do."""
    low, high = sensors.logged
    return np.minimum(np.abs(r - low), np.abs(r - high)) <= span / 100 + 6 * sensors.typical_error


def _affine_residual(r: np.ndarray, p: np.ndarray) -> np.ndarray:
    """What the least-squares line r = a p + b of each value leaves."""
    p = np.where(np.isnan(r), np.nan, p)
    r, p = r - np.nanmean(r, (0, 1)), p - np.nanmean(p, (0, 1))
    return r - p * np.nan_to_num(np.nansum(r * p, (0, 1)) / np.nansum(p * p, (0, 1)))


def _pooled_span(sensors: Sensors) -> np.ndarray:
    return span_of(np.array([[sensors.logged.min()], [sensors.logged.max()]]))


def _rms(values: np.ndarray) -> np.ndarray:
    return np.sqrt(np.nanmean(values**2, (0, 1)))
