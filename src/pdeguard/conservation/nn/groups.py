"""Channels that laws tie together, and the one update that meets all the terms on them.

The model writes z, where u = mean + std · z. So Σ wᵢuᵢ = b is the law Σ (wᵢ stdᵢ) zᵢ = b − Σ wᵢ meanᵢ on z.
Sums and bounds are met on z, in float64. Other laws cannot be restated, so a group with one is met on u.
"""

import math
from collections.abc import Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pdeguard.conservation import Bounds, Fixed, Integral, Law, conserve, project
from pdeguard.conservation.arrays import settled
from pdeguard.conservation.laws.bounds import representable
from pdeguard.conservation.laws.integral import integral
from pdeguard.errors import InputError

from .failures import Check, per_sample
from .rounding import inside, rounded
from .state import Fields, Key, State, is_single, physical, standardised
from .terms import Box, Other, Pin, Sum, Term


class Prior(NamedTuple):
    """A Gaussian over z, laid out like it. With no variance, the correction is that of a plain array."""

    mean: Fields
    variance: Fields = None
    factor: Tensor | None = None


def group_channels(terms: Sequence[Term]) -> list[list[Key]]:
    """The channels that terms tie together, and the others by which terms they have, in the terms' order."""
    tied: list[list[Key]] = []
    for term in terms:
        if term.ties_channels:
            joined = [key for keys in tied if _share(keys, term.keys) for key in keys]
            tied = [keys for keys in tied if not _share(keys, term.keys)]
            tied.append(term.keys + [key for key in joined if key not in term.keys])
    ties = {key: number for number, keys in enumerate(tied) for key in keys}
    groups: dict[Any, list[Key]] = {}
    for key in dict.fromkeys([key for term in terms for key in term.keys]):
        label = ties[key] if key in ties else tuple(key in term.keys for term in terms)
        groups[label] = [*groups.get(label, []), key]
    return [_ordered(keys, terms) for keys in groups.values()]


def meet(keys: list[Key], terms: Sequence[Term], state: State, prior: Prior) -> tuple[Tensor, list[Check]]:
    """z of these channels, nearest to the prior, and which samples meet the terms unless all are known to."""
    terms = [term.on(keys) for term in terms if _share(keys, term.keys)]
    sums, boxes = [t for t in terms if isinstance(t, Sum)], [t for t in terms if isinstance(t, Box)]
    z, variance, factor, mean, std = (state.take(keys, x) for x in (*prior, state.mean, state.std))
    bounds = _bounds(boxes, mean, std, state.dtype)
    ndim = max([s.summed for s in sums], default=1 if factor is None else max(z.ndim - 2, 1))
    if len(sums) + len(boxes) < len(terms):
        return _meet_on_u(terms, bounds, Prior(z, variance, factor), mean, std, ndim, state.dtype)
    if bounds is not None and not sums and factor is None:  # each cell is on its own
        lower, upper = (side.to(state.dtype) for side in bounds)
        room = lower <= upper
        if settled(room):
            return z.to(state.dtype).clamp(lower, upper), []

    offsets: list[Any] = [0.0 if mean is None else integral(s.weights, s.summed, mean) for s in sums]
    integrals = [
        Integral(weights=s.weights if std is None else s.weights * std, total=s.total - offset, ndim=s.summed)
        for s, offset in zip(sums, offsets, strict=True)
    ]
    laws: list[Law] = [*integrals] if bounds is None else [*integrals, Bounds(*bounds)]
    field, met = project(z.double(), *laws, variance=variance, factor=factor, ndim=ndim)
    result = (
        rounded(field, integrals[0].weights, sums[0].summed, state.dtype) if sums else field.to(state.dtype)
    )
    if settled(met):
        return result, []
    if bounds is not None and sums:  # a total that lies at a bound is only known to the input's rounding
        near = (bounds[0] <= bounds[1]).expand(z.shape).reshape(*met.shape, -1).all(-1)
        for law, s, offset in zip(integrals, sums, offsets, strict=True):
            left = (law.integrate(field) - law.total).abs() + 0 * law.integrate(z)  # NaN, if z was
            slack = 4 * torch.finfo(state.dtype).eps * (s.total.abs() + abs(offset))
            near = near & (left <= slack).reshape(*met.shape, -1).all(-1)
        met = met | near
    return result, [Check(per_sample(met).all(1), partial(_why_not_sums, keys, sums, z, field, mean, std))]


