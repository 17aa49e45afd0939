"""PID feedback, for a plant with one actuator at each value of its state. It knows nothing of the limits."""

from collections.abc import Iterator, Mapping, Sequence
from typing import ClassVar

import torch
from torch import Tensor

from pdeguard.baselines.baseline import Baseline, Course


class PID(Baseline):
    """w = p e + i Σe + d Δe, where e is the target less the state, and Σ and Δ run over the steps."""

    search: ClassVar[Mapping[str, Sequence[float]]] = {
        "p": (2, 4, 6, 8, 10, 13),
        "i": (0, 0.5, 1, 2, 4),
        "d": (-1, 0, 1),
    }

    def steer(self, course: Course, p: float, i: float, d: float) -> Iterator[Tensor]:
        target = course.cases.target
        assert target is not None
        total, before = torch.zeros_like(target), target - course.states[0]
        while True:
            error = target - course.states[-1]
            yield p * error + i * total + d * (error - before)
            total, before = total + error, error
