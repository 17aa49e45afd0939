"""Certify a controller or a guard from whole episodes on any plant."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from pdeguard.control.certify import episodes as audit
from pdeguard.control.certify.certificate import Certificate, Sample
from pdeguard.control.controller import Controller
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
from pdeguard.io.atomic import PathLike
from pdeguard.io.store import locked
from pdeguard.workflows.control import load_planner
from pdeguard.workflows.episodes import Episode, check_count, planner_of

__all__ = ["LoopAudit"]

SUFFIXES = (".npz", *HDF5_SUFFIXES)  # which keep every digit, and arrays of text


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
        """The bound so far. Asking again as the episodes come in costs no look.

        Arguments:
            confidence: The chance that the bound holds, between 0 and 1.
            source: A name for where the episodes were run, which the certificate quotes.
        """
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
