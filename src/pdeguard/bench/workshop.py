"""The logs, trained planners and results of one control table. Each is made once, and kept for later runs."""

import json
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from filelock import FileLock

from pdeguard.bench.options import Options
from pdeguard.bench.replays import Trial
from pdeguard.bench.study import Study
from pdeguard.bench.table import peak_memory
from pdeguard.control.planner import Planner
from pdeguard.control.settings import METHODS
from pdeguard.io.arrays import Arrays, read_arrays, write_arrays
from pdeguard.io.atomic import check_output, replacing
from pdeguard.io.pieces import write_pieces
from pdeguard.io.store import digest
from pdeguard.workflows.control import load_planner, train_planner

TRAINING = "training.json"


def kept(path: Path, make: Callable[[Path], object]) -> Path:
    """The file or folder `path`, which `make` writes unless it exists. Other processes wait for it."""
    if not path.exists():
        check_output(path).parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{path}.lock"):
            if not path.exists():
                with replacing(path) as draft:
                    make(draft)
    return path


@dataclass(frozen=True)
class Workshop:
    study: Study
    options: Options  # with a cache
    _planners: dict[str, Planner] = field(default_factory=dict)

    @contextmanager
    def logs(self) -> Iterator[Mapping[str, Any]]:
        """RUNS. Those in an HDF5 file stay there, and are read in pieces."""
        pieces = self.study.plant.logs(self.study.logs, self.options.seed)
        path = kept(self._data(f"logs{self.study.suffix}"), lambda draft: write_pieces(draft, pieces))
        if path.suffix == ".h5":
            import h5py

            with h5py.File(path, "r") as file:
                yield dict(file)
        else:
            yield read_arrays(path)

    @cached_property
    def cases(self) -> Arrays:
        return self._arrays("cases.npz", lambda: self.study.cases(self.options.seed))

    def training(self, method: str) -> dict[str, Any]:
        """The `minutes` that a planner's training took, and the process's `peak_memory` by its end."""
        return json.loads((self._trained(method) / TRAINING).read_bytes())

    def planner(self, method: str) -> Planner:
        if method not in self._planners:
            loaded = load_planner(self._trained(method), device=self.options.device)
            self._planners[method] = replace(loaded, settings=METHODS[method].settings)
        return self._planners[method]

    def trial(self, name: str, method: str, **settings: Any) -> Trial:
        """How a planner fares, with some of its settings changed."""
        planner = self.planner(method).using(**settings)

        def run() -> Trial:
            return self.study.trial(
                self.study.cases_for(name, self.cases),
                planner.model.criteria,
                lambda cases: Trial.of(planner, self.study.plant, cases),
            )

        return self._result(method, f"{name}-{digest(asdict(planner.settings))[:8]}", run)

    def _trained(self, method: str) -> Path:
        method = method if method in self.study.minutes else "default"

        def train(draft: Path) -> None:
            with self.logs() as logs:
                start, budget = time.monotonic(), self.options.training(self.study.minutes[method])
                train_planner(logs, self.study.plant.task(), draft, method=method, **budget)
            cost = {
                "minutes": (time.monotonic() - start) / 60,
                "peak_memory": [r.value for r in peak_memory(0)],
            }
            (draft / TRAINING).write_text(json.dumps(cost), encoding="utf-8")

        return kept(self._place(self.options, method), train)

    def _result(self, method: str, name: str, run: Callable[[], Trial]) -> Trial:
        """Results lie in their model's folder, so that they go when it is deleted."""
        path = self._trained(method) / "results" / f"{name}.npz"
        return Trial.restore(read_arrays(kept(path, lambda draft: write_arrays(draft, run().parts()))))

    def _arrays(self, name: str, make: Callable[[], Arrays]) -> Arrays:
        return read_arrays(kept(self._data(name), lambda draft: write_arrays(draft, make())))

    def _data(self, name: str) -> Path:
        """Simulated data serves every budget and device."""
        return self._place(replace(self.options, minutes=None, steps=None, device=None), name)

    def _place(self, options: Options, name: str) -> Path:
        place = options.folder(self.study.name, name)
        assert place is not None
        return place
