"""The five field problems: train with the default settings, then score fresh contexts as the paper does."""

import math
import time

import numpy as np
from scipy.integrate import trapezoid
from scipy.stats import norm

from pdeguard.baselines.fields import Anp, ProbConserv
from pdeguard.baselines.fields.catalogue import METHODS
from pdeguard.bench.fields.cases import RANGE, Group, fresh_groups, read_groups
from pdeguard.bench.fields.methods import NOTES, SIGMA_FLOOR, compare, log_likelihood
from pdeguard.bench.fields.paper import mse_targets, published
from pdeguard.bench.options import Options
from pdeguard.bench.table import Row, Table, peak_memory
from pdeguard.fields.model import FieldModel
from pdeguard.io.store import MANIFEST, check_folder
from pdeguard.problems.families import FAMILIES, family, stefan_front
from pdeguard.progress import announce
from pdeguard.report.field import field_section
from pdeguard.report.field_methods import profiles_section
from pdeguard.report.page import Section
from pdeguard.training.budget import Budget
from pdeguard.training.device import choose_device
from pdeguard.training.loop import seeded
from pdeguard.workflows.field import DEFAULT_MINUTES, predict_field

__all__ = ["bench_field", "score_field", "stefan_section"]

CASES, QUICK_CASES = 500, 4


def bench_field(problem: str, options: Options) -> Table:
    """Train the chosen methods on one family, compare them, and hold ours to its targets."""
    names, cases = options.chosen(METHODS), QUICK_CASES if options.quick else CASES
    groups: list[Group] = []
    if options.contexts is not None:
        groups = read_groups(options.contexts, problem)
    elif names != [ProbConserv.name]:
        groups = [group for group in fresh_groups(family(problem), cases, options.seed) if group.key != RANGE]
    trainers = {METHODS[name].network: METHODS[name] for name in names}
    networks = {network: _trained(problem, method, options) for network, method in trainers.items()}
    models = {name: networks[METHODS[name].network] for name in names}

    table = Table(f"Field problem: {problem}", [])
    if ProbConserv.name in models:
        table = score_field(models[ProbConserv.name], problem, cases=cases, seed=options.seed)
    for index, group in enumerate(groups):
        with seeded(options.seed):
            comparisons, sections = compare(problem, group, models)
        table.comparisons.extend(comparisons)
        table.sections.extend(sections)
        announce("Comparing the methods", (index + 1) / len(groups))
    if groups:
        source = "fresh contexts" if options.contexts is None else f"the contexts of {options.contexts.name}"
        table.notes.extend([f"The methods are compared on {source}.", *NOTES])
        table.sections.append(profiles_section())
    for network, model in networks.items():
        key = "training_minutes" + ("" if network == Anp.network else f"_{network}")
        what = f"training {network}, minutes for {model.training['steps']:,} steps"
        table.rows.append(Row(key, what, model.training["minutes"], target=("≤", 10)))
    table.rows.extend(peak_memory(4))
    return table


def _trained(problem: str, method: Anp, options: Options) -> FieldModel:
    """The method's network: the one that an earlier run finished, or else a new one, which is kept."""
    folder, device = options.folder(problem, method.network), choose_device(options.device)
    if folder is not None and (check_folder(folder) / MANIFEST).exists():
        return FieldModel.load(folder, device)
    start, asked = time.monotonic(), options.training()
    budget = Budget.of(asked["minutes"], asked["steps"], default_minutes=DEFAULT_MINUTES)
    model = method.train(family(problem), budget, seed=options.seed, device=device)
    model.training["minutes"] = (time.monotonic() - start) / 60
    if folder is not None:
        model.save(folder)
    return model


def score_field(model: FieldModel, problem: str, *, cases: int = CASES, seed: int = 0) -> Table:
    """Score a model that was trained on that family."""
    solutions = family(problem)
    rows, residual = [], 0.0
    for group in fresh_groups(solutions, cases, seed):
        key, contexts = group.key, group.contexts
        where = f"{solutions.symbol} " + ("over the training range" if key == RANGE else f"= {key}")
        x, truth = contexts["query_x"], contexts["truth"]
        out = predict_field(model, contexts)
        residual = max(residual, np.abs(trapezoid(out["mean"], x) - contexts["total"]).max())
        before, after = (_mse(out[name], truth) for name in ("prior_mean", "mean"))
        on_grid = _mse(predict_field(model, contexts | {"total": trapezoid(truth, x)})["mean"], truth)

        paper, prior_paper = (published(problem, key, method.name)[2] for method in (ProbConserv, Anp))
        target, prior_target = mse_targets(problem, key)
        rows += [
            Row(f"mse_{key}", f"MSE, {where}", after, paper, target),
            Row(f"prior_mse_{key}", "  before the update", before, prior_paper, prior_target),
            Row(f"quadrature_ratio_{key}", "  after ÷ before, given the truth's quadrature", on_grid / before,
                target=("≤", 1)),
        ]  # fmt: skip
        if problem == "stefan" and key != "0.5":
            rows += _stefan_rows(key, out, x, truth, group.parameters)
    rows.append(Row("conservation_error", "largest conservation error", residual, "0", ("≤", 1e-6)))
    notes = [
        f"Each parameter has {cases} fresh contexts of 10 × 10 points, scored on 201 points at "
        f"t = {solutions.test_time:g}. The total is the closed form unless a row says otherwise.",
        f"The model trained for {model.training['steps']:,} steps on {model.device.type}.",
    ]
    return Table(f"Field problem: {problem}", rows, notes)


def stefan_section(model: FieldModel, *, seed: int = 0) -> Section:
    """The paper's Stefan case, for the context that leaves the model least sure among 50."""
    threshold = FAMILIES["stefan"].test_values[0]
    contexts = FAMILIES["stefan"].contexts(np.full(50, threshold), seed=seed + 1)
    case = int(predict_field(model, contexts)["prior_variance"].sum(-1).argmax())
    chosen = contexts | {name: contexts[name][[case]] for name in ("t", "x", "u", "total")}
    story = (
        f"Heat melts its way in from the left, and the temperature drops from {threshold:g} to 0 at the "
        "front. The network sees 10 sensors read 10 times. Of 50 random placings of the sensors, this one "
        "leaves it least sure where the front is. The known total then settles the matter."
    )
    return field_section(
        "A Stefan problem that conserves",
        contexts["query_x"],
        predict_field(model, chosen, shock_draws=2000, seed=seed),
        total=contexts["total"][case],
        truth=contexts["truth"][case],
        true_shock=float(stefan_front(threshold, contexts["query_t"])),
        paragraphs=(story,),
        shown=(0, 0.5),  # the rest is still cold
    )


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
            log_likelihood(truth, out["mean"], out["variance"]).mean(),
            published("stefan", key, ProbConserv.name)[1], ("≥", 5)),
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
