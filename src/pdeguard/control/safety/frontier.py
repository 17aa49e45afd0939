"""How near each limit the held-out runs peak. Past that frontier the model's error was never measured.

Plans peak at the limit. Logged runs may all stay short of it, or leap over it as an ignition does.

An error that stays within ε over a spread L, and bends by about 1 / L, can have a slope of about √(ε / L)
(Landau's inequality). It is taken to grow so past the frontier, which leaves a plan the share 1 / (1 + slope)
of the gap to the limit: nearly all for a precise model, and less for a rough one.
"""

import torch
from torch import Tensor

from pdeguard.control.data.runs import Runs, Selection
from pdeguard.control.models.codec import Fitted
from pdeguard.control.task.criteria import Criteria

WITNESSES = 10  # runs in which a value must peak so near
FIELD, FIELD_WITNESSES = 16, 3  # among more values than this, neighbours vouch for each other
GROWTH = 1.5  # the slope, over √(ε / L)


class Frontier(Fitted):
    """Under each side's number, the gap (values,) to its limit, in physical units. Format 1 has none."""

    @classmethod
    @torch.no_grad()
    def fit(cls, runs: Runs, criteria: Criteria) -> "Frontier":
        runs, gaps = criteria.with_own_target(runs.between(criteria.task.plant.history)), {}
        for i, side in enumerate(criteria.sides):
            peaks = side.excess(runs).amax(1).double()
            if not isinstance(side.watched, Selection):  # a score's values change with the horizon
                peaks = peaks.amax(1, keepdim=True)
            witnesses = FIELD_WITNESSES if peaks.shape[1] > FIELD else WITNESSES
            gaps[str(i)] = peaks.abs().kthvalue(witnesses, 0).values
        return cls(**gaps)

    def reserves(self, error: Tensor, scale: float) -> list[Tensor]:
        """For each side, the part of its gap that plans leave unused. `error` (sides,) is ε / L."""
        gaps, slopes = dict(self.named_buffers()), scale * GROWTH * error.sqrt()
        return [gaps.get(str(i), 0) * slope / (1 + slope) for i, slope in enumerate(slopes)]
