"""Predictions of measured plants on later data, beside ARX.

Every stretch of the test part is a case: 20 steps of history, the present reading, and the horizon's inputs.
"""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from pdeguard.bench.options import Options
from pdeguard.bench.series.arx import ARX, SAMPLES, margin, windows
from pdeguard.bench.series.records import DEVELOPMENT, HELD_BACK, MAIN, RECORDS, Experiments
from pdeguard.bench.table import Comparison, Row, Table
from pdeguard.errors import InputError, unknown
from pdeguard.io.atomic import PathLike
from pdeguard.workflows.control import train_planner

MINUTES, HISTORY, COVERAGE = 2.0, 20, 0.95
OURS, PEER = "pdeguard", "ARX"
FREE_RUN = "tanks"  # the record whose published figures are of one run over the whole test part

# From readings (cases, HISTORY + 1, k) and inputs (cases, HISTORY + steps, m): the prediction, the lower
# edge and the upper edge, each (cases, steps, k).
Predictor = Callable[[np.ndarray, np.ndarray], list[np.ndarray]]


@dataclass(frozen=True)
class Accuracy:
    """Errors are root mean squares, in the readings' units. An edge is missed if any step crosses it."""

    error: float
    held: float  # the error of holding the present reading instead
    free_run: float  # the error of one prediction over the whole of the first test experiment
    missed_lower: float
    missed_upper: float
    width: float  # the band's mean half-width ÷ `error`


