"""What the logs cover. A model says nothing about the rest, so a case that lies there is refused."""

from torch import Tensor

from pdeguard.control.data.cases import Cases
from pdeguard.control.data.runs import Selection, flat
from pdeguard.control.models.codec import Fitted
from pdeguard.control.models.forecast import Forecast
from pdeguard.control.models.surrogate import Situation
from pdeguard.control.task.sections import Task

LEEWAY = 0.25  # of a value's logged range


class Support(Fitted):
    state: Tensor  # (2, values): the lowest and the highest logged
    control: Tensor
    output: Tensor
    disturbance: Tensor
    lost: Tensor  # the most that compression drops from a held-out initial state
    novelty: Tensor  # what few held-out runs pass

    @classmethod
    def fit(cls, ranges: dict[str, Tensor], lost: Tensor, novelty: Tensor) -> "Support":
        return cls(**ranges, lost=lost.max(), novelty=novelty.quantile(0.99))

    def objections(self, cases: Cases, situation: Situation, task: Task) -> list[str]:
        """Why each case lies outside the logs, or an empty text."""
        reasons = [""] * len(cases)
        for i in (situation.lost > 2 * self.lost + 0.05).nonzero().flatten().tolist():
            reasons[i] = "outside the logs: the initial state has a shape that no logged state has"
        given = [
            ("control", cases.control),
            ("disturbance", cases.disturbance),
            ("disturbance", cases.forecast),
            ("output", cases.output),
            ("state", cases.state),
        ]
        for name, frames in given:
            low, high = getattr(self, name).cpu()
            room = LEEWAY * (high - low) + 1e-6 * (low.abs() + high.abs())
            outside = (flat(frames) < low - room) | (flat(frames) > high + room)
            names = getattr(task.table, name, None) or []
            for i in outside.flatten(1).any(1).nonzero().flatten().tolist():
                step, value = outside[i].nonzero()[0].tolist()
                what = names[value] if len(names) == len(low) else f"{name} value {value}"
                reasons[i] = (
                    f"outside the logs: {what} is {flat(frames)[i, step, value]:.4g}, and the logs cover "
                    f"{low[value]:.4g} to {high[value]:.4g}; check the units"
                )
        return reasons

    def strain(self, forecast: Forecast) -> Tensor:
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
        return ~(forecast.novelty <= 3 * self.novelty)
