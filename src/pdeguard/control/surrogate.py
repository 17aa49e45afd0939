"""The learned stand-in for a plant: from a case and a control to a predicted run in physical units."""

from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from pdeguard.control.balance import Balance
from pdeguard.control.batches import Batch, Layout, Runs, flat
from pdeguard.control.cases import Cases
from pdeguard.control.codec import Fitted
from pdeguard.control.coding import Coding
from pdeguard.control.dynamics import Coded, Dynamics
from pdeguard.control.task import Budget

UNSEEN_EFFECT = 0.1  # how far the dropped part of a control is taken to move the state, both standardised


class Clock(Fitted):
    times: Tensor  # (logged steps, inputs), with no inputs unless the plant changes with time


@dataclass(frozen=True)
class Situation(Batch):
    """Cases made ready for many predictions."""

    z: Tensor  # the past that the dynamics remember
    v: Tensor
    given: Tensor  # the coming inputs that no plan can move
    lost: Tensor  # what compression drops from the initial state
    state: Tensor  # the first frame
    output: Tensor
    forecast: Tensor
    in_force: Tensor | None = None
    target: Tensor | None = None
    drift: Tensor | None = None  # an unmeasured push on the state's code at each step

    def repeat(self, times: int) -> "Situation":
        return self.map(lambda value: value.repeat_interleave(times, 0))


@dataclass(frozen=True)
class Prediction:
    runs: Runs
    doubt: Tensor  # the ensemble's disagreement on each run, beside a typical state's 1
    novelty: Tensor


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
    def precision(self) -> torch.dtype:
        return self.coding.precision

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
            lost=coding.lost(flat(cases.state)[:, -1]),
            in_force=cases.in_force,
            **{name: value.to(self.precision) for name, value in physical.items() if value is not None},
        )

    def roll(self, situation: Situation, code: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The ensemble's mean states under a control's code, with its doubt and the run's novelty."""
        inputs = torch.cat([code, situation.given], -1)
        members, novelty = self.dynamics(Coded(situation.z, situation.v), inputs, situation.drift)
        z = members.mean(0)
        variance = (members - z).square().sum(-1).mean((0, 2))
        return z, (variance + situation.lost.square() + 1e-16).sqrt(), novelty

    def decode(self, name: str, code: Tensor) -> Tensor:
        """The state, output or control of a code (batch, steps, rank)."""
        values = getattr(self.coding, name).decode(code, self.precision)
        return values.view(*code.shape[:2], *getattr(self.layout, name))

    def describe(self, situation: Situation, code: Tensor, z: Tensor) -> Runs:
        """The runs in physical units that the codes of a control and its states stand for."""
        coding, control = self.coding, self.decode("control", code)
        state, output = z.split([coding.state.rank, coding.output.rank], -1)
        if self.balance and situation.drift is None:  # an unmeasured disturbance is not in the budget
            totals = self.balance.totals(situation.state, control, situation.forecast)
            state = self.balance.enforce(
                state, totals, coding.state, self.dynamics.scale[: coding.state.rank]
            )
        return Runs(
            state=torch.cat([situation.state, self.decode("state", state)], 1),
            control=control,
            output=torch.cat([situation.output, self.decode("output", output)], 1),
            disturbance=situation.forecast,
            target=situation.target,
        )

    def predict_code(self, situation: Situation, code: Tensor) -> Prediction:
        z, doubt, novelty = self.roll(situation, code)
        return Prediction(self.describe(situation, code, z), doubt, novelty)

    def predict(self, situation: Situation, control: Tensor) -> Prediction:
        """The response to a control in physical units. What compression drops from it adds to the doubt."""
        codec = self.coding.control
        standard = codec.standardise(flat(control))
        code = standard @ codec.basis
        prediction = self.predict_code(situation, code)
        unseen = (standard - code @ codec.basis.T).square().sum(-1).mean(-1)
        return Prediction(
            replace(prediction.runs, control=control),
            (prediction.doubt.square() + UNSEEN_EFFECT**2 * unseen).sqrt(),
            prediction.novelty,
        )
