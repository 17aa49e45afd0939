"""Where a profile jumps."""

import torch
from torch import Tensor
from torch.nn import functional

__all__ = ["shock_position"]


def shock_position(u: Tensor, x: Tensor, *, jitter: bool = False) -> Tensor:
    """Where each profile (..., n) passes the middle of its steepest jump, up or down; NaN if it is flat.

    A jump may be spread over the steepest interval and its two neighbours. The position is their centroid,
    where a clean step would have the same area. A grid says no more than which cell holds the jump, so
    for posterior draws `jitter` spreads the position evenly over one cell.
    """
    steps, widths = u.diff(), x.diff()
    steepest = (steps / widths).abs().argmax(-1, keepdim=True)
    near = steepest + torch.arange(3, device=u.device)
    share = (functional.pad(steps, (1, 1)).gather(-1, near) / steps.gather(-1, steepest)).clamp_min(0)
    position = (share * functional.pad(x[:-1] + widths / 2, (1, 1))[near]).sum(-1) / share.sum(-1)
    if not jitter:
        return position
    return position + (torch.rand_like(position, device="cpu").to(u.device) - 0.5) * widths[steepest[..., 0]]
