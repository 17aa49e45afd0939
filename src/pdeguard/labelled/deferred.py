"""Laws and priors whose arrays are backed by Dask, and are computed only where they are needed whole."""

from collections.abc import Mapping
from typing import Any

from pdeguard.conservation.arrays import Array, as_real


def is_lazy(array: Array) -> bool:
    """Whether this is a Dask array, or a DataArray that holds one."""
    return hasattr(array, "__dask_graph__") and array.__dask_graph__() is not None


def is_deferred(array: Array) -> bool:
    """Whether this is a DataArray that holds a Dask array."""
    return hasattr(array, "coords") and is_lazy(array)


class Deferring:
    """An attribute that was deferred becomes a tensor when it is first read. `held` does not read it."""

    deferred: Mapping[str, Any] = {}

    def defer(self, name: str, array: Any) -> None:
        """Keep a Dask array in place of the attribute `name`."""
        vars(self).pop(name, None)
        self.deferred = {**self.deferred, name: array}

    def __getattr__(self, name: str) -> Any:
        if name not in self.deferred:
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        setattr(self, name, tensor := as_real(self.deferred[name].compute(), name))
        return tensor


def held(owner: Any, name: str) -> Any:
    """An attribute as it stands: a tensor, or a Dask array."""
    return vars(owner)[name] if name in vars(owner) else owner.deferred[name]
