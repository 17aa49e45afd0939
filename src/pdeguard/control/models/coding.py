"""The compression of a plant's runs into the states z and inputs v that the networks see."""

import functools
import itertools
from dataclasses import dataclass

import torch
from torch import Tensor

from pdeguard.control.data.runs import Runs, flat
from pdeguard.control.models.codec import Codec, Fitted, affine, regress
from pdeguard.control.models.dynamics import Coded, transitions
from pdeguard.errors import InputError


class Readout(Fitted):
    """The outputs' code at a case's start, where they need not be measured, as a map of the state's code."""

    coefficients: Tensor


@dataclass(frozen=True)
class Coding:
    """z holds the codes of the state and the output; v those of the control and the disturbance."""

    state: Codec
    output: Codec
    control: Codec
    disturbance: Codec
    readout: Readout

    @classmethod
    def fit(cls, runs: Runs, ranges: dict[str, Tensor], history: int, needs_output: bool = True) -> "Coding":
        """From a sample of the logs, and the ranges of them all."""

        def codec(name: str, most: int, moments: Tensor | None = None) -> Codec:
            rows = flat(getattr(runs, name)).flatten(0, 1)
            lost = 0.0 if rows.shape[1] <= 16 else 2e-6
            return Codec.fit(rows, lost=lost, most=most, extremes=ranges[name], moments=moments)

        state, output = codec("state", 96, _moments(runs.state.shape[2:])), codec("output", 32)
        control, disturbance = codec("control", 48), codec("disturbance", 32)
        if not control.rank or not state.rank + output.rank:
            what = "state" if control.rank else "control"
            raise InputError(
                f"The {what} never changes in these runs, so they teach nothing. Log some moves."
            )
        if output.rank and state.rank and not needs_output:
            _mute_noise(output, state, (control, disturbance), runs[:2000])
        first = runs[:5000].between(0, history)
        seen = state.encode(flat(first.state)).flatten(0, 1)
        readout = regress(seen, output.encode(flat(first.output)).flatten(0, 1), ridge=1e-6)
        return cls(state, output, control, disturbance, Readout(coefficients=readout))

    def to(self, device: torch.device) -> "Coding":
        return Coding(**{name: part.to(device) for name, part in vars(self).items()})

    def encode(self, runs: Runs, history: int) -> Coded:
        """Outputs that were not measured are estimated. Without a history, so is the first frame's."""
        state, output = self.state.encode(flat(runs.state)), self.output.encode(flat(runs.output))
        if not history:
            output[:, 0] = torch.nan
        output = affine(state, self.readout.coefficients).where(output.isnan(), output)
        inputs = self.control.encode(flat(runs.control)), self.disturbance.encode(flat(runs.disturbance))
        return Coded(torch.cat([state, output], -1), torch.cat(inputs, -1))

    @property
    def precision(self) -> torch.dtype:
        """float32, unless an offset is so large beside its value's changes that rounding would hide them,
        or the units are so large or small that their squares would leave its range.
        """
        codecs = (self.state, self.output, self.control)
        coarse = any(
            (c.mean.abs() * len(c.mean) ** 0.5 > 300 * c.scale)[c.basis.any(1)].any() for c in codecs
        )
        extreme = any((c.scale.log10().abs() > 8).any() for c in codecs)
        return torch.float64 if coarse or extreme else torch.float32


def _mute_noise(output: Codec, state: Codec, inputs: tuple[Codec, Codec], runs: Runs) -> None:
    """Shrink outputs that are far harder to predict than the state, which would otherwise rule the fit."""
    z = torch.cat([state.encode(flat(runs.state)), output.encode(flat(runs.output))], -1)
    v = torch.cat([inputs[0].encode(flat(runs.control)), inputs[1].encode(flat(runs.disturbance))], -1)
    features, following = transitions(Coded(z, v), lags=1)
    missed = (following - affine(features, regress(features, following, ridge=1e-9))).square().mean(0)
    ratio = 10 * missed[: state.rank].sum() / missed[state.rank :].clamp_min(1e-12)
    output.gain = ratio.pow(1.5).clamp(1e-4, 1)
    output.spread = output.gain * output.spread


def _moments(shape: tuple[int, ...]) -> Tensor | None:
    """(values, k): polynomials up to degree 2 over a field's long axes, for each channel on its others.

    They measure its total, its centre and its spread.
    """
    long = [length > 8 for length in shape]
    factors = [
        torch.linspace(-1, 1, length, dtype=torch.float64) ** torch.arange(3)[:, None]
        if is_long
        else torch.eye(length).double()
        for length, is_long in zip(shape, long, strict=True)
    ]
    columns = [
        functools.reduce(torch.kron, (factor[i] for factor, i in zip(factors, choice, strict=True)))
        for choice in itertools.product(*(range(len(factor)) for factor in factors))
        if any(long) and sum(itertools.compress(choice, long)) <= 2
    ]
    return torch.stack(columns, 1) if 0 < len(columns) <= 48 else None
