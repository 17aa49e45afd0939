"""A model's input or output z, as one tensor or as named fields, and its physical value u = mean + std · z.

Inside the layer a tensor has its channels on axis 1. A channel's key is its index there, or a field's name.
One key takes an array with no channel axis. A list of keys, a slice or None takes one with that axis.
"""

import copy
from collections.abc import Mapping, Sequence
from operator import index
from typing import Any

import torch
from torch import Tensor

from pdeguard.conservation.arrays import as_real
from pdeguard.conservation.buffers import with_float64
from pdeguard.conservation.layout import align
from pdeguard.errors import InputError, unknown

Key = int | str
Channels = Key | Sequence[Key] | slice | None
Fields = Any  # a tensor, or a mapping from names to tensors


def as_channels(channels: Any) -> Channels:
    """A user's choice of channels, in plain Python."""
    try:
        if channels is None or isinstance(channels, str | slice):
            return channels
        if isinstance(channels, Sequence) or getattr(channels, "ndim", 0) > 0:
            return [key if isinstance(key, str) else index(key) for key in channels]
        return index(channels)
    except TypeError:
        raise InputError(
            f"Channels are an index, a name, a slice, or a list of indices or names, but not {channels!r}."
        ) from None


def is_single(channels: Channels) -> bool:
    return isinstance(channels, int | str)


def tensors_of(fields: Fields) -> list[Tensor]:
    """The fields that hold real numbers. Any other entry of a mapping passes through the layer."""
    found = fields.values() if isinstance(fields, Mapping) else [fields]
    return [field for field in found if isinstance(field, Tensor) and field.is_floating_point()]


def cast(fields: Fields, to: Any) -> Fields:
    """`fields` in another type, or on another device."""
    if isinstance(fields, Mapping):
        return {name: cast(field, to) for name, field in fields.items()}
    return fields.to(to) if isinstance(fields, Tensor) and fields.is_floating_point() else fields


def precision(state: Fields, output: Fields) -> torch.dtype:
    """The type of a corrected output: float64 where either holds that, since 16 bits cannot hold a total."""
    if isinstance(state, Mapping) and isinstance(output, Mapping):
        state = {name: field for name, field in state.items() if name in output}
    double = any(field.dtype == torch.float64 for field in tensors_of(state) + tensors_of(output))
    return torch.float64 if double else torch.float32


