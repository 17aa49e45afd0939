"""The fields of one step of an atmosphere, as blocks of shape (batch, level, cell) in physical units."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from pdeguard.conservation.arrays import as_real
from pdeguard.conservation.layout import align
from pdeguard.errors import InputError, unknown

from .failures import per_sample
from .forcing import Forcing
from .rounding import inside, rounded
from .state import Channels, Key, State, standardised


class Globe:
    """Reads blocks, takes their means over the area, and writes them to `state`.

    The channels `own` are read from `predicted`, so that a later sweep starts afresh. If `careful`, values
    that are not finite are read as zero, and their sample is marked in `finite`.
    """

    def __init__(
        self,
        area: Tensor,
        pressure: Channels,
        before: State,
        predicted: State,
        state: State,
        own: list[Key],
        forcing: Forcing,
        *,
        careful: bool,
    ) -> None:
        self.pressure, self.before, self.predicted, self.state = pressure, before, predicted, state
        self.own, self.forcing, self.careful = own, forcing, careful
        self.shape = state.take(pressure, state.z).shape
        if len(self.shape) < 2:
            raise InputError(f"The pressure must have shape (batch, *grid), but has {tuple(self.shape)}.")
        area = self.on_grid(area, "area")
        self.weights = area / area.sum()
        self.finite = torch.ones(self.shape[0], dtype=torch.bool, device=state.device)
        self.means: dict[Any, Tensor] = {}  # of the fluxes that have been corrected

    def on_grid(self, array: Tensor, name: str) -> Tensor:
        grid = self.shape[1:]
        array = align(array.to(self.state.device), grid, name, "the grid of the pressure,")
        return array.expand(grid).flatten()

    def blocks(self, field: Channels, *, after: bool, floored: bool = False, levels: int = 1) -> list[Tensor]:
        """A field, with its negative values at zero if `floored`. Named levels are not stacked."""
        state = self.before
        if after:
            state = self.predicted if self.state.keys(field)[0] in self.own else self.state
        found = [state.physical(part) for part in _parts(field, state)]
        grid, first = self.shape[1:], 1 - len(self.shape)
        fits = all(x.shape[0] == self.shape[0] and x.shape[1:][first:] == grid for x in found)
        found = [x.reshape(x.shape[0], -1, self.weights.shape[0]) for x in found] if fits else found
        if not fits or sum(x.shape[1] for x in found) != levels:
            shapes = [tuple(state.take(part, state.z).shape) for part in _parts(field, state)]
            advice = " `ak` and `bk` have one more value than there are levels." if levels > 1 else ""
            raise InputError(
                f"The field {field!r} of the {state.name} must hold {levels} of shape {tuple(self.shape)}, "
                f"like the pressure, but has {shapes}.{advice}"
            )
        return [self._usable(x).relu() if floored else self._usable(x) for x in found]

    def mean(self, block: Tensor) -> Tensor:
        return block[:, 0].double() @ self.weights

    def level_means(self, blocks: Iterable[Tensor], other: Tensor) -> tuple[Tensor, Tensor]:
        """Each level's mean over the area, and its sum under the `other` weights of shape (batch, cell)."""
        means, sums = [], []
        for block in blocks:
            block = block.double()
            means.append(block @ self.weights)
            sums.append((other[:, None] @ block.mT)[:, 0])
        return torch.cat(means, 1), torch.cat(sums, 1)

    def flux(self, parts: dict[Key, float]) -> Tensor:
        """The global mean of a sum of fields, each times its coefficient."""
        total = self.weights.new_zeros(self.shape[0])
        for key, coefficient in parts.items():
            if key in self.means:
                mean = self.means[key]
            elif isinstance(key, int) or (self.state.named and key in self.state.z):
                mean = self.mean(self.blocks(key, after=True)[0])
            elif key in self.forcing.named:
                given = align(as_real(self.forcing.named[key], key).to(self.state.device), self.shape, key)
                mean = self.mean(self._usable(given.expand(self.shape)).reshape(self.shape[0], 1, -1))
            elif self.before.named and key in self.before.z:
                mean = self.mean(self.blocks(key, after=False)[0])
            else:
                fields = [name for state in (self.state, self.before) if state.named for name in state.z]
                raise unknown("field or forcing argument", key, {*fields, *self.forcing.named})
            total = total + coefficient * mean
        return total

    def write(
        self, field: Channels, blocks: list[Tensor], operation: Callable, by: Tensor, *, floored: bool = False
    ) -> None:
        """Sets a field to `operation(block, by)`, which is not negative in the model's units if `floored`."""
        state, by = self.state, by.to(blocks[0].dtype)
        for part, block in zip(_parts(field, state), blocks, strict=True):
            like, mean, std = (state.take(part, fields) for fields in (state.z, state.mean, state.std))
            z = standardised(operation(block, by).reshape(like.shape), mean, std)
            if floored and mean is not None:
                z = z.maximum(inside(z.new_zeros(()), 1, mean, std, state.dtype))
            state = state.replaced(part, z.to(state.dtype))
        self.state = state

    def write_pressure(self, surface: Tensor) -> None:
        """Rounded so as to keep its mean, since all cells would round an even shift in the same way."""
        state, key = self.state, self.pressure
        mean, std = state.take(key, state.mean), state.take(key, state.std)
        weights = self.weights.reshape(self.shape[1:])
        z = standardised(surface.reshape(self.shape), mean, std)
        z = rounded(z, weights if std is None else weights * std, len(self.shape) - 1, state.dtype)
        self.state = state.replaced(key, z)

    def _usable(self, field: Tensor) -> Tensor:
        if not self.careful:
            return field
        self.finite = self.finite & per_sample(field.isfinite()).all(1)
        return field.nan_to_num(0.0, 0.0, 0.0)


def _parts(field: Channels, state: State) -> list[Channels]:
    return state.keys(field) if state.named else [field]
