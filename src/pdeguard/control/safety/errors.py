"""A loop's errors in its limited values, and how much of them is only the sensor's noise.

Noise is new at each reading, while the plant's own error lasts. With e₁, e₂, e₃ the errors of one prediction
at three frames in a row, the plant's part of E[e₁²] is E[e₁ e₂] / a, where a = E[e₁ e₃] / E[e₁ e₂] is the
share that lasts a frame. Where the logs leave a open, it is that of a control's effect.
"""

from dataclasses import dataclass
from functools import partial

import numpy as np

from pdeguard.control.safety.replay import Replay

Array = np.ndarray

NEAREST = 0.1  # the share of the logs, nearest to a limit, whose errors count if they are clearly the larger
TINY = 1e-150  # keeps 0 / 0 at 0
FEWEST = 20  # independent errors, with fewer of which their spread cannot be told


@dataclass(frozen=True)
class Errors:
    """Mean squares, in physical units."""

    total: Array  # (lengths of the known past, frames, values), which never falls with the frame
    noise: Array  # (values,)

    @classmethod
    def of(cls, replay: Replay, watched: Array, limit: Array, authority: Array, substeps: int) -> "Errors":
        """For the values z · `watched`, which should stay under `limit`.

        `authority` (frames, values) is how far the controls can move each by each frame.
        """
        step, share, inside, squares = (
            substeps - 1,
            replay.count / len(replay.errors),
            np.ones((1, 1), bool),
            [],
        )
        noise = np.zeros(len(limit))
        for frame in range(replay.errors.shape[1]):
            errors, room = replay.errors[:, frame] @ watched, limit - replay.predicted[:, frame] @ watched
            inside = inside & (room >= 0).all(1, keepdims=True)
            if not frame:
                nearest = np.quantile(room[inside[:, 0]] if inside.any() else room, NEAREST, 0)
            moment = partial(_moment, inside=inside, near=inside & (room <= nearest), share=share)
            squares.append(moment(errors * errors)[0])
            if frame == step and step + 2 < replay.errors.shape[1]:
                (second, standard_error), (third, _) = (
                    moment(errors * (replay.errors[:, step + lag] @ watched)) for lag in (1, 2)
                )
                lasting = 1 - np.diff(authority, axis=0, prepend=0).max(0) / (authority.max(0) + TINY)
                lasting = lasting.clip(
                    *((third + sign * standard_error) / (second + TINY) for sign in (-2, 2))
                )
                noise = np.clip(squares[step] - (second + standard_error) / lasting.clip(1e-9), 0, squares[0])
        total = np.maximum.accumulate(squares)
        return cls(total + np.stack([np.square(shift @ watched).mean(0) for shift in replay.shifts]), noise)


def _moment(products: Array, inside: Array, near: Array, share: float) -> tuple[Array, Array]:
    """Each column's mean, and its standard error.

    It is that of all the logs, unless it is clearly another `inside` the limits, or larger `near` them.
    """
    mean, standard_error = _mean(products, True, share)
    there, standard_error_there = _mean(products, inside, share)
    mean = mean.clip(there - 2 * standard_error_there, there + 2 * standard_error_there)
    there, standard_error_there = _mean(products, near, share)
    return np.maximum(np.abs(mean), there - 2 * standard_error_there), standard_error


def _mean(values: Array, where: Array | bool, share: float) -> tuple[Array, Array]:
    """Of each column's finite values `where`, and its standard error if each counts for a `share`."""
    where = where & np.isfinite(values)
    count, known = where.sum(0), np.where(where, values, 0)
    mean = known.sum(0) / count.clip(1)
    variance = (np.square(known).sum(0) / count.clip(1) - mean**2).clip(0)
    return mean, np.where(share * count < FEWEST, np.inf, np.sqrt(variance / (share * count.clip(1))))
