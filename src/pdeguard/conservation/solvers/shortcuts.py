"""The commonest updates, with no float64 copy of the field: one total, and a periodic divergence.

The first is u = clip(μ - λ v w), and the second û - v s̄ (s · û) / (v · |s|²) for each wave of the FFT.
On an even periodic grid a divergence does not see the mean of a component, so a total with equal weights can
be met after it. Whatever a shortcut declines, the general path handles or explains.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C import _has_storage

from ..arrays import is_differentiated, loopable, needs_gradient, surely_finite, transformed
from ..laws import Bounds, DivergenceFree, Integral, Law
from ..layout import align
from ..priors.gaussian import diagonal_plus_low_rank
from .problem import Problem
from .single_total import Inputs, Run
from .spectral import helmholtz

_ONE = torch.ones((), dtype=torch.float64, device="cpu")


def shortcut_mean(
    field: Tensor, variance: Tensor | None, laws: Sequence[Law], ndim: int = 1
) -> Tensor | None:
    """The corrected field, or None. With no `variance`, the prior is that of a plain array."""
    totals, bounds, flows = [], [], []
    for law in laws:
        if isinstance(law, Integral):
            totals.append(law)
        elif isinstance(law, Bounds):
            bounds.append(law)
        elif isinstance(law, DivergenceFree):
            flows.append(law)
        else:
            return None
    if len(totals) > 1 or len(bounds) + len(flows) > 1 or not field.numel():
        return None
    if flows:
        return _periodic(field, variance, flows[0], totals, ndim)
    return _one_total(field, variance, totals[0], bounds[0] if bounds else None, ndim) if totals else None


def _periodic(
    field: Tensor, variance: Tensor | None, law: DivergenceFree, totals: list[Integral], ndim: int
) -> Tensor | None:
    span, grid = law.span(field), law.grid
    if not (grid.even and all(grid.periodic)) or law.obstacles is not None or law.density is not None:
        return None
    if law.total.ndim or law.total.item() or law.total.requires_grad or ndim > field.ndim or transformed():
        return None
    own = _ONE
    if variance is not None:
        each = _by_component(variance, field, law)
        own = each[:, 0]
        if is_differentiated(variance) or not ((each == own[:, None]) & each.isfinite() & (each > 0)).all():
            return None
    for total in totals:
        weights = align(total.weights, field.shape, "weights").expand(field.shape)
        even = total.weights.numel() == 1 or _constant_on_grid(weights, span - 1)
        if total.span(field) != span - 1 or needs_gradient(weights) or not even or total.noise_std.any():
            return None
    if not surely_finite(found := helmholtz(field, law, own)):
        return None
    for total in totals:
        weights = align(total.weights.to(field.device, torch.float64), field.shape, "weights")
        dims = tuple(range(1 - span, 0))
        weight = weights.flatten(1 - span)[..., 0]
        aim = align(total.total.to(weight), field.shape[: 1 - span], "total", "the shape of the other axes,")
        shift = (aim / weight - found.sum(dims, dtype=torch.float64)) / math.prod(grid.shape)
        if not surely_finite(shift := shift.to(found.dtype)):
            return None
        found = found + shift[(..., *[None] * len(dims))]
    return found


def _by_component(variance: Tensor, field: Tensor, law: DivergenceFree) -> Tensor:
    """A row for each component, or one for them all."""
    return _compact(align(variance, field.shape, "variance")).movedim(-law.span(field), 0).flatten(1).double()


def _constant_on_grid(weights: Tensor, axes: int) -> bool:
    """To the rounding of coordinates in float64."""
    least, most = _compact(weights).flatten(-axes).aminmax(dim=-1)
    return bool((most - least <= 1e-12 * most.abs()).all())


def _compact(tensor: Tensor) -> Tensor:
    """`tensor` without the repeats that `expand` has given it."""
    return tensor[tuple(slice(None) if step else slice(1) for step in tensor.stride())]


def _one_total(
    field: Tensor, variance: Tensor | None, law: Integral, bounds: Bounds | None, ndim: int
) -> Tensor | None:
    inputs = Inputs(field, field if variance is None else variance, law.weights, law.total, law.noise_std)
    sides = () if bounds is None else (bounds.lower, bounds.upper)
    if (
        not ndim <= (span := law.span(field)) <= field.ndim
        or not loopable(*inputs, *sides)
        or needs_gradient(*sides)
    ):
        return None
    if variance is None and sides and sides[0].ndim and not sides[0].isfinite().all():
        return None  # the kernel knows the default prior where every cell has a lower bound, or none has
    tracked = needs_gradient(*inputs)
    if tracked and any(side.ndim for side in sides):
        bounds = Bounds(*(side.clone() for side in sides))  # which the caller may refill
    if (run := Run.solved(inputs, bounds, span, plain=variance is None)) is None:
        return None
    return _WithGradient.apply(run, *inputs) if tracked else run.hand_over()


def shortcut_variance(field: Tensor, variance: Tensor, laws: Sequence[Law]) -> Tensor:
    """The posterior variance of a `field` that `shortcut_mean` gave for these arguments."""
    totals = [law for law in laws if isinstance(law, Integral)]
    flow = next((law for law in laws if isinstance(law, DivergenceFree)), None)
    if flow is None:
        return _variance_given_total(field, variance, totals[0])
    # Every cell is like every other, so the response to one impulse in each component says all.
    count, cells = len(flow.shape), math.prod(flow.shape)
    own = _by_component(variance, field, flow)[:, 0]
    impulses = torch.eye(count, dtype=torch.float64, device=field.device)[..., None]
    impulses = torch.nn.functional.pad(impulses, (0, cells - 1)).unflatten(-1, flow.shape)
    kept = helmholtz(impulses, flow, own).flatten(2)[..., 0].diagonal() - len(totals) / cells
    return (own.to(field.device) * kept.clamp(min=0)).reshape(-1, *[1] * count).expand(field.shape)


def _variance_given_total(field: Tensor, variance: Tensor, law: Integral) -> Tensor:
    """v - (v w)² / (Σ v w² + σ_G²), for a `field` that one integral has corrected."""
    span, missing = law.span(field), field.isnan()
    v, weights = variance.double().masked_fill(missing, 0.0), law.weights.double()
    gain = v * weights
    spread = (gain * weights).flatten(-span).sum(-1) + law.noise_std.double() ** 2
    spread = torch.where(spread > 0, spread, 1.0)[(..., *[None] * span)]
    return (v - gain / spread * gain).clamp(min=0).masked_fill(missing, math.nan).reshape(field.shape)


class _WithGradient(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, run: Run, *inputs: Tensor) -> Tensor:
        context.run = run
        context.save_for_backward(*inputs)
        return run.hand_over()

    @staticmethod
    def backward(context: Any, upstream: Tensor) -> tuple:
        run, inputs, wanted = context.run, context.saved_tensors, context.needs_input_grad[1:]
        if torch.is_grad_enabled() or not _has_storage(upstream):  # as in a vectorised Jacobian
            return None, *_general_gradients(run, upstream, inputs, wanted)
        return None, *run.gradients(upstream, inputs, wanted)


def _general_gradients(run: Run, upstream: Tensor, inputs: Sequence[Tensor], wanted: Sequence[bool]) -> list:
    """The gradients through the general path, which can be differentiated again."""
    again = torch.is_grad_enabled()
    with torch.enable_grad():
        given = Inputs(*(x.view_as(x) for x in inputs))  # one may be computed from another
        law = Integral(
            weights=given.weights, total=given.total, noise_std=given.noise_std, ndim=len(run.event)
        )
        problem = Problem(given.mean, [law] if run.bounds is None else [law, run.bounds], given.mean.dtype)
        prior = (
            None if run.plain else diagonal_plus_low_rank(given.variance, None, problem.layout, problem.idle)
        )
        u = problem.restore(problem.solve(problem.mean, problem.metric(prior)).field)
    chosen = [x for x, needed in zip(given, wanted, strict=True) if needed]
    found = iter(torch.autograd.grad(u, chosen, upstream, create_graph=again, allow_unused=True))
    return [next(found) if needed else None for needed in wanted]
