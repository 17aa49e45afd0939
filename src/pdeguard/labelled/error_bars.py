"""The public `Band` and `ErrorModel`, which remember the labels of their validation set.

A new prediction is brought to those labels by name and coordinate, and the result is brought back to its own.
"""

import json
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from typing import Any, Self, TypeVar

import numpy as np
import torch
from torch import Tensor

from pdeguard.conformal import bands
from pdeguard.conservation import error_model
from pdeguard.conservation.arrays import Array, as_real
from pdeguard.errors import InputError

from .labels import Labels, arranged, as_field, labels_of, place, relabelled
from .priors import Gaussian

Method = TypeVar("Method", bound=Callable)


def _documented_as(fit: Callable) -> Callable[[Method], Method]:
    """Gives a `fit` the documentation of the one for plain arrays, and that of `dim`."""

    def documented(method: Method) -> Method:
        method.__doc__ = f"""{(fit.__doc__ or "").rstrip()}
            dim: For DataArrays, which meet by name and coordinate, the dimension of the cases. By default the
                first.
        """
        return method

    return documented


@dataclass(frozen=True)
class FieldLabels:
    """The dimensions of one case, their coordinates, and the first and last value of any other coordinate."""

    dims: list[Any]
    indexes: dict[Any, list]
    corners: dict[Any, list[float]]

    @classmethod
    def of(cls, case: Any) -> Self:
        indexes = {dim: _plain(case.indexes[dim]).tolist() for dim in case.dims if dim in case.indexes}
        return cls([*case.dims], indexes, _corners(case, Labels(case.dims)))

    def meet(self, prediction: Any) -> tuple[Any, Labels, Labels]:
        """The prediction with plain coordinates, its labels, and those of a batch of validation cases."""
        import pandas as pd

        if absent := [dim for dim in self.dims if dim not in prediction.dims]:
            raise InputError(
                f"The validation cases had the dimension {absent[0]!r}, and this prediction lacks it."
            )
        prediction = self.comparable(prediction)
        own = labels_of(prediction)
        assert own is not None
        indexes = {**own.indexes, **{dim: pd.Index(values, name=dim) for dim, values in self.indexes.items()}}
        fitted = Labels((*(dim for dim in own.dims if dim not in self.dims), *self.dims), indexes)
        for name, ends in _corners(prediction, fitted.along(self.dims)).items():
            if not np.allclose(ends, self.corners.get(name, ends), rtol=1e-5, equal_nan=True):
                raise InputError(
                    f"`{name}` differs from that of the validation cases. Use their grid, in its order."
                )
        return prediction, own, fitted

    def comparable(self, array: Array) -> Array:
        """An array whose dates and other objects along the field's dimensions are text, as they are here."""
        if labels_of(array) is None:
            return array
        odd = [
            dim
            for dim in self.indexes
            if dim in array.indexes and array.indexes[dim].dtype.kind not in "biuf"
        ]
        return array.assign_coords({dim: _plain(array.indexes[dim]) for dim in odd})


@dataclass(frozen=True, eq=False)
class Band(bands.Band):
    __doc__ = f"""{(bands.Band.__doc__ or "").rstrip()}
        labels: Those of the validation cases, if they were DataArrays.
    """

    labels: FieldLabels | None = None

    @classmethod
    @_documented_as(bands.Band.fit)
    def fit(cls, predictions: Any, truths: Any, *, dim: Hashable | None = None, **options: Any) -> Self:
        if labels_of(predictions) is None:
            return super().fit(predictions, truths, **options)
        cases, labels = _cases(predictions, dim)
        for name in options.keys() & {"std", "groups", "lower", "upper"}:
            like = cases[0] if name in ("lower", "upper") else predictions
            options[name] = _to(labels.along(labels.dims[-like.ndim :]), options[name], like, name)
        band = super().fit(
            as_real(cases, "predictions"), _to(labels, truths, predictions, "truths"), **options
        )
        return replace(band, labels=FieldLabels.of(cases[0]))

    def __call__(self, prediction: Any, std: Any = None, groups: Any = None) -> tuple[Any, Any]:
        if labels_of(prediction) is None:
            return super().__call__(prediction, std, groups)
        known = self.labels or FieldLabels([], {}, {})
        plain, own, fitted = known.meet(prediction)
        given = {"prediction": plain, "std": std, "groups": groups}
        edges = super().__call__(
            *(_to(fitted, known.comparable(x), plain, name) for name, x in given.items())
        )
        lower, upper = (as_field(_back(edge, fitted, own), own.dims, prediction) for edge in edges)
        return lower, upper


