"""A base for modules whose buffers are physical constants, which must outlive mixed precision."""

from collections.abc import Callable
from typing import Self

import torch
from torch import Tensor, nn

from .arrays import Array, as_real, require


class KeepsPrecision(nn.Module):
    """A module whose own buffers follow `.to(device)`, but ignore `.half()` and other changes of type.

    A cell area of 1e10 m² or a pressure of 1e5 Pa would be infinite in float16.
    """

    def constant(self, attribute: str, array: Array, name: str, *, finite: bool = True) -> None:
        """Keep a float64 copy of an argument, or None, outside the state dict."""
        if array is not None:
            array = as_real(array, name).detach().to(torch.float64, copy=True)
            require(array.isfinite() if finite else ~array.isnan(), name, "NaN or infinite")
        self.register_buffer(attribute, array, persistent=False)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        before = dict(self.named_buffers(recurse=False, remove_duplicate=False))
        super()._apply(fn, recurse)
        for name, old in before.items():
            new = self.get_buffer(name)
            if new.dtype != old.dtype:
                setattr(self, name, old.to(new.device))
        return self
