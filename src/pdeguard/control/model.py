"""Everything that training learned, and the margins that follow from it."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import torch

from pdeguard.control.data.logs import Logs
from pdeguard.control.data.marks import distinctive, marks_of, recur
from pdeguard.control.data.runs import READINGS, Selection
from pdeguard.control.models.parametric.stack import Stack
from pdeguard.control.models.plant import PlantModel
from pdeguard.control.optimize.problem import CostScale, PlanningProblem
from pdeguard.control.proposals.diffusion import Diffusion
from pdeguard.control.proposals.prior import ControlPrior
from pdeguard.control.safety.hindcast import HeldOut, Hindcast, Totals
from pdeguard.control.safety.margin import Margin
from pdeguard.control.safety.support import Support
from pdeguard.control.settings import Settings
from pdeguard.control.task.actuators import Actuators
from pdeguard.control.task.criteria import Criteria, Side
from pdeguard.control.task.sections import Task
from pdeguard.errors import InputError

MOST_WINDOWS = 2500  # that a margin is calibrated on, unless its coverage needs more


@dataclass(frozen=True)
class Findings:
    """What training found out about the logs."""

    feedback: bool
    obstacles: list[str]  # why no plan can be trusted
    interval: float | None = None  # seconds in a step, where they are known


@dataclass(frozen=True)
class Model:
    criteria: Criteria
    plant: PlantModel
    reference: Stack | None  # ARX on the same logs; a planner of format 1 or 2 has none
    loop_stack: Stack | None  # for the closed loop, if one is faster or better over the first steps
    diffusion: Diffusion | None
    prior: ControlPrior
    support: Support
    margin: Margin
    scale: CostScale
    held_out: HeldOut  # kept so that a new limit, or a shorter history, needs no training
    marks: np.ndarray  # of the training logs
    findings: Findings
    origin: str = ""  # the hash of the older format's folder that it was migrated from, until it is changed
    actuators: Actuators = field(init=False)

    def __post_init__(self) -> None:
        actuators = Actuators.of(
            self.task, self.plant.layout, self.support.control, self.held_out.runs.control
        )
        object.__setattr__(self, "actuators", actuators.to(self.plant.device))

    @property
    def task(self) -> Task:
        return self.criteria.task

    def counted_history(self, steps: int) -> int:
        """The history that a margin is calibrated for, where a case brings so many steps: at most those."""
        enough = min(self.plant.layout.history, self.plant.memory)
        if steps >= enough:
            return self.plant.layout.history
        return steps if steps <= 4 else steps - steps % 4

    def margin_with(self, history: int) -> Margin:
        """The margin for cases with so many steps of history."""
        history = self.counted_history(history)
        return (
            self.margin
            if history == self.plant.layout.history
            else self._calibrated("margin", self.criteria.sides, history)
        )

    def band(self, history: int) -> tuple[Margin, Margin]:
        """The margins above and below every value of the state, and then of any output."""
        names = [name for name in READINGS if self.plant.layout.size(name)]
        upper, lower = (
            self._calibrated(
                sign,
                [Side(name, sign, torch.zeros(1), Selection(name, slice(None)), False) for name in names],
                self.counted_history(history),
            )
            for sign in (1, -1)
        )
        return upper, lower

    def problem(self, settings: Settings, history: int | None = None) -> PlanningProblem:
        margin = self.margin if history is None else self.margin_with(history)
        diffusion = self.diffusion if settings.proposals else None
        parts = self.support, self.scale, self.prior, diffusion, settings.margin_scale, settings.caution
        return PlanningProblem(self.criteria, self.plant, self.actuators, margin, *parts)

    @cached_property
    def for_a_loop(self) -> "Model":
        """The same, on the loop's stack if there is one, with its own margin."""
        if self.loop_stack is None:
            return self
        plant = PlantModel(
            self.plant.layout, self.plant.coding, self.loop_stack, self.plant.clock, self.plant.balance
        )
        margin, scale, totals = calibration(self.held_out.pieces(), plant, self.criteria)
        support = Support(**self.support.state_dict() | {"novelty": totals.novelty.quantile(0.99)})
        return replace(
            self, plant=plant, loop_stack=None, diffusion=None, margin=margin, scale=scale, support=support
        )

    def has_seen(self, logs: Logs) -> bool:
        """Whether the model was trained or calibrated on a part of these logs."""
        ranges = self.support.state, self.support.control
        windows = logs[logs.spaced(min(int(2 * logs.shares.sum()) + 1, 20_000))]
        marks = np.concatenate([marks_of(chunk, *ranges) for chunk in windows.chunks()])
        return recur(self.marks, marks)

    def recalibrated(self, task: Task, more: Logs | None = None) -> "Model":
        """The same plant under new limits or a new coverage, with any `more` calibration runs."""
        aims = ("of", "channels", "region", "reduce", "follows")
        layout = self.plant.layout
        if (
            task.plant.model_copy(update={"horizon": None})
            != self.task.plant.model_copy(update={"horizon": None})
            or task.horizon not in (None, layout.steps)
            or any(getattr(task.objective, key) != getattr(self.task.objective, key) for key in aims)
        ):
            raise InputError(
                "Calibration can change limits, ranges and coverage, but this task also changes [plant] or "
                "what [objective] aims at. Train a new model for it."
            )
        held_out, marks = self.held_out, self.marks
        if more is not None:
            if self.has_seen(more):
                raise InputError(
                    "These runs hold logs that the model was trained or calibrated on, which "
                    "would make its margin "
                    "too narrow. Give only runs that it has not seen."
                )
            added = HeldOut.join(
                list(held_out_pieces(more, np.arange(len(more)), np.full(len(more), -1), task))
            )
            held_out = HeldOut.join([held_out, added])
            marks = np.r_[marks, distinctive(marks_of(added.runs, self.support.state, self.support.control))]
        criteria, plant = Criteria(task, layout), self.plant.conserving(task.budget)
        if plant.balance:
            plant.balance.check(held_out.runs[:500].coarsened(layout.substeps).to(plant.device))
        margin, scale, _ = calibration(held_out.pieces(), plant, criteria)
        return replace(
            self,
            criteria=criteria,
            plant=plant,
            margin=margin,
            scale=scale,
            held_out=held_out,
            marks=marks,
            origin="",
        )

    @cached_property
    def _margins(self) -> dict[tuple, Margin]:
        return {}

    def _calibrated(self, kind: str | int, sides: list[Side], history: int) -> Margin:
        if (kind, history) not in self._margins:
            hindcast = Hindcast.of(self.held_out.pieces(), self.plant, self.criteria, sides, history)
            self._margins[kind, history] = Margin.calibrate(
                hindcast, sides, self.task.margin.coverage, tilted=kind == "margin"
            )
        return self._margins[kind, history]


