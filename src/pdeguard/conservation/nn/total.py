"""A budget: the total of some channels after a step follows from the state before it and the forcing."""

from collections.abc import Callable

import torch
from torch import Tensor

from pdeguard.conservation.arrays import Array, as_real, broadcast, require
from pdeguard.conservation.laws.integral import integral
from pdeguard.conservation.layout import align
from pdeguard.errors import InputError

from .forcing import Forcing, Reader
from .state import Channels, State, as_channels, is_single
from .terms import Box, StepLaw, Sum, Term

__all__ = ["Total"]


class Total(StepLaw):
    """Σ wᵢuᵢ after a step equals Σ wᵢuᵢ before it, plus any `change`. It is an argument of `Conserving`.

    The functions below get whole states in the model's layout, in float64 and in physical units. `after` is
    the corrected output. Any further parameter of a function is the step's argument of that name, as it was
    given. Gradients flow through what they return.

    Args:
        weights: Cell sizes w over the last axes, which are summed. Each index of the axes in front has its
            own total. A function of a state gives (batch, *summed axes). By default all cells count equally.
        channels: An index, a field's name, a list of those, or a slice. All channels by default.
        change: A function of `(before, after)`: what the step adds to the total, in the units of w u, with
            shape (batch,) or (batch, *axes that are not summed).
        value: A function like `change`: the total itself, in place of that of `before`.
        lower, upper: Bounds in physical units, which hold together with the total. Each is a number, an
            array that broadcasts to the channels, or a function of `after` that gives one.
    """

    sizes: Tensor | None
    lower: Tensor | None
    upper: Tensor | None

    def __init__(
        self,
        weights: Array | Callable[..., Tensor] = None,
        *,
        channels: Channels = None,
        change: Callable[..., Array] | None = None,
        value: Callable[..., Array] | None = None,
        lower: Array | Callable[..., Array] = None,
        upper: Array | Callable[..., Array] = None,
    ) -> None:
        super().__init__()
        self.channels = as_channels(channels)
        self.change = None if change is None else Reader(change, "change", "before", "after")
        self.value = None if value is None else Reader(value, "value", "before", "after")
        self.weigh = Reader(weights, "weights", "state") if callable(weights) else None
        self.floor = Reader(lower, "lower", "after") if callable(lower) else None
        self.ceiling = Reader(upper, "upper", "after") if callable(upper) else None
        self.constant("sizes", None if callable(weights) else weights, "weights")
        self.constant("lower", None if callable(lower) else lower, "lower", finite=False)
        self.constant("upper", None if callable(upper) else upper, "upper", finite=False)
        if self.sizes is not None and not (self.sizes.ndim and self.sizes.any()):
            raise InputError("`weights` must be an array of cell sizes, and not all zero.")
        if self.lower is not None and self.upper is not None:
            broadcast(lower=self.lower.shape, upper=self.upper.shape)
            require(self.lower.cpu() <= self.upper.cpu(), "lower", "values above `upper`")
        self.reads_prediction = any(True for _ in self.children())

    def bind(self, before: State, after: State, forcing: Forcing) -> Callable[[State], list[Term]]:
        choices = after.keys() if after.named and self.channels is None else [self.channels]
        starts = [None if self.value else self._start(before, channels, forcing) for channels in choices]

        def terms(after: State) -> list[Term]:
            found: list[Term] = []
            for channels, start in zip(choices, starts, strict=True):
                found.append(self._sum(before, after, channels, start, forcing))
                lower, upper = (
                    fixed if read is None else as_real(read(forcing, after.shown()), read.name)
                    for fixed, read in ((self.lower, self.floor), (self.upper, self.ceiling))
                )
                if lower is not None or upper is not None:
                    found.append(Box.of(after, channels, lower, upper))
            return found

        return terms

    def _start(self, before: State, channels: Channels, forcing: Forcing) -> Tensor:
        u = before.physical(channels)
        return integral(*self._cell_sizes(before, channels, u.shape, forcing), u)

    def _sum(
        self, before: State, after: State, channels: Channels, start: Tensor | None, forcing: Forcing
    ) -> Sum:
        shape = after.take(channels, after.z).shape
        weights, summed = self._cell_sizes(after, channels, shape, forcing)
        if start is not None and start.shape != shape[:-summed]:
            raise InputError(
                f"The input gives totals of shape {tuple(start.shape)}, and the output needs "
                f"{tuple(shape[:-summed])}. Choose `channels` that both have, or give the total as `value`."
            )
        parts = [] if start is None else [start.to(after.device)]
        for read in (self.value, self.change):
            if read is not None:
                given = as_real(read(forcing, before.shown(), after.shown()), read.name)
                parts.append(_per_total(given.to(after.device).double(), shape[:-summed], read.name))
        total = sum(parts[1:], parts[0])
        if is_single(channels):
            weights, total = weights[:, None], total[:, None]
        return Sum(after.keys(channels), weights, summed, total)

    def _cell_sizes(
        self, state: State, channels: Channels, shape: torch.Size, forcing: Forcing
    ) -> tuple[Tensor, int]:
        """The weights, which broadcast to the `shape` of the channels, and the number of summed axes."""
        if self.weigh is not None:
            weights = as_real(self.weigh(forcing, state.shown()), "weights").to(state.device).double()
            summed = weights.ndim - 1
            if summed < 1 or weights.shape[0] not in (1, shape[0]):
                raise InputError(
                    f"A function for `weights` must give shape ({shape[0]}, *summed axes), but gave "
                    f"{tuple(weights.shape)}."
                )
            weights = weights if is_single(channels) else state.channel_first(weights)
            weights = weights.reshape(
                weights.shape[0], *[1] * (len(shape) - weights.ndim), *weights.shape[1:]
            )
        elif self.sizes is not None:
            weights, summed = self.sizes.to(state.device), self.sizes.ndim
        else:
            weights = torch.ones((), dtype=torch.float64, device=state.device)
            summed = max(len(shape) - (1 if is_single(channels) else 2), 1)
        if summed >= len(shape):
            raise InputError(
                f"The weights sum over {summed} axes, but the chosen channels have shape {tuple(shape)}, "
                "whose first axis is the batch. Give weights for the grid's axes only."
            )
        return align(weights, shape, "weights", "the chosen channels, which come before the grid:"), summed


def _per_total(values: Tensor, shape: torch.Size, name: str) -> Tensor:
    """Axes line up from the batch onwards, so that (batch,) is never taken for (channel,)."""
    return align(values.reshape((*values.shape, *[1] * (len(shape) - values.ndim))), shape, name)
