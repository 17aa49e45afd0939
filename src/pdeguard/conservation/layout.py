"""The split of a field's axes into a batch of independent problems and the n cells of each."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from pdeguard.errors import InputError

from .arrays import least, require, surely_finite

Idle = Callable[[], Tensor]  # gives the cells that no law reads, which takes a pass over the laws


def align(tensor: Tensor, shape: Sequence[int], name: str, target: str = "the field's shape") -> Tensor:
    """`tensor` with as many axes as `shape`, to which it must broadcast."""
    own, extra = tensor.shape, tensor.ndim - len(shape)
    for axis, size in enumerate(own, -extra):
        if size != 1 and (axis < 0 or size != shape[axis]):
            wanted = f"{target} {tuple(shape)}"
            raise InputError(f"`{name}` has shape {tuple(own)}, which does not broadcast to {wanted}.")
    return tensor.reshape((1,) * -extra + tuple(own[max(extra, 0) :])) if extra else tensor


def subset(tensor: Tensor, chosen: Tensor, axes: int = 1) -> Tensor:
    """The chosen problems along one axis, in front of the last `axes`. What all share stays shared."""
    own = tensor.shape[-axes:]
    return (
        tensor.reshape(1, *own)
        if tensor.numel() == own.numel()
        else tensor.expand(*chosen.shape, *own)[chosen]
    )


class FieldLayout:
    """Brings arrays to the form (*batch, n) in float64, leaving broadcast batch axes at size 1.

    A strict layout raises at a value that cannot be used. A lenient one replaces it, and marks its
    problem in `usable`.
    """

    def __init__(self, field: Tensor, ndim: int, *, strict: bool = True) -> None:
        self.shape, self.ndim, self.strict = tuple(field.shape), ndim, strict
        self.batch, self.event = self.shape[:-ndim], self.shape[-ndim:]
        self.n = math.prod(self.event)
        self.device = field.device
        if self.device.type == "mps":
            raise InputError("The update works in float64, which Apple's GPU lacks. Give it `tensor.cpu()`.")
        if not self.n:
            raise InputError(f"The laws need some values, but the field has shape {self.shape}.")
        self.usable = torch.ones(self.batch, dtype=torch.bool, device=self.device)

    def flatten(self, tensor: Tensor, name: str) -> Tensor:
        return self.cells(tensor.to(self.device, torch.float64), name)

    def cells(self, tensor: Tensor, name: str) -> Tensor:
        """Like `flatten`, but keeps the dtype."""
        tensor = align(tensor, self.shape, name)
        batch = tensor.shape[: len(self.batch)]
        return _spread(tensor, batch, self.event)

    def unflatten(self, tensor: Tensor) -> Tensor:
        return tensor.unflatten(-1, self.event)

    def per_row(self, tensor: Tensor, span: int, name: str, rows: tuple[int, ...] = ()) -> Tensor:
        """A value for each row of a law over `span` axes, as (*batch, the law's rows)."""
        shape = (*self.shape[:-span], *rows)
        if not tensor.ndim:
            return tensor.to(self.device, torch.float64).expand(
                *[1] * len(self.batch), math.prod(shape[len(self.batch) :])
            )
        target = f"the shape that a law over the last {span} axes leaves of a field {self.shape}, which is"
        tensor = align(tensor.to(self.device, torch.float64), shape, name, target)
        return _spread(tensor, tensor.shape[: len(self.batch)], shape[len(self.batch) :])

    def admit(self, tensor: Tensor, good: Tensor, name: str, fault: str, advice: str = "") -> Tensor:
        """`tensor`, zero where it is not `good`. The batch axes of both come first."""
        if self.strict:
            require(good, name, fault, advice)
        if self.strict or good.all():
            return tensor
        self.usable = self.usable & good.flatten(len(self.batch)).all(-1)
        return torch.where(good, tensor, 0.0)

    def missing(self, tensor: Tensor) -> Tensor:
        """The cells that are NaN or infinite."""
        return torch.zeros_like(tensor, dtype=torch.bool) if surely_finite(tensor) else ~tensor.isfinite()

    def finite(self, tensor: Tensor, name: str, idle: Idle | None = None, advice: str = "") -> Tensor:
        """`tensor` with finite values only. Those of `idle` cells, which no law reads, may be anything."""
        if surely_finite(tensor):
            return tensor
        good = tensor.isfinite()
        if idle is not None:
            tensor, good = torch.where(good, tensor, 0.0), good | idle()
        return self.admit(tensor, good, name, "NaN or infinite", advice)

    def non_negative(self, tensor: Tensor, name: str, idle: Idle | None = None) -> Tensor:
        """The same, with no negative value either."""
        if surely_finite(tensor) and (not tensor.numel() or least(tensor) >= 0):
            return tensor
        tensor = self.finite(tensor, name, idle)
        return self.admit(tensor, tensor >= 0, name, "negative")


def _spread(tensor: Tensor, batch: Sequence[int], cells: tuple[int, ...]) -> Tensor:
    """`tensor` with a value for each of the `cells`, along one last axis."""
    if tensor.shape[len(batch) :] != cells:
        tensor = tensor.expand((*batch, *cells))
    return tensor if len(cells) == 1 else tensor.reshape(*batch, math.prod(cells))
