"""A law of one step of a rollout: the total of some channels after it follows from the state before it."""

from collections.abc import Callable, Sequence
from operator import index

import torch
from torch import Tensor

from pdeguard.conservation.arrays import Array, as_real, require
from pdeguard.conservation.buffers import KeepsPrecision
from pdeguard.conservation.laws import Integral
from pdeguard.conservation.layout import align
from pdeguard.conservation.region import Bounds
from pdeguard.errors import InputError

__all__ = ["Total"]


class Total(KeepsPrecision):
    """Σ wᵢuᵢ after a step equals Σ wᵢuᵢ before it, plus any `change`. It is an argument of `Conserving`.

    The functions below get whole states, (batch, channel, ...), in float64 and in physical units. `after`
    already meets the earlier laws. Gradients flow through what they return.

    Args:
        weights: Cell sizes over the last axes, which are summed. Each index of the axes in front has its own
            total. A function of a state gives (batch, *summed axes). By default all cells count equally.
        channels: An index, slice or list along axis 1. All channels by default.
        change: A function of `(before, after)`: what the step adds to the total.
        value: A function of `(before, after)`: the total itself, in place of that of `before`.
        lower, upper: Bounds in physical units, which hold together with the total.
    """

    sizes: Tensor | None
    lower: Tensor | None
    upper: Tensor | None

    def __init__(
        self,
        weights: Array | Callable[[Tensor], Tensor] = None,
        *,
        channels: int | slice | Sequence[int] | None = None,
        change: Callable[[Tensor, Tensor], Tensor] | None = None,
        value: Callable[[Tensor, Tensor], Tensor] | None = None,
        lower: Array = None,
        upper: Array = None,
    ) -> None:
        super().__init__()
        for name, function in {"change": change, "value": value}.items():
            if function is not None and not callable(function):
                raise InputError(f"`{name}` must be a function, such as `lambda before, after: 1.0`.")
        if lower is not None and upper is not None:
            low, high = Bounds(lower, upper).representable(torch.float64)
            require(low <= high, "lower", "values above `upper`")
        self.weigh = weights if callable(weights) else None
        self.constant("sizes", None if callable(weights) else weights, "weights")
        self.constant("lower", lower, "lower", finite=False)
        self.constant("upper", upper, "upper", finite=False)
        if self.sizes is not None and not (self.sizes.ndim and self.sizes.any()):
            raise InputError("`weights` must be an array of cell sizes, and not all zero.")
        if isinstance(channels, Sequence | range):
            channels = [index(channel) for channel in channels]
        self.channels = channels if isinstance(channels, list | slice | None) else index(channels)
        self.change, self.value = change, value

    @property
    def reads_prediction(self) -> bool:
        return self.weigh is not None or self.change is not None or self.value is not None

    def numbers(self, count: int) -> list[int]:
        """The chosen channels among `count`."""
        if self.channels is None or isinstance(self.channels, slice):
            chosen = list(range(count))[self.channels or slice(None)]
        else:
            chosen = self.channels if isinstance(self.channels, list) else [self.channels]
        if not chosen or not all(-count <= channel < count for channel in chosen):
            raise InputError(f"A Total asks for channels {self.channels}, but axis 1 has length {count}.")
        return [channel % count for channel in chosen]

    def pick(self, state: Tensor) -> Tensor:
        """The chosen channels of a state."""
        if self.channels is None:
            return state
        self.numbers(state.shape[1])
        return state[:, self.channels]

    def cell_sizes(self, state: Tensor) -> tuple[Tensor, int]:
        """The weights, which broadcast to the chosen channels of `state`, and the number of summed axes."""
        shape = self.pick(state).shape
        if self.weigh is not None:
            weights = as_real(self.weigh(state), "weights").double()
            summed = weights.ndim - 1
            if summed < 1 or len(weights) not in (1, len(state)):
                raise InputError(
                    f"A function for `weights` must give shape ({len(state)}, *summed axes), but gave "
                    f"{tuple(weights.shape)}."
                )
            weights = weights.reshape(len(weights), *[1] * (len(shape) - weights.ndim), *weights.shape[1:])
        elif self.sizes is not None:
            weights, summed = self.sizes.to(state.device), self.sizes.ndim
        else:
            weights, summed = state.new_ones((), dtype=torch.float64), max(state.ndim - 2, 1)
        if summed >= len(shape):
            raise InputError(
                f"The weights sum over {summed} axes, but the chosen channels have shape {tuple(shape)}, "
                "whose first axis is the batch. Give weights for the grid's axes only."
            )
        return align(weights, shape, "weights"), summed

    def target(self, before: Tensor, after: Tensor, shape: torch.Size) -> Tensor:
        """The totals that `after` should have, which have the given shape."""
        if self.value is not None:
            total = _per_total(self.value(before, after), shape, before.device, "value")
        else:
            weights, summed = self.cell_sizes(before)
            total = Integral(weights=weights, total=0.0, ndim=summed).integrate(self.pick(before))
            if total.shape != shape:
                raise InputError(
                    f"The input gives totals of shape {tuple(total.shape)}, and the output needs "
                    f"{tuple(shape)}. Choose `channels` that both have, or give the total as `value`."
                )
        if self.change is not None:
            total = total + _per_total(self.change(before, after), shape, before.device, "change")
        return total


def _per_total(given: Array, shape: torch.Size, device: torch.device, name: str) -> Tensor:
    """Axes line up from the batch onwards, so that (batch,) is never taken for (channel,)."""
    values = as_real(given, name).to(device, torch.float64)
    return align(values.reshape((*values.shape, *[1] * (len(shape) - values.ndim))), shape, name)
