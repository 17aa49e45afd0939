"""What every built-in control problem provides."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

import numpy as np

Arrays = dict[str, np.ndarray]


class Plant(ABC):
    """A simulator, the policy that made its logs, and its task."""

    state_shape: tuple[int, ...]
    control_shape: tuple[int, ...]

    @abstractmethod
    def task(self) -> dict[str, Any]:
        """The task, as a task file would give it."""

    @abstractmethod
    def draw(self, count: int, random: np.random.Generator) -> Arrays:
        """The `initial` state and `control` of logged runs, and `disturbance` where there is one."""

    @abstractmethod
    def respond(self, inputs: Mapping[str, np.ndarray]) -> Arrays:
        """The true `state`, and `output` where there is one, for inputs such as `draw` returns."""