class ErrorModel(error_model.ErrorModel):
    __doc__ = f"""{(error_model.ErrorModel.__doc__ or "").rstrip()}
    Among those tensors are the `labels` of the cases, if they were DataArrays.
    """

    labels: Tensor | None  # as the bytes of JSON, so that they are stored with the other tensors

    def __init__(self, *, labels: Tensor | None = None, **parts: Tensor) -> None:
        super().__init__(**parts)
        self.register_buffer("labels", labels)

    @classmethod
    @_documented_as(error_model.ErrorModel.fit)
    def fit(cls, predictions: Array, truths: Array, *, dim: Hashable | None = None, **options: Any) -> Self:
        if labels_of(predictions) is None:
            return super().fit(predictions, truths, **options)
        cases, labels = _cases(predictions, dim)
        model = super().fit(
            as_real(cases, "predictions"), _to(labels, truths, predictions, "truths"), **options
        )
        model.labels = torch.tensor([*json.dumps(vars(FieldLabels.of(cases[0]))).encode()], dtype=torch.uint8)
        return model

    def forward(self, prediction: Array) -> Any:
        """The prior for a prediction of shape (*batch, *field), or for a DataArray, to pass to `conserve`."""
        if labels_of(prediction) is None:
            return super().forward(prediction)
        stored = (
            {"dims": [], "indexes": {}, "corners": {}}
            if self.labels is None
            else json.loads(bytes(self.labels.tolist()))
        )
        plain, own, fitted = FieldLabels(**stored).meet(prediction)
        u = arranged(plain, fitted, "prediction")
        mean, variance, factor = self.moments(u)
        with_rank = [labels.along((*labels.dims, "_rank")) for labels in (fitted, own)]
        return Gaussian(
            as_field(_back(mean.to(u.dtype), fitted, own), own.dims, prediction),
            relabelled(_back(variance, fitted, own), own.dims, prediction),
            factor=relabelled(_back(factor, *with_rank), with_rank[1].dims, prediction)
            if self.rank
            else None,
        )


def _cases(predictions: Any, dim: Hashable | None) -> tuple[Any, Labels]:
    """The predictions with their cases first, and their labels."""
    if dim is not None and dim not in predictions.dims:
        raise InputError(f"The predictions have no dimension {dim!r}. They have {list(predictions.dims)}.")
    cases = predictions if dim is None else predictions.transpose(dim, ...)
    labels = labels_of(cases)
    assert labels is not None
    return cases, labels


def _to(target: Labels, array: Array, like: Any, name: str) -> Any:
    """A DataArray along `target`. A plain array goes by position, as if it had the labels of `like`."""
    if array is None or labels_of(array) is not None:
        return arranged(array, target, name)
    own = labels_of(like)
    assert own is not None
    tensor = as_real(array, name)
    return place(tensor, own.along(own.dims[max(len(own.dims) - tensor.ndim, 0) :]), target, name)


def _back(tensor: Tensor, fitted: Labels, own: Labels) -> np.ndarray:
    return place(tensor, fitted, own, "the validation set").numpy(force=True)


def _plain(index: Any) -> np.ndarray:
    return index.to_numpy() if index.dtype.kind in "biuf" else np.array([str(item) for item in index])


def _corners(array: Any, labels: Labels) -> dict[Any, list[float]]:
    found = {}
    for name, coord in array.coords.items():
        if (
            name not in array.dims
            and coord.dtype.kind == "f"
            and coord.dims
            and set(coord.dims) <= set(labels.dims)
        ):
            found[name] = arranged(coord, labels, str(name)).flatten()[[0, -1]].tolist()
    return found
