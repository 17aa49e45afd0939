"""Checkpoints, from which training that was killed goes on.

Training is a series of `fit` calls with seeded work between them. A second attempt does that work again,
takes each finished fit from the journal, and resumes the unfinished one. Its clock skips their time.
"""

import math
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor

from pdeguard.errors import InputError, TrainingError
from pdeguard.io import store
from pdeguard.io.atomic import PathLike
from pdeguard.progress import announce
from pdeguard.training import budget, team

EVERY = 10.0  # seconds


@dataclass
class FitState:
    """How far one fit has come. Its random numbers follow from `step`, and its schedule from `done`."""

    job: str
    first_loss: float  # tells other data or another seed from the same
    step: int = 0
    done: float = 0.0
    seconds: float = 0.0
    usual_norm: float = 0.0


@dataclass
class Journal:
    folder: Path | None = None
    key: str = ""
    earlier: list[tuple[FitState, dict[str, Tensor]]] = field(default_factory=list)
    fits: list[tuple[FitState, dict[str, Tensor]]] = field(default_factory=list)
    skipped: float = 0.0
    written: float = field(default_factory=time.monotonic)
    clock: Callable[[], float] = field(default_factory=budget.clock.get)  # the caller's

    def now(self) -> float:
        return team.broadcast(self.clock() + self.skipped)

    def begin(self, fresh: FitState) -> tuple[FitState, dict[str, Tensor]]:
        """Where the next fit stands, and its tensors if an earlier attempt got that far."""
        state, tensors = self.earlier.pop(0) if self.earlier else (fresh, {})
        if state.job != fresh.job or not math.isclose(state.first_loss, fresh.first_loss, rel_tol=1e-4):
            state, tensors, self.earlier = fresh, {}, []
        if tensors:
            announce("Resuming from a checkpoint", 1.0)
        self.skipped += state.seconds
        self.fits.append((state, tensors))
        return state, tensors

    @property
    def due(self) -> bool:
        return self.folder is not None and time.monotonic() - self.written >= EVERY

    def keep(self, tensors: dict[str, Tensor]) -> None:
        """Note the running fit's tensors, and write the journal if that is due."""
        if self.folder is None or team.rank():
            return
        self.fits[-1] = self.fits[-1][0], {name: value.detach().clone() for name, value in tensors.items()}
        if self.due:
            config = {"key": self.key, "fits": [asdict(state) for state, _ in self.fits]}
            named = {
                f"{i}/{name}": value for i, (_, kept) in enumerate(self.fits) for name, value in kept.items()
            }
            store.save(self.folder, "checkpoint", config, named)
            self.written = time.monotonic()

    def read(self) -> None:
        """Take up the folder's journal. One that is damaged, or of other settings, is of no use."""
        try:
            config, named = store.load(self.folder or "", "checkpoint")
        except InputError:
            return
        for i, state in enumerate(config["fits"] if config["key"] == self.key else []):
            tensors = {
                name.partition("/")[2]: value for name, value in named.items() if name.startswith(f"{i}/")
            }
            self.earlier.append((FitState(**state), tensors))


_journal: ContextVar[Journal | None] = ContextVar("journal", default=None)


def journal() -> Journal:
    return _journal.get() or Journal()


@contextmanager
def training_run(output: PathLike | None, settings: Any) -> Iterator[None]:
    """Train in this block: with any other processes of `torchrun`, and with checkpoints beside `output`.

    A checkpoint serves only the same `settings`, a JSON value. It stays only after an interruption.
    """
    folder = None
    if output is not None:
        model = store.check_folder(output).resolve()
        folder = model.with_name(f".{model.name}.checkpoint")
    with team.process_group():
        current = Journal(folder, store.digest([settings, team.size()]))
        if folder is not None:
            current.read()
        tokens = _journal.set(current), budget.clock.set(current.now)
        try:
            yield
        except (InputError, TrainingError):
            _discard(folder)
            raise
        else:
            _discard(folder)
        finally:
            _journal.reset(tokens[0])
            budget.clock.reset(tokens[1])


def stamp(path: PathLike) -> list[int]:
    """What tells one version of a data file from the next, for the settings of `training_run`."""
    return [Path(path).stat().st_size, Path(path).stat().st_mtime_ns] if Path(path).exists() else []


def _discard(folder: Path | None) -> None:
    if folder is not None and not team.rank():
        shutil.rmtree(folder, ignore_errors=True)
