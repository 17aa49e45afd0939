"""A whole control table: the planners against their targets, the baselines, and what each part buys."""

import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

from pdeguard.bench.options import Options
from pdeguard.bench.replays import Trial
from pdeguard.bench.study import Study
from pdeguard.bench.table import Comparison, Row, Table
from pdeguard.bench.workshop import Workshop
from pdeguard.conformal.failure import failure_bound
from pdeguard.control.settings import METHODS

PLANNERS = ("SafeDiffCon", "default")
ABLATIONS: dict[str, dict[str, Any]] = {
    "no-margin": {"margin_scale": 0.0},
    "no-post-training": {"post_training": False},
    "no-guidance": {"guidance": 0.0},
    "no-proposal": {"proposals": 0},
    "no-refinement": {"refinement": 0},
    "with-fine-tuning": {"tuning": METHODS["safediffcon"].settings.tuning},
    "half-margin": {"margin_scale": 0.5},
    "double-margin": {"margin_scale": 2.0},
}
QUICK = {"denoising": 2, "refinement": 2, "joins": 8, "tuning": 1}  # the most that a quick run allows
NOTES = [
    "Every figure comes from the simulator's response. J counts a refused case by its best effort.",
    "Where methods are compared, so do the unsafe shares R and the mean violation SVM.",
]


def bench_control(study: Study, options: Options) -> Table:
    """Train what the chosen methods need, and try each on the same cases."""
    names = _chosen(study, options)
    with tempfile.TemporaryDirectory() as scratch:
        shop = Workshop(study, replace(options, cache=options.cache or Path(scratch)))
        return _table(shop, {name: _trial(shop, name) for name in names})


def _chosen(study: Study, options: Options) -> list[str]:
    names = [*PLANNERS, *ABLATIONS]
    sets = {"ablations": ["default", *ABLATIONS]}
    asked = {name for choice in options.chosen([*names, *sets]) for name in sets.get(choice, [choice])}
    return [name for name in names if name in asked]


def _trial(shop: Workshop, name: str) -> Trial:
    method, changes = "default" if name in ABLATIONS else name.lower(), ABLATIONS.get(name, {})
    if shop.options.quick:
        settings = vars(METHODS[method].settings) | changes
        changes = changes | {key: min(settings[key], most) for key, most in QUICK.items()}
    return shop.trial(name.lower(), method, **changes)


def _table(shop: Workshop, trials: dict[str, Trial]) -> Table:
    study, rows, sections = shop.study, [], []
    for name in (name for name in reversed(PLANNERS) if name in trials):
        rows += study.rows(name.lower(), trials[name], shop.cases) + _training_rows(shop, name.lower())
    if "default" in trials:
        with shop.logs() as logs:
            rows += study.simulator_rows(logs)
            sections = study.sections(shop.planner("default"), logs, shop.cases)
    groups = study.groups(shop.cases)
    comparisons = [
        Comparison(
            f"Methods on {title}",
            {
                name: _figures(trial[group], study) | (_published(name, study) if not i else {})
                for name, trial in trials.items()
                if name not in ABLATIONS
            },
        )
        for i, (title, group) in enumerate(groups.items())
    ]
    title, main = next(iter(groups.items()))
    if trials.keys() & ABLATIONS:
        ablated = {
            name: {"margin ×": ABLATIONS.get(name, {}).get("margin_scale", 1.0)}
            | _figures(trial[main], study)
            for name, trial in trials.items()
            if name in ("default", *ABLATIONS)
        }
        comparisons.append(Comparison(f"What each part buys, on {title}", ablated))
    notes = [*NOTES, *study.notes]
    if "SafeDiffCon" in trials and "safediffcon" not in study.minutes:
        notes.append("SafeDiffCon plans with the default's networks, since shared parts are trained once.")
    return Table(study.title, rows, notes, sections, [c for c in comparisons if c.methods])


def _training_rows(shop: Workshop, method: str) -> list[Row]:
    study, cost = shop.study, shop.training(method)
    if method not in study.minutes:
        return []
    most = None if study.most_memory is None else ("≤", study.most_memory)
    what = f"  training on {study.logs:,} logs, minutes"
    return [
        Row(f"{method}_training_minutes", what, cost["minutes"], target=("≤", study.most_minutes[method])),
        *(
            Row(f"{method}_peak_memory_gb", "  peak memory, GB", gb, target=most)
            for gb in cost["peak_memory"]
        ),
    ]


def _figures(trial: Trial, study: Study) -> dict[str, float | str]:
    count, unsafe = len(trial.cost), int((~trial.safe).sum())
    shares = {"R_time": trial.replay["frames"], "R_point": trial.replay["points"]}
    return {
        "J": float(trial.cost.mean()),
        "R_sample": unsafe / count,
        "95% bound": failure_bound(unsafe, count),
        **{column: float(share.mean()) for column, share in shares.items() if column in study.columns},
        "SVM": float(trial.replay["violation"].mean()),
        "refused": trial.refused,
        "accepted, unsafe": trial.unsafe,
        "ms": 1e3 * trial.seconds / count,
    }


def _published(name: str, study: Study) -> dict[str, float | str]:
    return {
        f"paper {column}": text
        for column, text in zip(study.columns, study.paper.get(name, ()), strict=False)
    }