def run_measured(
    name: str, data: PathLike, *, validation: bool = False, **options: Any
) -> dict[str, Accuracy]:
    """Each method's accuracy on one record in the folder `data`, with any of the keywords of `Options`.

    With `validation`, the test part is left alone: the last quarter of the training part stands in for it,
    and the horizon is at most half that quarter.
    """
    if name not in RECORDS:
        raise unknown("plant", name, RECORDS)
    (train, test), horizon = RECORDS[name].parts(Path(data)), RECORDS[name].horizon
    if validation:
        train, test = train.cut(0.75, overlap=HISTORY + 1)
        horizon = min(horizon, (len(test.coarse()[0][1]) - HISTORY) // 2)
    chosen = Options(**options)
    return {
        method: _accuracy((_arx if method == PEER else _planner)(train, horizon, chosen), test, horizon)
        for method in chosen.chosen([OURS, PEER])
    }


def bench_measured(options: Options) -> Table:
    if options.data is None:
        raise InputError("This benchmark reads public records of real plants. Give their folder with --data.")
    names = options.chosen_plants(DEVELOPMENT, HELD_BACK)
    results = {name: run_measured(name, **vars(options)) for name in names}
    figures: dict[str, dict[str, float | str]] = {
        f"{name}: {method}": {
            "horizon": RECORDS[name].horizon,
            "error": accuracy.error,
            "if held": accuracy.held,
            "free run": accuracy.free_run,
            "lower missed": accuracy.missed_lower,
            "upper missed": accuracy.missed_upper,
            "half-width ÷ error": accuracy.width,
        }
        for name, methods in results.items()
        for method, accuracy in methods.items()
    }
    notes = [
        f"Errors are root mean squares over the horizon, after {HISTORY} steps of history, on later data.",
        f"Each edge of the band has {COVERAGE:.0%} coverage, and is missed if it is crossed at any step.",
    ]
    if not options.held_back:
        notes += [
            f"The geometric mean is over {', '.join(MAIN)}. A step of the TCLab records is 3 s.",
            "ARX fails on the two sine records: it is trained on a step and one other frequency.",
        ]
    rows = _rows(results) if options.chosen([OURS, PEER])[0] == OURS else []
    return Table("Measured plants", rows, notes, comparisons=[Comparison("Methods", figures)])


def _rows(results: dict[str, dict[str, Accuracy]]) -> list[Row]:
    ours = {name: methods[OURS] for name, methods in results.items()}
    ratios = {
        name: ours[name].error / methods[PEER].error for name, methods in results.items() if PEER in methods
    }
    rows = [Row(f"{n}_ratio", f"{n}: error ÷ ARX's", ratio, target=("≤", 1.1)) for n, ratio in ratios.items()]
    for five, key, aim in ((MAIN, "geometric_mean", 0.9), (HELD_BACK, "held_back_mean", 0.8)):
        if ratios.keys() >= five.keys():
            mean = float(np.exp(np.mean(np.log([ratios[name] for name in five]))))
            rows.append(Row(key, "geometric mean of five ratios", mean, target=("≤", aim)))
    if tanks := ours.get(FREE_RUN):
        rows += [
            Row("tanks_error", "tanks: error over 50 steps, V", tanks.error, target=("≤", 0.28)),
            Row("tanks_free_run", "tanks: error of a free run, V", tanks.free_run, "0.343", ("≤", 0.3)),
        ]
    for edge in ("lower", "upper"):
        missed = float(np.mean([getattr(accuracy, f"missed_{edge}") for accuracy in ours.values()]))
        rows.append(Row(f"missed_{edge}", f"{edge} edge missed, on average", missed, target=("≤", 0.1)))
    widest = max(accuracy.width for accuracy in ours.values())
    return [*rows, Row("widest_band", "half-width ÷ error, at most", widest, target=("≤", 5))]


def _accuracy(predict: Predictor, test: Experiments, horizon: int) -> Accuracy:
    series, now = test.coarse(), HISTORY + 1
    y, v = windows(series, HISTORY + horizon)
    (mean, lower, upper), measured = predict(y[:, :now], v), y[:, now:]
    error = float(np.sqrt(np.square(mean - measured).mean()))
    whole, inputs = series[0]
    free_run = predict(whole[None, :now], inputs[None])[0][0]
    return Accuracy(
        error=error,
        held=float(np.sqrt(np.square(y[:, HISTORY, None] - measured).mean())),
        free_run=float(np.sqrt(np.nanmean(np.square(free_run - whole[now:])))),
        missed_lower=1 - float((lower <= measured).all(1).mean()),
        missed_upper=1 - float((measured <= upper).all(1).mean()),
        width=float((upper - lower).mean() / 2 / error),
    )


def _arx(train: Experiments, horizon: int, options: Options) -> Predictor:
    model = ARX.select(train.coarse(), HISTORY, horizon)
    errors = model.sample_errors(horizon, SAMPLES, np.random.default_rng(options.seed))
    offsets = np.array([0 * errors[0], -margin(-errors, COVERAGE), margin(errors, COVERAGE)])

    def predict(past: np.ndarray, inputs: np.ndarray) -> list[np.ndarray]:
        mean = model.predict(past, inputs)
        return [mean + offset[np.arange(mean.shape[1]).clip(max=horizon - 1)] for offset in offsets]

    return predict


def _planner(train: Experiments, horizon: int, options: Options) -> Predictor:
    runs, controls = train.runs(), train.controls
    task = {
        "objective": {"kind": "track"},
        "safety": {"max": float(np.nanmax(np.concatenate(runs["state"])))},  # predictions do not read it
        "margin": {"coverage": COVERAGE},
        "plant": {"horizon": horizon, "history": HISTORY},
    }
    planner = train_planner(runs, task, **options.training(MINUTES))

    def predict(past: np.ndarray, inputs: np.ndarray) -> list[np.ndarray]:
        cases = {
            "initial": past[:, -1],
            "history_state": past[:, :-1],
            "history_control": inputs[:, :HISTORY, :controls],
            "history_disturbance": inputs[:, :HISTORY, controls:],
            "control": inputs[:, HISTORY:, :controls],
            "disturbance": inputs[:, HISTORY:, controls:],
        }
        prediction = planner.predict({name: values for name, values in cases.items() if values.size})
        return [prediction[f"{name}_state"][:, 1:] for name in ("predicted", "lower", "upper")]

    return predict
