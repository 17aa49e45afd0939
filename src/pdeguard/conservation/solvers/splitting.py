"""A start for Newton's method within bounds, by Douglas-Rachford splitting, which is ADMM.

The equations and the bounds are each easy alone. For a variance w under which G diag(w) Gᵀ has a direct
solver, a penalty ρ and a relaxation α, an iteration is

    z = clip(μ + θ (t - 2 w Gᵀφ - μ)),    θ = v / (v + w / ρ),
    t ← t + α (z - t + w Gᵀφ),            φ = (G diag(w) Gᵀ)⁻¹ (G t - b),

and ρ φ tends to the multiplier λ. It converges only linearly, but finds nearly all the cells that are held in
the time of one or two of Newton's steps, where those would take ten or more.
"""

import torch
from torch import Tensor

from ..laws.equations import Equations
from .dense import Solver
from .region import Region

# ρ of each round. A small one settles the free cells fastest, and a large one patches of held cells.
_PENALTIES, _ROUND = (2.0, 2.0, 4.0, 8.0, *[16.0] * 16), 4
_RELAXATION = 1.8  # the usual α
_SETTLED = 2e-3  # the share of cells that a round may still take to or from a bound


def split(
    centre: Tensor, variance: Tensor, equations: Equations, region: Region, metric: Tensor, solve: Solver
) -> Tensor:
    """Roughly λ, for exact equations and bounds alone. `metric` is w, and `solve` the solver under it."""
    multiplier = solve(equations.apply(centre) - equations.total)  # with no bounds
    pull, penalty, before = equations.adjoint(multiplier), 1.0, None
    x = centre.addcmul(metric, pull, value=-1)
    if torch.equal(x, region.clip(x)):
        return multiplier
    t = x.addcmul_(metric, pull)
    for wanted in _PENALTIES:
        if wanted != penalty:  # λ stays as it is, and so does the field t - w Gᵀφ
            t.addcmul_(metric, pull, value=penalty / wanted - 1)
            pull, penalty = pull * (penalty / wanted), wanted
            share = variance / variance.add(metric, alpha=1 / penalty).clamp_(min=1e-300)
        for _ in range(_ROUND):
            y = centre.lerp(t.addcmul(metric, pull, value=-2), share)
            z = region.clip(y)
            t.lerp_(z, _RELAXATION).addcmul_(metric, pull, value=_RELAXATION)
            potential = solve(equations.apply(t) - equations.total)
            pull = equations.adjoint(potential)
        held = y.sub_(z).sign_()
        if before is not None and ((held - before).abs_().mean(-1) <= _SETTLED).all():
            break
        before = held
    return penalty * potential
