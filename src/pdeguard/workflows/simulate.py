"""Run a built-in problem's true simulator."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from pdeguard.errors import InputError, unknown
from pdeguard.io.arrays import ARRAY_SUFFIXES, HDF5_SUFFIXES, Arrays, check_destination, check_size, joined
from pdeguard.io.atomic import PathLike
from pdeguard.io.large_runs import write_pieces
from pdeguard.io.plans import read_plans, write_plans
from pdeguard.io.run_arrays import SUFFIXES
from pdeguard.problems.catalogue import PLANTS, plant_named
from pdeguard.problems.families import FAMILIES
from pdeguard.problems.plant import Plant
from pdeguard.workflows.cluster import fan_out

__all__ = ["replay", "simulate", "write_simulated"]

MOST_RUNS = 10_000_000


def simulate(
    problem: str, count: int, *, seed: int = 0, cases: bool = False, scheduler: str | None = None
) -> Arrays:
    """Logged RUNS of a control problem, or with `cases` its test CASES. A field problem gives CONTEXTS.

    Arguments:
        problem: A built-in problem's name.
        count: How many runs, cases or contexts. The first of a control problem's do not depend on it.
        seed: Logs and cases come from separate random streams, so one seed may serve for both.
        cases: Whether to draw test cases in place of logs.
        scheduler: A Dask scheduler's address. Its workers share the runs, and the result is the same.

    Returns:
        In the problem's own units, `state` (count, steps + 1, ...) and `control` (count, steps, ...), with
        any `output` and `disturbance`; or `initial` (count, ...) and any `target`; or what `predict_field`
        takes, with the `truth`.
    """
    _check_count(count)
    if problem in FAMILIES:
        family = FAMILIES[problem]
        one = family.contexts(family.parameters[0]).values()
        check_size(f"{count:,} cases", count * sum(array.nbytes for array in one if array.ndim > 1))
        return family.contexts(np.random.default_rng(seed).uniform(*family.parameters, count), seed=seed)
    plant = _plant(problem)
    state, control = int(np.prod(plant.state_shape)), int(np.prod(plant.control_shape))
    values = 2 * state if cases else state + plant.steps * (state + control)
    check_size(f"{count:,} runs, unless they are logs written to an .h5 file,", 4 * count * values)
    run = partial(fan_out, scheduler=scheduler)
    return plant.cases(count, seed, run) if cases else joined(plant.logs(count, seed, run))


def write_simulated(
    problem: str,
    count: int,
    output: PathLike,
    *,
    seed: int = 0,
    cases: bool = False,
    scheduler: str | None = None,
) -> None:
    """Write what `simulate` returns for `problem`, `count`, `seed`, `cases` and `scheduler`.

    The suffix of `output` chooses the format. Logs go to an `.h5` file in pieces, and need not fit in memory.
    """
    streams = check_destination(output, ARRAY_SUFFIXES if problem in FAMILIES else SUFFIXES) in HDF5_SUFFIXES
    _check_count(count)
    if cases or problem in FAMILIES or not streams:
        write_plans(output, simulate(problem, count, seed=seed, cases=cases, scheduler=scheduler))
    else:
        write_pieces(output, _plant(problem).logs(count, seed, partial(fan_out, scheduler=scheduler)))


def replay(
    problem: str,
    plans: PathLike | Mapping[str, Any],
    output: PathLike | None = None,
    *,
    scheduler: str | None = None,
) -> Arrays:
    """Apply plans in a built-in problem's simulator.

    Arguments:
        problem: A built-in control problem's name.
        plans: A PLANS file or mapping, with `initial` (cases, ...), `control` (cases, steps, ...) and any
            `disturbance`, in the problem's own units.
        output: A file in which to store the result.
        scheduler: A Dask scheduler's address, whose workers share the runs.

    Returns:
        The plans with the true `state` (cases, steps + 1, ...) and any `output`, NaN for a refused case.
    """
    plant = plant_named(problem)
    if output is not None:
        check_destination(output, SUFFIXES, plans)
    arrays = plans if isinstance(plans, Mapping) else read_plans(plans)
    replayed = plant.replay(arrays, partial(fan_out, scheduler=scheduler))
    if output is not None:
        write_plans(output, replayed)
    return replayed


def _plant(problem: str) -> Plant:
    if problem not in PLANTS:
        raise unknown("problem", problem, [*PLANTS, *FAMILIES])
    return plant_named(problem)


def _check_count(count: int) -> None:
    if not 1 <= count <= MOST_RUNS:
        raise InputError(f"The number of runs must be from 1 to {MOST_RUNS:,}, not {count:,}.")
