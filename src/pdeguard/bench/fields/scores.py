"""Hold a trained field model to our targets, on fresh contexts."""

import math

import numpy as np
from scipy.integrate import trapezoid
from scipy.stats import norm

from pdeguard.baselines.fields import Anp, ProbConserv
from pdeguard.bench.fields.cases import RANGE, fresh_groups
from pdeguard.bench.fields.methods import SIGMA_FLOOR, log_likelihood
from pdeguard.bench.fields.paper import mse_targets, published
from pdeguard.bench.table import Row, Table
from pdeguard.fields.model import FieldModel
from pdeguard.problems.families import FAMILIES, family, stefan_front
from pdeguard.workflows.field import predict_field

__all__ = ["noise_rows", "score_field"]

NOISES = (0.1, 0.3)


def score_field(model: FieldModel, problem: str, *, cases: int, seed: int = 0) -> Table:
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


def noise_rows(model: FieldModel, problem: str, cases: int, seed: int) -> list[Row]:
    """How the conserved prediction fares when the measurements have noise that training did not."""
    solutions, random = family(problem), np.random.default_rng(seed)
    contexts = solutions.contexts(random.uniform(*solutions.parameters, cases), seed=seed)
    truth, rows = contexts["truth"], []
    for share in NOISES:
        noise = share * model.units.scale[2] * random.standard_normal(contexts["u"].shape)
        out = predict_field(model, contexts | {"u": contexts["u"] + noise})
        inside = np.abs(out["mean"] - truth) <= 1.96 * np.sqrt(out["variance"])
        what = f"MSE on {cases} contexts, with noise of {share:.0%} of the field's standard deviation"
        rows += [
            Row(f"noisy_mse_{share:g}", what, _mse(out["mean"], truth)),
            Row(f"noisy_coverage_{share:g}", "  95% intervals' coverage where u ≠ 0",
                inside[truth != 0].mean(), target=("≥", 0.9)),
        ]  # fmt: skip
    return rows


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
