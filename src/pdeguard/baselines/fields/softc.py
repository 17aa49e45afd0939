"""SoftC: a neural process whose loss adds the squared residual r = u_t + F(u, u_x)_x of its mean.

The residual takes the true parameter, which the network never sees. Two things keep the penalty from
doing harm. The equation does not hold pointwise at a front, where r grows without limit as the model gets
sharper, so the square levels off as log(1 + r²). And its gradient is a third derivative that costs more than
the rest of a step, so it is taken on a small batch of its own, at some of the steps.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from pdeguard.baselines.fields.anp import Anp
from pdeguard.fields.data import in_domain, random_layout
from pdeguard.fields.model import FieldModel
from pdeguard.fields.train import train
from pdeguard.problems.families import Family
from pdeguard.training.budget import Budget

__all__ = ["SoftC", "residual"]

WEIGHT = 0.1  # against the negative log-density of one point
EVERY = 8  # steps
FUNCTIONS, POINTS = 8, 32


class SoftC(Anp):
    name = "SoftC-ANP"
    network = "softc"

    def train(self, family: Family, budget: Budget, *, seed: int, device: torch.device) -> FieldModel:
        return train(family, "anp", budget, seed=seed, device=device, penalty=partial(_penalty, family))


def residual(family: Family, parameter: Tensor, field: Callable[[Tensor], Tensor], points: Tensor) -> Tensor:
    """u_t + F_x at `points` (..., 2), for a field whose value at each point depends on that point alone."""

    def slopes(values: Tensor) -> tuple[Tensor, ...]:
        return torch.autograd.grad(values.sum(), points, create_graph=True)[0].unbind(-1)

    points = points.detach().requires_grad_()
    u = field(points)
    u_t, u_x = slopes(u)
    return u_t + slopes(family.flux(parameter, u, u_x))[1]


def _penalty(family: Family, model: FieldModel, step: int) -> Tensor | float:
    if step % EVERY:
        return 0.0
    units, parameter = model.units, family.random_parameters(FUNCTIONS)
    context = family.measure(parameter, in_domain(family, random_layout(FUNCTIONS)))
    points = in_domain(family, torch.rand(FUNCTIONS, POINTS, 2, dtype=torch.float64))

    def mean(points: Tensor) -> Tensor:
        belief = model.network(units.standard(context).to(model.device), units.standard(points))
        return units.centre[2] + units.scale[2] * belief.pooled()[0]

    with sdpa_kernel(SDPBackend.MATH):  # the fused kernels have first derivatives only
        r = residual(family, parameter.to(model.device), mean, points.to(model.device))
    return WEIGHT * (r * units.scale[0] / units.scale[2]).square().log1p().mean()
