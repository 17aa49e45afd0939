"""One plant of the closed-loop table: its logs, and each method's score. All but our own are kept."""

import json
import tempfile
from collections.abc import Callable
from dataclasses import asdict, replace
from functools import cached_property
from pathlib import Path

from pdeguard.bench.cache import kept
from pdeguard.bench.loops import episodes
from pdeguard.bench.loops.environment import Environment
from pdeguard.bench.loops.episodes import Method, Score
from pdeguard.bench.loops.packages import require
from pdeguard.bench.loops.peer import Peer
from pdeguard.bench.loops.process_loop import ProcessLoop
from pdeguard.bench.options import Options
from pdeguard.control.planner import Planner
from pdeguard.io.arrays import Arrays, read_arrays, write_arrays
from pdeguard.problems.process.catalogue import process_named
from pdeguard.workflows.control import train_planner

MINUTES = 2.0
RUNS, FEW_RUNS, EPISODES = 300, 30, 20
QUICK_STEPS = 5
SOURCES = ("bench/loops", "bench/series", "problems/process")  # all that the logs and the peers rest on


def environment_named(name: str) -> Environment:
    """A public plant, or any process plant."""
    if name in ("cstr", "four_tank"):
        require("casadi", "diffrax", "do_mpc", "pcgym")
        from pdeguard.bench.loops.pcgym_plants import FourTanks, Reactor

        return Reactor() if name == "cstr" else FourTanks()
    if name == "kuramoto":
        require("controlgym")
        from pdeguard.bench.loops.kuramoto import KuramotoSivashinsky

        return KuramotoSivashinsky()
    if name == "pendulum":
        from pdeguard.bench.loops.pendulum import Pendulum

        return Pendulum()
    return ProcessLoop(process_named(name))


class LoopBench:
    """`runs` is how many of the logged runs a method may learn from, and `count` its number of episodes."""

    def __init__(self, name: str, options: Options) -> None:
        self.name, self.environment = name, environment_named(name)
        self._scratch = tempfile.TemporaryDirectory()
        self.options = replace(options, cache=Path(options.cache or self._scratch.name))

    def logs(self, runs: int = RUNS) -> Arrays:
        return {name: values[:runs] for name, values in self._logs.items()}

    def train(self, runs: int = RUNS) -> Planner:
        return train_planner(
            self.logs(runs), self.environment.scenario.task(), **self.options.training(MINUTES)
        )

    def play(self, method: Method, count: int = EPISODES) -> Score:
        count, steps = (1, QUICK_STEPS) if self.options.quick else (count, 0)
        return episodes.play(self.environment, method, count, self.options.seed, steps)

    def nothing(self, count: int = EPISODES) -> Score:
        return self._kept(f"nothing-{count}", lambda: self.play(episodes.nothing, count))

    def peer(self, runs: int = RUNS, count: int = EPISODES) -> Score:
        return self._kept(f"peer-{runs}-{count}", lambda: self.play(self.peer_method(runs), count))

    def oracle(self, count: int = EPISODES) -> Score:
        return self._kept(f"oracle-{count}", lambda: self.play(lambda plant, case: plant.oracle(), count))

    def peer_method(self, runs: int = RUNS) -> Method:
        return Peer(self.environment.scenario, self.logs(runs)).policy

    @cached_property
    def _logs(self) -> Arrays:
        runs = FEW_RUNS if self.options.quick else RUNS

        def record(draft: Path) -> None:
            write_arrays(draft, episodes.record(self.environment, runs, self.options.seed))

        return read_arrays(kept(self._place("logs.npz"), record))

    def _kept(self, name: str, run: Callable[[], Score]) -> Score:
        path = kept(self._place(f"{name}.json"), lambda draft: draft.write_text(json.dumps(asdict(run()))))
        return Score(**json.loads(path.read_bytes()))

    def _place(self, name: str) -> Path:
        place = self.options.untrained_folder(f"loop-{self.name}", name, *SOURCES)
        assert place is not None
        return place
