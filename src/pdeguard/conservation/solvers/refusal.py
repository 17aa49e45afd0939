"""Says why laws could not be met."""

import math

import torch
from torch import Tensor

from pdeguard.errors import InputError

from ..laws import DivergenceFree, LinearLaw
from .problem import Problem, Solution


def require_met(problem: Problem, solution: Solution) -> Tensor:
    """The solution's field, or an error with the numbers of the first problem that failed."""
    if not solution.met.numel():
        return solution.field
    if solution.met.all():
        least, most = solution.field.detach().aminmax()
        if (largest := max(-least.item(), most.item())) > torch.finfo(problem.dtype).max:
            raise InputError(
                f"The laws need values of {largest:.3g}, which {problem.dtype} cannot hold. "
                "Check the units of the total, or use float64."
            )
        return solution.field
    with torch.no_grad():
        failed = (~solution.met).nonzero()
        index = tuple(failed[0].tolist())
        where = f" in {len(failed)} of {solution.met.numel()} cases, first at index {index}" if index else ""
        raise InputError(f"The laws cannot be met{where}: {_reason(problem, solution.field, index)}")


def _reason(problem: Problem, field: Tensor, index: tuple[int, ...]) -> str:
    def pick(rows: Tensor) -> Tensor:
        return rows.expand(*field.shape[:-1], -1)[index]

    equations, region = problem.equations, problem.region
    sides = (
        field.new_tensor([-math.inf, math.inf]).unbind() if region is None else (region.lower, region.upper)
    )
    if problem.fixed is not None:
        sides = tuple(torch.where(problem.fixed, problem.values, side) for side in sides)
    totals = [
        unit * total for unit, total in zip(problem.units, equations.split(equations.total), strict=True)
    ]
    for part, unit, total, noise in zip(
        equations.parts, problem.units, totals, equations.split(equations.noise), strict=True
    ):
        if not part.disjoint:
            continue
        low, high = (
            unit * pick(part.apply(torch.where(part.tensor > 0, a, torch.where(part.tensor < 0, b, 0.0))))
            for a, b in (sides, sides[::-1])
        )
        total = pick(total)
        beyond = ((total < low) | (total > high)) & (pick(noise) == 0)
        if beyond.any():
            asked, least, most = (x[beyond][0].item() for x in (total, low, high))
            limits = (
                "the bounds" if region else "its weights" if problem.fixed is None else "the fixed values"
            )
            return f"the total is {asked:.9g}, but {limits} allow only {least:.9g} to {most:.9g}."

    linear, curved, lines = iter(totals), (total for _, total in problem.invariants), []
    for (law, _), residual in zip(problem.equalities(), problem.residuals(field), strict=True):
        total, left = pick(next(linear if isinstance(law, LinearLaw) else curved)), pick(residual)
        row = left.abs().argmax()
        lines.append(f"{type(law).__name__} {total[row] + left[row]:.13g} for a total of {total[row]:.13g}")
    if problem.invariants:
        cause = "the iteration did not converge. Check that a field near this one can have such totals"
    else:
        cause = "they contradict each other" + ("" if region is None else " or the bounds")
        for law in (law for law, _ in problem.laws if isinstance(law, DivergenceFree)):
            cause += ". What enters a closed region, by a source or by fixed values, must sum to zero"
            if law.stencil != "staggered" and law.total.any():
                cause += f". The {law.stencil} stencil cannot give a source that alternates from cell to cell"
            if law.stencil == "spectral" and problem.fixed is not None:
                cause += ". Within a block of fixed values the spectral stencil has no hold: use another"
    return f"{cause}. The best field found gives {'; '.join(lines[:6])}."