def _meet_on_u(
    terms: Sequence[Term],
    bounds: tuple[Tensor, Tensor] | None,
    prior: Prior,
    mean: Tensor | None,
    std: Tensor | None,
    ndim: int,
    dtype: torch.dtype,
) -> tuple[Tensor, list[Check]]:
    others = [term for term in terms if isinstance(term, Other)]
    single = bool(others) and is_single(others[0].channels)

    def seen(x: Any) -> Any:
        """A law that is given one channel sees no channel axis."""
        return x[:, 0] if single and x is not None and x.ndim else x

    u, variance, factor = seen(physical(prior.mean, mean, std)), prior.variance, prior.factor
    if std is not None:
        variance = None if variance is None else variance * std**2
        factor = None if factor is None else factor * std[..., None]
    laws = [other.law for other in others]
    sides = [physical(side, mean, std) for side in bounds or ()]
    for term in terms:
        if isinstance(term, Sum):
            total = term.total if term.ties_channels else seen(term.total)
            laws.append(Integral(weights=seen(term.weights), total=total, ndim=min(term.summed, u.ndim - 1)))
        elif isinstance(term, Pin):
            laws.append(Fixed(seen(_kept_within(term.values, terms, sides)), seen(term.mask)))
    if sides:
        laws.append(Bounds(*[seen(side) for side in sides]))
    ndim = max(min(ndim, u.ndim - 1), 1)
    field, met = project(u, *laws, variance=seen(variance), factor=seen(factor), ndim=ndim, precision=dtype)
    result = standardised(field[:, None] if single else field, mean, std).to(dtype)
    if settled(met):
        return result, []
    met = per_sample(met).all(1) if met.ndim else met.expand(u.shape[0])
    return result, [Check(met, partial(_why_not, terms[0].keys, u, laws))]


def _kept_within(values: Tensor, terms: Sequence[Term], sides: list[Tensor]) -> Tensor:
    """Fixed values that lie on a bound move inwards with it, to the `sides` that allow for rounding."""
    within = [(t.lower <= values) & (values <= t.upper) for t in terms if isinstance(t, Box)]
    return torch.where(reduce(torch.logical_and, within), values.clamp(*sides), values) if within else values


def _bounds(
    boxes: list[Box], mean: Tensor | None, std: Tensor | None, dtype: torch.dtype
) -> tuple[Tensor, Tensor] | None:
    """The bounds on z of all the boxes, which rounding to `dtype` cannot cross."""
    if not boxes:
        return None
    lower = reduce(torch.maximum, [box.lower for box in boxes])
    upper = reduce(torch.minimum, [box.upper for box in boxes])
    low, high = inside(lower, 1, mean, std, dtype), inside(upper, -1, mean, std, dtype)
    if mean is not None or std is not None:
        crossed = low > high  # bounds that touch, as those of a dry cell's snow do, leave no margin
        low = torch.where(crossed, standardised(lower, mean, std), low)
        high = torch.where(crossed, standardised(upper, mean, std), high)
    low, high = (side.reshape(()) if side.numel() == 1 else side for side in (low, high))
    return representable(low, high, dtype)


def _share(some: list[Key], others: list[Key]) -> bool:
    return any(key in others for key in some)


def _ordered(keys: list[Key], terms: Sequence[Term]) -> list[Key]:
    """A group's channels in the order in which its general laws, which cannot be widened, read them."""
    others = [term for term in terms if isinstance(term, Other) and _share(keys, term.keys)]
    for other in others:
        alike = other.keys == others[0].keys and is_single(other.channels) == is_single(others[0].channels)
        if not alike or len(other.keys) < len(keys):
            raise InputError(
                f"The {type(other.law).__name__} on channels {other.channels!r} shares some with another "
                f"law, and together they tie {keys}. State both on the same list of channels."
            )
    return others[0].keys if others else keys


@torch.no_grad()
def _why_not_sums(
    keys: list[Key],
    sums: list[Sum],
    z: Tensor,
    field: Tensor,
    mean: Tensor | None,
    std: Tensor | None,
    i: int,
) -> str:
    """The numbers of the total that sample `i` misses by most."""
    rows = []
    for s in sums:
        given, best = (integral(s.weights, s.summed, physical(x, mean, std)) for x in (z, field))
        rows += torch.stack([s.total.expand(given.shape), given, best], -1)[i].reshape(-1, 3).tolist()
    for wanted, predicted, _ in rows:
        if not math.isfinite(wanted + predicted):
            return (
                f"Sample {i} needs {wanted:.9g} on channels {keys}, and the model gave {predicted:.9g}. "
                "A cell that counts is NaN or infinite. If it is land, give it zero weight."
            )
    if not rows:
        return f"The bounds of sample {i} on channels {keys} are NaN, or leave no room."
    wanted, predicted, nearest = max(rows, key=lambda row: abs(row[0] - row[2]) / (abs(row[0]) + 1e-300))
    return (
        f"Sample {i} needs {wanted:.9g} on channels {keys}, and the model gave {predicted:.9g}. The nearest "
        f"within the other laws and the bounds is {nearest:.9g}. Check them and their units."
    )


@torch.no_grad()
def _why_not(keys: list[Key], u: Tensor, laws: list[Law], i: int) -> str:
    try:
        conserve(u, *laws)
    except InputError as error:
        return f"The first is sample {i}, on channels {keys}. {error}"
    return f"The first is sample {i}, on channels {keys}. Check its variance for NaN and negative values."
