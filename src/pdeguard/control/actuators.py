"""The ranges and rate limits of the controls."""

from functools import cached_property

import torch
from torch import Tensor

from pdeguard.control.batches import Layout, Selection, flat
from pdeguard.control.codec import Fitted
from pdeguard.control.criteria import spread
from pdeguard.control.forecast import Forecast
from pdeguard.control.task import Task
from pdeguard.errors import InputError

WATCHED = 128
BEYOND_LOGS = 0.1  # of the logged range: how far a wider range in the task may take a plan


class Actuators(Fitted):
    """Flat float64 limits. `rate` is empty where there is none, and `size` is a typical move."""

    low: Tensor
    high: Tensor
    rate: Tensor
    size: Tensor

    @classmethod
    def of(cls, task: Task, layout: Layout, logged: Tensor) -> "Actuators":
        seen_low, seen_high = logged.cpu()
        span = seen_high - seen_low

        def stated(key: str, default: Tensor) -> Tensor:
            value = getattr(task.control, key)
            return default if value is None else spread(value, layout.control, f"[control] {key}").flatten()

        low, high = stated("min", seen_low), stated("max", seen_high)
        rounding = 1e-6 * (seen_low.abs() + seen_high.abs())
        beyond = (low > high + rounding) | (low > seen_high + rounding) | (high < seen_low - rounding)
        if beyond.any():
            i = int(beyond.nonzero()[0])
            raise InputError(
                f"[control] allows actuator {i} from {low[i]:g} to {high[i]:g}, and the logs have it from "
                f"{seen_low[i]:g} to {seen_high[i]:g}. Give a range, min below max, that overlaps the logs'."
            )
        return cls(
            low=(seen_low - BEYOND_LOGS * span).clamp(low, high),
            high=(seen_high + BEYOND_LOGS * span).clamp(low, high),
            rate=stated("rate", span[:0]),
            size=(span / 4).where(span > 0, 1.0),
        )

    def project(self, control: Tensor, in_force: Tensor | None) -> Tensor:
        """A control near this one that meets the limits exactly. Where they clash, the range wins."""
        steps = flat(control).double()
        if in_force is None:
            return steps.clamp(self.low, self.high).view_as(control)
        previous, limited = in_force.reshape(len(control), -1), []
        for step in steps.unbind(1):
            # Stay an ulp or two inside, so that the user's own subtraction never finds an excess.
            rate = (self.rate - 1e-15 * (previous.detach().abs() + self.rate)).clamp_min(0)
            previous = step.clamp(previous - rate, previous + rate).clamp(self.low, self.high)
            limited.append(previous)
        return torch.stack(limited, 1).view_as(control)

    def out_of_reach(self, in_force: Tensor) -> Tensor:
        """The cases whose control in force cannot enter the range in one step."""
        now = in_force.reshape(len(in_force), -1)
        return ((now - now.clamp(self.low, self.high)).abs() > self.rate).any(1)

    @cached_property
    def _watched(self) -> Selection:
        """The values that the search keeps an eye on: all, or an even sample of a large field's."""
        moving = (self.high > self.low).nonzero().flatten()
        if len(self.low) <= WATCHED or not len(moving):
            return Selection("control", slice(None))
        return Selection("control", moving[torch.linspace(0, len(moving) - 1, WATCHED).long()])

    def strain(self, forecast: Forecast, in_force: Tensor | None) -> Tensor:
        """A smooth measure of how far each forecast's control breaks the limits."""
        steps, index = forecast.values(self._watched, 0), self._watched.index
        low, high, size = (limit[index].to(steps) for limit in (self.low, self.high, self.size))
        excess = (steps - steps.detach().clamp(low, high)).square()
        if in_force is not None:
            moves = steps.diff(dim=1, prepend=self._watched.pick(in_force[:, None]).to(steps))
            excess = excess + (moves.abs() - self.rate[index].to(steps)).relu().square()
        return (excess.sum(1) / size.square()).mean(1)
