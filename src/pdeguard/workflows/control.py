"""Train a planner on logs, plan with it, and certify it."""

from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from pdeguard.control.certify import audit
from pdeguard.control.certify.certificate import Certificate
from pdeguard.control.data.runs import Runs
from pdeguard.control.planner import Planner
from pdeguard.control.settings import method_named
from pdeguard.control.task.sections import Function, Task
from pdeguard.control.train import train
from pdeguard.errors import InputError
from pdeguard.io.arrays import Arrays, check_destination
from pdeguard.io.atomic import PathLike, check_output, check_page
from pdeguard.io.pieces import opened
from pdeguard.io.plans import read_cases, read_plans, write_plans
from pdeguard.io.run_layout import SUFFIXES
from pdeguard.io.runs import read_runs
from pdeguard.io.store import check_folder, locked
from pdeguard.problems.catalogue import PLANTS, plant_named
from pdeguard.training import team
from pdeguard.training.budget import Budget
from pdeguard.training.checkpoint import stamp, training_run
from pdeguard.training.device import choose_device
from pdeguard.workflows.cluster import fan_out

__all__ = ["calibrate", "certify", "load_planner", "plan", "train_planner"]

DEFAULT_MINUTES = 4.0

Source = PathLike | Mapping[str, Any]
TaskSource = Task | Source


def train_planner(
    runs: Source,
    task: TaskSource,
    output: PathLike | None = None,
    *,
    method: str = "default",
    minutes: float | None = None,
    steps: int | None = None,
    seed: int = 0,
    device: str | None = None,
) -> Planner:
    """Learn to plan from logged runs. No simulator is called.

    Arguments:
        runs: A RUNS file, or a mapping with `state`, `control`, and optionally `output` and `disturbance`.
        task: A task file, a dictionary with its sections, or the name of a built-in problem.
        output: A folder in which to save the planner.
        method: "default", or "safediffcon" for the paper's method alone.
        minutes: The wall-clock budget. Training ends sooner where more of it stops helping.
        steps: A number of steps instead, which makes training reproducible.
    """
    chosen, task, where = method_named(method), _task(task), choose_device(device)
    # The minutes are left out, since a command passes on what start-up has left of them.
    data = None if isinstance(runs, Mapping) else stamp(runs)
    settings = [task.model_dump(mode="json"), method, steps, seed, data]
    with training_run(output, settings), ExitStack() as files:
        budget = Budget.of(minutes, steps, default_minutes=DEFAULT_MINUTES)
        on_disk = None if isinstance(runs, Mapping) else files.enter_context(opened(runs))
        arrays = on_disk or _runs(runs, task)
        model = train(arrays, task, budget, diffusion_share=chosen.diffusion_share, seed=seed, device=where)
        planner = Planner(model, chosen.settings, notes=[str(note) for note in arrays.get("notes", [])])
        if output is not None and not team.rank():
            planner = planner.save(output)
    return planner


def load_planner(
    folder: PathLike, *, functions: Iterable[Function] = (), device: str | None = None
) -> Planner:
    """The planner in a folder. `functions` supplies its task's Python objective and scores again."""
    return Planner.load(folder, functions, choose_device(device))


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
    """PLANS for CASES, written to `output` if it is given. `report` is an HTML page that plots them.

    With the address of a Dask `scheduler`, its workers share the cases.
    """
    inputs = [] if isinstance(cases, Mapping) else [cases]
    if output is not None:
        check_destination(check_output(output, *inputs), SUFFIXES)
    if report is not None:
        check_page(report, *inputs)
    if scheduler is not None and device in (None, "auto"):  # its workers need not have this machine's GPU
        device = "cpu"
    planner = _planner(planner, device)
    columns = planner.task.table
    plans = planner.plan(
        cases if isinstance(cases, Mapping) else read_cases(cases, columns),
        seed,
        run=partial(fan_out, scheduler=scheduler),
    )
    if output is not None:
        write_plans(output, plans, columns)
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

    `runs` adds calibration runs, which training must not have seen. A planner that is given as a folder is
    saved there again, unless `output` names another. Its certificate lapses if anything changed.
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
        more = None if runs is None else Runs.of(_runs(runs, task))
        planner = replace(planner, model=planner.model.recalibrated(task, more))
        return planner if output is None else planner.save(output)


def certify(
    planner: Planner | PathLike, replay: Source, *, confidence: float = 0.95, device: str | None = None
) -> Certificate:
    """Bound the chance that an accepted plan is unsafe, from the REPLAY of one whole PLANS file.

    The audit is entered in the planner's ledger, and saved if the planner is given as a folder.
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


def _runs(runs: Source, task: Task) -> Mapping[str, Any]:
    return runs if isinstance(runs, Mapping) else read_runs(runs, task.table, task.plant.history)
