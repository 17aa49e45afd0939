"""S λ = r by preconditioned conjugate gradients, in O(n + m) memory and on the field's own device."""

from collections.abc import Callable

import torch
from torch import Tensor

from ..arrays import linear_map
from .dense import Solver

_PATIENCE = 500  # iterations that do not halve the residual, after which rounding or a contradiction has won
_WORTH_A_FACTOR = 150  # iterations, which take about as long as a sparse factorisation on a surface


class ConjugateGradients:
    """Each call shrinks the residual by `gain`. If that is slow, `otherwise` may give a direct solver."""

    def __init__(
        self,
        times: Callable[[Tensor], Tensor],
        precondition: Solver,
        gain: Tensor | float,
        otherwise: Callable[[], Solver | None] = lambda: None,
    ) -> None:
        self.times, self.precondition, self.gain, self.otherwise = times, precondition, gain, otherwise
        self.direct: Solver | None = None

    def __call__(self, r: Tensor) -> Tensor:
        return linear_map(self._iterate, self._iterate, r)

    @torch.no_grad()
    def _iterate(self, given: Tensor) -> Tensor:
        if self.direct is not None:
            return self.direct(given)
        r, direction = given, self.precondition(given)
        x = best = torch.zeros_like(direction)
        least = norm = _dot(r, direction)
        goal, mark, taken, improved = self.gain**2 * norm, norm, 0, 0
        while taken - improved < _PATIENCE and (working := (least > goal) & (norm < 1e8 * least)).any():
            if (taken := taken + 1) == _WORTH_A_FACTOR and (direct := self.otherwise()) is not None:
                self.direct = direct
                return direct(given)
            image = self.times(direction)
            curvature = _dot(direction, image)
            step = torch.where(working & (curvature > 0), norm / curvature, 0.0)
            x, r = x.addcmul(step, direction), r.addcmul(step, image, value=-1)
            smooth = self.precondition(r)
            norm, before = _dot(r, smooth), norm
            direction = smooth.addcmul(torch.where(working, norm / before, 0.0), direction)
            best = x if (better := norm < least).all() else torch.where(better, x, best)
            if ((least := torch.fmin(norm, least)) < mark / 4).any():
                mark, improved = least, taken
        return best


def _dot(a: Tensor, b: Tensor) -> Tensor:
    return torch.linalg.vecdot(a, b)[..., None]
