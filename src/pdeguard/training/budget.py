"""How long training may take: a wall-clock deadline, or a reproducible number of steps."""

import math
import time
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass

from pdeguard.errors import InputError

clock: ContextVar[Callable[[], float]] = ContextVar("clock", default=time.monotonic)


def now() -> float:
    """Training's clock, in seconds. It includes earlier attempts, and all of a team's processes share it."""
    return clock.get()()


@dataclass(frozen=True)
class Budget:
    """A `deadline` on training's clock, a number of `steps`, or whichever of the two comes first."""

    deadline: float | None = None
    steps: int | None = None

    @classmethod
    def of(cls, minutes: float | None, steps: int | None, *, default_minutes: float) -> "Budget":
        """The budget that a user asked for. Its clock starts now."""
        if minutes is not None and steps is not None:
            raise InputError(f"Give minutes ({minutes:g}) or steps ({steps}), not both.")
        if steps is not None:
            if steps < 1:
                raise InputError(f"Training needs at least 1 step, not {steps}.")
            return cls(steps=steps)
        minutes = default_minutes if minutes is None else minutes
        if not 0 < minutes < math.inf:
            raise InputError(f"The training budget must be a positive number of minutes, not {minutes:g}.")
        return cls(deadline=now() + 60 * minutes)

    @property
    def seconds(self) -> float | None:
        """The time left, for a deadline."""
        return None if self.deadline is None else max(self.deadline - now(), 0.0)

    def share(self, fraction: float) -> "Budget":
        """A budget for one stage: that fraction of the time left, and of the steps."""
        seconds = self.seconds
        return Budget(
            deadline=None if seconds is None else now() + fraction * seconds,
            steps=None if self.steps is None else max(1, round(fraction * self.steps)),
        )

    def less(self, seconds: float = 0.0, steps: int = 0) -> "Budget":
        """What is left once some time is kept back, or some steps are taken."""
        return Budget(
            deadline=None if self.deadline is None else self.deadline - seconds,
            steps=None if self.steps is None else max(self.steps - steps, 0),
        )

    def at_most(self, steps: int) -> "Budget":
        """The same budget, ending after `steps` if that comes first."""
        return Budget(self.deadline, steps if self.steps is None else min(steps, self.steps))
