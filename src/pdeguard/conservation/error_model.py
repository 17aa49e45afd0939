"""A Gaussian prior for a deterministic model, learned from its errors on a validation set.

For a prediction u, with ξ, η and z standard normal,

    truth = u + bias + s(u) (√d z + U ξ) + (A + B u) η.

The first random term has a size for each cell and patterns U that are fixed in space. It grows by s(u)
where the prediction is large, steep or curved, as far as the errors did. The second is an error of offset
and of gain. It lets the correction be the uniform one, the proportional one, or the blend that fits.
"""

from typing import Any, Self

import torch
from torch import Tensor

from pdeguard.conformal.cases import check_field, paired
from pdeguard.errors import InputError

from . import error_fit
from .arrays import Array, Kind, as_real
from .buffers import KeepsPrecision
from .priors import Gaussian

__all__ = ["ErrorModel"]

FEWEST_CASES = 8
MOST_GAINS = 4  # columns of A and B


class ErrorModel(KeepsPrecision):
    """Where a model is usually wrong. Make one with `fit`, and call it on a prediction to get a prior.

    `ErrorModel(**errors.state_dict())` rebuilds it, so safetensors can store it.
    """

    bias: Tensor  # (*field)
    diagonal: Tensor  # d, (*field)
    factor: Tensor  # U, (*field, k)
    state: Tensor  # the coefficients of s², (features, *rows, 1)
    offset: Tensor  # A, (*rows, 1, r)
    gain: Tensor  # B, (*rows, 1, r)

    def __init__(
        self, *, bias: Tensor, diagonal: Tensor, factor: Tensor, state: Tensor, offset: Tensor, gain: Tensor
    ) -> None:
        super().__init__()
        parts = {"bias": bias, "diagonal": diagonal, "factor": factor}
        for name, part in (parts | {"state": state, "offset": offset, "gain": gain}).items():
            self.register_buffer(
                name, as_real(part, name).double().clone(memory_format=torch.contiguous_format)
            )

    @classmethod
    def fit(cls, predictions: Array, truths: Array, *, bias: bool = True, max_rank: int = 16) -> Self:
        """Fit to cases that the model was not trained on.

        Arguments:
            predictions: The model's outputs, with shape (cases, *field). Channels come before the grid.
            truths: The true fields, with the same shape and units. NaN is left out, in either array.
            bias: Whether to shift each prediction by the mean error. If not, it counts as spread.
            max_rank: The most columns of U. The data choose how many are used.
        """
        u, true, observed = paired(predictions, truths)
        observed = observed & u.isfinite()
        if u.ndim < 2:
            raise InputError(f"The predictions have shape {tuple(u.shape)}. Give them as (cases, *field).")
        if max_rank < 0:
            raise InputError(f"`max_rank` cannot be negative, but it is {max_rank}.")
        if not (kept := observed.flatten(1).any(dim=1)).all():
            u, true, observed = u[kept], true[kept], observed[kept]
        if len(u) < FEWEST_CASES:
            raise InputError(
                f"An error model needs at least {FEWEST_CASES} validation cases along the first axis, but "
                f"this set has {len(u)}. Add cases, or conserve the plain prediction."
            )
        errors = torch.where(observed, true - u, 0.0)
        if not errors.any():
            raise InputError("The predictions equal the truths everywhere, so there is no error to model.")

        def fitted(cases: slice, gains: int) -> Any:
            return cls._fit(errors[cases], observed[cases], u[cases], bias, max_rank, gains)

        first, last = slice(len(u) // 2), slice(len(u) // 2, None)
        gains = min(MOST_GAINS, 2 * u[0, ..., 0].numel(), len(u) // FEWEST_CASES)
        if u.shape[-1] < error_fit.SHORTEST_AXIS:
            gains = 0
        else:
            held_out = errors[last], observed[last], u[last]
            gains = min(0, gains, key=lambda count: fitted(first, count)._error_left(*held_out))
        return fitted(slice(None), gains)

    @property
    def rank(self) -> int:
        """The number of columns in the prior's factor."""
        return self.factor.shape[-1] + self.gain.shape[-1]

    def forward(self, prediction: Array) -> Gaussian:
        """The prior for a prediction of shape (*batch, *field), to pass to `conserve`."""
        u, kind = as_real(prediction, "prediction"), Kind.of(prediction)
        mean, variance, factor = self.moments(u)
        return Gaussian(
            kind.restore(mean.to(u.dtype)),
            kind.restore(variance),
            factor=kind.restore(factor) if self.rank else None,
        )

    def moments(self, prediction: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The prior's mean, diagonal variance and factor, in float64."""
        check_field(prediction, self.bias.shape)
        u = prediction.double()
        growth = error_fit.state_variance(u, self.state.to(u.device))
        fixed = growth.clamp_min(error_fit.TINY).sqrt()[..., None] * self.factor.to(u.device)
        moving = self.offset.to(u.device) + self.gain.to(u.device) * u.nan_to_num(0.0, 0.0, 0.0)[..., None]
        return u + self.bias.to(u.device), growth * self.diagonal.to(u.device), torch.cat([fixed, moving], -1)

    @classmethod
    def _fit(
        cls, errors: Tensor, observed: Tensor, u: Tensor, shift: bool, max_rank: int, gains: int
    ) -> Self:
        bias = error_fit.bias(errors, observed) if shift else torch.zeros_like(errors[0])
        offset, gain, errors = error_fit.offset_and_gain((errors - bias) * observed, observed, u, gains)
        cells, state = error_fit.variance(errors, observed, u)
        std = (cells * error_fit.state_variance(u, state)).sqrt()
        z = torch.where(std > 0, errors / std, 0.0).flatten(1)
        share, factor = error_fit.correlation(z, int(z.any(dim=0).sum()), max_rank)
        return cls(
            bias=bias,
            diagonal=cells * share.reshape(cells.shape),
            factor=cells.sqrt()[..., None] * factor.unflatten(0, cells.shape),
            state=state,
            offset=offset,
            gain=gain,
        )

    def _error_left(self, errors: Tensor, observed: Tensor, u: Tensor) -> float:
        """The share of each row's squared error that is left once its sum is corrected, over all rows."""
        left = errors.new_zeros(errors.shape[1:-1])
        for error, seen, field in zip(errors.split(8), observed.split(8), u.split(8), strict=True):
            _, variance, factor = self.moments(field)
            error, factor = (error - self.bias) * seen, factor * seen[..., None]
            k = variance * seen + (factor * factor.sum(dim=-2, keepdim=True)).sum(dim=-1)  # Σ 1
            step = (error.sum(dim=-1, keepdim=True) / k.sum(dim=-1, keepdim=True)).nan_to_num(0.0, 0.0, 0.0)
            left += (error - k * step).square().sum(dim=(0, -1))
        return float((left / errors.square().sum(dim=(0, -1))).nan_to_num(0.0, 0.0).sum())