def calibration(
    pieces: Iterable[HeldOut], plant: PlantModel, criteria: Criteria
) -> tuple[Margin, CostScale, Totals]:
    hindcast = Hindcast.of(pieces, plant, criteria)
    margin = Margin.calibrate(hindcast, criteria.sides, criteria.task.margin.coverage)
    weights = hindcast.totals.share * margin.weights(hindcast.scores(criteria.sides))
    return margin, CostScale.fit(hindcast.totals, weights, criteria), hindcast.totals


def held_out_pieces(
    logs: Logs, unseen: np.ndarray, fold: np.ndarray, task: Task, most: int | None = None
) -> Iterable[HeldOut]:
    """Some of the `unseen` windows, spread evenly. Of a series, a few in each horizon say as much as all."""
    enough = max(MOST_WINDOWS, int(2 / (1 - task.margin.coverage)))
    picked = unseen[
        logs[unseen].spaced(min(most or enough, enough, max(int(8 * logs[unseen].shares.sum()), 500)))
    ]
    windows = logs[picked]
    shares, start = torch.from_numpy(windows.shares), 0
    for runs in windows.chunks():
        rows = slice(start, start := start + len(runs))
        yield from HeldOut(runs, torch.from_numpy(fold[picked[rows]]), shares[rows]).pieces()
