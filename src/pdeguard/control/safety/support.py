"""What the logs cover. A model says nothing about the rest, so a case that lies there is refused.

A case's values must lie within [low − r, high + r], where r = `LEEWAY` · (high − low). With q the novelty
that 1% of held-out runs pass, a search pays relu(novelty / q − 1)², and a plan needs novelty ≤ `STRAYS` · q.
"""

import torch
from torch import Tensor

from pdeguard.control.data.cases import Cases
from pdeguard.control.data.runs import Fitted, Selection, flat
from pdeguard.control.models.forecast import Forecast
from pdeguard.control.models.parametric.stack import LEEWAY
from pdeguard.control.safety.hindcast import Totals
from pdeguard.control.task.sections import Task

# Times the novelty that few held-out runs pass. The search aims at once that, but by a soft penalty, and good
# plans are less usual than logs, so a refusal needs much more.
STRAYS = 3.0


class Support(Fitted):
    state: Tensor  # (2, values): the lowest and the highest logged
    control: Tensor
    output: Tensor
    disturbance: Tensor
    reconstruction_error: Tensor  # the most that compression drops from a held-out initial state
    novelty: Tensor  # what few held-out runs pass

    @classmethod
    def fit(cls, ranges: dict[str, Tensor], held_out: Totals) -> "Support":
        return cls(
            **ranges,
            reconstruction_error=held_out.reconstruction_error.max(),
            # Not the largest, which one wild run would set.
            novelty=held_out.novelty.quantile(0.99),
        )

    def reach(self, name: str) -> Tensor:
        """(2, values): the range of a role's values that a model is asked about."""
        low, high = getattr(self, name).cpu()
        room = LEEWAY * (high - low) + 1e-6 * (low.abs() + high.abs())
        return torch.stack([low - room, high + room])

    def outside(self, name: str, value: int, reading: float, task: Task) -> str:
        """The reason for refusing such a reading."""
        low, high = getattr(self, name).cpu()
        what = task.labels(name, len(low))[value]
        return (
            f"outside the logs: {what} is {reading:.4g}, and the logs cover {low[value]:.4g} to "
            f"{high[value]:.4g}; "
            "check the units"
        )

    def objections(self, cases: Cases, reconstruction_error: Tensor, task: Task) -> list[str]:
        """Why each case lies outside the logs, or an empty text."""
        reasons = [""] * len(cases)
        # Twice the worst seen, since new cases will pass it, and a floor for logs that compress exactly.
        for i in (reconstruction_error > 2 * self.reconstruction_error + 0.05).nonzero().flatten().tolist():
            reasons[i] = "outside the logs: the initial state has a shape that no logged state has"
        given = [
            ("control", cases.control),
            ("disturbance", cases.disturbance),
            ("disturbance", cases.forecast),
            ("output", cases.output),
            ("state", cases.state),
        ]
        for name, frames in given:
            low, high = self.reach(name)
            outside = (flat(frames) < low) | (flat(frames) > high)
            for i in outside.flatten(1).any(1).nonzero().flatten().tolist():
                step, value = outside[i].nonzero()[0].tolist()
                reasons[i] = self.outside(name, value, float(flat(frames)[i, step, value]), task)
        return reasons

    def penalty(self, forecast: Forecast) -> Tensor:
        """A smooth measure of how far each predicted run strays from the logs."""
        return (forecast.novelty / self.novelty - 1).relu().square()

    def overshoot(self, forecast: Forecast, selection: Selection) -> Tensor:
        """A smooth measure of how far the selected values are predicted to pass their logged range."""
        values = forecast.values(selection, 1)
        low, high = selection.pick(getattr(self, selection.of)[None])[0].to(values)
        return (
            ((values - values.detach().clamp(low, high)) / forecast.decoder.spread(selection))
            .square()
            .sum(1)
            .mean(1)
        )

    def strays(self, forecast: Forecast) -> Tensor:
        return ~(forecast.novelty <= STRAYS * self.novelty)
