"""Laws and priors whose arguments have no values yet, because JAX is tracing them.

Such a call is recorded in place of being made. `conserve` makes it later, on tensors, once the values exist.
JAX is never imported here: a tracer can only come from a program that has imported it.
"""

import sys
from collections.abc import Callable, Iterable
from functools import wraps
from typing import Any, TypeVar, cast

import torch

Function = TypeVar("Function", bound=Callable)


class Postponed:
    """The call `function(*args, **kwargs)`, which makes a law or a prior."""

    def __init__(self, function: Callable, args: tuple, kwargs: dict[str, Any]) -> None:
        self.function, self.args, self.kwargs = function, args, kwargs

    @property
    def total(self) -> "Postponed":
        return Postponed(lambda law: law.total, (self,), {})

    def with_total(self, total: Any) -> "Postponed":
        return Postponed(lambda law, total: law.with_total(total), (self, total), {})


class Postponable:
    """A class whose constructor gives a `Postponed` when an argument is traced."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        return Postponed(cls, args, kwargs) if has_tracer(args, kwargs.values()) else super().__new__(cls)


def postponable(function: Function) -> Function:
    """The same for a function or a method that makes a law or a prior."""

    @wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        return (
            Postponed(call, args, kwargs) if has_tracer(args, kwargs.values()) else function(*args, **kwargs)
        )

    return cast(Function, call)


def has_tracer(*groups: Iterable) -> bool:
    """Whether any of these arguments is a JAX tracer or a postponed call, or a list that holds one."""
    if (jax := _jax()) is None:
        return False
    return any(
        has_tracer(value)
        if isinstance(value, list | tuple)
        else isinstance(value, (Postponed, jax.core.Tracer))
        for group in groups
        for value in group
    )


def involves_jax(prediction: Any, *others: Any) -> bool:
    """Whether the prediction is a JAX array, or anything is traced."""
    return is_jax(prediction) or has_tracer([prediction], others)


def is_jax(array: Any) -> bool:
    return (jax := _jax()) is not None and isinstance(array, jax.Array)


def as_jax(values: Any) -> Any:
    """A NumPy array as a JAX array, for a program that has given one."""
    return _jax().numpy.asarray(values)


def _jax() -> Any:
    return None if torch.compiler.is_compiling() else sys.modules.get("jax")
