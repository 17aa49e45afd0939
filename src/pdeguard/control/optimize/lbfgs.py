"""Limited-memory BFGS for a batch of independent problems. No case's steps depend on another's.

A step is −H ∇f, where H estimates the inverse Hessian from the last moves s and changes y of the gradient:

    H ← (I − s yᵀ / sᵀy) H (I − y sᵀ / sᵀy) + s sᵀ / sᵀy,   starting from (sᵀy / yᵀy) I.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from pdeguard.control.data.runs import Batch

MEMORY = 50  # steps whose curvature is kept; more cost time and memory, and gain little


def value_and_gradient(cost: Callable[[Tensor], Tensor], x: Tensor) -> tuple[Tensor, Tensor]:
    """Each case's cost and gradient. A cost that is not a number is infinite, with no gradient."""
    with torch.enable_grad():
        x = x.detach().requires_grad_()
        value = cost(x)
        (gradient,) = torch.autograd.grad(value.sum(), x)
    return value.detach().nan_to_num(torch.inf, torch.inf, torch.inf), gradient.nan_to_num(0.0, 0.0, 0.0)


@dataclass(frozen=True)
class Point(Batch):
    """Where each case stands, with its cost and gradient there."""

    x: Tensor  # (cases, n)
    value: Tensor
    gradient: Tensor

    @classmethod
    def at(cls, cost: Callable[[Tensor], Tensor], x: Tensor) -> "Point":
        return cls(x, *value_and_gradient(cost, x))


def minimise(
    cost: Callable[[Tensor], Tensor],
    x: Tensor,
    iterations: int,
    longest: float,
    proceed: Callable[[], bool] = lambda: True,
) -> Tensor:
    """Lower `cost`, from (cases, n) to (cases,), in steps of at most length `longest`.

    Each iteration costs one gradient. A step that does not help is not taken, but still teaches curvature.
    It stops early unless `proceed` allows the next iteration.
    """
    return Search(Point.at(cost, x), iterations, longest).lowered(cost, iterations, proceed).x


class Search:
    """From a known point, for at most so many `iterations`.

    With `rows` R (cases, k, n), H starts from (2 Rᵀ R + I / s)⁻¹. That is Levenberg and Marquardt's step,
    damped so that s ∇f is as long as a step may be.
    """

    def __init__(self, start: Point, iterations: int, longest: float, rows: Tensor | None = None) -> None:
        self.point, self.longest, self.memory = start, longest, _Memory(start.x, iterations)
        # With no curvature known, the first step is a short probe.
        length = (0.1 if rows is None else 1.0) * longest
        self.scale = length / start.gradient.norm(dim=1, keepdim=True).clamp_min(1e-12)
        self.stride = torch.ones_like(self.scale)
        self.known = None if rows is None else _curved(rows, self.scale)

    def keep(self, cases: Tensor) -> None:
        """Go on with only these."""
        self.point, self.scale, self.stride = self.point[cases], self.scale[cases], self.stride[cases]
        self.known = None if self.known is None else self.known[cases]
        self.memory.keep(cases)

    def lowered(
        self, cost: Callable[[Tensor], Tensor], iterations: int, proceed: Callable[[], bool] = lambda: True
    ) -> Point:
        """Where it stands after so many more iterations."""
        for _ in range(iterations):
            if not proceed():
                break
            self._step(cost)
        return self.point

    def _step(self, cost: Callable[[Tensor], Tensor]) -> None:
        old, stride = self.point, self.stride
        move = -self.memory.newton_step(old.gradient, self.scale, self.known)
        move = move * (stride * (self.longest / move.norm(dim=1, keepdim=True)).clamp_max(1))
        new = Point.at(cost, old.x + move)
        change = new.gradient - old.gradient
        curvature, size = (move * change).sum(1, keepdim=True), change.square().sum(1, keepdim=True)
        # Only clearly positive curvature is kept, so that the update stays positive definite.
        convex = curvature > 1e-4 * move.norm(dim=1, keepdim=True) * size.sqrt() + 1e-20
        self.memory.add(move.where(convex, 0), change.where(convex, 0))
        better = (new.value < old.value)[:, None]
        if self.known is None:
            self.scale = (curvature / size).where(convex, self.scale * (0.5 + 1.5 * better))
        # Backtracking, spread over iterations: it shrinks faster than it grows, so that it cannot cycle.
        self.stride = (2 * stride).clamp_max(1).where(better, (0.4 * stride).clamp_min(1e-3))
        self.point = Point(
            new.x.where(better, old.x), old.value.minimum(new.value), new.gradient.where(better, old.gradient)
        )


def _curved(rows: Tensor, scale: Tensor) -> Tensor:
    """Q such that (2 Rᵀ R + I / s)⁻¹ = s (I − Qᵀ Q), by Woodbury's identity."""
    rows = rows.double()
    gram = rows @ rows.mT
    diagonal = gram.diagonal(dim1=1, dim2=2)
    diagonal += 0.5 / scale + 1e-12 * diagonal.amax(1, keepdim=True)
    return torch.linalg.solve_triangular(torch.linalg.cholesky_ex(gram).L, rows, upper=False)


class _Memory:
    """The latest moves S and changes of gradient Y, in a ring. A pair of zeros counts as no pair.

    These products round differently with the batch. In float64, that never reaches the float32 result.
    """

    def __init__(self, x: Tensor, iterations: int) -> None:
        size = min(iterations, MEMORY)
        self.moves, self.changes = x.new_zeros(2, len(x), size, x.shape[1], dtype=torch.float64)
        # The inverse of R, the upper triangle of S Yᵀ in time order.
        self.inverse = self.moves.new_zeros(len(x), size, size)
        self.diagonal, self.count = self.moves.new_zeros(len(x), 1, size), 0

    def keep(self, cases: Tensor) -> None:
        self.moves, self.changes = self.moves[cases], self.changes[cases]
        self.inverse, self.diagonal = self.inverse[cases], self.diagonal[cases]

    def add(self, move: Tensor, change: Tensor) -> None:
        slot, self.count = self.count % MEMORY, self.count + 1
        self.moves[:, slot], self.changes[:, slot] = move, change
        moves, _, inverse = self._filled()
        products = self.changes[:, slot, None] @ moves.mT
        self.diagonal[..., slot] = curvature = products[..., slot]
        pivot = (1 / curvature).where(curvature > 0, 0)
        inverse[:, slot] = inverse[..., slot] = 0  # the oldest pair goes, and a last column comes
        inverse[..., slot] = -pivot * (inverse * products).sum(-1)
        inverse[:, slot, slot] = pivot[:, 0]

    def newton_step(self, gradient: Tensor, scale: Tensor, known: Tensor | None) -> Tensor:
        """H g, by the two-loop recursion written with R⁻¹. Vectors are rows."""
        g, (moves, changes, inverse) = gradient[:, None].double(), self._filled()
        a = g @ moves.mT @ inverse.mT
        q = scale[..., None] * (g - a @ changes)
        if known is not None:
            q = q - q @ known.mT @ known
        b = (self.diagonal[..., : self.count] * a - q @ changes.mT) @ inverse
        return (q + b @ moves)[:, 0].to(gradient.dtype).nan_to_num(0.0, 0.0, 0.0)

    def _filled(self) -> tuple[Tensor, Tensor, Tensor]:
        used = slice(self.count)
        return self.moves[:, used], self.changes[:, used], self.inverse[:, used, used]
