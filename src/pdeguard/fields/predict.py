"""Predict many profiles, a few at a time, so that memory does not grow with the job."""

from itertools import product

import torch
from torch import Tensor

from pdeguard.conservation import Bounds, Integral, conserve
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
    """
    sizes = dict.fromkeys(["mean", "variance", "prior_mean", "prior_variance"], len(x))
    sizes |= dict.fromkeys(["shock", "prior_shock"] if shock_draws else [], shock_draws)
    out = {name: torch.empty(len(context), len(t), size, dtype=dtype) for name, size in sizes.items()}

    points = min(POINTS, PAIRS // context.shape[1])
    times = min(len(t), max(1, points // len(x)))
    cases = max(1, points // (times * len(x) + context.shape[1]))
    pieces = list(product(range(0, len(context), cases), range(0, len(t), times)))
    nodes = x.to(model.device)
    bounds = None if bounds is None else Bounds(*bounds.representable(dtype))
    if total is not None and bounds is not None:
        # One cell as long as the grid can meet the same totals, and a refusal then names the right case.
        conserve(torch.zeros_like(total)[..., None], Integral(weights=x[-1:] - x[:1], total=total), bounds)
    for index, (i, j) in enumerate(pieces):
        piece = slice(i, i + cases), slice(j, j + times)
        if j == 0:
            measured = Measurements.of(model, context[piece[0]])
        grid = torch.stack(torch.meshgrid(t[piece[1]], x, indexing="ij"), -1)
        belief = measured.belief(grid.expand(len(measured.context), -1, -1, -1))
        known = None if total is None else total[piece].to(model.device)
        for prefix, laws in (("prior_", (None, None)), ("", (known, bounds))):
            mean, variance = conserved_moments(belief, nodes, *laws)
            out[f"{prefix}mean"][piece], out[f"{prefix}variance"][piece] = mean, variance
            if shock_draws:
                for draws in out[f"{prefix}shock"][piece].split(max(1, DRAWN // mean.numel()), -1):
                    profiles = conserved_samples(belief, nodes, *laws, count=draws.shape[-1])
                    draws.copy_(shock_position(profiles, nodes, jitter=True).movedim(0, -1))
        announce("Predicting", (index + 1) / len(pieces))
    return out
