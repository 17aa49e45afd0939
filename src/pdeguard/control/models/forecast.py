"""Predicted runs that stay compressed. The search reads only a few values, so only those are decoded."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from pdeguard.control.data.runs import READINGS, Layout, Runs, Selection
from pdeguard.control.models.coding import Coding
from pdeguard.control.task.sections import Function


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

    def of_readings(self, selection: Selection) -> tuple[np.ndarray, np.ndarray]:
        """As `readout`, from the codes of the state and the output together."""
        matrix, offset = (part.double().cpu().numpy() for part in self.readout(selection))
        rows = (0, self.coding.output.rank) if selection.of == "state" else (self.coding.state.rank, 0)
        return np.pad(matrix, (rows, (0, 0))), offset

    def readout(self, selection: Selection) -> tuple[Tensor, Tensor]:
        """The matrix and the offset that give a selection's values from a code."""
        if selection not in self._readouts:
            codec = getattr(self.coding, selection.of)
            matrix, offset = (selection.pick(part[None])[0] for part in (codec.synthesis, codec.mean[None]))
            self._readouts[selection] = matrix.contiguous(), offset[0].to(self.precision)
        return self._readouts[selection]


@dataclass(frozen=True)
class Forecast:
    """A batch of predicted runs.

    `start` holds their first frame, and the codes the model's steps after it.
    """

    decoder: Decoder
    start: Runs
    codes: dict[str, Tensor]
    spread: Tensor  # the model's variance of the readings' codes; see `Rollout`
    novelty: Tensor
    response: Callable[[Tensor], Tensor]  # to a bias; see `Dynamics.response`
    amplified: Callable[[], Tensor] | None  # (cases, steps, 1), on demand, since it costs rollouts
    control: Tensor | None = None  # in physical units, where the code came from one

    def values(self, selection: Selection, first: int, between: bool = False) -> Tensor:
        """As `Runs.values`, for frames after the first: at the instants, or also `between` them."""
        key = selection, first, between
        if key not in self._values:  # the two sides of a limit read the same
            matrix, offset = self.decoder.readout(selection)
            whole = between or selection.of == "control"
            code = self.codes[selection.of] if whole else self._at_instants(selection.of)
            self._values[key] = code[:, first - (first > 0) :] @ matrix + offset
        return self._values[key]

    def variance(self, watched: Selection | Function, final: bool) -> Tensor:
        """The model's variance of those values, up to a factor for each.

        Axes have length 1 where it is shared.
        """
        if not isinstance(watched, Selection):
            return self.spread.mean((1, 2), keepdim=True)
        spread, rank = self.spread[:, -1:] if final else self.spread, self.decoder.coding.state.rank
        if spread.shape[2] == 1:
            return spread
        weights = self.decoder.readout(watched)[0].double().square()
        part = spread[..., :rank] if watched.of == "state" else spread[..., rank:]
        return part @ (weights / weights.sum(0).clamp_min(1e-300)).float() + 1e-16

    def amplification(self, watched: Selection | Function, final: bool) -> Tensor:
        """1 + |Δz / e|² at the frames of those values, for a usual error e at every step. 1 if unknown."""
        each = self.amplified() if self.amplified else self.spread.new_ones(len(self.spread), 1, 1)
        if not isinstance(watched, Selection):
            return each.mean(1, keepdim=True)
        return each[:, -1:] if final else each

    def biased(self, bias: Tensor) -> "Forecast":
        """The same runs if every step erred by `bias`."""
        if not bias.any():
            return self
        shifts = self.response(bias).tensor_split([self.decoder.coding.state.rank], -1)
        moved = {name: self.codes[name] + shift for name, shift in zip(READINGS, shifts, strict=True)}
        return replace(self, codes=self.codes | moved)

    @property
    def target(self) -> Tensor | None:
        return self.start.target

    @property
    def phase(self) -> Tensor | None:
        return self.start.phase

    @property
    def steps(self) -> int:
        return self.codes["control"].shape[1]

    @cached_property
    def runs(self) -> Runs:
        """Everything at the instants, decoded."""
        state, output = (
            torch.cat([getattr(self.start, name), self.decoder.whole(name, self._at_instants(name))], 1)
            for name in ("state", "output")
        )
        control = (
            self.decoder.whole("control", self.codes["control"]) if self.control is None else self.control
        )
        return replace(self.start, state=state, control=control, output=output)

    @cached_property
    def _values(self) -> dict[tuple[Selection, int, bool], Tensor]:
        return {}

    def _at_instants(self, name: str) -> Tensor:
        substeps = self.decoder.layout.substeps
        return self.codes[name][:, substeps - 1 :: substeps]
