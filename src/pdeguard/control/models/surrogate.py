"""The learned stand-in for a plant: from a case and a control to a predicted run in physical units."""

from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from pdeguard.control.data.cases import Cases
from pdeguard.control.data.runs import Batch, Layout, Runs, flat
from pdeguard.control.models.balance import Balance
from pdeguard.control.models.codec import Fitted
from pdeguard.control.models.coding import Coding
from pdeguard.control.models.dynamics import Coded, Dynamics
from pdeguard.control.models.forecast import Decoder, Forecast
from pdeguard.control.task.sections import Budget

UNSEEN_EFFECT = 0.1  # how far the dropped part of a control is taken to move the state, both standardised


class Clock(Fitted):
    times: Tensor  # (logged steps, inputs), with no inputs unless the plant changes with time


@dataclass(frozen=True)
class Situation(Batch):
    """Cases made ready for many predictions."""

    z: Tensor  # the past that the dynamics remember
    v: Tensor
    given: Tensor  # the coming inputs that no plan can move
    lost: Tensor  # what compression drops from the initial state, beyond the usual
    state: Tensor  # the first frame
    output: Tensor
    forecast: Tensor
    in_force: Tensor | None = None
    target: Tensor | None = None
    drift: Tensor | None = None  # an unmeasured push on the state's code at each step

    def repeat(self, times: int) -> "Situation":
        return self.map(lambda value: value.repeat_interleave(times, 0))


@dataclass(frozen=True)
class Surrogate:
    layout: Layout
    history: int
    coding: Coding
    dynamics: Dynamics
    clock: Clock
    balance: Balance | None = None

    @property
    def device(self) -> torch.device:
        return self.dynamics.scale.device

    @cached_property
    def decoder(self) -> Decoder:
        return Decoder(self.layout, self.coding)

    def with_budget(self, budget: Budget | None) -> "Surrogate":
        return replace(self, balance=Balance.of(budget, self.layout).to(self.device) if budget else None)

    def situate(self, cases: Cases, elapsed: int = 0) -> Situation:
        """`elapsed` is the number of the plan's steps that have already been taken."""
        cases, coding = cases.to(self.device), self.coding
        known, coming = cases.control.shape[1], cases.forecast.shape[1]
        steps = torch.arange(-known, coming, device=self.device) + self.history + elapsed
        times = self.clock.times[steps.clamp(0, len(self.clock.times) - 1)].expand(len(cases), -1, -1)
        past = coding.encode(cases.past, self.history)
        past = Coded(past.z, torch.cat([past.v, times[:, :known]], -1))
        which = torch.arange(len(cases), device=self.device)
        past = self.dynamics.recall(past, which, torch.full_like(which, known))
        output = cases.output[:, -1:]
        estimate = coding.output.decode(past.z[:, -1:, coding.state.rank :], output.dtype).view_as(output)
        physical = {
            "state": cases.state[:, -1:],
            "output": estimate.where(output.isnan(), output),
            "forecast": cases.forecast,
            "target": cases.target,
        }
        return Situation(
            z=past.z,
            v=past.v,
            given=torch.cat([coding.disturbance.encode(flat(cases.forecast)), times[:, known:]], -1),
            lost=coding.state.surplus(flat(cases.state)[:, -1]).sqrt(),
            in_force=cases.in_force,
            **{
                name: value.to(self.decoder.precision)
                for name, value in physical.items()
                if value is not None
            },
        )

    def roll(self, situation: Situation, code: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The ensemble's mean states under a control's code, with its doubt and the run's novelty."""
        inputs = torch.cat([code, situation.given], -1)
        past = Coded(situation.z, situation.v)
        members = self.dynamics(past, inputs, situation.drift)
        z = members.mean(0)
        variance = (members - z).square().sum(-1).mean((0, 2))
        return z, (variance + situation.lost.square() + 1e-16).sqrt(), self.dynamics.novelty(past, inputs, z)

    def describe(
        self, situation: Situation, code: Tensor, z: Tensor, doubt: Tensor, novelty: Tensor
    ) -> Forecast:
        """The runs that a control's code and its rollout stand for."""
        coding = self.coding
        state, output = z.split([coding.state.rank, coding.output.rank], -1)
        if self.balance and situation.drift is None:  # an unmeasured disturbance is not in the budget
            totals = self.balance.totals(
                situation.state, self.decoder.whole("control", code), situation.forecast
            )
            state = self.balance.enforce(
                state, totals, coding.state, self.dynamics.scale[: coding.state.rank]
            )
        start = Runs(situation.state, code[:, :0], situation.output, situation.forecast, situation.target)
        return Forecast(
            self.decoder, start, {"state": state, "output": output, "control": code}, doubt, novelty
        )

    def predict_code(self, situation: Situation, code: Tensor) -> Forecast:
        return self.describe(situation, code, *self.roll(situation, code))

    def predict(self, situation: Situation, control: Tensor) -> Forecast:
        """The response to a control in physical units.

        Where compression drops more from it than from a logged control, that adds to the doubt.
        """
        codec = self.coding.control
        forecast = self.predict_code(situation, codec.encode(flat(control)))
        unseen = UNSEEN_EFFECT**2 * codec.surplus(flat(control)).mean(-1)
        return replace(forecast, doubt=(forecast.doubt.square() + unseen).sqrt(), control=control)
