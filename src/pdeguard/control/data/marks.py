"""Marks by which logs are known again, so that a margin is not calibrated on what its model was fitted to.

A mark is a few random sums of a short stretch of readings and controls, which survives saving as text.
"""

import numpy as np
import torch
from scipy.spatial import KDTree
from torch import Tensor

from pdeguard.control.data.runs import Runs, flat

STRETCH, VALUES = 8, 16  # steps and values that a mark reads, enough that other logs do not repeat it
SUMS, KEPT = 4, 4096  # in a mark, and marks in a model
TOLERANCE = 1e-4  # of the logged ranges


def marks_of(runs: Runs, state: Tensor, control: Tensor) -> np.ndarray:
    """(marks, SUMS), given the logged ranges (2, values).

    Stretches that stand still or lack a reading have none.
    """
    parts = []
    for frames, (low, high) in ((runs.state[:, 1:], state.cpu()), (runs.control, control.cpu())):
        picked = (high - low).argsort(descending=True, stable=True)[:VALUES]
        parts.append((flat(frames)[..., picked] - low[picked]) / (high - low)[picked].clamp_min(1e-300))
    stretches = torch.cat(parts, 2).unfold(1, min(STRETCH, runs.steps), 1).flatten(0, 1)
    values = (
        stretches[
            stretches.isfinite().all((1, 2)) & ((stretches.diff(dim=2) != 0).any((1, 2)) | (runs.steps == 1))
        ]
        .flatten(1)
        .numpy()
    )
    weights = np.sin(np.arange(1, 1 + values.shape[1] * SUMS) ** 2.0).reshape(-1, SUMS)
    return values @ weights / np.sqrt(values.shape[1])


def distinctive(marks: np.ndarray) -> np.ndarray:
    """Some of those that lie apart from all that differ from them. A plant that repeats itself leaves few."""
    marks = np.unique(marks, axis=0)
    if len(marks) > 1:
        marks = marks[KDTree(marks).query(marks, 2)[0][:, 1] > 10 * TOLERANCE]
    return marks[:: len(marks) // KEPT + 1]


def recur(known: np.ndarray, marks: np.ndarray) -> bool:
    """Whether more of the `known` marks are among these than chance would bring."""
    if not len(known) or not len(marks):
        return False
    found = int((KDTree(marks).query(known, distance_upper_bound=TOLERANCE)[0] < np.inf).sum())
    return found >= max(3, 0.02 * min(len(known), len(marks)))
