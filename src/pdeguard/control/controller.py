"""A controller that plans again from each observed state, starting from its last plan."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pdeguard.control.data.cases import Cases, shaped
from pdeguard.control.data.runs import flat
from pdeguard.control.models.forecast import Forecast
from pdeguard.control.models.surrogate import Situation, Surrogate
from pdeguard.control.optimize.refine import Predictor, descend
from pdeguard.control.optimize.switching import settle
from pdeguard.control.planner import Planner
from pdeguard.control.safety.verdict import verdict
from pdeguard.errors import InputError
from pdeguard.io.arrays import as_array

FORGETTING = 0.5  # the weight of the newest surprise in the running estimates
FLUCTUATION = 0.3  # the share of recent surprises that adds to the doubt
LINEARISE_UP_TO = 2500  # control values times steps; past it, a Jacobian costs more than it saves
LINEAR_ITERATIONS, PLAIN_ITERATIONS, STIFFNESS = 16, 6, 3.0


@dataclass(frozen=True)
class Action:
    """One step's decision. `control` is NaN where no safe plan was found, and `reason` says why."""

    control: np.ndarray
    best_effort: np.ndarray
    accepted: bool
    reason: str
    plan: np.ndarray  # the best effort for all the steps ahead
    predicted_state: np.ndarray


