"""The edge at which users' arrays become tensors, and become their own kind of array again."""

import math
import warnings
from collections.abc import Callable
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch._C import _are_functorch_transforms_active, _functorch
from torch.autograd import forward_ad

from pdeguard.errors import InputError

from .postponed import as_jax, is_jax

Array = Any  # a tensor, a NumPy array, nested lists or a number

_USUAL = (np.dtype(np.float64), np.dtype(np.float32))
_LOOPABLE = {torch.float64, torch.float32}
_is_cpu, _dtype = attrgetter("is_cpu"), attrgetter("dtype")


def as_tensor(array: Array, name: str) -> Tensor:
    """`array` as a floating or complex tensor, sharing its memory where it can. Masked values become NaN."""
    if type(array) is np.ndarray and array.dtype in _USUAL and array.flags.writeable:
        try:
            return torch.from_numpy(array)
        except ValueError:
            pass  # strides that torch cannot take, which are mended below
    if isinstance(array, Tensor):
        return array if array.is_floating_point() or array.is_complex() else array.double()
    if isinstance(array, float | int):
        return torch.scalar_tensor(array, dtype=torch.float64, device="cpu")
    if isinstance(array, list | tuple) and any(isinstance(item, Tensor) for item in array):
        return torch.stack([as_tensor(item, name) for item in array])
    if isinstance(array, list | tuple) and _first_masked(array) is not None:  # NumPy would drop the masks
        array = [as_tensor(item, name).numpy() for item in array]
    try:
        values = np.asanyarray(array)
    except ValueError as error:
        raise InputError(f"`{name}` is not a rectangular array: {error}") from None
    if values.dtype.kind not in "biufc":
        raise InputError(f"`{name}` must hold numbers, but is {type(array).__name__} of {values.dtype}.")
    if values.dtype.char not in "efdFD":
        values = values.astype(np.complex128 if values.dtype.kind == "c" else np.float64)
    if isinstance(values, np.ma.MaskedArray):
        values = values.filled(np.nan)
    if not values.dtype.isnative or any(step < 0 or step % values.itemsize for step in values.strides):
        values = values.astype(values.dtype.newbyteorder("="), order="C")
    if values.flags.writeable:
        return torch.from_numpy(values)
    with warnings.catch_warnings(action="ignore"):  # torch warns of writing, and we never write to inputs
        return torch.from_numpy(values)


def _first_masked(array: Array) -> np.ma.MaskedArray | None:
    """`array` if it is masked, or else the first masked array within nested lists."""
    if isinstance(array, list | tuple):
        nested = (item for item in array if not isinstance(item, float | int))
        return next((found for found in map(_first_masked, nested) if found is not None), None)
    return array if isinstance(array, np.ma.MaskedArray) else None


def as_real(array: Array, name: str) -> Tensor:
    """`array` as a real floating tensor."""
    tensor = as_tensor(array, name)
    if tensor.is_complex():
        raise InputError(f"`{name}` must be real, but is {tensor.dtype}.")
    return tensor


def require(holds: Tensor, name: str, fault: str, advice: str = "") -> None:
    """Raises, with a count, unless `holds` is true everywhere. A trace has no values to check."""
    if not traced(holds) and not holds.all():
        count = holds.numel() - int(holds.sum())
        raise InputError(f"`{name}` has {count} {fault} among its {holds.numel()} values. {advice}".strip())


def broadcast(**shapes: tuple[int, ...]) -> tuple[int, ...]:
    """The shape to which the named shapes broadcast, or an error that lists them."""
    result = [1] * max([0, *[len(shape) for shape in shapes.values()]])
    for shape in shapes.values():
        for axis in range(-len(shape), 0):
            if result[axis] == 1:
                result[axis] = shape[axis]
            elif shape[axis] not in (1, result[axis]):
                listed = ", ".join(f"{name} {tuple(shape)}" for name, shape in shapes.items())
                raise InputError(f"These shapes do not broadcast together: {listed}.")
    return tuple(result)


def settled(done: Tensor) -> bool:
    """Whether work may stop early, which it never may in a trace."""
    return not traced(done) and bool(done.all() if done.ndim else done)


