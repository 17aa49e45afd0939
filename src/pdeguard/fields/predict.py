"""Predict many profiles, a few at a time, so that memory does not grow with the job."""

from collections.abc import Iterator

import torch
from torch import Tensor

from pdeguard.conservation import Bounds, Integral, conserve
from pdeguard.fields.belief import Belief
from pdeguard.fields.model import FieldModel
from pdeguard.fields.noise import Measurements
from pdeguard.fields.shock import shock_position
from pdeguard.fields.update import conserved_moments, conserved_samples
from pdeguard.progress import announce

__all__ = ["predict"]

# In one piece of work: query points, pairs of a query and a context point, and drawn values.
POINTS, PAIRS, DRAWN = 2**12, 2**21, 2**17


def predict(
    model: FieldModel,
    context: Tensor,
    t: Tensor,
    x: Tensor,
    total: Tensor | None = None,
    bounds: Bounds | None = None,
    *,
    shock_draws: int = 0,
    dtype: torch.dtype = torch.float64,
) -> dict[str, Tensor]:
    """Means and variances (cases, times, x), before and after the update, and draws of the shock's position.

    `context` is (cases, points, 3), `x` increases, and `total` is (cases, times); all are float64.
    A point with a NaN is absent.
    """
    sizes = dict.fromkeys(["mean", "variance", "prior_mean", "prior_variance"], len(x))
    sizes |= dict.fromkeys(["shock", "prior_shock"] if shock_draws else [], shock_draws)
    out = {name: torch.empty(len(context), len(t), size, dtype=dtype) for name, size in sizes.items()}

    nodes = x.to(model.device)
    bounds = None if bounds is None else Bounds(*bounds.representable(dtype))
    if total is not None and bounds is not None:
        # One cell as long as the grid can meet the same totals, and a refusal then names the right case.
        conserve(torch.zeros_like(total)[..., None], Integral(weights=x[-1:] - x[:1], total=total), bounds)
    done = 0
    for rows, points, times in _pieces(context, len(t), len(x)):
        measured = Measurements.of(model, points)
        for first in range(0, len(t), times):
            piece = rows, slice(first, first + times)
            grid = torch.stack(torch.meshgrid(t[piece[1]], x, indexing="ij"), -1)
            belief = measured.belief(grid.expand(len(rows), -1, -1, -1))
            known = None if total is None else total[piece].to(model.device)
            for prefix, laws in (("prior_", (None, None)), ("", (known, bounds))):
                mean, variance = conserved_moments(belief, nodes, *laws)
                found = {"mean": mean, "variance": variance}
                if shock_draws:
                    found["shock"] = _shocks(belief, nodes, *laws, count=shock_draws)
                for name, values in found.items():
                    out[prefix + name][piece] = values.to("cpu", dtype)
            done += len(rows) * len(grid)
            announce("Predicting", done / (len(context) * len(t)))
    return out


def _pieces(context: Tensor, times: int, positions: int) -> Iterator[tuple[Tensor, Tensor, int]]:
    """A few cases with equally many points: their rows, those points, and how many times to take at once."""
    present = ~context.isnan().any(-1)
    counts = present.sum(-1)
    for count in counts.unique().tolist():
        points = min(POINTS, PAIRS // count)
        together = min(times, max(1, points // positions))
        cases = max(1, points // (together * positions + count))
        for rows in (counts == count).nonzero()[:, 0].split(cases):
            yield rows, context[rows][present[rows]].view(len(rows), count, 3), together


def _shocks(belief: Belief, x: Tensor, total: Tensor | None, bounds: Bounds | None, *, count: int) -> Tensor:
    """Draws of the shock's position, along a new last axis."""
    positions = x.new_empty(count, *belief.logit.shape[:-1])
    for draws in positions.split(max(1, DRAWN // belief.logit.numel())):
        profiles = conserved_samples(belief, x, total, bounds, count=len(draws))
        draws.copy_(shock_position(profiles, x, jitter=True))
    return positions.movedim(0, -1)
