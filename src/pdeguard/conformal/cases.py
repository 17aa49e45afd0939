"""A validation set: predictions and truths, with one case for each entry of the first axis."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from pdeguard.errors import InputError


def as_double(array: Any, name: str) -> Tensor:
    """`array` as a float64 tensor, with NaN for masked values."""
    if isinstance(array, list | tuple) and array and isinstance(array[0], Tensor):
        if len({item.shape for item in array}) > 1:
            raise InputError(f"The cases of `{name}` differ in shape. Join batches with torch.cat.")
        array = torch.stack(tuple(array))
    if not isinstance(array, Tensor):
        try:
            values = np.ma.asarray(array).astype(np.float64, order="C", casting="same_kind")
        except (TypeError, ValueError):
            raise InputError(f"`{name}` must be a rectangular array of real numbers.") from None
        array = torch.from_numpy(np.ma.filled(values, np.nan))
    if array.is_complex():
        raise InputError(f"`{name}` must be real. Give the real and imaginary parts as two channels.")
    return array.double()


def paired(predictions: Any, truths: Any) -> tuple[Tensor, Tensor, Tensor]:
    """Predictions, truths, and where an error was observed, each with shape (cases, *field).

    A NaN truth is a gap. So is a cell that has no finite prediction and truth in any case, such as land.
    """
    predicted = as_double(predictions, "predictions").detach()
    true = as_double(truths, "truths").detach().to(predicted.device)
    if predicted.shape != true.shape or predicted.ndim == 0:
        raise InputError(
            f"The predictions have shape {tuple(predicted.shape)} and the truths {tuple(true.shape)}. "
            "Give both as (cases, ...), with the same axes."
        )
    known = true.isfinite()
    observed = known & (known & predicted.isfinite()).any(dim=0)
    if len(predicted) and not observed.any():
        raise InputError(f"None of the {len(predicted)} cases has a finite prediction beside a finite truth.")
    return predicted, true, observed


def check_field(prediction: Tensor, field: torch.Size) -> None:
    """Refuse a prediction whose last axes are not those of the validation cases."""
    if prediction.shape[max(prediction.ndim - len(field), 0) :] != field:
        raise InputError(
            f"The validation cases had shape {tuple(field)}, but this prediction has shape "
            f"{tuple(prediction.shape)}. Its last axes must be the same."
        )
