"""Record a controller's episodes on any plant, audit them, and show one."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np

from pdeguard.control.certify import episodes as audit
from pdeguard.control.certify.certificate import Certificate, Sample
from pdeguard.control.controller import Action, Controller
from pdeguard.control.planner import Planner
from pdeguard.errors import InputError
from pdeguard.io.arrays import (
    HDF5_SUFFIXES,
    Arrays,
    check_destination,
    check_size,
    joined,
    read_arrays,
    write_arrays,
)
from pdeguard.io.atomic import PathLike, check_page
from pdeguard.io.store import locked
from pdeguard.workflows.control import load_planner

__all__ = ["Episode", "LoopAudit", "report_episode"]

SUFFIXES = (".npz", *HDF5_SUFFIXES)  # which keep every digit, and arrays of text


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
        """See `Controller.step`."""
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
        """Record the readings that the last control led to. Before all its steps, it is cut short."""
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
        if self.taken:
            self._put(self.taken - 1, control=self._signals.control(applied, "applied", []))

    def _put(self, step: int, **values: Any) -> None:
        for name, value in values.items():
            if value is not None and name in self._record:
                self._record[name][step] = np.reshape(value, self._record[name].shape[1:])


class LoopAudit:
    """A fixed number of whole episodes, from which to certify a controller or a guard.

    Its first `start` spends a look in the model's ledger. From then on, every episode that is not run to
    its end counts as unsafe.

    Arguments:
        planner: A folder, in which the audit is saved; or a planner, which holds it until you save that.
        episodes, steps: How many episodes, and the steps of each.
        file: An `.npz` or HDF5 file for EPISODES, written as each one starts and ends. If it exists, its
            audit goes on.
        guarding: To audit the guard: a name and version for the controller that proposes the moves.
        recede, deadline, seed: As for a `Controller`. The certificate holds for these alone.
    """

    def __init__(
        self,
        planner: Planner | PathLike,
        episodes: int,
        steps: int,
        file: PathLike | None = None,
        *,
        guarding: str = "",
        recede: bool = True,
        deadline: float | None = None,
        seed: int = 0,
    ) -> None:
        check_count("episodes", episodes)
        check_count("steps", steps)
        if not isinstance(guarding, str):
            raise InputError(f"`guarding` is a name for the controller that proposes, not {guarding!r:.40}.")
        self._folder, self.planner = None if isinstance(planner, Planner) else planner, planner_of(planner)
        layout = self.planner.model.plant.layout
        check_size(f"{episodes:,} episodes", 32 * episodes * steps * layout.values // layout.steps)
        self._sample, self._file, self._batch = Sample("", int(episodes), int(steps), guarding), file, ""
        self._options: dict[str, Any] = {"recede": recede, "deadline": deadline, "seed": seed}
        self._saved: list[Arrays] = []  # by a program that ran before
        self._episodes: list[Episode] = []
        if file is not None:
            check_destination(file, SUFFIXES)
            if Path(file).exists():
                self._resume(file)

    @property
    def remaining(self) -> int:
        """The episodes that are yet to be started."""
        return self._sample.episodes - len(self._saved) - len(self._episodes)

    def open(self, case: Mapping[str, Any]) -> str:
        """Enter the audit in the ledger, if its controller takes a case like this. Returns the audit's name.

        `start` does so too.
        """
        return self._enter(self._episode(case).controller)

    def start(self, case: Mapping[str, Any]) -> Episode:
        """The next episode, for a case as a `Controller` takes it."""
        if not self.remaining:
            raise InputError(f"All {self._sample.episodes} episodes of this audit were started. Certify it.")
        episode = self._episode(case)
        self._enter(episode.controller)
        self._episodes.append(episode)
        self._write()
        return episode

    @property
    def arrays(self) -> Arrays:
        """EPISODES, of all that were started."""
        if not (self._saved or self._episodes):
            raise InputError("No episode of this audit was started. Call `start` first.")
        records = [episode.arrays for episode in self._episodes]
        for number, record in enumerate(records, len(self._saved)):
            row = {name: array[0] for name, array in record.items()}
            record["episode_id"] = np.array(
                [audit.episode_id(self.planner.fingerprint, self._batch, number, row)]
            )
        return joined(self._saved + records)

    def certify(self, confidence: float = 0.95, source: str = "this audit") -> Certificate:
        """The bound so far, naming the episodes' `source`. Asking again as they come in costs no look."""
        with self._editing() as planner:
            return audit.certify(planner, self.arrays, confidence, source)

    @contextmanager
    def _editing(self) -> Iterator[Planner]:
        """The planner with its latest ledger, which is then saved."""
        if self._folder is None:
            yield self.planner
            return
        with locked(self._folder):
            stored = load_planner(self._folder)
            if stored.identity(0) != self.planner.identity(0):
                raise InputError(f"The model in {self._folder} has changed since it was read. Audit it anew.")
            yield stored
            stored.save(self._folder)

    def _episode(self, case: Mapping[str, Any]) -> Episode:
        guard = bool(self._sample.guarding)
        return Episode(
            self.planner, case, self._sample.steps, guard=guard, on_end=self._write, **self._options
        )

    def _enter(self, controller: Controller) -> str:
        if self._batch:
            if controller.identity != self._sample.controller:
                raise InputError(
                    f"The episodes in {self._file} are another controller's. Give the same planning "
                    "settings, `recede`, `deadline` and `seed`, or another file."
                )
            return self._batch
        self._sample = replace(self._sample, controller=controller.identity)
        with self._editing() as planner:
            batch = planner.ledger.open(self._sample)
        self._batch = batch
        return batch

    def _resume(self, file: PathLike) -> None:
        arrays = read_arrays(file)
        try:
            batch, sample, numbers = audit.identified(self.planner, arrays)
        except InputError as error:
            raise InputError(
                f"{file} exists, and no audit can go on from it. Name another. ({error})"
            ) from None
        if replace(sample, controller="") != self._sample or numbers != list(range(len(numbers))):
            guarding = f", guarding {sample.guarding!r}" if sample.guarding else ""
            raise InputError(
                f"{file} is from an audit of {sample.episodes} episodes of {sample.steps} steps{guarding}. "
                "To go on with it, ask for the same and keep all its rows. Otherwise name another file."
            )
        self._batch, self._sample = batch, sample
        self._saved = [{name: array[row : row + 1] for name, array in arrays.items()} for row in numbers]

    def _write(self) -> None:
        if self._file is not None:
            write_arrays(self._file, self.arrays)


def report_episode(
    planner: Planner | PathLike,
    episodes: PathLike | Mapping[str, Any],
    report: PathLike,
    *,
    episode: int | None = None,
) -> None:
    """Write an HTML page that shows one of EPISODES against its target and limits, and lists them all.

    Arguments:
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
