"""A base for modules that hold physical constants, which must outlive whatever is done to a model."""

from collections.abc import Callable, Mapping
from typing import Self

import torch
from torch import Tensor, nn

from pdeguard.errors import InputError

from .arrays import Array, as_real, require

NO_FLOAT64 = {"mps"}  # Apple's GPU


def with_float64(device: torch.device) -> torch.device:
    """`device`, or the CPU in place of one that has no float64."""
    return torch.device("cpu") if device.type in NO_FLOAT64 else device


class KeepsPrecision(nn.Module):
    """A module whose own tensors follow `.to(device)`, but keep their type and their values.

    A cell area of 1e10 m² would be infinite after `.half()`. What is not in the state dict would be lost
    after `to_empty` or on the meta device, since `load_state_dict` cannot refill it.
    """

    _constants: tuple[str, ...] = ()

    def constant(self, attribute: str, array: Array, name: str, *, finite: bool = True) -> None:
        """Keeps a float64 copy of an argument: an array, a dictionary of arrays, or None.

        It is no buffer, since wrappers such as FSDP cast and empty buffers without asking the module.
        """

        def copied(array: Array) -> Tensor:
            with torch.device("cpu"):  # also while a model is being built on the meta device
                tensor = as_real(array, name).detach()
            if tensor.is_meta:
                raise InputError(f"`{name}` is on the meta device, so it has no values. Make it on the CPU.")
            tensor = tensor.to(with_float64(tensor.device)).to(torch.float64, copy=True)
            require(tensor.isfinite() if finite else ~tensor.isnan(), name, "NaN or infinite")
            return tensor

        setattr(self, attribute, _each(copied, array))
        self._constants = (*self._constants, attribute)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        def moved(tensor: Tensor, *, refilled: bool = False) -> Tensor:
            device = with_float64(fn(tensor.new_empty(0, dtype=torch.uint8)).device)
            if tensor.is_meta:
                return torch.empty_like(tensor, device=device)
            return tensor if device.type == "meta" and not refilled else tensor.to(device)

        buffers = {
            name: moved(buffer, refilled=name not in self._non_persistent_buffers_set)
            for name, buffer in self.named_buffers(recurse=False, remove_duplicate=False)
        }
        self._buffers.update(dict.fromkeys(buffers))  # hidden from torch, which would cast or empty them
        try:
            super()._apply(fn, recurse)
        finally:
            self._buffers.update(buffers)
        for name in self._constants:
            setattr(self, name, _each(moved, getattr(self, name)))
        return self


def _each(change: Callable[[Array], Tensor], value: Array) -> Array:
    if isinstance(value, Mapping):
        return {key: change(item) for key, item in value.items()}
    return None if value is None else change(value)
