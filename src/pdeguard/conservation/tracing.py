"""The update as one operator of a graph, for `torch.compile`, `export`, `jit.trace` and `torch.func`.

The solvers branch on their data, so a trace of them would hold for the example alone. Instead the laws are
taken apart into tensors and a recipe, and the operator puts them together and runs the eager code on every
call. Its gradient is a second operator, which runs the update again.
"""

import copy
from ast import literal_eval
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache, partial
from operator import index
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._C import DispatchKey, _SetExcludeDispatchKeyGuard

from pdeguard.errors import InputError

from .arrays import traced, transformed
from .laws import (
    Bounds,
    DivergenceFree,
    Fixed,
    Fractions,
    Integral,
    Law,
    Linear,
    Monotone,
    Ordered,
    Quadratic,
)
from .laws.operators import Memo

Update = Callable[..., tuple[Tensor, Tensor]]  # (*laws, field=, **others) ↦ the result, and where it is met
Part = tuple[str, dict[str, int | None], dict[str, Any]]  # a name, its tensors' axes, and its constants

_UPDATES: dict[str, Update] = {}
_KINDS = {
    kind.__name__: kind
    for kind in (Bounds, DivergenceFree, Fixed, Fractions, Integral, Linear, Monotone, Ordered, Quadratic)
}


def recordable(update: Update) -> Update:
    """Lets a recipe name this function."""
    _UPDATES[update.__name__] = update
    return update


def must_record(laws: Sequence[Law], *tensors: Tensor | None) -> bool:
    """Whether the eager code could not run here, or would be frozen into a graph."""
    if torch.compiler.is_compiling() or not transformed():
        return traced()
    given = [*tensors, *(value for law in laws for value in vars(law).values())]
    return not all(law.in_torch for law in laws) or traced(*[x for x in given if isinstance(x, Tensor)])


def record(
    name: str, laws: Sequence[Law], tensors: dict[str, Any], /, **constants: Any
) -> tuple[Tensor, Tensor]:
    """The update of that name. `tensors` start with the field, each with the axes that it broadcasts to."""
    field = tensors["field"][0]
    assert field is not None
    given = {key: pair for key, pair in tensors.items() if pair[0] is not None}
    parts: list[Part] = [(name, {key: axes for key, (_, axes) in given.items()}, constants)]
    flat: list[Any] = [tensor for tensor, _ in given.values()]
    span = constants["ndim"]
    for law in laws:
        ranks, settings = law.state(field)  # type: ignore[misc]
        absent = {key: None for key in ranks if getattr(law, key) is None}
        ranks = {key: axes for key, axes in ranks.items() if key not in absent}
        parts.append(
            (
                next(name for name, kind in _KINDS.items() if isinstance(law, kind)),
                ranks,
                {**settings, **absent},
            )
        )
        flat += [getattr(law, key) for key in ranks]
        span = max(span, law.span(field))
    recipe = f"{_plain((span, parts))!r}"
    if not torch.compiler.is_compiling() and transformed():
        return _Transformed.apply(recipe, *flat)
    return _update(flat, recipe)


def _plain(value: Any) -> Any:
    """`value` with no symbolic whole numbers, as `torch.compile` makes of those that it has seen change."""
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return tuple(_plain(item) for item in value)
    return index(value) if isinstance(value, int) else value


def outside_graphs(what: str, function: Callable, *arguments: Any) -> Any:
    """Calls what has no operator. `torch.compile` breaks its graph for it, and the others refuse."""
    if torch.compiler.is_dynamo_compiling():
        return _eagerly(function, *arguments)
    if not traced() and not transformed():  # a result that has left its trace
        return function(*arguments)
    raise InputError(f"{what} cannot be traced, exported or mapped. Call it outside, on the whole batch.")


@torch._disable_dynamo
def _eagerly(function: Callable, *arguments: Any) -> Any:
    return function(*arguments)


