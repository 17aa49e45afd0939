"""Predicted runs that stay compressed. The search reads only a few values, so only those are decoded."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from pdeguard.control.data.runs import Layout, Runs, Selection
from pdeguard.control.models.coding import Coding


@dataclass(frozen=True)
class Decoder:
    """From codes to physical values."""

    layout: Layout
    coding: Coding

    @cached_property
    def precision(self) -> torch.dtype:
        return self.coding.precision

    @cached_property
    def _readouts(self) -> dict[Selection, tuple[Tensor, Tensor]]:
        return {}

    def whole(self, name: str, code: Tensor) -> Tensor:
        """The state, output or control of a code (batch, steps, rank)."""
        values = getattr(self.coding, name).decode(code, self.precision)
        return values.view(*code.shape[:2], *getattr(self.layout, name))

    def spread(self, selection: Selection) -> Tensor:
        """About how much a selection's values vary over the logs."""
        matrix, _ = self.readout(selection)
        parts = (getattr(self.coding, selection.of).spread[:, None] * matrix).to(self.precision)
        return parts.square().sum(0).mean().sqrt() + 1e-30

    def readout(self, selection: Selection) -> tuple[Tensor, Tensor]:
        """The matrix and the offset that give a selection's values from a code."""
        if selection not in self._readouts:
            codec = getattr(self.coding, selection.of)
            matrix, offset = (selection.pick(part[None])[0] for part in (codec.synthesis, codec.mean[None]))
            self._readouts[selection] = matrix.contiguous(), offset[0].to(self.precision)
        return self._readouts[selection]


@dataclass(frozen=True)
class Forecast:
    """A batch of predicted runs. `start` holds their first frame, and the codes the steps after it."""

    decoder: Decoder
    start: Runs
    codes: dict[str, Tensor]
    doubt: Tensor  # the ensemble's disagreement on each run, beside a typical state's 1
    novelty: Tensor
    control: Tensor | None = None  # in physical units, where the code came from one

    def values(self, selection: Selection, first: int) -> Tensor:
        """As `Runs.values`, for frames after the first."""
        matrix, offset = self.decoder.readout(selection)
        code = self.codes[selection.of]
        return code[:, first - (first > 0) :] @ matrix + offset

    @property
    def target(self) -> Tensor | None:
        return self.start.target

    @cached_property
    def runs(self) -> Runs:
        """Everything, decoded."""
        state, output = (
            torch.cat([getattr(self.start, name), self.decoder.whole(name, self.codes[name])], 1)
            for name in ("state", "output")
        )
        control = (
            self.decoder.whole("control", self.codes["control"]) if self.control is None else self.control
        )
        return Runs(state, control, output, self.start.disturbance, self.target)
