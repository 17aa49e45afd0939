"""How good a candidate control is, as one number for each case."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from pdeguard.control.data.runs import Selection
from pdeguard.control.model import Model
from pdeguard.control.models.forecast import Forecast
from pdeguard.control.models.surrogate import Situation
from pdeguard.control.safety.margin import AIM

LEAN = 3.0  # the weight with which the search keeps further room from the limits
STIFFNESS = 10.0  # the weight of the smooth penalties beside J


@dataclass(frozen=True)
class Judge:
    model: Model
    margin_scale: float = 1.0
    caution: float = 1.0

    @property
    def bottoms_out(self) -> bool:
        """Whether W can be expected to reach zero, as a distance to a target does."""
        objective = self.model.criteria.objective
        return objective.kind in ("final", "track") and not objective.effort

    def margins(self, forecast: Forecast) -> Tensor:
        """(cases, sides), in physical units: the calibrated width, and any reserve that the run needs."""
        return self._width(forecast) + (self._scores(forecast) - self.model.criteria.scores(forecast))

    def slack(self, forecast: Forecast) -> Tensor:
        """How far inside its margin each run is predicted to stay, for each side."""
        return -self._scores(forecast) - self._width(forecast)

    def realise(self, situation: Situation, code: Tensor) -> Forecast:
        """The predicted response to a control, once it is brought within the actuators' limits."""
        surrogate = self.model.surrogate
        control = self.model.actuators.project(surrogate.decoder.whole("control", code), situation.in_force)
        return surrogate.predict(situation, control)

    def accepts(self, forecast: Forecast) -> Tensor:
        return (self.slack(forecast) >= 0).all(-1) & ~self.model.support.strays(forecast)

    def penalty(self, situation: Situation, code: Tensor) -> Tensor:
        """SafeDiffCon's W, and a price on leaving the actuators' limits or the logs."""
        model, forecast = self.model, self.model.surrogate.predict_code(situation, code)
        excess = (self._scores(forecast) + self.caution * self._aim(forecast)) / model.margin.size
        cost = model.margin.shortfall(model.criteria.cost(forecast))
        return cost + self.caution**2 * (excess.relu().sum(-1) + self._straying(situation, forecast))

    def strain(self, situation: Situation, forecast: Forecast, hardening: float) -> Tensor:
        """A smooth measure of how far each run breaks its margins and limits, or strays from the logs.

        It also leans gently away from the limits, for as much J as the model can tell apart.
        """
        model, precision = self.model, forecast.decoder.precision
        hard = self._straying(situation, forecast)
        soft = torch.zeros_like(hard)
        aims = self._aim(forecast).to(precision)
        room = model.margin.room * aims
        for i, excess in enumerate(self._excesses(forecast)):
            hard = hard + _overlap(excess, aims[:, i]) / model.margin.size[i] ** 2
            soft = soft + _overlap(excess, room[:, i]) / room[:, i] ** 2
        return hardening * STIFFNESS * hard + LEAN * self.resolution * soft

    @property
    def resolution(self) -> Tensor:
        """The usual error of a predicted J, on the scale of `Margin.shortfall`."""
        return self.model.margin.cost_error / self.model.margin.cost_size

    def _straying(self, situation: Situation, forecast: Forecast) -> Tensor:
        """From the actuators' limits, from the logs, and from the bands that the task prefers."""
        total = self.model.actuators.strain(forecast, situation.in_force) + self.model.support.strain(
            forecast
        )
        criteria = self.model.criteria
        if criteria.objective.kind in ("raise", "lower"):  # a prediction past anything logged earns nothing
            total = total + self.model.support.overshoot(forecast, criteria.wanted)
        for side in criteria.preferred:
            assert isinstance(side.watched, Selection)
            total = total + (
                side.excess(forecast).relu() / forecast.decoder.spread(side.watched)
            ).square().sum(1).mean(1)
        return total

    @cached_property
    def reserves(self) -> list[Tensor]:
        """For each side, what its values keep clear beyond the margin, where few logged runs came near."""
        margin, precision = self.model.margin, self.model.surrogate.decoder.precision
        reserves = self.model.frontier.reserves(margin.typical / margin.size, self.margin_scale)
        return [reserve.to(precision) for reserve in reserves]

    def _excesses(self, forecast: Forecast) -> list[Tensor]:
        sides = zip(self.model.criteria.sides, self.reserves, strict=True)
        return [side.excess(forecast) + reserve for side, reserve in sides]

    def _scores(self, forecast: Forecast) -> Tensor:
        return torch.stack([excess.amax((1, 2)) for excess in self._excesses(forecast)], -1)

    def _width(self, forecast: Forecast) -> Tensor:
        return self.margin_scale * self.model.margin.width(forecast.doubt)

    def _aim(self, forecast: Forecast) -> Tensor:
        return AIM * self._width(forecast) + self._cushion

    @cached_property
    def _cushion(self) -> Tensor:
        """A margin that is scaled down needs more of one, or the search would have no room at all."""
        margin = self.model.margin
        return margin.cushion.maximum(margin.cushion_at(self.margin_scale))


def _overlap(excess: Tensor, room: Tensor) -> Tensor:
    """The squared reach of values into the `room` before a bound, summed over the steps."""
    return (excess + room[:, None, None]).relu_().square().sum((1, 2)) / excess.shape[2]
