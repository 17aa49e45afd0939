"""The ranges, rate limits and settings of the controls."""

from functools import cached_property

import torch
from torch import Tensor

from pdeguard.control.data.runs import Fitted, Layout, Selection, flat
from pdeguard.control.task.criteria import Readable, spread
from pdeguard.control.task.sections import Task
from pdeguard.errors import InputError

WATCHED = 128  # values of a control field that the penalty reads; the projection holds them all
BEYOND_LOGS = 0.1  # of the logged range: how far a wider range in the task may take a plan
MOST_SETTINGS = 10  # whole numbers that are taken for a switch's positions


class Actuators(Fitted):
    """Flat float64 limits. `rate` is empty where there is none, and `size` is a typical move.

    An actuator with an `increment` above 0 takes only the settings that far apart, from `low` to `high`.
    """

    low: Tensor
    high: Tensor
    rate: Tensor
    size: Tensor
    increment: Tensor

    @classmethod
    def of(cls, task: Task, layout: Layout, logged: Tensor, sample: Tensor) -> "Actuators":
        """From the lowest and highest `logged` values, and a `sample` of the logged controls."""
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
        increment = stated("increment", _increment(flat(sample).flatten(0, 1), seen_low, seen_high))
        stepped, beyond = increment > 0, BEYOND_LOGS * span * (increment == 0)
        low, high = (seen_low - beyond).clamp(low, high), (seen_high + beyond).clamp(low, high)
        first, last = (
            ((low - seen_low) / increment - 1e-6).ceil(),
            ((high - seen_low) / increment + 1e-6).floor(),
        )
        if (first > last)[stepped].any():
            i = int(((first > last) & stepped).nonzero()[0])
            raise InputError(
                f"Actuator {i} moves in increments of {increment[i]:g} from {seen_low[i]:g}, and no setting "
                f"lies from {low[i]:g} to {high[i]:g}. Widen its range, or state [control] increment."
            )
        return cls(
            low=(seen_low + first * increment).clamp(low, high).where(stepped, low),
            high=(seen_low + last * increment).clamp(low, high).where(stepped, high),
            increment=increment,
            rate=stated("rate", span[:0]),
            size=(span / 4).where(span > 0, 1.0),
        )

    @cached_property
    def stepped(self) -> bool:
        return bool(self.increment.any())

    def nearest(self, values: Tensor, settings: bool = True) -> Tensor:
        """The nearest flat values that the actuators can take, or could without their `settings`."""
        if self.stepped and settings:
            rounded = self.low + ((values - self.low) / self.increment).round() * self.increment
            values = rounded.where(self.increment > 0, values)
        return values.clamp(self.low, self.high)

    def project(self, control: Tensor, in_force: Tensor | None, settings: bool = True) -> Tensor:
        """A control near this one that meets the limits exactly. Where they clash, the range wins."""
        steps = flat(control).double()
        if in_force is None or not len(self.rate):
            return self.nearest(steps, settings).view_as(control)
        previous, limited = in_force.reshape(len(control), -1), []
        for step in steps.unbind(1):
            # Stay an ulp or two inside, so that the user's own subtraction never finds an excess.
            rate = (self.rate - 1e-15 * (previous.detach().abs() + self.rate)).clamp_min(0)
            step = self.nearest(step.clamp(previous - rate, previous + rate), settings)
            if self.stepped and settings:  # rounding may have passed the rate
                too_far = ((step - previous).abs() > self.rate) * (step - previous).sign()
                step = self.nearest(step - too_far * self.increment)
            previous = step
            limited.append(previous)
        return torch.stack(limited, 1).view_as(control)

    def out_of_reach(self, in_force: Tensor) -> Tensor:
        """The cases whose control in force cannot enter the range in one step."""
        now = in_force.reshape(len(in_force), -1)
        return ((now - self.nearest(now)).abs() > self.rate).any(1)

    @cached_property
    def watched(self) -> Selection:
        """The values that the search keeps an eye on: all, or an even sample of a large field's."""
        moving = (self.high > self.low).nonzero().flatten()
        if len(self.low) <= WATCHED or not len(moving):
            return Selection("control", slice(None))
        return Selection("control", moving[torch.linspace(0, len(moving) - 1, WATCHED).long()])

    def penalty(self, forecast: Readable, in_force: Tensor | None) -> Tensor:
        """A smooth measure of how far each forecast's control breaks the limits."""
        return torch.cat(self.excesses(forecast, in_force), 1).relu().square().sum(1).mean(1)

    def excesses(self, forecast: Readable, in_force: Tensor | None) -> list[Tensor]:
        """How far the watched values pass their range, and any rate, in typical moves."""
        steps, index = forecast.values(self.watched, 0), self.watched.index
        low, high, size = (limit[index].to(steps) for limit in (self.low, self.high, self.size))
        excesses = [(steps - (low + high) / 2).abs() - (high - low) / 2]
        if in_force is not None and len(self.rate):
            moves = steps.diff(dim=1, prepend=self.watched.pick(in_force[:, None]).to(steps))
            excesses.append(moves.abs() - self.rate[index].to(steps))
        return [excess / size for excess in excesses]


def _increment(values: Tensor, low: Tensor, high: Tensor) -> Tensor:
    """The gap between the settings of an actuator logged at two values, or at a few whole numbers; else 0.

    Such logs cannot show what it would do in between.
    """
    ends = ((values == low) | (values == high)).all(0)
    whole = (values == values.round()).all(0) & (high - low < MOST_SETTINGS)
    return (high - low).where(ends, whole.double()) * (values != values[:1]).any(0)
