"""The paper's table: each method's conservation error, log-likelihood, squared error and shock posterior."""

import math
from collections.abc import Iterator, Mapping

import numpy as np
import torch
from scipy.integrate import trapezoid
from scipy.stats import norm
from torch import Tensor

from pdeguard.baselines.fields.catalogue import METHODS
from pdeguard.bench.fields.cases import Group
from pdeguard.bench.fields.paper import SHOCKS, published
from pdeguard.bench.plots.field_methods import shock_section
from pdeguard.bench.table import Comparison
from pdeguard.fields.belief import Belief
from pdeguard.fields.model import FieldModel
from pdeguard.fields.noise import Measurements
from pdeguard.fields.shock import shock_position
from pdeguard.problems.families import FAMILIES
from pdeguard.report.page import Section

__all__ = ["NOTES", "compare", "log_likelihood"]

SIGMA_FLOOR = 1e-3  # as in the paper's network
PIECE = 50  # contexts at a time
SHOWN = slice(1, 2)  # the paper plots the second context of each parameter
DRAWS, DRAWS_EACH = 500, 10  # of the shock, for that context and for every context
NOTES = (
    f"CE is the trapezoid integral less the total, signed. LL is the mean log-density of a point, with σ ≥ "
    f"{SIGMA_FLOOR:g}. Standard errors are over the contexts. All methods use our neural process.",
    "The paper's table has Stefan at u* = 0.6 alone. The rest were measured with its released weights.",
)
Figures = dict[str, float | str]


def compare(
    problem: str, group: Group, models: Mapping[str, FieldModel]
) -> tuple[list[Comparison], list[Section]]:
    """Score the methods, each by name with its model, on contexts that share one parameter."""
    family, parameter, time = FAMILIES[problem], float(group.key), float(group.contexts["query_t"])
    key = group.key if math.isclose(time, family.test_time, rel_tol=1e-6) else ""  # of the paper's figures
    inside = family.parameters[0] <= parameter <= family.parameters[1]
    where = f"{problem}, {family.symbol} = {group.key}{'' if inside else ' (outside the training range)'}"
    errors = {
        name: _errors(name, model, group, published(problem, key, name)) for name, model in models.items()
    }
    comparisons = [Comparison(f"{where}, {len(group.parameters)} contexts", errors)]
    truth = float(family.shock(parameter, time))
    if math.isnan(truth):
        return comparisons, []

    posteriors = {name: _shocks(name, model, group, SHOWN, DRAWS) for name, model in models.items()}
    shocks: dict[str, Figures] = {}
    for name, draws in posteriors.items():
        misses = np.abs(_shocks(name, models[name], group, slice(None), DRAWS_EACH) - truth)
        shocks[name] = {"second context": float(draws.mean()), "± sd": float(draws.std(ddof=1))}
        if paper := SHOCKS.get((problem, key), {}).get(name):
            shocks[name]["paper"] = paper
        shocks[name]["mean miss of a draw, all contexts"] = float(misses.mean())
    title = f"{where}: the shock at x = {truth:.4g}"
    return [*comparisons, Comparison(title, shocks)], [shock_section(title, posteriors, truth)]


def log_likelihood(truth: np.ndarray, mean: np.ndarray, variance: np.ndarray) -> np.ndarray:
    """Each case's mean log-density per point."""
    return norm.logpdf(truth, mean, np.sqrt(variance).clip(SIGMA_FLOOR)).mean(-1)


def _errors(name: str, model: FieldModel, group: Group, paper: tuple[str, ...]) -> Figures:
    pieces = [torch.stack(METHODS[name].moments(*piece)) for piece in _pieces(model, group, slice(None))]
    mean, variance = torch.cat(pieces, 1).flatten(1, 2).cpu().numpy()
    x, total, truth = (group.contexts[array] for array in ("query_x", "total", "truth"))
    scores = {
        "CE": trapezoid(mean, x) - total,
        "LL": log_likelihood(truth, mean, variance),
        "MSE": np.square(mean - truth).mean(-1),
    }
    figures: Figures = {}
    for score, values in scores.items():
        figures |= {
            score: float(values.mean()),
            f"{score} s.e.": float(values.std(ddof=1) / len(values) ** 0.5),
        }
    return figures | {f"paper {score}": text for score, text in zip(scores, paper, strict=True) if text}


def _shocks(name: str, model: FieldModel, group: Group, rows: slice, count: int) -> np.ndarray:
    positions = [
        shock_position(METHODS[name].samples(belief, x, total, count), x, jitter=True).flatten()
        for belief, x, total in _pieces(model, group, rows)
    ]
    return torch.cat(positions).cpu().numpy()


def _pieces(model: FieldModel, group: Group, rows: slice) -> Iterator[tuple[Belief, Tensor, Tensor]]:
    """The model's belief about a few contexts at a time, with the points and their totals."""
    arrays = {name: torch.from_numpy(values) for name, values in group.contexts.items()}
    context = torch.stack([arrays[name][rows] for name in "txu"], -1)
    grid = torch.stack(torch.broadcast_tensors(arrays["query_t"], arrays["query_x"]), -1)
    x, totals = arrays["query_x"].to(model.device), arrays["total"][rows, None].to(model.device)
    for piece, total in zip(context.split(PIECE), totals.split(PIECE), strict=True):
        yield Measurements.of(model, piece).belief(grid.expand(len(piece), 1, -1, -1)), x, total
