"""Limited-memory BFGS for a batch of independent problems. No case's steps depend on another's."""

from collections.abc import Callable

import torch
from torch import Tensor

MEMORY = 20


def value_and_gradient(cost: Callable[[Tensor], Tensor], x: Tensor) -> tuple[Tensor, Tensor]:
    """Each case's cost and gradient. A cost that is not a number is infinite, with no gradient."""
    with torch.enable_grad():
        x = x.detach().requires_grad_()
        value = cost(x)
        (gradient,) = torch.autograd.grad(value.sum(), x)
    return value.detach().nan_to_num(torch.inf, torch.inf, torch.inf), gradient.nan_to_num(0.0, 0.0, 0.0)


def minimise(cost: Callable[[Tensor], Tensor], x: Tensor, iterations: int, longest: float) -> Tensor:
    """Lower `cost`, from (cases, n) to (cases,), in steps of at most length `longest`.

    Each iteration costs one gradient. A step that does not help is not taken, but still teaches curvature.
    """
    value, gradient = value_and_gradient(cost, x)
    moves = changes = x.new_zeros(len(x), 0, x.shape[1])
    scale = 0.1 * longest / gradient.norm(dim=1, keepdim=True).clamp_min(1e-12)
    stride = torch.ones_like(scale)
    for _ in range(iterations):
        move = -_newton_step(gradient, moves, changes, scale)
        move = move * (stride * (longest / move.norm(dim=1, keepdim=True)).clamp_max(1))
        new_value, new_gradient = value_and_gradient(cost, x + move)
        change = new_gradient - gradient
        curvature, size = (move * change).sum(1, keepdim=True), change.square().sum(1, keepdim=True)
        convex = curvature > 1e-4 * move.norm(dim=1, keepdim=True) * size.sqrt() + 1e-20
        moves = torch.cat([moves[:, 1 - MEMORY :], move.where(convex, 0)[:, None]], 1)
        changes = torch.cat([changes[:, 1 - MEMORY :], change.where(convex, 0)[:, None]], 1)
        better = (new_value < value)[:, None]
        scale = (curvature / size).where(convex, scale * (0.5 + 1.5 * better))
        stride = (2 * stride).clamp_max(1).where(better, (0.4 * stride).clamp_min(1e-3))
        x, gradient = (x + move).where(better, x), new_gradient.where(better, gradient)
        value = torch.minimum(value, new_value)
    return x


def _newton_step(gradient: Tensor, moves: Tensor, changes: Tensor, scale: Tensor) -> Tensor:
    """H g, with the two-loop recursion written as two triangular solves. Rows of zeros are skipped."""
    products = moves @ changes.mT
    diagonal = products.diagonal(dim1=1, dim2=2)
    diagonal.masked_fill_(diagonal == 0, 1)
    a = torch.linalg.solve_triangular(products, moves @ gradient[..., None], upper=True)
    q = scale[..., None] * (gradient[..., None] - changes.mT @ a)
    b = torch.linalg.solve_triangular(products.mT, diagonal[..., None] * a - changes @ q, upper=False)
    return (q + moves.mT @ b)[..., 0].nan_to_num(0.0, 0.0, 0.0)