class State:
    """The fields of one side of a step, with their scales, on a device that has float64."""

    z: Fields

    def __init__(
        self,
        given: Fields,
        name: str,
        *,
        mean: Fields = None,
        std: Fields = None,
        axis: int = 1,
        dtype: torch.dtype | None = None,
    ) -> None:
        given = as_real(given, name) if isinstance(given, Tensor) else given
        found = tensors_of(given)
        if not found or max(field.ndim for field in found) < 2:
            raise InputError(
                f"The {name} must be a tensor of shape (batch, channel, ...) or a dictionary of tensors, but "
                f"is {_described(given)}. For other models, call `correct(state, output)`."
            )
        first = max(found, key=lambda field: field.ndim) if len(found) > 1 else found[0]
        self.name, self.given, self.named, self.axis = name, given, isinstance(given, Mapping), axis
        self.batch, self.rank, self.dtype = first.shape[0], first.ndim, dtype or first.dtype
        self.origin, self.device = first.device, with_float64(first.device)
        if axis != 1 and (self.named or axis % self.rank == 0 or abs(axis) >= self.rank):
            raise InputError(
                f"`channel_axis` is {axis}, which must be an axis after the batch, but the {name} is "
                f"{'a dictionary' if self.named else tuple(first.shape)}."
            )
        if self.named:
            self.z = {key: field for key, field in given.items() if tensors_of(field)}
        else:
            self.z = given if axis == 1 else given.movedim(axis, 1)
        self.z = self.z if self.device == self.origin else cast(self.z, self.device)
        self.z = self.z if dtype is None else cast(self.z, dtype)
        self.mean, self.std = self.spread(mean, "mean"), self.spread(std, "std")
        self._shown: Fields = None

    def keys(self, channels: Channels = None) -> list[Any]:
        """The chosen channels, each once."""
        known: list[Any] = list(self.z) if self.named else list(range(self.z.shape[1]))
        if known and (channels is None or channels == known):
            return known
        if channels is None or (isinstance(channels, slice) and not self.named):
            chosen: list[Any] = known[channels or slice(None)]
        else:
            chosen = list(channels) if isinstance(channels, list) else [channels]
        if self.named:
            for key in chosen:
                if not isinstance(key, str) or key not in self.z:
                    raise unknown(f"field of the {self.name}", str(key), known)
        elif not all(isinstance(key, int) and -len(known) <= key < len(known) for key in chosen):
            raise InputError(
                f"A law asks for channels {channels!r}, but the {self.name} is a tensor whose axis "
                f"{self.axis} has length {len(known)}."
            )
        chosen = chosen if self.named else [key % len(known) for key in chosen]
        if not chosen or len(set(chosen)) < len(chosen):
            raise InputError(f"A law's channels {channels!r} must be one or more, with no repeat.")
        return chosen

    def take(self, channels: Channels, fields: Fields) -> Any:
        """The chosen channels of `fields`, which are laid out like `z`, or None."""
        if fields is None or (channels is None and not self.named):
            return fields
        keys = self.keys(channels)
        if is_single(channels):
            return fields[keys[0]] if self.named else fields[:, keys[0]]
        if not self.named:
            if keys != list(range(keys[0], keys[0] + len(keys))):
                return fields[:, keys]
            return fields if len(keys) == fields.shape[1] else fields[:, keys[0] : keys[-1] + 1]
        if any(self.z[key].shape != self.z[keys[0]].shape for key in keys):
            shapes = ", ".join(f"{key} {tuple(self.z[key].shape)}" for key in keys)
            raise InputError(f"The fields of one law must have one shape, but the {self.name} has {shapes}.")
        if len(keys) == 1:
            return fields[keys[0]][:, None]
        return torch.stack(torch.broadcast_tensors(*[fields[key] for key in keys]), 1)

    def physical(self, channels: Channels) -> Tensor:
        """u of the chosen channels. It is in float64, unless it is z itself."""
        return physical(*[self.take(channels, fields) for fields in (self.z, self.mean, self.std)])

    def shown(self) -> Fields:
        """u in float64 and in the model's own layout, as a user's function gets it."""
        if self._shown is None and self.named:
            self._shown = {**self.given, **{key: self.physical(key).double() for key in self.z}}
        elif self._shown is None:
            self._shown = self.physical(None).double().movedim(1, self.axis)
        return self._shown

    def replaced(self, channels: Channels, values: Tensor) -> "State":
        """The state with new values of z in the chosen channels."""
        state, keys = copy.copy(self), self.keys(channels)
        state._shown = None
        if self.named:
            parts = [values] if is_single(channels) else values.unbind(1)
            state.z = {**self.z, **dict(zip(keys, parts, strict=True))}
            return state
        values = values[:, None] if is_single(channels) else values
        whole = keys == list(range(self.z.shape[1]))
        state.z = values if whole else self.z.index_copy(1, torch.tensor(keys, device=self.device), values)
        return state

    def result(self) -> Fields:
        """z in the layout and on the device that it came in."""
        z = self.z if self.device == self.origin else cast(self.z, self.origin)
        if self.named:
            return {**self.given, **z}
        return z if self.axis == 1 else z.movedim(1, self.axis)

    def channel_first(self, array: Tensor) -> Tensor:
        """An array with all of the state's axes is in the model's layout. Any other has its channel first."""
        array = array.to(self.device)
        return array.movedim(self.axis, 1) if self.axis != 1 and array.ndim == self.rank else array

    def spread(self, values: Fields, name: str) -> Fields:
        """A statistic of each channel, laid out like `z`, with a batch of one unless it has its own."""
        if values is None:
            return None
        if not self.named:
            if isinstance(values, Mapping):
                raise InputError(f"`{name}` is a dictionary, but the {self.name} is a tensor.")
            return _by_first_axis(self.channel_first(values), self.z, name)
        if not isinstance(values, Mapping):
            if values.ndim:
                raise InputError(f"The {self.name} has named fields, so `{name}` must be a dictionary too.")
            values = dict.fromkeys(self.z, values)
        if missing := [key for key in self.z if key not in values]:
            raise InputError(
                f"`{name}` needs an entry for each field of the {self.name}, but lacks {missing}."
            )
        return {
            key: _by_first_axis(values[key].to(self.device), field, f"{name}[{key!r}]")
            for key, field in self.z.items()
        }


def physical(z: Tensor, mean: Tensor | None, std: Tensor | None) -> Tensor:
    """u = mean + std · z."""
    u = z if std is None else z.double() * std
    return u if mean is None else u.double() + mean


def standardised(u: Tensor, mean: Tensor | None, std: Tensor | None) -> Tensor:
    """z = (u − mean) / std."""
    z = u if mean is None else u - mean
    return z if std is None else z / std


def _described(given: Any) -> Any:
    """The shape of a tensor and the type of anything else, also within a dictionary."""
    if isinstance(given, Mapping):
        return {name: _described(field) for name, field in given.items()}
    return tuple(given.shape) if isinstance(given, Tensor) else type(given).__name__


def _by_first_axis(values: Tensor, field: Tensor, name: str) -> Tensor:
    """The axes of `values` line up with those after the batch, unless it has all of the field's."""
    if values.ndim < field.ndim:
        values = values.reshape(1, *values.shape, *[1] * (field.ndim - 1 - values.ndim))
    return align(values, field.shape, name).expand(-1, *field.shape[1:])
