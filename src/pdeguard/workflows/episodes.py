"""Record a controller's episodes on any plant, and show one."""

from collections.abc import Callable, Mapping
from numbers import Integral
from typing import Any

import numpy as np

from pdeguard.control.controller import Action, Controller
from pdeguard.control.planner import Planner
from pdeguard.errors import InputError
from pdeguard.io.arrays import (
    Arrays,
    check_size,
    read_arrays,
)
from pdeguard.io.atomic import PathLike, check_page
from pdeguard.workflows.control import load_planner

__all__ = ["Episode", "report_episode"]


class Episode:
    """A `Controller` whose steps are recorded. Call `step` as you would the controller's, and then `end`.

    Arguments:
        planner, case: As for a `Controller`. A guard's case needs no target.
        steps: How many to record. A further step ends the record with its readings, and the loop goes on.
        guard: Whether each step brings another controller's move as `proposed`.
        recede, deadline, seed: As for a `Controller`.
        on_end: Called once the record is complete.
    """

    def __init__(
        self,
        planner: Planner,
        case: Mapping[str, Any],
        steps: int,
        *,
        guard: bool = False,
        recede: bool = True,
        deadline: float | None = None,
        seed: int = 0,
        on_end: Callable[[], None] = lambda: None,
    ) -> None:
        check_count("steps", steps)
        layout, objective = planner.model.plant.layout, planner.task.objective
        if not recede and steps > layout.steps:
            raise InputError(f"Without `recede` an episode has {layout.steps} steps at most, not {steps}.")
        check_size(f"An episode of {steps:,} steps", 32 * steps * layout.values // layout.steps)
        self._aimless = guard and not {"target", "target_output"} & case.keys()
        case = aimed(planner, case) if guard else case
        self.controller = Controller(planner, case, recede=recede, deadline=deadline, seed=seed)
        self.steps, self.guard, self.taken, self.ended = steps, guard, 0, False
        self._signals, self._on_end = planner.loop.signals, on_end
        self._upcoming = self._signals.upcoming(case)
        self._phase = float(case.get("phase", 0)) if planner.model.criteria.scheduled else 0.0

        frames = {"state": "state", "output": "output", "predicted_state": "state"}
        frames |= {"target": objective.of} if objective.follows else {}
        moves = {"disturbance": "disturbance"} | dict.fromkeys(
            ("control", "best_effort", "proposed"), "control"
        )
        self._record = {
            name: np.full((steps + (name in frames), *getattr(layout, role)), np.nan)
            for name, role in (frames | moves).items()
            if layout.size(role)
        }
        self._record |= {"margin": np.full(steps, np.nan), "slack": np.full(steps, np.nan)}
        self._record["accepted"] = np.zeros(steps, bool)
        self._causes, self._first_refusal = [""] * steps, ""
        self._read(case["initial"], case.get("initial_output"), None)

    def step(
        self,
        state: Any,
        *,
        output: Any = None,
        applied: Any = None,
        disturbance: Any = None,
        target: Any = None,
        proposed: Any = None,
    ) -> Action:
        """Decide the next control as `Controller.step` does, and record the step.

        Arguments:
            state, output: The readings now, shaped as one frame. NaN stands for one that was lost.
            applied: The control that was used at the last step, if it was not that step's best effort.
            disturbance, target: New ones from now on, as the case takes them.
            proposed: The other controller's move, in a guard's episode.
        """
        if not self.taken and self.guard == (proposed is None):
            raise InputError(
                "This episode is of a guard, so each step needs a `proposed` control."
                if self.guard
                else "This episode is of the controller alone. Leave `proposed` out, or make it a guard's."
            )
        if self.taken == self.steps:
            self.end(state, output=output, applied=applied)
        action = self.controller.step(
            state, output=output, applied=applied, disturbance=disturbance, target=target, proposed=proposed
        )
        if self.ended:
            return action
        self._read(state, output, applied)
        self._aimless &= target is None
        upcoming, now = self._signals.updated(self._upcoming, target, disturbance, []), self.taken
        self._put(now, control=action.best_effort, best_effort=action.best_effort, accepted=action.accepted)
        self._put(now, margin=action.margin, slack=action.slack, disturbance=upcoming.forecast[0])
        self._put(now, proposed=self._signals.control(proposed, "proposed", []))
        self._put(now + 1, predicted_state=action.predicted_state[1])
        self._put(now + 1, target=None if self._aimless else upcoming.target[0])
        self._causes[now] = action.reason.partition(":")[0]
        self._first_refusal = self._first_refusal or (action.reason and f"step {now}, {action.reason}")
        self._upcoming, self.taken = upcoming.next(action.best_effort), now + 1
        return action

    def end(self, state: Any, *, output: Any = None, applied: Any = None) -> None:
        """Record the readings that the last control led to. Before all its steps, it is cut short.

        Arguments:
            state, output: The readings now, shaped as one frame.
            applied: The last control, if it was not the best effort.
        """
        if not self.ended:
            self._read(state, output, applied)
            self.ended = True
            self._on_end()

    @property
    def arrays(self) -> Arrays:
        """EPISODES, of this one alone."""
        record = self._record | {
            "initial": self._record["state"][0],
            "cause": self._causes,
            "first_refusal": self._first_refusal,
            "steps": self.taken,
            "ended": self.ended,
            "phase": self._phase,
        }
        return {name: np.array([value]) for name, value in record.items()}

    def _read(self, state: Any, output: Any, applied: Any) -> None:
        readings = self._signals.readings(state, output, first=True, faults=[])
        state, output = np.split(readings, [self._record["state"][0].size])
        for name, values in (("state", state), ("output", output)):
            if name in self._record:  # the case's first readings stand where they are not given again
                known = self._record[name][self.taken].ravel()
                self._put(self.taken, **{name: np.where(np.isnan(values), known, values)})
        if self.taken and applied is not None:
            control = self._signals.control(applied, "applied", [])
            unknown = np.full_like(self._record["control"][0], np.nan)
            self._put(self.taken - 1, control=unknown if control is None else control)

    def _put(self, step: int, **values: Any) -> None:
        for name, value in values.items():
            if value is not None and name in self._record:
                self._record[name][step] = np.reshape(value, self._record[name].shape[1:])


def report_episode(
    planner: Planner | PathLike,
    episodes: PathLike | Mapping[str, Any],
    report: PathLike,
    *,
    episode: int | None = None,
) -> None:
    """Write an HTML page that shows one of EPISODES against its target and limits, and lists them all.

    Arguments:
        planner: The one that they were run on, or its folder.
        episodes: EPISODES, as arrays or a file.
        report: The `.html` file to write.
        episode: Its row, from 0. By default the one that came nearest to a limit, or furthest past it.
    """
    from pdeguard.report.episode import write_episode_page

    check_page(report)
    arrays = episodes if isinstance(episodes, Mapping) else read_arrays(episodes)
    write_episode_page(report, planner_of(planner), arrays, episode)


def aimed(planner: Planner, case: Mapping[str, Any]) -> Mapping[str, Any]:
    """A guard's case. A guard follows proposals, so the middle of the logs can stand in for its target."""
    objective = planner.task.objective
    if not objective.follows or {"target", "target_output"} & case.keys():
        return case
    middle = getattr(planner.model.support, objective.of).mean(0).cpu().numpy()
    return {**case, "target": middle.reshape(getattr(planner.model.plant.layout, objective.of))}


def planner_of(planner: Planner | PathLike) -> Planner:
    return planner if isinstance(planner, Planner) else load_planner(planner)


def check_count(name: str, count: Any, least: int = 1) -> None:
    if not isinstance(count, Integral) or count < least:
        raise InputError(f"`{name}` must be a whole number from {least}, not {count!r:.40}.")
