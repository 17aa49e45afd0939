"""A plant's model in physical units, whatever its kind: estimate the present state, then predict from it."""

from dataclasses import dataclass, replace
from functools import cache, cached_property

import torch
from torch import Tensor

from pdeguard.control.data.cases import Cases
from pdeguard.control.data.runs import READINGS, Batch, Layout, Runs, flat
from pdeguard.control.data.series import interpolated
from pdeguard.control.models.balance import Balance
from pdeguard.control.models.coding import Coding
from pdeguard.control.models.dynamics import Coded, Dynamics, Rollout
from pdeguard.control.models.forecast import Decoder, Forecast
from pdeguard.control.task.criteria import Criteria
from pdeguard.control.task.sections import Conserved

UNSEEN_EFFECT = 0.1  # how far the dropped part of a control is taken to move the state, both standardised
UNMEASURED = torch.zeros(0)


@dataclass(frozen=True)
class Estimate(Batch):
    """Cases made ready for many predictions."""

    x: Tensor  # the hidden state
    given: Tensor  # the coming inputs that no plan can move, at the model's steps
    reconstruction_error: Tensor  # what compression drops from the initial state, beyond the usual
    state: Tensor  # the first frame
    output: Tensor
    forecast: Tensor
    in_force: Tensor | None = None
    target: Tensor | None = None
    phase: Tensor | None = None
    drift: Tensor | None = None  # see `Dynamics.simulate`

    def repeat(self, times: int) -> "Estimate":
        return self.map(lambda value: value.repeat_interleave(times, 0))