class Controller:
    """Feedback for one case, whose arrays are those of CASES without the first axis.

    What the model fails to predict is taken to persist, and widens the margin as it fluctuates. The horizon
    shrinks toward the case's last step; with `recede` it stays whole, and the controller runs without end.
    No certificate of open-loop plans covers it.
    """

    def __init__(
        self, planner: Planner, case: Mapping[str, Any], *, recede: bool = False, seed: int = 0
    ) -> None:
        self._planner, self._surrogate, self._recede = planner, planner.model.surrogate, recede
        if recede and self._surrogate.clock.times.numel():
            raise InputError(
                "This plant changes with time, so its model ends with its logs. Leave `recede` off."
            )
        arrays = {name: as_array(value)[None] for name, value in case.items()}
        self._case = Cases.of(arrays, planner.model.criteria)
        plan = torch.from_numpy(planner.plan(arrays, seed)["best_effort"]).to(self._surrogate.device)
        self._plan, self._taken = plan, 0
        self._drift = torch.zeros(1, len(self._surrogate.dynamics.scale), device=plan.device)
        self._fluctuation = self._drift.new_zeros(1)
        self._situation: Situation | None = None

    @torch.no_grad()
    def step(
        self,
        state: Any,
        *,
        output: Any = None,
        applied: Any = None,
        disturbance: Any = None,
        target: Any = None,
    ) -> Action:
        """Decide the next control from the `state`, and any `output`, observed now.

        `applied` is the control that was used at the last step, if it was not that step's best effort.
        `disturbance` is a new forecast for the steps ahead, and `target` a new target for them.
        """
        surrogate, judge = self._surrogate, self._planner.judge
        if self._taken == surrogate.layout.steps and not self._recede:
            raise InputError(
                f"The case's {self._taken} steps are over. Start a new controller, or use `recede`."
            )
        case, plan = self._observe(state, output, applied)
        if disturbance is not None:
            case = replace(case, forecast=_one(disturbance, "disturbance", case.forecast))
        if target is not None and case.target is not None:
            given = _one(target, "target", case.target, allow_nan=True)
            case = replace(case, target=given)
        situation = surrogate.situate(case, 0 if self._recede else self._taken)
        if self._situation is not None:
            last = surrogate.coding.control.encode(flat(case.control[:, -1:]).to(surrogate.device))
            expected, _, _ = surrogate.roll(
                replace(self._situation, given=self._situation.given[:, :1]), last
            )
            surprise = situation.z[:, -1] - expected[:, 0]
            self._drift = self._drift + FORGETTING * surprise
            self._fluctuation = self._fluctuation.lerp(surprise.square().sum(1), FORGETTING)
        lost = (situation.lost.square() + FLUCTUATION**2 * self._fluctuation).sqrt()
        situation = replace(situation, drift=self._drift, lost=lost)

        code = surrogate.coding.control.encode(flat(plan))
        if code.numel() * code.shape[1] <= LINEARISE_UP_TO:
            code = descend(
                judge, situation, code, LINEAR_ITERATIONS, STIFFNESS, _linearise(surrogate, situation, code)
            )
        else:
            code = descend(judge, situation, code, PLAIN_ITERATIONS, STIFFNESS, surrogate.predict_code)
        plans = verdict(judge, case, situation, settle(judge, situation, code))
        self._case, self._situation, self._taken = case, situation, self._taken + 1
        self._plan = torch.from_numpy(plans["best_effort"]).to(surrogate.device)
        return Action(
            control=plans["control"][0, 0],
            best_effort=plans["best_effort"][0, 0].copy(),
            accepted=bool(plans["accepted"][0]),
            reason=str(plans["reason"][0]),
            plan=plans["best_effort"][0].copy(),
            predicted_state=plans["predicted_state"][0],
        )

    def _observe(self, state: Any, output: Any, applied: Any) -> tuple[Cases, Tensor]:
        """The case and the last plan, moved on to the present step."""
        case, plan = self._case, self._plan
        now = _one(state, "state", case.state[:, -1])[:, None]
        measured = torch.full_like(case.output[:, -1:], torch.nan)
        if output is not None:
            measured = _one(output, "output", case.output[:, -1])[:, None]
        elif self._taken and measured.numel():
            raise InputError(
                "This plant has outputs, so each step after the first needs the measured `output`."
            )
        if not self._taken:
            first = measured if output is not None else case.output[:, -1:]
            return replace(
                case,
                state=torch.cat([case.state[:, :-1], now], 1),
                output=torch.cat([case.output[:, :-1], first], 1),
            ), plan

        def onward(steps: Tensor) -> Tensor:
            return torch.cat([steps[:, 1:], steps[:, -1:]], 1) if self._recede else steps[:, 1:]

        def extended(past: Tensor, latest: Tensor, spare: int) -> Tensor:
            return torch.cat([past, latest], 1)[:, -(self._surrogate.dynamics.lags + spare) :]

        used = plan[:, 0].cpu() if applied is None else _one(applied, "applied", plan[:, 0])
        tracks = case.target is not None and self._planner.task.objective.follows == "track"
        moved = Cases(
            state=extended(case.state, now, 1),
            control=extended(case.control, used[:, None], 0),
            output=extended(case.output, measured, 1),
            disturbance=extended(case.disturbance, case.forecast[:, :1], 0),
            forecast=onward(case.forecast),
            in_force=None if case.in_force is None else used,
            target=onward(case.target) if tracks and case.target is not None else case.target,
        )
        return moved, onward(plan)


def _one(value: Any, name: str, like: Tensor, allow_nan: bool = False) -> Tensor:
    """One case's array as a batch of one, in the shape of `like`."""
    return shaped({name: as_array(value)[None]}, name, tuple(like.shape), allow_nan=allow_nan)


def _linearise(surrogate: Surrogate, situation: Situation, code: Tensor) -> Predictor:
    """The dynamics to first order around one control, from a single batch of nudged rollouts."""
    nudge = 0.02 * surrogate.coding.control.spread.expand_as(code).flatten()
    nudged = torch.cat([code, code + nudge.diag().view(-1, *code.shape[1:])])
    z, doubt, novelty = surrogate.roll(situation.repeat(len(nudged)), nudged)
    values = torch.cat([z.flatten(1), novelty[:, None]], 1)
    slope = (values[1:] - values[0]) / nudge[:, None]

    def predict(situation: Situation, other: Tensor) -> Forecast:
        moved = torch.addmm(values[:1], (other - code).flatten(1), slope)
        return surrogate.describe(situation, other, moved[:, :-1].view_as(z[:1]), doubt[:1], moved[:, -1])

    return predict
