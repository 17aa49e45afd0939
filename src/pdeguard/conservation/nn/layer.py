"""A wrapper that makes each step of a torch model conserve.

The model reads and writes z, where the physical state is u = mean + std · z. So Σ wᵢuᵢ = b is the law
Σ (wᵢ stdᵢ) zᵢ = b − Σ wᵢ meanᵢ on z. It is met in float64, and the result is rounded so as to keep it.
"""

import math
import warnings
from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor, nn

from pdeguard.conservation.arrays import Array, as_real, require, settled
from pdeguard.conservation.buffers import KeepsPrecision
from pdeguard.conservation.error_model import ErrorModel
from pdeguard.conservation.laws import Integral, Law
from pdeguard.conservation.layout import align
from pdeguard.conservation.region import Bounds
from pdeguard.conservation.update import project
from pdeguard.errors import InputError

from .total import Total

__all__ = ["Conserving", "Total"]

HALVES = (torch.float16, torch.bfloat16)


class Conserving(KeepsPrecision):
    """`model`, with each output corrected to meet the laws. Gradients flow through the correction.

    States have shape (batch, channel, ...). The result is float32, or float64 if the input or the output is.
    A sample whose laws cannot be met is an error in `eval()` mode. In `train()` mode it gets a finite best
    effort, adds one to `infeasible`, and gives a warning each time that count has doubled.

    Args:
        model: Maps a state, and any further arguments, to the next state.
        totals: The laws, which are met in this order, each on its own channels.
        mean, std: What turns the model's output into physical units. Their first axis is the channel.
        input_mean, input_std: The same for the model's input, where that differs.
        prior: Where the output is likely to be wrong, in its own units: an `ErrorModel`, or variances shaped
            like `std`. By default the correction is even, or in proportion to the height above `lower`.
    """

    mean: Tensor | None
    std: Tensor | None
    input_mean: Tensor | None
    input_std: Tensor | None
    variance: Tensor | None
    infeasible: Tensor

    def __init__(
        self,
        model: nn.Module,
        *totals: Total,
        mean: Array = None,
        std: Array = None,
        input_mean: Array = None,
        input_std: Array = None,
        prior: ErrorModel | Array = None,
    ) -> None:
        super().__init__()
        if not totals or not all(isinstance(total, Total) for total in totals):
            raise InputError(
                "Conserving needs one or more Total, as in Conserving(model, Total(cell_sizes))."
            )
        self.model = model
        self.totals = cast(Sequence[Total], nn.ModuleList(totals))
        self.training = getattr(model, "training", False)
        self.errors = prior if isinstance(prior, ErrorModel) else None
        self.constant("variance", prior if self.errors is None else None, "prior")
        self.constant("mean", mean, "mean")
        self.constant("std", std, "std")
        self.constant("input_mean", mean if input_mean is None else input_mean, "input_mean")
        self.constant("input_std", std if input_std is None else input_std, "input_std")
        for name, scale in {"std": self.std, "input_std": self.input_std}.items():
            if scale is not None:
                require(scale > 0, name, "zero or negative", "Use 1 for a constant channel.")
        if self.variance is not None:
            require(self.variance >= 0, "prior", "negative")
        self.register_buffer("infeasible", torch.zeros((), dtype=torch.int64), persistent=False)

    def forward(self, state: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        first = next(self.model.parameters(), None)
        dtype = first.dtype if first is not None and first.dtype in HALVES else state.dtype
        return self.correct(state, self.model(state.to(dtype), *args, **kwargs))

    def correct(self, state: Tensor, output: Tensor, variance: Tensor | None = None) -> Tensor:
        """Correct an `output` that was predicted from `state`. A predicted `variance` replaces the prior."""
        if not isinstance(output, Tensor) or output.ndim < 2 or state.ndim < 2 or len(output) != len(state):
            given = tuple(output.shape) if isinstance(output, Tensor) else type(output).__name__
            raise InputError(
                f"The input and the output must be tensors of shape (batch, channel, ...), but are "
                f"{tuple(state.shape)} and {given}. For other models, call `correct(state, output)`."
            )
        chosen = [number for total in self.totals for number in total.numbers(output.shape[1])]
        if len(set(chosen)) < len(chosen):
            raise InputError(
                "Two laws share a channel, so one would undo the other. Use `conserve` for that."
            )
        dtype = torch.promote_types(torch.promote_types(state.dtype, output.dtype), torch.float32)
        before = _physical(as_real(state, "state"), self.input_mean, self.input_std)
        result, centre, factor = output.to(dtype), as_real(output, "output").double(), None
        variance = self.variance if variance is None else variance
        if variance is not None:
            variance = _by_channel(variance, output, "variance")
        elif self.errors is not None:
            centre, variance, factor = self.errors.moments(output)

        fine = []
        for total in self.totals:
            parts = [None if part is None else total.pick(part) for part in (variance, factor)]
            field, met = self._meet(total, before, result, total.pick(centre), *parts)
            if met is not None:
                fine.append(met.reshape(len(met), math.prod(met.shape[1:])).all(dim=1))
            if total.channels is None:
                result = field
            else:
                result = result.clone()
                result[:, total.channels] = field
        if self.training and fine:
            self._count(~torch.stack(fine).all(dim=0))
        return result

    def _meet(
        self,
        total: Total,
        before: Tensor,
        output: Tensor,
        z: Tensor,
        variance: Tensor | None,
        factor: Tensor | None,
    ) -> tuple[Tensor, Tensor | None]:
        """The law's channels once corrected, and which of their totals hold, unless all are known to."""
        after = _physical(output, self.mean, self.std) if total.reads_prediction else output
        weights, summed = total.cell_sizes(after)
        target = total.target(before, after, z.shape[:-summed])
        mean, std = (
            None if part is None else total.pick(_by_channel(part, output, name))
            for name, part in (("mean", self.mean), ("std", self.std))
        )
        offset = z.new_zeros(()) if mean is None else (weights * mean).flatten(-summed).sum(-1)
        weights = weights if std is None else weights * std
        law = Integral(weights=weights, total=target - offset, ndim=summed)
        laws: list[Law] = [law]
        if total.lower is not None or total.upper is not None:
            lower = _inside(total.lower, 1, z, mean, std, output.dtype)
            upper = _inside(total.upper, -1, z, mean, std, output.dtype)
            laws.append(Bounds(*Bounds(lower, upper).representable(output.dtype)))
        field, met = project(z, *laws, variance=variance, factor=factor, ndim=summed)

        if settled(met):
            return _rounded(field, weights, summed, output.dtype), None
        if len(laws) > 1:  # a total that lies at a bound is only known to the input's rounding
            with torch.no_grad():
                left = (law.integrate(field) - law.total).abs()
                near = left <= 4 * torch.finfo(output.dtype).eps * (target.abs() + offset.abs())
                met = met | (near & (law.integrate(z) + target).isfinite())
        if not self.training:
            if torch.compiler.is_compiling():
                torch._assert_async(met.all(), "A total cannot be met. Run uncompiled to see the numbers.")
            elif not met.all():
                raise _refusal(total, met, target, law.integrate(z) + offset, law.integrate(field) + offset)
        return _rounded(field, weights, summed, output.dtype), met

    def _count(self, failed: Tensor) -> None:
        count = failed.sum().to(self.infeasible.device)
        self.infeasible += count
        if not torch.compiler.is_compiling() and count:
            so_far = int(self.infeasible)
            if so_far.bit_length() > (so_far - int(count)).bit_length():
                warnings.warn(
                    f"The totals of {int(count)} of {len(failed)} samples cannot be met ({so_far} so far). "
                    "They hold NaN, or lie beyond their bounds. Training goes on with a best effort.",
                    RuntimeWarning,
                    stacklevel=3,
                )


def _by_channel(values: Tensor, state: Tensor, name: str) -> Tensor:
    """`values`, whose first axis is the channel unless they have all of the state's, in the state's shape."""
    if values.ndim < state.ndim:
        values = values.reshape(1, *values.shape, *[1] * (state.ndim - 1 - values.ndim))
    return align(values.to(state.device), state.shape, name).expand(state.shape)


def _physical(z: Tensor, mean: Tensor | None, std: Tensor | None) -> Tensor:
    u = z.double() if std is None else z.double() * _by_channel(std, z, "std")
    return u if mean is None else u + _by_channel(mean, z, "mean")


def _inside(
    bound: Tensor | None, side: int, z: Tensor, mean: Tensor | None, std: Tensor | None, dtype: torch.dtype
) -> Tensor | None:
    """The bound on z, moved inwards so that mean + std · z stays within it when worked out in `dtype`."""
    if bound is None:
        return None
    bound = align(bound.to(z.device), z.shape, "bounds")
    if mean is None and std is None:
        return bound
    centre = z.new_zeros(()) if mean is None else mean
    margin = 2 * torch.finfo(dtype).eps * (bound.nan_to_num(0.0, 0.0, 0.0).abs() + centre.abs())
    return (bound + side * margin - centre) / (1.0 if std is None else std)


def _rounded(field: Tensor, weights: Tensor, summed: int, dtype: torch.dtype) -> Tensor:
    """`field` in `dtype`, with each cell rounded up or down so that Σ wᵢzᵢ moves by under one cell's step.

    Rounding to the nearest would drop any correction below half a step, and a rollout would add those up.
    """
    result = field.to(dtype)
    if dtype == field.dtype:
        return result
    with torch.no_grad():
        lost = (field - result).nan_to_num_(0.0, 0.0, 0.0)
        step = result.nextafter((lost * math.inf).to(dtype)).sub_(result).nan_to_num_(0.0, 0.0, 0.0)
        debt = (weights * lost).flatten(-summed).sum(dim=-1, keepdim=True)
        paid = (weights * step).flatten(-summed).mul_(debt.sign()).relu_()  # by the cells whose step helps
        flipped = (paid > 0) & (paid.cumsum(dim=-1).sub_(paid, alpha=0.5) < debt.abs())
        nudge = step * flipped.reshape(field.shape)
    return result + nudge


def _refusal(total: Total, met: Tensor, target: Tensor, predicted: Tensor, reached: Tensor) -> InputError:
    first = tuple((~met).nonzero()[0].tolist())
    wanted, given, best = (
        float(part.detach().expand(met.shape)[first]) for part in (target, predicted, reached)
    )
    where = "" if total.channels is None else f" on channels {total.channels}"
    advice = (
        f"The nearest within the bounds is {best:.9g}. Check the total, its units and the bounds."
        if math.isfinite(wanted + given)
        else "A cell that counts is NaN or infinite. If it is land, give it zero weight."
    )
    return InputError(
        f"{int((~met).sum())} of {met.numel()} totals{where} cannot be met. Sample {first[0]} needs "
        f"{wanted:.9g}, and the model gave {given:.9g}. {advice}"
    )
