"""Train a planner on logs, plan with it, and certify it."""

import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from pdeguard.control.certify import audit
from pdeguard.control.certify.certificate import Certificate
from pdeguard.control.data.logs import Logs, logs_of
from pdeguard.control.models.physics import function_of
from pdeguard.control.planner import Planner
from pdeguard.control.settings import method_named
from pdeguard.control.task.sections import Function, Task
from pdeguard.control.train import train
from pdeguard.control.validation import Validation
from pdeguard.errors import InputError
from pdeguard.io.arrays import Arrays, check_destination
from pdeguard.io.atomic import PathLike, check_page
from pdeguard.io.large_runs import opened
from pdeguard.io.plans import read_plans, write_plans
from pdeguard.io.run_arrays import SUFFIXES
from pdeguard.io.store import check_folder, locked
from pdeguard.problems.catalogue import PLANTS, plant_named
from pdeguard.training import team
from pdeguard.training.budget import Budget
from pdeguard.training.checkpoint import stamp, training_run
from pdeguard.training.device import choose_device
from pdeguard.workflows.cluster import fan_out

__all__ = ["calibrate", "certify", "load_planner", "plan", "predict", "train_planner", "validate"]

DEFAULT_MINUTES = 4.0

Source = PathLike | Mapping[str, Any]
TaskSource = Task | Source


def train_planner(
    runs: Source | Sequence[PathLike],
    task: TaskSource,
    output: PathLike | None = None,
    *,
    dynamics: Any = None,
    method: str = "default",
    minutes: float | None = None,
    steps: int | None = None,
    seed: int = 0,
    device: str | None = None,
) -> Planner:
    """Learn to plan from logged runs. No simulator is called.

    Arguments:
        runs: A RUNS file, a list of them, or a mapping with `state`, `control`, and optionally `output` and
            `disturbance`. Each is (runs, steps (+ 1), ...), or a list of experiments of any length. A missing
            reading is NaN.
        task: A task file, a dictionary with its sections, or the name of a built-in problem.
        output: A folder in which to save the planner.
        dynamics: Your own torch module, `module(state, control[, disturbance])`, which gives the next state
            of a batch in physical units. Its parameters are fitted, unless they are frozen or number more
            than 64.
        method: "default", or "safediffcon" for the paper's method alone.
        minutes: The wall-clock budget. Training ends sooner where more of it stops helping.
        steps: A number of steps instead, which makes training reproducible.
        seed: For the split of the logs and the networks' first weights.
        device: Such as "cpu" or "cuda". By default a GPU where there is one.

    Returns:
        The `Planner`. Print its `account` to see how well it learned.
    """
    chosen, task, where = method_named(method), _task(task), choose_device(device)
    sources = runs if isinstance(runs, Sequence) and not isinstance(runs, str) else [runs]
    paths = [source for source in sources if isinstance(source, str | os.PathLike)]
    data, alone = [stamp(path) for path in paths], len(paths) == len(sources) == 1
    # The minutes are left out, since a command passes on what start-up has left of them.
    settings = [task.model_dump(mode="json"), method, steps, seed, data]
    with training_run(output, settings), ExitStack() as files:
        budget = Budget.of(minutes, steps, default_minutes=DEFAULT_MINUTES)
        on_disk = files.enter_context(opened(paths[0], task.table)) if alone else None
        arrays = on_disk or logs_of(paths[0] if alone else runs, task.table)
        module = None if dynamics is None else function_of(dynamics)
        model = train(arrays, task, budget, chosen, module=module, seed=seed, device=where)
        planner = Planner(model, chosen.settings, notes=[str(note) for note in arrays.get("notes", [])])
        if output is not None and not team.rank():
            planner = planner.save(output)
    return planner


def load_planner(
    folder: PathLike, *, functions: Iterable[Function] = (), dynamics: Any = None, device: str | None = None
) -> Planner:
    """The planner in a folder.

    Arguments:
        folder: As `train_planner` saved it.
        functions: The task's Python objective and scores, from `pdeguard.named`.
        dynamics: The module that it was trained with. Its fitted parameters come from the folder.
        device: Such as "cpu" or "cuda". By default a GPU where there is one.
    """
    supplied = [*functions, *([] if dynamics is None else [dynamics])]
    return Planner.load(folder, map(function_of, supplied), choose_device(device))


def predict(
    planner: Planner | PathLike, cases: Source, output: PathLike | None = None, *, device: str | None = None
) -> Arrays:
    """Predict the response to your own controls, with a band. `Planner.predict` lists the arrays.

    Arguments:
        planner: A planner, or its folder, which is then loaded on `device`.
        cases: CASES that bring a `control` (cases, steps, ...).
        output: A file in which to store the PREDICTION.
    """
    if output is not None:
        check_destination(output, SUFFIXES, cases)
    planner = _planner(planner, device)
    prediction = planner.predict(cases)
    if output is not None:
        write_plans(output, prediction, planner.task.table)
    return prediction


