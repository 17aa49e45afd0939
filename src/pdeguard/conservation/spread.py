"""The posterior variance: the diagonal of P Σ Pᵀ + K σ_G² Kᵀ, with gain K = M Gᵀ S⁻¹ and P = I - K G.

That is Equation 5 where M is the prior's own Σ. Up to `DENSE` equations it is formed from K. Beyond, it is
Σⱼ (P A zⱼ)² for a root A of the covariance, where probe zⱼ holds random signs on the cells of colour j. With
a colour for each cell this is exact. With fewer it is unbiased, and errs only by the covariance between
cells of one colour, which lie a tile apart.
"""

import math
from collections.abc import Iterator
from functools import partial, reduce

import torch
from torch import Tensor

from .laws.equations import Equations
from .layout import FieldLayout
from .solvers.conditioning import Metric, condition
from .solvers.dense import Cholesky
from .solvers.system import DENSE

PART = 1 << 20  # values that are corrected at a time
_LEAST_PROBES, _PROBED = 256, 1 << 24  # more probes are taken while they hold no more than so many values
_SPELT_OUT = 1 << 27  # values of K


def posterior_variance(metric: Metric, equations: Equations, layout: FieldLayout) -> Tensor:
    if equations.local and (equations.m > DENSE or equations.m * equations.n > _SPELT_OUT):
        probes = _probes(metric, equations, layout)
        squares = (condition(x, metric, equations.aiming_at(b))[0].square().sum(0) for x, b in probes)
        return reduce(torch.add, squares)
    rows, prior = equations.rows(), metric.prior
    reach, solve = prior.times(rows), Cholesky(metric.gram(equations))
    if metric.extra is None:
        gain = solve(reach.movedim((-1, 0), (0, -1))).movedim((0, -1), (-1, 0))
        return (prior.diagonal() - (gain * reach).sum(0)).clamp(min=0)
    gain = solve(metric.times(rows).movedim((-1, 0), (0, -1))).movedim((0, -1), (-1, 0))
    spread = torch.einsum("...ij,j...n->i...n", Metric(prior).gram(equations), gain)
    return (prior.diagonal() - (gain * (2 * reach - spread)).sum(0)).clamp(min=0)


def _probes(metric: Metric, equations: Equations, layout: FieldLayout) -> Iterator[tuple[Tensor, Tensor]]:
    """Stacks of A z and σ_G z. Each source of noise that a draw calls on is probed on its own."""
    generator, most = torch.Generator().manual_seed(0), max(_LEAST_PROBES, _PROBED // layout.n)
    lead, sizes = [1] * len(layout.batch), []

    def silence(size: int) -> Tensor:
        return equations.total.new_zeros(1, *lead, size)

    def noise(probed: Iterator[bool], z: Tensor, size: int) -> Tensor:
        return z if next(probed) else silence(size)

    nothing = metric.prior.draw(lambda size: sizes.append(size) or silence(size))  # type: ignore[func-returns-value]
    for source, size in enumerate(sizes + [equations.m] * bool(equations.noise.any())):
        colours = _colours(layout.event if size == layout.n else (size,), most)
        signs = torch.randint(2, (size,), generator=generator).double() * 2 - 1
        for chosen in torch.arange(int(colours.max()) + 1).split(max(1, PART // nothing.numel())):
            z = (signs * (colours == chosen[:, None])).reshape(-1, *lead, size).to(layout.device)
            if source == len(sizes):
                yield nothing, equations.noise.sqrt() * z
            else:
                probed = (one == source for one in range(len(sizes)))
                yield metric.prior.draw(partial(noise, probed, z)), silence(equations.m)[0]


def _colours(shape: tuple[int, ...], most: int) -> Tensor:
    """Each cell's place within its tile, which holds at most `most` cells. Long axes are cut first."""
    tile = list(shape)
    while math.prod(tile) > most:
        axis = max(range(len(tile)), key=lambda a: (tile[a] - 1) * shape[a])
        tile[axis] = (tile[axis] + 1) // 2
    places = torch.arange(math.prod(tile)).reshape(tile)
    return places.tile([-(-n // t) for n, t in zip(shape, tile, strict=True)])[
        tuple(map(slice, shape))
    ].flatten()
