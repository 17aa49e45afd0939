"""The layer's laws once their functions are evaluated: a sum, a box, fixed values or any other law.

A term's arrays are in physical units, with the batch on axis 0 and its own channels on axis 1.
`unmet(used, state)` tells, for each sample, how far a state that was made to meet the term `used` is from
meeting this newer one.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from pdeguard.conservation import Bounds, DivergenceFree, Fixed, Fractions, Law, Ordered, project
from pdeguard.conservation.arrays import settled
from pdeguard.conservation.buffers import KeepsPrecision
from pdeguard.conservation.laws.integral import integral
from pdeguard.conservation.layout import align
from pdeguard.errors import InputError

from .failures import per_sample
from .forcing import Forcing
from .state import Channels, Key, State, is_single


def rounded_tolerance(dtype: torch.dtype) -> float:
    """The relative error to which a law holds in this precision."""
    return 1e-12 if dtype == torch.float64 else 1e-6


class Sum(NamedTuple):
    """Σ wᵢuᵢ = total, over the last `summed` axes."""

    keys: list[Key]
    weights: Tensor
    summed: int
    total: Tensor

    @property
    def ties_channels(self) -> bool:
        return self.summed == self.weights.ndim - 1

    def on(self, keys: list[Key]) -> "Sum":
        """The same for other channels. One that it does not read has the equation 0 = 0."""
        total = self.total if self.ties_channels else _on(self.total, self.keys, keys, 0.0)
        return Sum(keys, _on(self.weights, self.keys, keys, 0.0), self.summed, total)

    def unmet(self, used: "Sum", state: State) -> Tensor | None:
        if settled(self.total == used.total) and settled(self.weights == used.weights):
            return None
        u = state.physical(self.keys)
        left = integral(self.weights - used.weights, self.summed, u) - (self.total - used.total)
        size = integral(self.weights.abs(), self.summed, u.abs()) + self.total.abs()
        return per_sample(left.abs() / size.clamp(min=1e-300)).amax(1)


class Box(NamedTuple):
    """lower ≤ u ≤ upper."""

    keys: list[Key]
    lower: Tensor
    upper: Tensor

    @property
    def ties_channels(self) -> bool:
        return False

    @classmethod
    def of(cls, state: State, channels: Channels, lower: Tensor | None, upper: Tensor | None) -> "Box":
        """Bounds that broadcast to the chosen channels."""
        sides = [
            torch.full((), absent, device=state.device) if side is None else side
            for side, absent in ((lower, -math.inf), (upper, math.inf))
        ]
        return cls(state.keys(channels), *[_by_cell(side, state, channels, "bounds") for side in sides])

    def on(self, keys: list[Key]) -> "Box":
        return Box(
            keys, _on(self.lower, self.keys, keys, -math.inf), _on(self.upper, self.keys, keys, math.inf)
        )

    def unmet(self, used: "Box", state: State) -> Tensor | None:
        if settled(self.lower <= used.lower) and settled(self.upper >= used.upper):
            return None
        u = state.physical(self.keys)
        return _relative(torch.maximum(self.lower - u, u - self.upper).relu(), u)


class Pin(NamedTuple):
    """u = values where `mask` is true."""

    keys: list[Key]
    values: Tensor
    mask: Tensor

    @property
    def ties_channels(self) -> bool:
        return False

    def on(self, keys: list[Key]) -> "Pin":
        return Pin(keys, _on(self.values, self.keys, keys, 0.0), _on(self.mask, self.keys, keys, 0))

    def unmet(self, used: "Pin", state: State) -> Tensor | None:
        u = state.physical(self.keys)
        return _relative(torch.where(self.mask, self.values - used.values.where(used.mask, u), 0.0), u)


class Other(NamedTuple):
    """Any law, on just these channels, in this order."""

    keys: list[Key]
    channels: Channels
    law: Law

    @property
    def ties_channels(self) -> bool:
        return True

    def on(self, keys: list[Key]) -> "Other":
        return self

    def unmet(self, used: "Other", state: State) -> Tensor | None:
        if self.law is used.law:
            return None
        u = state.physical(self.channels)
        error = _relative((project(u, self.law).field - u).abs(), u)
        return error * (error > rounded_tolerance(state.dtype))  # below which it is the state's rounding


Term = Sum | Box | Pin | Other


class StepLaw(KeepsPrecision):
    """A law of one step of a model, which may read the states before and after it, and its forcing."""

    reads_prediction: bool

    def bind(self, before: State, after: State, forcing: Forcing) -> Callable[[State], list[Term]]:
        """The function that gives this step's terms, for any correction of `after`."""
        raise NotImplementedError


def as_term(law: Law, state: State, channels: Channels) -> Term:
    """Bounds and fixed values hold cell by cell, and so go with any other law's channels."""
    if isinstance(law, Bounds):
        return Box.of(state, channels, law.lower, law.upper)
    if isinstance(law, Fixed):
        mask = _by_cell(law.mask, state, channels, "mask").nan_to_num() != 0
        return Pin(state.keys(channels), _by_cell(law.values, state, channels, "values"), mask)
    if state.axis != 1 and not is_single(channels) and isinstance(law, DivergenceFree | Fractions | Ordered):
        z = state.take(channels, state.z)
        if (axis := z.ndim - law.span(z)) != 1:
            raise InputError(
                f"With channel_axis={state.axis}, a law sees the output as (batch, channel, *grid), here "
                f"{tuple(z.shape)}, but the {type(law).__name__} takes axis {axis} of that for its channels. "
                "Give it `axis=1`, or for a flow fold the axes in front of the grid into the batch."
            )
    return Other(state.keys(channels), channels, law)


def _by_cell(array: Tensor, state: State, channels: Channels, name: str) -> Tensor:
    """A user's array for the chosen channels, as a term holds it."""
    array = array.to(state.device) if is_single(channels) else state.channel_first(array)
    array = align(array.double(), state.take(channels, state.z).shape, name)
    return array[:, None] if is_single(channels) else array


def _on(values: Tensor, own: list[Key], keys: list[Key], fill: float) -> Tensor:
    """`values`, whose axis 1 is for the channels `own`, for the channels `keys`."""
    if keys == own or (values.shape[1] == 1 and all(key in own for key in keys)):
        return values
    columns = values.expand(-1, len(own), *values.shape[2:]).unbind(1)
    absent = torch.full_like(columns[0], fill)
    return torch.stack([columns[own.index(key)] if key in own else absent for key in keys], 1)


def _relative(excess: Tensor, u: Tensor) -> Tensor:
    largest = [per_sample(x.nan_to_num(0.0).abs()).amax(1).double() for x in (excess, u)]
    return largest[0] / largest[1].clamp(min=1e-300)
