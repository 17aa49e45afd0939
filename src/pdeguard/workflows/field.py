"""Train a model of a field, and predict whole fields from a few of their points."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import torch
from numpy.typing import ArrayLike

from pdeguard.conservation import Bounds
from pdeguard.errors import InputError
from pdeguard.fields.data import Gridded, Solutions
from pdeguard.fields.model import FieldModel
from pdeguard.fields.predict import predict
from pdeguard.fields.train import train
from pdeguard.io.arrays import ARRAY_SUFFIXES, check_destination, check_size, write_arrays
from pdeguard.io.atomic import PathLike, check_page
from pdeguard.io.contexts import Contexts, read_contexts
from pdeguard.io.solutions import read_solutions
from pdeguard.problems.families import FAMILIES, family
from pdeguard.training import team
from pdeguard.training.budget import Budget
from pdeguard.training.checkpoint import stamp, training_run
from pdeguard.training.device import choose_device
from pdeguard.training.loop import seeded

__all__ = ["load_field", "predict_field", "train_field"]

DEFAULT_MINUTES = 2.0
WRAP_UP = 1.0  # seconds kept back to check and save the model
REPORT_DRAWS = 1000

Source = PathLike | Mapping[str, ArrayLike]


def train_field(
    source: Source,
    output: PathLike | None = None,
    *,
    model: str = "anp",
    minutes: float | None = None,
    steps: int | None = None,
    seed: int = 0,
    device: str | None = None,
) -> FieldModel:
    """Learn to predict a field u(t, x) from a few of its points.

    Arguments:
        source: A built-in problem's name, or a file or mapping with `t`, `x` and `u` (functions, t, x).
        output: A folder in which to save the model.
        model: "anp" (an attentive neural process), "gp" (a Gaussian process) or "ensemble".
        minutes: The wall-clock budget; 2 unless this or `steps` is given.
        steps: A number of steps instead, which makes training reproducible.
        seed: Of the first weights and of the batches.
        device: "cpu", "cuda", or by default a GPU where there is one.
    """
    where = choose_device(device)
    data = None if isinstance(source, Mapping) else [str(source), stamp(source)]
    with training_run(output, [data, model, steps, seed]):
        budget = Budget.of(minutes, steps, default_minutes=DEFAULT_MINUTES).less(WRAP_UP)
        trained = train(_solutions(source), model, budget, seed=seed, device=where)
        if output is not None and not team.rank():
            trained.save(output)
    return trained


def load_field(folder: PathLike, *, device: str | None = None) -> FieldModel:
    """The model that `train_field` saved in `folder`, on `device`: by default a GPU where there is one."""
    return FieldModel.load(folder, choose_device(device))


def predict_field(
    model: FieldModel | PathLike,
    contexts: Source,
    output: PathLike | None = None,
    *,
    lower: float | None = None,
    upper: float | None = None,
    shock_draws: int = 0,
    report: PathLike | None = None,
    seed: int = 0,
    device: str | None = None,
) -> dict[str, np.ndarray]:
    """Predict each case's field, and hold it to its total and to the bounds.

    Arguments:
        model: A trained model, or its folder, which is then loaded on `device`.
        contexts: A file or mapping with `t`, `x`, `u` (cases, points), `query_t` (one time or several),
            `query_x`, and optionally `total` (cases[, times]), the trapezoid integral over `query_x`.
        output: A file in which to store the result.
        lower: The least value that the field can take, in the units of `u`.
        upper: The greatest.
        shock_draws: How many posterior draws of the shock's position to add, made from `seed`.
        report: An HTML page to write, on the first case.

    Returns:
        `mean`, `variance`, `prior_mean` and `prior_variance` (cases[, times], x), in the precision of `u`;
        and on request `shock` and `prior_shock` (cases[, times], draws).
    """
    if output is not None:
        check_destination(output, ARRAY_SUFFIXES, contexts)
    if report is not None:
        check_page(report, contexts)
    model = model if isinstance(model, FieldModel) else load_field(model, device=device)
    cases = read_contexts(contexts)
    bounds = None if lower is None and upper is None else Bounds(lower=lower, upper=upper)
    with seeded(seed):
        arrays = _predict(model, cases, bounds, shock_draws)
        if report is not None:
            _write_report(report, model, cases, bounds)
    if output is not None:
        write_arrays(output, arrays)
    return arrays


def _solutions(source: Source) -> Solutions:
    if isinstance(source, str) and (source in FAMILIES or not Path(source).suffix):
        return family(source)
    return Gridded(*map(torch.from_numpy, read_solutions(source)))


def _predict(model: FieldModel, cases: Contexts, bounds: Bounds | None, draws: int) -> dict[str, np.ndarray]:
    """Check the cases against the model, and predict with `query_x` in increasing order."""
    shape = (len(cases.points), *cases.query_t.shape)
    context, t = torch.from_numpy(cases.points), torch.from_numpy(cases.query_t.reshape(-1))
    x, order = torch.from_numpy(cases.query_x).sort()
    total = None if cases.total is None else torch.from_numpy(cases.total).reshape(len(context), len(t))
    for axis, name in enumerate("txu"):
        model.units.check(axis, context[..., axis][~context.isnan().any(-1)], name)
    model.units.check(0, t, "query_t")
    model.units.check(1, x, "query_x")
    if draws < 0:
        raise InputError(f"The number of shock draws cannot be negative: {draws}.")
    if len(x) < 2 and (draws or total is not None):
        raise InputError("A total or a shock's position needs at least 2 positions in `query_x`, not 1.")
    check_size("The prediction", len(context) * len(t) * (4 * len(x) + 2 * draws) * cases.dtype.itemsize)

    out = predict(
        model, context, t, x, total, bounds, shock_draws=draws, dtype=getattr(torch, cases.dtype.name)
    )
    given = slice(None) if (order.diff() > 0).all() else order.argsort()
    return {
        name: (values if "shock" in name else values[..., given]).reshape(*shape, -1).numpy()
        for name, values in out.items()
    }


def _write_report(path: PathLike, model: FieldModel, cases: Contexts, bounds: Bounds | None) -> None:
    from pdeguard.report.field import field_section
    from pdeguard.report.page import write_page

    middle = cases.query_t.size // 2
    time = np.asarray(cases.query_t.flat[middle])
    total = None if cases.total is None else cases.total.reshape(len(cases.points), -1)[:1, middle]
    first = Contexts(cases.points[:1], time, cases.query_x, total, cases.dtype)
    section = field_section(
        f"The first case at t = {time:.4g}",
        cases.query_x,
        _predict(model, first, bounds, REPORT_DRAWS),
        total=None if total is None else total[0],
    )
    write_page(path, "Field prediction", [section])
