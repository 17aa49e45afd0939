"""`conserve` for JAX arrays: a callback into the torch implementation, with its vector-Jacobian product.

The arrays among the arguments, also those inside postponed laws and priors, are the callback's inputs.
"""

import copy
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch import Tensor

from pdeguard import conservation
from pdeguard.conservation.arrays import Kind
from pdeguard.conservation.postponed import Postponed, has_tracer
from pdeguard.errors import InputError

__all__ = ["conserve_jax"]


def conserve_jax(prior: Any, laws: Sequence[Any]) -> Any:
    """`conserve(prior, *laws)`, where the prediction is a JAX array or some argument is traced."""
    if not isinstance(prior, Postponed | conservation.Gaussian | conservation.Mixture):
        field = jnp.asarray(prior)
        like = jax.ShapeDtypeStruct(field.shape, jnp.result_type(field, float))
        return _call(Postponed(conservation.conserve, (field, *laws), {}), like)
    return JaxPosterior(prior, laws)


class JaxPosterior:
    """A posterior under a JAX transformation. Each attribute is that of `Posterior`, and is one callback."""

    def __init__(self, prior: Any, laws: Sequence[Any]) -> None:
        self._prior = Postponed(_on_tensors, (prior,), {})
        self._posterior = Postponed(conservation.conserve, (self._prior, *laws), {})

    @cached_property
    def mean(self) -> jax.Array:
        return self._read(lambda posterior: posterior.mean)

    @cached_property
    def variance(self) -> jax.Array:
        return self._read(lambda posterior: posterior.variance)

    @cached_property
    def std(self) -> jax.Array:
        return self._read(lambda posterior: posterior.std)

    def sample(self, count: int, *, seed: Any = None) -> jax.Array:
        """`count` draws along a new first axis. `seed` is a whole number, and may be traced."""
        if seed is None or jnp.ndim(seed) or not jnp.issubdtype(jnp.result_type(seed), jnp.integer):
            raise InputError(
                "Under a JAX transformation `sample` needs a `seed` that is one whole number, since it must "
                "be pure. From a key, give `jax.random.bits(key)`."
            )
        return self._read(lambda posterior, seed: posterior.sample(count, seed=int(seed)), seed, count=count)

    def log_density(self, value: Any) -> jax.Array:
        """The log-density of each cell of `value`, which has the field's shape."""
        return self._read(lambda posterior, value: posterior.log_density(value), value)

    @cached_property
    def _field(self) -> jax.ShapeDtypeStruct:
        """The shape and type of the mean, from the prior made on ones."""
        mean = _made(self._prior, (_tensor(np.ones(x.shape, x.dtype)) for x in _arrays(self._prior)))
        mean = getattr(mean, "components", [mean])[0].mean
        return jax.ShapeDtypeStruct(mean.shape, jax.dtypes.canonicalize_dtype(mean.numpy(force=True).dtype))

    def _read(self, attribute: Callable, *args: Any, count: int | None = None) -> jax.Array:
        shape = self._field.shape if count is None else (count, *self._field.shape)
        return _call(Postponed(attribute, (self._posterior, *args), {}), self._field.update(shape=shape))


def _on_tensors(prior: Any) -> Any:
    """`prior`, whose posterior gives tensors whatever it was made from."""
    prior = copy.copy(prior)
    if isinstance(prior, conservation.Mixture):
        prior.components = [_on_tensors(component) for component in prior.components]
    else:
        prior.kind = Kind(True)
    return prior


def _call(call: Postponed, like: jax.ShapeDtypeStruct) -> jax.Array:
    """The tensor that `call` gives, which has the shape and type of `like`."""

    def value(*arrays: Any) -> np.ndarray:
        with torch.no_grad():
            return _numpy(_made(call, map(_tensor, arrays)), like)

    def pullback(wanted: list[int], cotangent: Any, *arrays: Any) -> list[np.ndarray]:
        tensors = [_tensor(array).requires_grad_(i in wanted) for i, array in enumerate(arrays)]
        with torch.enable_grad():
            result = _made(call, iter(tensors))
        inputs = [tensors[i] for i in wanted]
        if result.requires_grad:
            found = torch.autograd.grad(result, inputs, _tensor(cotangent).conj(), materialize_grads=True)
        else:
            found = tuple(map(torch.zeros_like, inputs))
        return [_numpy(gradient.conj(), arrays[i]) for gradient, i in zip(found, wanted, strict=True)]

    def forward(*primals: Any) -> tuple[jax.Array, Any]:
        arrays = [jnp.asarray(primal.value) for primal in primals]  # which may be a Python number
        wanted = {i: None for i, primal in enumerate(primals) if primal.perturbed}  # keys stay static
        return _on_host(value, like, *arrays), (wanted, arrays)

    def backward(saved: Any, cotangent: jax.Array) -> tuple:
        wanted, arrays = list(saved[0]), saved[1]
        shapes = [jax.ShapeDtypeStruct(arrays[i].shape, arrays[i].dtype) for i in wanted]
        found = _on_host(partial(pullback, wanted), shapes, cotangent, *arrays)
        return tuple(map(dict(zip(wanted, found, strict=True)).get, range(len(arrays))))

    function = jax.custom_vjp(lambda *arrays: _on_host(value, like, *arrays))
    function.defvjp(forward, backward, symbolic_zeros=True)
    arrays = list(_arrays(call))
    return function(*arrays) if has_tracer(arrays) else _on_host(value, like, *arrays)


def _on_host(function: Callable, shapes: Any, *arrays: jax.Array) -> Any:
    """Values that exist need no callback, so that an `InputError` reaches the caller as it is."""
    if has_tracer(arrays):
        return jax.pure_callback(function, shapes, *arrays, vmap_method="sequential")
    return jax.tree.map(jnp.asarray, function(*arrays))


def _arrays(part: Any) -> Iterator[jax.Array]:
    """The JAX arrays in a postponed call, in the order in which `_made` replaces them."""
    if isinstance(part, Postponed):
        part = (*part.args, *part.kwargs.values())
    if isinstance(part, list | tuple):
        for item in part:
            yield from _arrays(item)
    elif isinstance(part, jax.Array):
        yield part


def _made(part: Any, tensors: Iterator[Tensor]) -> Any:
    """Makes the postponed calls in `part`, with `tensors` in place of its JAX arrays."""
    if isinstance(part, Postponed):
        args = _made(part.args, tensors)
        return part.function(*args, **{key: _made(item, tensors) for key, item in part.kwargs.items()})
    if isinstance(part, list | tuple):
        return [_made(item, tensors) for item in part]
    return next(tensors) if isinstance(part, jax.Array) else part


def _tensor(array: Any) -> Tensor:
    """A copy, since JAX may reuse the buffer. NumPy cannot hand bfloat16 to torch, so that is widened."""
    return torch.from_numpy(np.array(array, np.float32 if array.dtype == jnp.bfloat16 else None))


def _numpy(tensor: Tensor, like: Any) -> np.ndarray:
    return tensor.numpy(force=True).astype(like.dtype, copy=False)