def surely_finite(tensor: Tensor) -> bool:
    """A quick test that can save a careful one. It is also false where the sum overflows."""
    if traced(tensor) or tensor.is_meta:
        return False
    return math.isfinite((tensor if tensor.numel() == 1 else tensor.detach().sum()).item())


def needs_gradient(*tensors: Tensor) -> bool:
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)


def loopable(*tensors: Tensor) -> bool:
    """Whether a compiled loop can read these. It would drop the tangents of forward differentiation."""
    if traced() or transformed() or forward_ad._current_level >= 0:
        return False
    return all(map(_is_cpu, tensors)) and _LOOPABLE.issuperset(map(_dtype, tensors))


def traced(*tensors: Tensor) -> bool:
    """Whether the values of these tensors may not be read: torch is recording a graph, or mapping them."""
    if torch.compiler.is_compiling() or torch._C._is_tracing():
        return True
    return transformed() and any(map(_is_mapped, tensors))


def transformed() -> bool:
    """Whether `torch.func` is at work, whose tensors have no memory that NumPy could read."""
    return _are_functorch_transforms_active()


def _is_mapped(tensor: Tensor) -> bool:
    while _functorch.is_functorch_wrapped_tensor(tensor):
        if _functorch.is_batchedtensor(tensor):
            return True
        tensor = _functorch.get_unwrapped(tensor)
    return False


def least(tensor: Tensor) -> float:
    """The minimum. NumPy finds it where a loop may follow, since torch's threads would spin on its cores."""
    if tensor.numel() == 1:
        return tensor.item()
    threaded = tensor.numel() >= 2**15 and loopable(tensor)
    return (tensor.numpy(force=True).min() if threaded else tensor.amin()).item()


def carry_gradient(value: Tensor, like: Tensor) -> Tensor:
    """Exactly `value`, with the gradient of `like`."""
    return value.detach() + (like - like.detach())


def is_differentiated(*tensors: Tensor) -> bool:
    """Whether a derivative may be taken through these, backwards or forwards."""
    return needs_gradient(*tensors) or forward_ad._current_level >= 0


def linear_map(function: Callable, transpose: Callable, x: Tensor) -> Tensor:
    """`function(x)`, with derivatives, for a constant linear map that torch cannot see into."""
    return _LinearMap.apply(x, function, transpose) if is_differentiated(x) else function(x.detach())


class _LinearMap(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, function: Callable, transpose: Callable) -> Tensor:
        context.maps = function, transpose
        return function(x.detach())

    @staticmethod
    def backward(context: Any, upstream: Tensor) -> tuple:
        return linear_map(context.maps[1], context.maps[0], upstream), None, None

    @staticmethod
    def jvp(context: Any, *tangents: Tensor) -> Tensor:
        return context.maps[0](tangents[0])


def summary(tensor: Tensor) -> str:
    """A number, or else a shape, for a `repr`."""
    return f"{tensor.item():g}" if tensor.numel() == 1 else f"<shape {tuple(tensor.shape)}>"


class Kind(NamedTuple):
    """The kind of array that came in, in which results go back."""

    tensor: bool
    masked: bool = False
    fill_value: Any = None  # of a masked array
    jax: bool = False

    @classmethod
    def of(cls, *arrays: Array) -> "Kind":
        """That of the first array, or a tensor if any is one or is a list of them."""
        heads = [array[0] if isinstance(array, list | tuple) and array else array for array in arrays]
        if any(isinstance(head, Tensor) for head in heads):
            return cls(True)
        if is_jax(heads[0]):
            return cls(False, jax=True)
        masked = _first_masked(arrays[0])
        if masked is None or masked is np.ma.masked:
            return cls(False, masked is not None)
        return cls(False, True, masked.fill_value)

    def restore(self, result: Tensor) -> Array:
        if self.tensor:
            return result
        values = result.numpy(force=True)
        if not self.masked:
            return as_jax(values) if self.jax else values
        return np.ma.array(values, mask=~np.isfinite(values), fill_value=self.fill_value)
