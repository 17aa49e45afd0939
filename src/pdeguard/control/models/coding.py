"""The compression of a plant's runs into the states z and inputs v that the models see."""

import functools
import itertools
from dataclasses import dataclass

import torch
from torch import Tensor

from pdeguard.control.data.runs import Fitted, Layout, Runs, flat
from pdeguard.control.data.series import interpolated
from pdeguard.control.models.codec import FEW, Codec, affine, regress
from pdeguard.control.models.dynamics import BOUND, Coded
from pdeguard.control.models.neural.network import transitions
from pdeguard.control.task.criteria import Criteria
from pdeguard.errors import InputError

SHORT_PLAN = 400  # values of the control, up to which a quadratic program finds them all at once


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
    def fit(
        cls, runs: Runs, ranges: dict[str, Tensor], layout: Layout, needs_output: bool = True
    ) -> "Coding":
        """From a sample of the logs, and the ranges of them all."""
        runs = runs.map(interpolated)

        def codec(name: str, most: int, moments: Tensor | None = None) -> Codec:
            rows = flat(getattr(runs, name)).flatten(0, 1)
            few = rows.shape[1] <= FEW
            fit = functools.partial(Codec.fit, rows, most=most, extremes=ranges[name], moments=moments)
            if not few:
                return fit(unexplained=2e-6)
            # Actuators that only moved together must stay so, and descent wants long plans decorrelated.
            apart, together = fit(unexplained=0.0, rotate=False), fit(unexplained=0.0)
            joined = together.rank < apart.rank or apart.rank * layout.steps > SHORT_PLAN
            return together if name == "control" and joined else apart

        # The most components of each, which bound the size of every model and the time of its step.
        state, output = codec("state", 96, _moments(runs.state.shape[2:])), codec("output", 32)
        control, disturbance = codec("control", 48), codec("disturbance", 32)
        if not control.rank or not state.rank + output.rank:
            what = "state" if control.rank else "control"
            raise InputError(
                f"The {what} never changes in these runs, so they teach nothing. Log some moves, or add a "
                "file that has some."
            )
        if output.rank and state.rank and not needs_output:
            _mute_noise(output, state, (control, disturbance), runs[:2000])
        first = runs[:5000].between(0, layout.history * layout.substeps)
        seen = state.encode(flat(first.state)).flatten(0, 1)
        readout = regress(seen, output.encode(flat(first.output)).flatten(0, 1), ridge=1e-6)
        return cls(state, output, control, disturbance, Readout(coefficients=readout))

    def to(self, device: torch.device) -> "Coding":
        return Coding(**{name: part.to(device) for name, part in vars(self).items()})

    def encode(self, runs: Runs, history: int) -> Coded:
        """A missing reading is NaN, except in the first frame or a field, where later ones fill it.

        Outputs that were never measured are estimated. Without a history, so are the first frame's.
        """
        state, output = (
            codec.encode_readings(
                interpolated(values) if values.shape[2] > FEW and values.isfinite().any() else values
            )
            for codec, values in ((self.state, flat(runs.state)), (self.output, flat(runs.output)))
        )
        if not history:
            output[:, 0] = torch.nan
        unmeasured = output.isnan().all(1, keepdim=True) | (
            torch.arange(state.shape[1], device=state.device)[:, None] == 0
        )
        state[:, 0] = interpolated(state)[:, 0]
        estimate = affine(interpolated(state), self.readout.coefficients)
        return Coded(
            torch.cat([state, estimate.where(output.isnan() & unmeasured, output)], -1).clamp(-BOUND, BOUND),
            self.inputs(runs),
        )

    def inputs(self, runs: Runs) -> Tensor:
        return torch.cat(
            [self.control.encode(flat(runs.control)), self.disturbance.encode(flat(runs.disturbance))], -1
        ).clamp(-BOUND, BOUND)

    @property
    def precision(self) -> torch.dtype:
        """float32, unless an offset is so large beside its value's changes that rounding would hide them,
        or the units are so large or small that their squares would leave its range.
        """
        codecs = (self.state, self.output, self.control)
        # Past 300 times the changes, an offset leaves them under five of float32's seven digits.
        coarse = any(
            (c.mean.abs() * len(c.mean) ** 0.5 > 300 * c.scale)[c.basis.any(1)].any() for c in codecs
        )
        extreme = any((c.scale.log10().abs() > 8).any() for c in codecs)
        return torch.float64 if coarse or extreme else torch.float32


def fits_program(criteria: Criteria, coding: Coding) -> bool:
    """Whether a plan has few enough values for a dense QP, all independent, and no Python function."""
    layout, apart = criteria.layout, bool(((coding.control.basis != 0).sum(0) == 1).all())
    return (
        criteria.quadratic
        and apart
        and layout.size("control") <= FEW
        and layout.steps * coding.control.rank <= SHORT_PLAN
    )


def _mute_noise(output: Codec, state: Codec, inputs: tuple[Codec, Codec], runs: Runs) -> None:
    """Shrink outputs that are far harder to predict than the state, which would otherwise rule the fit."""
    z = torch.cat([state.encode(flat(runs.state)), output.encode(flat(runs.output))], -1)
    v = torch.cat([inputs[0].encode(flat(runs.control)), inputs[1].encode(flat(runs.disturbance))], -1)
    features, following = transitions(Coded(z, v), lags=1)
    missed = (following - affine(features, regress(features, following, ridge=1e-9))).square().mean(0)
    # Only an output that is missed ten times worse than the whole state shrinks, and none to zero.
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
