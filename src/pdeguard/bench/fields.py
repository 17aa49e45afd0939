"""The five field problems: train with the default settings, then score fresh contexts as the paper does."""

import math
import time

import numpy as np
from scipy.integrate import trapezoid
from scipy.stats import norm

from pdeguard.bench.options import Options
from pdeguard.bench.table import Row, Table, peak_memory
from pdeguard.fields.model import FieldModel
from pdeguard.io.store import MANIFEST
from pdeguard.problems.families import FAMILIES, family, stefan_front
from pdeguard.report.page import Section
from pdeguard.workflows.field import load_field, predict_field, train_field

__all__ = ["bench_field", "score_field", "stefan_section"]

CASES, SIGMA_FLOOR = 500, 1e-3
# The paper's MSE after and before the update, then our targets for the two. Past its table (Stefan, u* = 0.6)
# the figures come from its released weights, and the target is half the lowest error of any of its methods.
PUBLISHED = {
    ("stefan", "0.6"): ("1.89e-3", "5.38e-3", ("≤", 0.6e-3), ("≤", 2e-3)),
    ("stefan", "range"): ("", "", ("≤", 0.6e-3), ("≤", 2e-3)),
    ("stefan", "0.5"): ("1.40e-2", "1.46e-2", ("≤", 13.6e-3 / 2), None),
    ("pme", "1"): ("1.7e-5", "9.6e-5", ("≤", 1.7e-5 / 2), None),
    ("pme", "3"): ("2.05e-4", "1.88e-4", ("≤", 1.83e-4 / 2), None),
    ("pme", "6"): ("1.03e-3", "7.62e-4", ("≤", 7.58e-4 / 2), None),
}


def bench_field(problem: str, options: Options) -> Table:
    """Train a neural process on one family, and score it."""
    options.chosen(["ProbConserv-ANP"])
    folder = options.folder(problem, "anp")
    if folder is not None and (folder / MANIFEST).exists():
        model = load_field(folder, device=options.device)
    else:
        start = time.monotonic()
        model = train_field(problem, **options.training())
        model.training["minutes"] = (time.monotonic() - start) / 60
        if folder is not None:
            model.save(folder)
    cost = [Row("training_minutes", "training, minutes", model.training["minutes"], target=("≤", 10))]
    cost += peak_memory(4)
    table = score_field(model, problem, cases=4 if options.quick else CASES, seed=options.seed)
    return Table(table.title, table.rows + cost, table.notes)


def score_field(model: FieldModel, problem: str, *, cases: int = CASES, seed: int = 0) -> Table:
    """Score a model that was trained on that family."""
    solutions = family(problem)
    groups = {f"{value:g}": np.full(cases, float(value)) for value in solutions.test_values}
    groups["range"] = np.random.default_rng(seed).uniform(*solutions.parameters, cases)
    rows, residual = [], 0.0
    for index, (key, parameters) in enumerate(groups.items()):
        where = f"{solutions.symbol} " + ("over the training range" if key == "range" else f"= {key}")
        contexts = solutions.contexts(parameters, seed=len(groups) * (seed + 1) + index)
        x, truth = contexts["query_x"], contexts["truth"]
        out = predict_field(model, contexts)
        residual = max(residual, np.abs(trapezoid(out["mean"], x) - contexts["total"]).max())
        before, after = (_mse(out[name], truth) for name in ("prior_mean", "mean"))
        on_grid = _mse(predict_field(model, contexts | {"total": trapezoid(truth, x)})["mean"], truth)

        paper, prior_paper, target, prior_target = PUBLISHED.get((problem, key), ("", "", None, None))
        rows += [
            Row(f"mse_{key}", f"MSE, {where}", after, paper, target),
            Row(f"prior_mse_{key}", "  before the update", before, prior_paper, prior_target),
            Row(f"quadrature_ratio_{key}", "  after ÷ before, given the truth's quadrature", on_grid / before,
                target=("≤", 1)),
        ]  # fmt: skip
        if problem == "stefan" and key != "0.5":
            rows += _stefan_rows(key, out, x, truth, parameters)
    rows.append(Row("conservation_error", "largest conservation error", residual, "0", ("≤", 1e-6)))
    notes = [
        f"Each parameter has {cases} fresh contexts of 10 × 10 points, scored on 201 points at "
        f"t = {solutions.test_time:g}. The total is the closed form unless a row says otherwise.",
        f"The model trained for {model.training['steps']:,} steps on {model.device.type}.",
    ]
    return Table(f"Field problem: {problem}", rows, notes)


def stefan_section(model: FieldModel, *, seed: int = 0) -> Section:
    """The paper's Stefan case, for the context that leaves the model least sure among 50."""
    from pdeguard.report.field import field_section

    threshold = FAMILIES["stefan"].test_values[0]
    contexts = FAMILIES["stefan"].contexts(np.full(50, threshold), seed=seed + 1)
    case = int(predict_field(model, contexts)["prior_variance"].sum(-1).argmax())
    chosen = contexts | {name: contexts[name][[case]] for name in ("t", "x", "u", "total")}
    story = (
        f"Heat melts its way in from the left, and the temperature drops from {threshold:g} to 0 at the "
        "front. The network sees 10 sensors read 10 times. Of 50 random placings of the sensors, this one "
        "leaves it least sure where the front is. The known total then settles the matter."
    )
    section = field_section(
        "A Stefan problem that conserves",
        contexts["query_x"],
        predict_field(model, chosen, shock_draws=2000, seed=seed),
        total=contexts["total"][case],
        truth=contexts["truth"][case],
        true_shock=float(stefan_front(threshold, contexts["query_t"])),
        paragraphs=(story,),
    )
    for panel in section.figures[0][0].axes[:2]:
        panel.set_xlim(0, 0.5)  # the rest is still cold
    return section


def _stefan_rows(
    key: str, out: dict[str, np.ndarray], x: np.ndarray, truth: np.ndarray, thresholds: np.ndarray
) -> list[Row]:
    sigma = np.sqrt(out["variance"]).clip(SIGMA_FLOOR)
    z = (truth - out["mean"]) / sigma
    crps = sigma * (z * (2 * norm.cdf(z) - 1) + 2 * norm.pdf(z) - 1 / math.sqrt(math.pi))
    front = stefan_front(thresholds, FAMILIES["stefan"].test_time)
    miss = np.abs(_falls_through(out["mean"], x, thresholds / 2) - front).mean() / (x[1] - x[0])
    return [
        Row(f"log_likelihood_{key}", f"  log-likelihood per point, σ ≥ {SIGMA_FLOOR:g}",
            (norm.logpdf(z) - np.log(sigma)).mean(), "3.56" if key == "0.6" else "", ("≥", 5)),
        Row(f"crps_{key}", "  CRPS", crps.mean()),
        Row(f"coverage_{key}", "  95% intervals' coverage behind the front",
            (np.abs(z[truth > 0]) <= 1.96).mean(), target=("≥", 0.9)),
        Row(f"shock_error_{key}", "  shock position's mean absolute error, cells", miss, target=("≤", 1)),
    ]  # fmt: skip


def _falls_through(u: np.ndarray, x: np.ndarray, level: np.ndarray) -> np.ndarray:
    """Where each row first falls below its level, between the nodes."""
    j = (u < level[:, None]).argmax(-1).clip(1)
    above, below = (u[np.arange(len(u)), k] for k in (j - 1, j))
    return x[j - 1] + (x[j] - x[j - 1]) * (above - level) / (above - below)


def _mse(mean: np.ndarray, truth: np.ndarray) -> float:
    return float(np.mean((mean - truth) ** 2))
