"""The update of one block of a field.

A block that holds whole slices is corrected at once, under any laws. Where slices are cut into pieces, one
integral within constant bounds is solved from sums over the pieces, which are read again for each pass.
"""

import copy
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pdeguard.conservation import Bounds, Gaussian, Integral, conserve, pieces
from pdeguard.conservation.arrays import as_real
from pdeguard.errors import InputError
from pdeguard.io.gridded.blocks import Index
from pdeguard.labelled.missing import check_values, on_present_values
from pdeguard.labelled.placing import arrays_of

Key = tuple[int | None, str]  # the number of a law and one of its attributes, or else one of these three:
FIELD, VARIANCE, FIRST_GAPS = (None, "field"), (None, "variance"), (None, "first gaps")
WEIGHTS, TOTAL = (0, "weights"), (0, "total")  # of a file, whose first law is the integral


class Block(NamedTuple):
    """Part of a field, and of the arrays that broadcast along it. The integrated axes come last."""

    cuts: Index
    arrays: Mapping[Key, np.ndarray]


class BlockUpdate:
    """What to do with each block. It holds no large array, so it is cheap to send to a worker.

    Args:
        laws: An attribute that a block brings takes the place of the law's own.
        dims: The names of a block's axes.
        span: How many of them, the last, the laws tie together.
        device: Gives the device to work on. It is called where the work is done.
        checks: Whether to refuse gaps that move and codes such as -9999, since nobody has yet.
    """

    def __init__(
        self,
        laws: Sequence[Any],
        dims: Sequence[Hashable],
        span: int,
        device: Callable[[], Any] = partial(torch.device, "cpu"),  # noqa: B008
        checks: bool = False,
    ) -> None:
        self.laws, self.dims, self.span, self.device, self.checks = laws, dims, span, device, checks

    def whole(self, block: Block, what: str = "mean") -> np.ndarray:
        """The posterior's `mean` or `variance`, for a block of whole slices."""
        field, variance, laws = self._tensors(block)
        may_have_gaps = self._check(block)
        try:
            present = on_present_values(laws, field) if may_have_gaps else laws
            if variance is None:
                return conserve(field, *present).numpy(force=True)
            variance = variance if present is laws else variance.where(~field.isnan(), 0.0)
            return getattr(conserve(Gaussian(field, variance), *present), what).numpy(force=True)
        except InputError as error:  # whose counts and indexes are those of the block
            cuts = zip(self.dims, block.cuts, strict=True)
            corner = ", ".join(f"{dim} {cut.start}" for dim, cut in cuts if cut.start)
            raise InputError(
                f"In the block that starts at {corner}: {error}" if corner else str(error)
            ) from None

    def solve(
        self, total: np.ndarray, dtype: np.dtype, summed: Callable[[Callable], np.ndarray]
    ) -> np.ndarray:
        """The step that brings each slice to its `total`, for `apply`.

        `summed(work)` is the sum of `work(block)` over the pieces of each slice.
        """
        return pieces.solve(
            total.astype(np.float64), lambda *how: summed(partial(self._on_piece, *how)), dtype
        )

    def apply(self, step: np.ndarray, block: Block) -> np.ndarray:
        """A piece once corrected."""
        self._check(block)
        return self._on_piece(pieces.apply, step, block).reshape(block.arrays[FIELD].shape)

    def _on_piece(self, function: pieces.Reduction, step: np.ndarray, block: Block) -> np.ndarray:
        field, variance, laws = self._tensors(block)
        slices, cells = field.shape[: -self.span], field.shape[-self.span :]

        def matrix(tensor: Tensor) -> Tensor:
            front = slices if tensor.shape[: -self.span].numel() > 1 else (1,) * len(slices)
            return tensor.expand((*front, *cells)).reshape(math.prod(front), -1)

        weights = next(law.weights for law in laws if isinstance(law, Integral))
        bounds = next(
            (Bounds(law.lower.item(), law.upper.item()) for law in laws if isinstance(law, Bounds)), None
        )
        piece = pieces.Piece(
            matrix(field), matrix(weights), None if variance is None else matrix(variance), bounds
        )
        rows = step[block.cuts[: -self.span]].reshape(-1, step.shape[-1])
        return function(piece, rows).reshape(*slices, -1)

    def _tensors(self, block: Block) -> tuple[Tensor, Tensor | None, list[Any]]:
        """The field, its variance, and the laws with the block's own arrays."""
        laws, device, own = [copy.copy(law) for law in self.laws], self.device(), {}
        for (number, name), array in block.arrays.items():
            if (number, name) == FIRST_GAPS:
                continue
            tensor = as_real(np.ascontiguousarray(array), name).to(device)
            if number is None:
                own[name] = tensor
            else:
                law = laws[number]
                setattr(law, name, tensor.squeeze(lacking) if (lacking := arrays_of(law)[name]) else tensor)
        return own["field"], own.get("variance"), laws

    def _check(self, block: Block) -> bool:
        """Make the `checks`, and say whether the block may have missing values."""
        first = next((number for number, law in enumerate(self.laws) if isinstance(law, Integral)), None)
        if not self.checks or first is None:
            return True
        weights, gaps = block.arrays[first, "weights"], block.arrays.get(FIRST_GAPS)
        return check_values(block.arrays[FIELD], weights, self.laws[first].ndim, gaps)
