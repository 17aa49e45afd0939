"""Logged runs that are read a piece at a time, so that they need not fit in memory."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pdeguard.conformal.quantile import runs_needed
from pdeguard.control.data.runs import CHUNK_VALUES, Runs, check_runs, flat, tensor
from pdeguard.errors import InputError
from pdeguard.io.columns import ROLES

FEWEST_TO_TRAIN, FEWEST_TO_STEER = 40, 20


@dataclass(frozen=True)
class Logs:
    """Some `rows` of arrays, which may be HDF5 datasets."""

    arrays: Mapping[str, Any]
    rows: np.ndarray

    @classmethod
    def of(cls, arrays: Mapping[str, Any]) -> "Logs":
        count, _ = check_runs(arrays)
        present = {name: arrays[name] for name in ROLES if name in arrays}
        return cls(
            {name: a if hasattr(a, "shape") else np.asarray(a) for name, a in present.items()},
            np.arange(count),
        )

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: Any) -> "Logs":
        return replace(self, rows=self.rows[index])

    def holding(self, values: int) -> int:
        """How many runs hold about that many values."""
        return max(1, values // sum(math.prod(array.shape[1:]) for array in self.arrays.values()))

    def read(self) -> Runs:
        """These runs, in their order."""
        try:
            return Runs.of({name: _take(array, self.rows) for name, array in self.arrays.items()})
        except InputError:
            for row in self.rows:  # find the run, so that the message can name it
                try:
                    Runs.of({name: array[row : row + 1] for name, array in self.arrays.items()})
                except InputError as error:
                    raise InputError(f"In run {row}, {error}") from None
            raise

    def chunks(self) -> Iterator[Runs]:
        size = max(2, self.holding(CHUNK_VALUES))
        return (self[start : start + size].read() for start in range(0, len(self), size))

    def ranges(self) -> dict[str, Tensor]:
        """The lowest and highest of each value, over all runs and steps: (2, values) for each array."""
        found: dict[str, Tensor] = {}
        for chunk in self.chunks():
            for name, frames in chunk.tensors().items():
                low, high = flat(frames).amin((0, 1)).double(), flat(frames).amax((0, 1)).double()
                before = found.get(name, (low, high))
                found[name] = torch.stack([low.minimum(before[0]), high.maximum(before[1])])
        return found

    def split(self, start: Any, coverage: float) -> tuple["Logs", "Logs", "Logs"]:
        """Shuffled runs to train on, to steer by, and to calibrate on.

        Windows of one series, which have a `start` time, are split by it. One is left out at each cut,
        since neighbours leak.
        """
        count, needed, gap = len(self), runs_needed(coverage), int(start is not None)
        if count < (fewest := needed + FEWEST_TO_TRAIN + FEWEST_TO_STEER + 2 * gap):
            raise InputError(
                f"A {100 * coverage:g}% margin needs at least {needed} calibration runs, so {fewest} runs in "
                f"all, and there are {count}. Add {fewest - count} more, or lower the coverage in [margin]."
            )
        steering = max(FEWEST_TO_STEER, min(count // 20, 500))
        final = max(needed, min(count // 3, 3 * needed // 2), min(3 * count // 20, max(2000, 5 * needed)))
        steering = min(steering, count - final - FEWEST_TO_TRAIN - 2 * gap)
        training = count - steering - final - 2 * gap
        order = torch.randperm(count)
        if start is not None:
            order = tensor({"start": start}, "start", "RUNS").flatten().argsort(stable=True)
            if len(order) != count:
                raise InputError(f"`start` has {len(order)} times for {count} runs. Give one each, or none.")
        parts = order[:training], order[training + gap :][:steering], order[-final:]
        first, second, third = (self[part[torch.randperm(len(part))].numpy()] for part in parts)
        return first, second, third


def _take(array: Any, rows: np.ndarray) -> Any:
    """HDF5 reads a list of rows slowly, and in rising order only."""
    return array[rows] if isinstance(array, np.ndarray | Tensor) else np.stack([array[row] for row in rows])