class _Recipe(NamedTuple):
    span: int
    parts: Sequence[Part]
    laws: list[Law]  # with no tensors. They keep their factorisations from one call to the next

    @property
    def ranks(self) -> list[int | None]:
        return [axes for _, ranks, _ in self.parts for axes in ranks.values()]

    def run(self, tensors: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        given, laws = iter(tensors), [copy.copy(law) for law in self.laws]
        (name, ranks, constants), *others = self.parts
        own = {key: next(given) for key in ranks}
        for law, (_, keys, _) in zip(laws, others, strict=True):
            vars(law).update({key: next(given) for key in keys})
        return _UPDATES[name](*laws, **own, **constants)


@lru_cache(16)
def _read(recipe: str) -> _Recipe:
    span, parts = literal_eval(recipe)
    laws = [object.__new__(_KINDS[kind]) for kind, _, _ in parts[1:]]
    for law, (_, _, constants) in zip(laws, parts[1:], strict=True):
        vars(law).update(constants, memo=Memo())
    return _Recipe(span, parts, laws)


@torch.library.custom_op("pdeguard::update", mutates_args=())
def _update(tensors: list[Tensor], recipe: str) -> tuple[Tensor, Tensor]:
    with _with_autograd():  # with which an invariant finds its tangent
        field, met = _read(recipe).run([tensor.detach() for tensor in tensors])
    return _fresh(field), _fresh(met.expand(field.shape[: -_read(recipe).span]))


@torch.library.custom_op("pdeguard::update_backward", mutates_args=())
def _backward(tensors: list[Tensor], recipe: str, wanted: list[int]) -> list[Tensor]:
    """The last of `tensors` is the gradient of the result."""
    with _with_autograd(), torch.enable_grad():
        leaves = [
            tensor.detach().requires_grad_(place in wanted) for place, tensor in enumerate(tensors[:-1])
        ]
        field, chosen = _read(recipe).run(leaves)[0], [leaves[place] for place in wanted]
        if not field.requires_grad:
            return [_fresh(torch.zeros_like(leaf)) for leaf in chosen]
        return [_fresh(x) for x in torch.autograd.grad(field, chosen, tensors[-1], materialize_grads=True)]


@contextmanager
def _with_autograd() -> Iterator[None]:
    """Within an operator, torch has turned it off."""
    with (
        _SetExcludeDispatchKeyGuard(DispatchKey.AutogradFunctionality, False),
        _SetExcludeDispatchKeyGuard(DispatchKey.ADInplaceOrView, False),
    ):
        yield


def _fresh(tensor: Tensor) -> Tensor:
    """An operator's result may share no memory with its inputs."""
    return tensor.detach().clone(memory_format=torch.contiguous_format)


@_update.register_fake
def _(tensors: list[Tensor], recipe: str) -> tuple[Tensor, Tensor]:
    field, (span, parts, _) = tensors[0], _read(recipe)
    dtype = getattr(torch, parts[0][2]["dtype"]) if "dtype" in parts[0][2] else field.dtype
    return field.new_empty(field.shape, dtype=dtype), field.new_empty(field.shape[:-span], dtype=torch.bool)


@_backward.register_fake
def _(tensors: list[Tensor], recipe: str, wanted: list[int]) -> list[Tensor]:
    return [tensors[place].new_empty(tensors[place].shape) for place in wanted]


def _save(ctx: Any, inputs: tuple, output: Any) -> None:
    ctx.save_for_backward(*inputs[0])
    ctx.recipe, ctx.wanted = inputs[1], [place for place, x in enumerate(inputs[0]) if x.requires_grad]


def _gradients(ctx: Any, upstream: Tensor, _: Any) -> tuple:
    found = _backward([*ctx.saved_tensors, upstream], ctx.recipe, ctx.wanted)
    return _in_their_places(found, ctx.wanted, len(ctx.saved_tensors)), None


def _in_their_places(found: Sequence[Tensor], wanted: Sequence[int], count: int) -> list[Tensor | None]:
    return list(map(dict(zip(wanted, found, strict=True)).get, range(count)))


_update.register_autograd(_gradients, setup_context=_save)


class _Transformed(torch.autograd.Function):
    """The operator for `torch.func`, which cannot use the gradient that is registered above."""

    @staticmethod
    def forward(recipe: str, *tensors: Tensor) -> tuple[Tensor, Tensor]:
        return _update(list(tensors), recipe)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple, output: Any) -> None:
        _save(ctx, (inputs[1:], inputs[0]), output)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor, _: Any) -> tuple:
        wanted = [place for place, needed in enumerate(ctx.needs_input_grad[1:]) if needed]
        found = _TransformedBackward.apply(ctx.recipe, tuple(wanted), *ctx.saved_tensors, upstream)
        return None, *_in_their_places(found, wanted, len(ctx.saved_tensors))

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor) -> tuple:
        raise InputError("Under `torch.func` this update has reverse-mode derivatives only. Use `jacrev`.")

    @staticmethod
    def vmap(info: Any, dims: tuple, recipe: str, *tensors: Tensor) -> tuple:
        call = partial(_Transformed.apply, recipe)
        return _mapped(call, tensors, dims[1:], _read(recipe).ranks, info.batch_size), (0, 0)


class _TransformedBackward(torch.autograd.Function):
    @staticmethod
    def forward(recipe: str, wanted: tuple[int, ...], *tensors: Tensor) -> tuple[Tensor, ...]:
        return tuple(_backward(list(tensors), recipe, list(wanted)))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple, output: Any) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple:
        raise InputError("A mapped or traced update has first derivatives only.")

    @staticmethod
    def vmap(info: Any, dims: tuple, recipe: str, wanted: tuple[int, ...], *tensors: Tensor) -> tuple:
        ranks, size, dims = _read(recipe).ranks, info.batch_size, dims[2:]
        call, own = partial(_TransformedBackward.apply, recipe, wanted), [*wanted, len(ranks)]
        found = _mapped(call, tensors, dims, [*ranks, ranks[0]], size, own)
        shapes = [_in_front(tensors[place], dims[place], size).shape for place in wanted]
        return tuple(map(torch.reshape, found, shapes)), (0,) * len(wanted)


@_update.register_vmap
def _(info: Any, dims: tuple, tensors: list[Tensor], recipe: str) -> tuple:
    ranks = _read(recipe).ranks
    return _mapped(lambda *given: _update(list(given), recipe), tensors, dims[0], ranks, info.batch_size), (
        0,
        0,
    )


def _mapped(
    call: Callable, tensors: Sequence[Tensor], dims: Sequence, ranks: Sequence, size: int, own: Sequence = ()
) -> tuple:
    """`call` with the mapped axis in front of the batch. The field and the `own` tensors always get it."""
    mapped = {place for place, dim in enumerate(dims) if dim is not None} | {0, *own}
    given = [_in_front(x, dims[place], size) if place in mapped else x for place, x in enumerate(tensors)]
    if any(ranks[place] is None or given[place].ndim > ranks[place] + 1 for place in mapped):
        each = [call(*[x[i] if at in mapped else x for at, x in enumerate(given)]) for i in range(size)]
        return tuple(map(torch.stack, zip(*each, strict=True)))
    for place in mapped:
        given[place] = given[place][(slice(None), *[None] * (ranks[place] + 1 - given[place].ndim))]
    return call(*given)


def _in_front(tensor: Tensor, dim: int | None, size: int) -> Tensor:
    return tensor.expand(size, *tensor.shape) if dim is None else tensor.movedim(dim, 0)
