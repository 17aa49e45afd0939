"""How good a candidate control is, as one number for each case."""

from dataclasses import dataclass

from torch import Tensor

from pdeguard.control.model import Model
from pdeguard.control.surrogate import Prediction, Situation

# The search aims further inside than acceptance asks: by a share of the margin, and of the values' spread.
AIM, CUSHION = 1.3, 0.004
HINGE = 1.0  # the weight of safety beside J in W
STIFFNESS = 10.0  # the same for the smooth penalties


@dataclass(frozen=True)
class Judge:
    model: Model
    margin_scale: float = 1.0

    @property
    def bottoms_out(self) -> bool:
        """Whether W can be expected to reach zero, as a distance to a target does."""
        objective = self.model.criteria.objective
        return objective.kind in ("final", "track") and not objective.effort

    def margins(self, prediction: Prediction) -> Tensor:
        """(cases, sides), in physical units."""
        return self.margin_scale * self.model.margin.width(prediction.doubt)

    def slack(self, prediction: Prediction) -> Tensor:
        """How far inside its margin each run is predicted to stay, for each side."""
        return -self.model.criteria.scores(prediction.runs) - self.margins(prediction)

    def realise(self, situation: Situation, code: Tensor) -> Prediction:
        """The predicted response to a control, once it is brought within the actuators' limits."""
        surrogate = self.model.surrogate
        control = self.model.actuators.project(surrogate.decode("control", code), situation.in_force)
        return surrogate.predict(situation, control)

    def accepts(self, prediction: Prediction) -> Tensor:
        return (self.slack(prediction) >= 0).all(-1) & ~self.model.support.strays(prediction)

    def penalty(self, situation: Situation, code: Tensor) -> Tensor:
        """SafeDiffCon's W."""
        model, prediction = self.model, self.realise(situation, code)
        excess = (model.criteria.scores(prediction.runs) + self._aim(prediction)) / model.margin.size
        cost = model.margin.shortfall(model.criteria.cost(prediction.runs))
        return cost + HINGE * excess.relu().sum(-1) + model.support.strain(prediction)

    def strain(self, situation: Situation, prediction: Prediction) -> Tensor:
        """A smooth measure of how far each run breaks its margins and limits, or strays from the logs."""
        model, runs = self.model, prediction.runs
        total = model.actuators.strain(runs.control, situation.in_force) + model.support.strain(prediction)
        aims = self._aim(prediction).to(runs.state)
        for side, aim, size in zip(model.criteria.sides, aims.unbind(1), model.margin.size, strict=True):
            total = total + (side.excess(runs) + aim[:, None, None]).relu().square().sum(1).mean(1) / size**2
        return STIFFNESS * total

    def _aim(self, prediction: Prediction) -> Tensor:
        return AIM * self.margins(prediction) + CUSHION * self.model.margin.size
