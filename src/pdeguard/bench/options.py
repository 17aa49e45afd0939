"""What every benchmark can be told."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from pdeguard.errors import unknown
from pdeguard.io.store import digest

QUICK_STEPS = 3
PACKAGE = Path(__file__).parents[1]


@dataclass(frozen=True)
class Options:
    minutes: float | None = None  # for each model, instead of the benchmark's own budget
    steps: int | None = None
    seed: int = 0
    device: str | None = None
    quick: bool = False  # few steps, logs and cases: a check that all runs, whose figures mean nothing
    methods: tuple[str, ...] = ()  # all, unless some are named
    cache: Path | None = None  # a folder that keeps finished work for the next run
    contexts: Path | None = None  # for a field problem, a file of test contexts instead of fresh ones
    data: Path | None = None  # the folder of the measured plants
    plants: tuple[str, ...] = ()  # for a table of several plants: all, unless some are named
    held_back: bool = False  # the plants that are kept to test a finished design, instead of the others

    def training(self, minutes: float | None = None) -> dict[str, Any]:
        """The arguments for training one model whose usual budget is `minutes`."""
        steps = QUICK_STEPS if self.quick and self.steps is None and self.minutes is None else self.steps
        minutes = self.minutes if self.minutes is not None or steps is not None else minutes
        return {"minutes": minutes, "steps": steps, "seed": self.seed, "device": self.device}

    def chosen(self, methods: Iterable[str]) -> list[str]:
        """Those of a table's methods that were asked for, in any letter case."""
        return _named("method", self.methods, methods)

    def chosen_plants(
        self, usual: Iterable[str], held_back: Iterable[str] = (), others: Iterable[str] = ()
    ) -> list[str]:
        """Those of a table's plants that were asked for. Only the `usual` ones run unasked."""
        if self.plants:
            return _named("plant", self.plants, [*usual, *held_back, *others])
        return list(held_back if self.held_back else usual)

    def folder(self, problem: str, name: str) -> Path | None:
        """Where one piece of finished work is kept. Other code, budgets and seeds have other places."""
        return self._place(problem, name, [_source(PACKAGE), self.training()])

    def untrained_folder(self, problem: str, name: str, *packages: str) -> Path | None:
        """The same for work that needs no training, and rests only on the code in these subpackages."""
        return self._place(problem, name, [[_source(PACKAGE / package) for package in packages], self.seed])

    def _place(self, problem: str, name: str, causes: list[Any]) -> Path | None:
        key = digest([*causes, self.quick])[:10]
        return None if self.cache is None else self.cache / f"{problem}-{key}" / name


def _named(kind: str, asked: tuple[str, ...], names: Iterable[str]) -> list[str]:
    known = {name.lower(): name for name in names}
    for name in asked:
        if name.lower() not in known:
            raise unknown(kind, name, known)
    return [name for key, name in known.items() if not asked or key in map(str.lower, asked)]


@cache
def _source(package: Path) -> str:
    """A hash of all a package's code, since any of it may bear on a figure."""
    return digest([file.read_text(encoding="utf-8") for file in sorted(package.rglob("*.py"))])