@dataclass(frozen=True)
class PlantModel:
    layout: Layout
    coding: Coding
    dynamics: Dynamics
    clock: Tensor  # (logged steps, inputs), with no inputs unless the plant changes with time
    balance: Balance | None = None
    # Once `safety/bias.py` has measured them, (r,): the size of a step's error, and of its bias.
    error: Tensor = UNMEASURED
    bias: Tensor = UNMEASURED

    @property
    def device(self) -> torch.device:
        return self.coding.control.mean.device

    @property
    def memory(self) -> int:
        """The steps of history that it reads."""
        return -(-self.dynamics.memory // self.layout.substeps)

    @cached_property
    def decoder(self) -> Decoder:
        return Decoder(self.layout, self.coding)

    def conserving(self, budget: Conserved | None) -> "PlantModel":
        return replace(self, balance=Balance.of(budget, self.layout).to(self.device) if budget else None)

    def times(self, first: int, last: int) -> Tensor:
        """The clock's inputs at these steps from a plan's start."""
        steps = torch.arange(first, last, device=self.device) + self.layout.history
        return self.clock[steps.clamp(0, len(self.clock) - 1)]

    def observe(self, past: Coded) -> Tensor:
        """The hidden state after a past at a plan's steps. Readings between them are interpolated."""
        if (substeps := self.layout.substeps) > 1:
            z = past.z.new_full((len(past), past.v.shape[1] * substeps + 1, past.z.shape[2]), torch.nan)
            z[:, ::substeps] = past.z
            past = Coded(interpolated(z), past.v.repeat_interleave(substeps, 1))
        return self.dynamics.estimate(past)

    def estimate(self, cases: Cases, elapsed: int = 0) -> Estimate:
        """From as much history as all the cases have.

        `elapsed` counts the plan's steps that have been taken.
        """
        cases, coding = cases.to(self.device), self.coding
        past = coding.encode(cases.latest(self.memory + 1).past, self.layout.history)
        known = min(self.memory, past.v.shape[1], int(cases.history.min()))
        times = self.times(elapsed - known, elapsed + cases.forecast.shape[1]).expand(len(cases), -1, -1)
        z = torch.cat([interpolated(past.z)[:, -known - 1, None], past.z[:, past.z.shape[1] - known :]], 1)
        output = cases.output[:, -1:]
        expected = coding.output.decode(z[:, -1:, coding.state.rank :], output.dtype).view_as(output)
        physical = {
            "state": cases.state[:, -1:],
            "output": expected.where(output.isnan(), output),
            "forecast": cases.forecast,
            "target": cases.target,
        }
        given = torch.cat([coding.disturbance.encode(flat(cases.forecast)), times[:, known:]], -1)
        return Estimate(
            x=self.observe(Coded(z, torch.cat([past.v[:, past.v.shape[1] - known :], times[:, :known]], -1))),
            given=given.repeat_interleave(self.layout.substeps, 1),
            reconstruction_error=coding.state.surplus(flat(cases.state)[:, -1]).nan_to_num().sqrt(),
            in_force=cases.in_force,
            phase=cases.phase,
            **{
                name: value.to(self.decoder.precision)
                for name, value in physical.items()
                if value is not None
            },
        )

    def simulate(self, estimate: Estimate, code: Tensor) -> Rollout:
        """The rollout under a control's code (cases, steps, m)."""
        return self.dynamics.simulate(estimate.x, self._inputs(estimate, code), estimate.drift)

    def predict_code(self, estimate: Estimate, code: Tensor, amplified: bool = False) -> Forecast:
        """For a search, which leaves out the amplification unless it asks: that takes two more rollouts."""
        forecast = self._forecast(estimate, code, self._inputs(estimate, code))
        return forecast if amplified else replace(forecast, amplified=None)

    def predict(self, estimate: Estimate, control: Tensor) -> Forecast:
        """The response to a control in physical units."""
        code = self.coding.control.encode(flat(control))
        return self._with_control(self.predict_code(estimate, code, amplified=True), control)

    def hindcast(
        self, windows: Runs, criteria: Criteria, fold: Tensor | None = None, history: int | None = None
    ) -> tuple[Estimate, Forecast]:
        """Logged windows, predicted from their cases and their inputs at the model's own steps.

        They are given at most so much `history`, and predicted without what was fitted to their `fold`.
        """
        layout, windows = self.layout, windows.to(self.device)
        estimate = self.estimate(
            Cases.from_logs(windows, criteria).latest(layout.history if history is None else history)
        )
        future = windows.between(layout.history * layout.substeps)
        v, control = self.coding.inputs(future), future.coarsened(layout.substeps).control
        v = torch.cat([v, estimate.given[..., self.coding.disturbance.rank :]], -1)
        forecast = self._forecast(estimate, self.coding.control.encode(flat(control)), v, fold)
        return estimate, self.as_read(self._with_control(forecast, control))

    def as_read(self, forecast: Forecast) -> Forecast:
        """With each reading held within its stops. Plans do not count on them, as only a sensor may stop."""
        if self.dynamics.stops is None:
            return forecast
        stops = torch.from_numpy(self.dynamics.stops).split(
            [self.coding.state.rank, self.coding.output.rank], 1
        )
        codes = forecast.codes
        held = {
            name: codes[name].clamp(*part.to(codes[name])) for name, part in zip(READINGS, stops, strict=True)
        }
        return replace(forecast, codes=codes | held)

    def _inputs(self, estimate: Estimate, code: Tensor) -> Tensor:
        held = code if self.layout.substeps == 1 else code.repeat_interleave(self.layout.substeps, 1)
        return torch.cat([held, estimate.given], -1)

    def _forecast(self, estimate: Estimate, code: Tensor, v: Tensor, fold: Tensor | None = None) -> Forecast:
        coding, dynamics = self.coding, self.dynamics
        rollout = dynamics.simulate(estimate.x, v, estimate.drift, fold)

        def response(bias: Tensor) -> Tensor:
            return dynamics.response(estimate.x, v, rollout.mean, bias, estimate.drift, fold)

        @cache
        def amplified() -> Tensor:
            up, down = (response(sign * self.error).square().sum(-1, keepdim=True) for sign in (1, -1))
            return 1 + up.maximum(down) / float(self.error.square().sum())

        state, output = rollout.mean.split([coding.state.rank, coding.output.rank], -1)
        if self.balance and estimate.drift is None:  # an unmeasured disturbance is not in the budget
            totals = self.balance.totals(
                estimate.state, self.decoder.whole("control", code), estimate.forecast
            )
            error = dynamics.error[: coding.state.rank].to(state)
            every = slice(self.layout.substeps - 1, None, self.layout.substeps)
            state = state.slice_scatter(
                self.balance.enforce(state[:, every], totals, coding.state, error),
                1,
                every.start,
                step=every.step,
            )
        start = Runs(
            estimate.state,
            code[:, :0],
            estimate.output,
            estimate.forecast,
            estimate.target,
            estimate.in_force,
            estimate.phase,
        )
        spread = rollout.variance + estimate.reconstruction_error.square()[:, None, None]
        return Forecast(
            self.decoder,
            start,
            {"state": state, "output": output, "control": code},
            spread,
            rollout.novelty,
            response,
            amplified if self.error.any() and not dynamics.affine else None,  # or all runs amplify alike
        )

    def _with_control(self, forecast: Forecast, control: Tensor) -> Forecast:
        """Where compression drops more from a control than from a logged one, that adds to the variance."""
        unseen = UNSEEN_EFFECT**2 * self.coding.control.surplus(flat(control)).mean(-1)
        return replace(forecast, spread=forecast.spread + unseen[:, None, None], control=control)
