"""The logs, trained planners and results of one control table. Each is made once, and kept for later runs."""

import json
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field, replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from pdeguard.baselines.baseline import Baseline, Lessons
from pdeguard.baselines.catalogue import BASELINES
from pdeguard.bench.cache import kept
from pdeguard.bench.control.baselines import steered, tuned
from pdeguard.bench.control.benchmark import Benchmark
from pdeguard.bench.control.replays import Trial
from pdeguard.bench.options import Options
from pdeguard.bench.table import peak_memory
from pdeguard.control.planner import Planner
from pdeguard.control.settings import METHODS
from pdeguard.io import store
from pdeguard.io.arrays import Arrays, read_arrays, write_arrays
from pdeguard.io.large_runs import write_pieces
from pdeguard.training.budget import Budget
from pdeguard.training.loop import seeded
from pdeguard.workflows.control import load_planner, train_planner

TRAINING = "training.json"
BASELINE_MINUTES = 1.0
QUICK = {"denoising": 2, "refinement": 2, "joins": 8, "tuning": 1}  # the most that a quick run allows
QUICK_ITERATIONS = 1  # of a baseline's inner loops


def _result(path: Path, run: Callable[[], Trial]) -> Trial:
    return Trial.restore(read_arrays(kept(path, lambda draft: write_arrays(draft, run().parts()))))


@dataclass(frozen=True)
class Artifacts:
    """All that rests on a planner lies in its folder, and so goes when that is deleted."""

    benchmark: Benchmark
    options: Options  # with a cache
    files: ExitStack  # closes what is opened
    _planners: dict[str, Planner] = field(default_factory=dict)

    @cached_property
    def logs(self) -> Mapping[str, Any]:
        """RUNS. Those in an HDF5 file stay there, and are read in pieces."""
        pieces = self.benchmark.plant.logs(self.benchmark.logs, self.options.seed)
        path = kept(self._data(f"logs{self.benchmark.suffix}"), lambda draft: write_pieces(draft, pieces))
        if path.suffix == ".h5":
            import h5py

            return dict(self.files.enter_context(h5py.File(path, "r")))
        return read_arrays(path)

    @cached_property
    def cases(self) -> Arrays:
        return self._arrays("cases.npz", lambda: self.benchmark.cases(self.options.seed))

    def training(self, method: str) -> dict[str, Any]:
        """The `minutes` that a planner's training took, and the process's `peak_memory` by its end."""
        return json.loads((self._trained(method) / TRAINING).read_bytes())

    def planner(self, method: str, **changes: Any) -> Planner:
        """With its method's present settings, but for some changes."""
        if method not in self._planners:
            loaded = load_planner(self._trained(method), device=self.options.device)
            self._planners[method] = replace(loaded, settings=METHODS[method].settings)
        planner = self._planners[method].using(**changes)
        capped = {key: min(getattr(planner.settings, key), most) for key, most in QUICK.items()}
        return planner.using(**capped) if self.options.quick else planner

    def trial(self, name: str, method: str, **settings: Any) -> Trial:
        """How a planner fares, with some of its settings changed."""
        planner = self.planner(method, **settings)

        def run() -> Trial:
            return self.benchmark.trial(
                self.benchmark.cases_for(name, self.cases),
                planner.model.criteria,
                lambda cases: Trial.of(planner, self.benchmark.plant, cases),
            )

        file = f"{name}-{store.digest(asdict(planner.settings))[:8]}.npz"
        return _result(self._trained(method) / "results" / file, run)

    def baseline(self, name: str) -> tuple[Trial, dict[str, Any]]:
        """How a baseline fares, and the `settings` and training `minutes` that it had."""

        @cache
        def learned() -> Baseline:
            return self._learned(name)

        def choose(draft: Path) -> None:
            count, seed = 1 if self.options.quick else self.benchmark.validation, self.options.seed + 1
            validation = self._arrays("validation.npz", lambda: self.benchmark.plant.cases(count, seed))
            draft.write_text(json.dumps(tuned(name, learned(), self.benchmark, validation)), encoding="utf-8")

        def run() -> Trial:
            return steered(learned(), settings, self.benchmark, self.benchmark.cases_for(name, self.cases))

        settings = json.loads(kept(self._baseline_folder(name) / "settings.json", choose).read_bytes())
        minutes = store.load(self._baseline_folder(name) / "network", "baseline")[0]["minutes"]
        return _result(self._baseline_folder(name) / "result.npz", run), {
            "settings": settings,
            "minutes": minutes,
        }

    def _learned(self, name: str) -> Baseline:
        """A baseline with its networks trained."""
        lessons, options = self._lessons, self.options
        with seeded(options.seed):
            baseline = BASELINES[name][0](lessons).to(lessons.model.plant.device)

        def train(draft: Path) -> None:
            start, budget = time.monotonic(), options.training(BASELINE_MINUTES)
            with seeded(options.seed):
                baseline.learn(
                    Budget.of(budget["minutes"], budget["steps"], default_minutes=BASELINE_MINUTES)
                )
            store.save(draft, "baseline", {"minutes": (time.monotonic() - start) / 60}, baseline.state_dict())

        baseline.load_state_dict(
            store.load(kept(self._baseline_folder(name) / "network", train), "baseline")[1]
        )
        return baseline.eval()

    @cached_property
    def _lessons(self) -> Lessons:
        return Lessons(
            self.planner("default").model, self.logs, QUICK_ITERATIONS if self.options.quick else None
        )

    def _baseline_folder(self, name: str) -> Path:
        return self._trained("default") / "baselines" / name.lower()

    def _trained(self, method: str) -> Path:
        def train(draft: Path) -> None:
            logs, budget = self.logs, self.options.training(self.benchmark.minutes)
            start = time.monotonic()
            train_planner(logs, self.benchmark.plant.task(), draft, method=method, **budget)
            cost = {
                "minutes": (time.monotonic() - start) / 60,
                "peak_memory": [r.value for r in peak_memory(0)],
            }
            (draft / TRAINING).write_text(json.dumps(cost), encoding="utf-8")

        return kept(self._place(self.options, method), train)

    def _arrays(self, name: str, make: Callable[[], Arrays]) -> Arrays:
        return read_arrays(kept(self._data(name), lambda draft: write_arrays(draft, make())))

    def _data(self, name: str) -> Path:
        """Simulated data serves every budget and device."""
        return self._place(replace(self.options, minutes=None, steps=None, device=None), name)

    def _place(self, options: Options, name: str) -> Path:
        place = options.folder(self.benchmark.name, name)
        assert place is not None
        return place
