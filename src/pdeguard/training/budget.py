"""How long training may take: a wall-clock deadline, or a reproducible number of steps."""

import math
import time
from dataclasses import dataclass

from pdeguard.errors import InputError


@dataclass(frozen=True)
class Budget:
    """Either a `deadline` on the monotonic clock, or a number of `steps`."""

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
        return cls(deadline=time.monotonic() + 60 * minutes)

    @property
    def seconds(self) -> float | None:
        """The time left, for a deadline."""
        return None if self.deadline is None else max(self.deadline - time.monotonic(), 0.0)

    def share(self, fraction: float) -> "Budget":
        """A budget for one stage: that fraction of the time left, or of the steps."""
        if self.steps is not None:
            return Budget(steps=max(1, round(fraction * self.steps)))
        return Budget(deadline=time.monotonic() + fraction * (self.seconds or 0.0))

    def less(self, seconds: float) -> "Budget":
        """The same budget with some time kept back for the work that follows training."""
        return self if self.deadline is None else Budget(deadline=self.deadline - seconds)