def validate(
    planner: Planner | PathLike,
    runs: Source,
    *,
    task: TaskSource | None = None,
    report: PathLike | None = None,
    device: str | None = None,
) -> Validation:
    """Compare a planner's model with RUNS that it was not trained on. See `Planner.validate`.

    Arguments:
        planner: A planner, or its folder, which is then loaded on `device`.
        runs: Logs of any length, in the form that training takes.
        task: Another task, of which only `[table]` is read, for a file whose columns have other names.
        report: An HTML page to write, with the comparison in pictures.

    Returns:
        A `Validation`, which prints as a summary.
    """
    if report is not None:
        check_page(report, runs)
    planner = _planner(planner, device)
    validation = planner.validate(runs, None if task is None else _task(task).table)
    if report is not None:
        from pdeguard.report.validation import write_validation_page

        write_validation_page(report, planner, validation)
    return validation


def plan(
    planner: Planner | PathLike,
    cases: Source,
    output: PathLike | None = None,
    *,
    report: PathLike | None = None,
    seed: int = 0,
    device: str | None = None,
    scheduler: str | None = None,
) -> Arrays:
    """Plan the controls of each case, or refuse it.

    Arguments:
        planner: A planner, or its folder, which is then loaded on `device`.
        cases: A CASES file or mapping, with `initial` (cases, ...) and any `target`, in physical units.
        output: A file in which to store the result.
        report: An HTML page to write, which plots the plans against their limits.
        seed: For the random numbers of the search.
        scheduler: A Dask scheduler's address, whose workers share the cases.

    Returns:
        PLANS, with the cases' own arrays. `control` (cases, steps, ...) is NaN where a case is not
        `accepted`, and `reason` then says why. `best_effort` is always finite and in range.
    """
    if output is not None:
        check_destination(output, SUFFIXES, cases)
    if report is not None:
        check_page(report, cases)
    if scheduler is not None and device in (None, "auto"):  # its workers need not have this machine's GPU
        device = "cpu"
    planner = _planner(planner, device)
    plans = planner.plan(cases, seed, run=partial(fan_out, scheduler=scheduler))
    if output is not None:
        write_plans(output, plans, planner.task.table)
    if report is not None:
        from pdeguard.report.plans import write_plans_page

        write_plans_page(report, planner, plans, planner.assurance(seed))
    return plans


def calibrate(
    planner: Planner | PathLike,
    task: TaskSource | None = None,
    output: PathLike | None = None,
    *,
    coverage: float | None = None,
    runs: Source | None = None,
    device: str | None = None,
) -> Planner:
    """Work the margin out again for new limits, ranges or coverage, with no training.

    Arguments:
        planner: A planner, or its folder, which is then loaded on `device` and saved there again.
        task: A task to replace its own.
        output: Another folder in which to save the result.
        coverage: How often the margin should hold, such as 0.99.
        runs: Further logs to calibrate on, which training must not have seen.

    Returns:
        The new planner. Its certificate lapses if anything changed.
    """
    output = output or (None if isinstance(planner, Planner) else planner)
    if output is not None:
        check_folder(output)
    if coverage is not None and not 0 < coverage < 1:
        raise InputError(f"The coverage must lie between 0 and 1, such as 0.99, but it is {coverage}.")
    with _editing(output):
        planner = _planner(planner, device)
        task = planner.task if task is None else _task(task)
        if coverage is not None:
            task = task.model_copy(update={"margin": task.margin.model_copy(update={"coverage": coverage})})
        more = None if runs is None else Logs.like(planner.logs(runs, task.table), planner.model.plant.layout)
        planner = replace(planner, model=planner.model.recalibrated(task, more))
        return planner if output is None else planner.save(output)


def certify(
    planner: Planner | PathLike, replay: Source, *, confidence: float = 0.95, device: str | None = None
) -> Certificate:
    """Bound the chance that an accepted plan is unsafe, from the REPLAY of one whole PLANS file.

    Given the EPISODES of a controller instead, bound the chance that an episode is.

    Arguments:
        planner: A planner, in whose ledger the audit is entered; or its folder, where that is also saved.
        replay: A file or mapping. It holds the PLANS, and the true `state` (cases, steps + 1, ...).
        confidence: The chance that this bound and all the model's others hold together.
        device: Where a folder is loaded. By default a GPU where there is one.
    """
    folder = None if isinstance(planner, Planner) else planner
    source = "this replay" if isinstance(replay, Mapping) else Path(replay).name
    with _editing(folder):
        loaded = _planner(planner, device)
        arrays = replay if isinstance(replay, Mapping) else read_plans(replay, loaded.task.table)
        certificate = audit.certify(loaded, arrays, confidence, source)
        if folder is not None:
            loaded.save(folder)
    return certificate


def _editing(folder: PathLike | None) -> AbstractContextManager[None]:
    """The lock on a folder that will be read and then written. One that does not exist yet needs none."""
    return locked(folder) if folder is not None and Path(folder).is_dir() else nullcontext()


def _planner(planner: Planner | PathLike, device: str | None) -> Planner:
    return planner if isinstance(planner, Planner) else load_planner(planner, device=device)


def _task(task: TaskSource) -> Task:
    if isinstance(task, str) and (task in PLANTS or not (Path(task).suffix or Path(task).is_file())):
        task = plant_named(task).task()
    return Task.of(task)
