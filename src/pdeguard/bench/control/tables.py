"""A whole control table: the planners against their targets, the baselines, and what each part buys."""

import tempfile
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from pdeguard.baselines.catalogue import BASELINES
from pdeguard.bench.control.artifacts import Artifacts
from pdeguard.bench.control.benchmark import Benchmark
from pdeguard.bench.control.replays import Trial
from pdeguard.bench.options import Options
from pdeguard.bench.plots.tradeoff import tradeoff
from pdeguard.bench.table import Comparison, Row, Table
from pdeguard.conformal.failure import failure_bound
from pdeguard.control.settings import METHODS
from pdeguard.report.page import Section

Figures = dict[str, float | str]

PLANNERS = ("SafeDiffCon", "default")
ABLATIONS: dict[str, dict[str, Any]] = {
    "no-margin": {"margin_scale": 0.0},
    "no-diffusion": {"proposals": 0},
    "no-splicing": {"joins": 0},
    "no-refinement": {"refinement": 0},
    "with-guidance": {"guidance": METHODS["safediffcon"].settings.guidance},
    "with-fine-tuning": {"tuning": METHODS["safediffcon"].settings.tuning},
    "half-margin": {"margin_scale": 0.5},
    "double-margin": {"margin_scale": 2.0},
}
NOTES = [
    "Every figure comes from the simulator's response. J counts a refused case by its best effort.",
    "Where methods are compared, so do the unsafe shares R and the mean violation SVM.",
]
BASELINE_NOTE = (
    "A method with feedback sees the plant's state as it goes; the others fix the whole control first. The "
    "baselines share the default's logs, compression, dynamics and denoiser. Their settings were chosen by "
    "simulating validation cases, and they never refuse."
)


def bench_control(benchmark: Benchmark, options: Options) -> Table:
    """Train what the chosen methods need, and try each on the same cases."""
    names = _chosen(benchmark, options)
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as files:
        artifacts = Artifacts(benchmark, replace(options, cache=options.cache or Path(scratch)), files)
        trials, setups = {}, {}
        for name in names:
            if name in BASELINES:
                trials[name], setups[name] = artifacts.baseline(name)
            else:
                trials[name] = _planned(artifacts, name)
        return _table(artifacts, trials, setups)


def _chosen(benchmark: Benchmark, options: Options) -> list[str]:
    baselines = [name for name, (_, tables) in BASELINES.items() if benchmark.name in tables]
    names = [*baselines, *PLANNERS, *ABLATIONS]
    sets = {"baselines": baselines, "ablations": ["default", *ABLATIONS]}
    asked = {name for choice in options.chosen([*names, *sets]) for name in sets.get(choice, [choice])}
    return [name for name in names if name in asked]


def _planned(artifacts: Artifacts, name: str) -> Trial:
    return artifacts.trial(
        name.lower(), "default" if name in ABLATIONS else name.lower(), **ABLATIONS.get(name, {})
    )


def _table(artifacts: Artifacts, trials: dict[str, Trial], setups: dict[str, dict[str, Any]]) -> Table:
    benchmark, rows, sections, notes = artifacts.benchmark, [], [], [*NOTES, *artifacts.benchmark.notes]
    for name in (name for name in reversed(PLANNERS) if name in trials):
        rows += benchmark.rows(name.lower(), trials[name], artifacts.cases) + _training_rows(
            artifacts, name.lower()
        )
    if "default" in trials:
        rows += benchmark.simulator_rows(artifacts.logs)
        sections += benchmark.sections(artifacts.planner("default"), artifacts.logs)

    groups = {
        title: {name: _figures(trial[group], benchmark) for name, trial in trials.items()}
        for title, group in benchmark.groups(artifacts.cases).items()
    }
    (title, main), *others = groups.items()
    methods = [name for name in trials if name not in ABLATIONS]
    comparisons = [
        Comparison(
            f"Methods on {title}", {n: _feedback(n) | main[n] | _published(n, benchmark) for n in methods}
        ),
        *(Comparison(f"Methods on {other}", {n: part[n] for n in methods}) for other, part in others),
        Comparison("The baselines' settings", {name: _setup(**setup) for name, setup in setups.items()}),
    ]
    if setups:
        notes.append(BASELINE_NOTE)
    if trials.keys() & ABLATIONS:
        changes = {name: ABLATIONS.get(name, {}) for name in trials if name in ("default", *ABLATIONS)}
        scales = {name: change.get("margin_scale", 1.0) for name, change in changes.items()}
        ablated = {name: {"margin scale": scale} | main[name] for name, scale in scales.items()}
        comparisons.append(Comparison(f"What each part buys, on {title}", ablated))
        curve = {scales[name]: name for name, change in changes.items() if change.keys() <= {"margin_scale"}}
        sections.append(_tradeoff(main, curve, methods))
    return Table(benchmark.title, rows, notes, sections, [c for c in comparisons if c.methods])


def _training_rows(artifacts: Artifacts, method: str) -> list[Row]:
    benchmark, cost = artifacts.benchmark, artifacts.training(method)
    most = None if benchmark.most_memory is None else ("≤", benchmark.most_memory)
    what = f"  training on {benchmark.logs:,} logs, minutes"
    return [
        Row(f"{method}_training_minutes", what, cost["minutes"], target=("≤", benchmark.most_minutes)),
        *(
            Row(f"{method}_peak_memory_gb", "  peak memory, GB", gb, target=most)
            for gb in cost["peak_memory"]
        ),
    ]


def _figures(trial: Trial, benchmark: Benchmark) -> Figures:
    count, unsafe = len(trial.cost), int((~trial.safe).sum())
    shares = {"R_time": trial.replay["frames"], "R_point": trial.replay["points"]}
    return {
        "J": float(trial.cost.mean()),
        "R_sample": unsafe / count,
        "95% bound": failure_bound(unsafe, count),
        **{column: float(share.mean()) for column, share in shares.items() if column in benchmark.columns},
        "SVM": float(trial.replay["violation"].mean()),
        "refused": trial.refused,
        "accepted, unsafe": trial.unsafe,
        "ms": 1e3 * trial.seconds / count,
    }


def _feedback(name: str) -> Figures:
    return {"feedback": "yes" if name in BASELINES and BASELINES[name][0].feedback else "no"}


def _published(name: str, benchmark: Benchmark) -> Figures:
    return {f"paper {column}": text for column, text in benchmark.published(name).items()}


def _setup(settings: dict[str, float], minutes: float) -> Figures:
    chosen = ", ".join(f"{key} = {value:g}" for key, value in settings.items())
    return {"own training, minutes": round(minutes, 2), "chosen": chosen}


def _tradeoff(figures: dict[str, Figures], curve: dict[float, str], methods: list[str]) -> Section:
    points = {name: (float(row["R_sample"]), float(row["J"])) for name, row in figures.items()}
    figure = tradeoff(
        {scale: points[name] for scale, name in curve.items()},
        {name: points[name] for name in methods if name != "default"},
    )
    caption = "J against the share of unsafe replays, with refused cases counted by their best effort."
    return Section("The price of the margin", figures=[(figure, caption)])
