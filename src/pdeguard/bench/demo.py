"""Three models from nothing, on a short budget, with one report: a field, a planner and a controller."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from scipy.integrate import trapezoid

from pdeguard.bench.control.burgers import BurgersBenchmark
from pdeguard.bench.control.replays import Trial
from pdeguard.bench.fields.paper import published
from pdeguard.bench.plots.heater import loops_figure
from pdeguard.bench.plots.waves import comparison
from pdeguard.bench.table import Comparison
from pdeguard.control.controller import Controller
from pdeguard.fields.model import FieldModel
from pdeguard.io.arrays import joined
from pdeguard.io.atomic import PathLike, check_page
from pdeguard.problems.burgers import FRAME, LIMIT, Burgers, X
from pdeguard.problems.families import FAMILIES, stefan_front
from pdeguard.problems.plant import CASES
from pdeguard.problems.process.catalogue import process_named
from pdeguard.problems.process.logs import logged_runs
from pdeguard.problems.process.operation import Operation
from pdeguard.problems.process.policies import POLICIES, Regulator
from pdeguard.report.field import field_section
from pdeguard.report.page import Section, write_page
from pdeguard.training.budget import Budget
from pdeguard.workflows.control import train_planner
from pdeguard.workflows.field import predict_field, train_field

REPORT = "report.html"
MINUTES, TEST_CASES, BURGERS_LOGS = 2.5, 50, 20_000  # both papers test on 50 cases
HEATER = process_named("heater")
SET_POINTS = np.repeat([50.0, 40, 58.5, 45, 58.5], [20, 50, 60, 50, 60])  # °C, for each step

Part = tuple[Comparison, list[Section]]


def demo(
    folder: PathLike = "demo",
    *,
    minutes: float | None = None,
    steps: int | None = None,
    seed: int = 0,
    device: str | None = None,
) -> list[Comparison]:
    """Train a conserving field model, a planner and a controller, and test each in its simulator.

    Arguments:
        folder: For `report.html` and the three models.
        minutes: The wall-clock budget for all the training; 2.5 unless this or `steps` is given.
        steps: A number of steps for each model instead, which makes training reproducible.
        seed: For the logs, the training and the test cases.
        device: "cpu", "cuda", or by default a GPU where there is one.

    Returns:
        The report's three tables of results. Each has a `title`, and each method's figures in `methods`.
    """
    folder, seconds = Path(folder), Budget.of(minutes, steps, default_minutes=MINUTES).seconds
    check_page(folder / REPORT)
    results, sections = [], []
    for part, share in ((stefan_part, 0.3), (burgers_part, 0.6), (heater_part, 0.1)):
        own = None if seconds is None else share * seconds / 60
        result, shown = part(folder, seed, minutes=own, steps=steps, device=device)
        results.append(result)
        sections += shown
    write_page(folder / REPORT, "pdeguard: predictions that conserve, controls that stay safe", sections)
    return results


def stefan_part(folder: Path, seed: int, **training: Any) -> Part:
    """A field from a few points, before and after it is held to its total."""
    model = train_field("stefan", folder / "stefan", seed=seed, **training)
    threshold = FAMILIES["stefan"].test_values[0]
    contexts = FAMILIES["stefan"].contexts(np.full(TEST_CASES, threshold), seed=seed)
    field = predict_field(model, contexts)
    rows: dict[str, dict[str, float | str]] = {
        name: {
            "largest error of the total": abs(trapezoid(mean, contexts["query_x"]) - contexts["total"]).max(),
            "mean squared error": f"{np.mean((mean - contexts['truth']) ** 2):.2e}",
        }
        for name, mean in (("the network alone", field["prior_mean"]), ("pdeguard", field["mean"]))
    }
    papers = float(published("stefan", f"{threshold:g}", "ProbConserv-ANP")[2])
    rows["ProbConserv, as published"] = {"mean squared error": f"{papers:.2e}"}
    result = Comparison(f"Stefan: {TEST_CASES} placings of the sensors", rows)
    note = (
        "The total is the exact integral, which the trapezoid rule misjudges in the cell that holds the "
        "front. Where the network has already found the front, meeting the total can thus raise its error."
    )
    return result, [stefan_section(model, seed=seed), Section(result.title, [note], table=result.cells())]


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


def burgers_part(folder: Path, seed: int, **training: Any) -> Part:
    """Open-loop plans for a field, from many logged runs."""
    plant = Burgers()
    logs = joined(plant.logs(BURGERS_LOGS, seed))
    planner = train_planner(logs, plant.task(), folder / "burgers", seed=seed, **training)
    trial = Trial.of(planner, plant, plant.cases(TEST_CASES, seed))
    cost, unsafe = BurgersBenchmark.paper["SafeDiffCon"][:2]
    result = Comparison(
        f"Burgers: {TEST_CASES} plans, replayed in the simulator",
        {
            "pdeguard": {
                "mean squared miss of the target": f"{trial.cost.mean():.2e}",
                "unsafe": f"{trial.unsafe} of {trial.accepted}",
                "refused": trial.refused,
            },
            "SafeDiffCon, as published": {
                "mean squared miss of the target": f"{float(cost):.1e}",
                "unsafe": unsafe,
            },
        },
    )
    note = (
        "Each case is the first and last state of a fresh run that broke the limit in between. The published "
        "figures are for the paper's own 50 cases."
    )

    # The first test cases come from the first piece of their stream, which holds their logged runs too.
    drawn = plant.record(plant.piece, np.random.default_rng([seed, CASES, 0]))
    logged = drawn["state"][plant.instructive(drawn)][:TEST_CASES]
    shown = int(np.abs(logged).max((1, 2)).argmax())
    verdict = "accepted" if trial.replay["accepted"][shown] else "refused, so this is its best effort"
    story = (
        f"The flow must go from a first state to a target with |u| ≤ {LIMIT}. The logged run that joined the "
        f"two broke that limit on the way. The planner learned from {BURGERS_LOGS:,} other logs, nine in ten "
        f"of them unsafe, and never saw the equation. Its plan for this case was {verdict}."
    )
    figure = comparison(X, FRAME, logged[shown], trial.replay["state"][shown], LIMIT)
    caption = "A logged run, and the simulator's response to our plan for the same first state and target."
    return result, [
        Section("A Burgers plan under a limit", [story], [(figure, caption)]),
        Section(result.title, [note], table=result.cells()),
    ]


def heater_part(folder: Path, seed: int, **training: Any) -> Part:
    """A closed loop from one noisy series, beside the PI loop under which that was logged."""
    log, limit = logged_runs(HEATER, POLICIES["moves"], seed), HEATER.limit[2]
    task = HEATER.task()
    task["objective"]["move"] = 0.01  # a move of 10% costs as much as an error of 1 °C
    planner = train_planner(log, task, folder / "heater", seed=seed, **training)
    case = {
        "initial": SET_POINTS[:1],
        "target": SET_POINTS[:1],
        "current_control": np.mean(HEATER.controls, 1),
    }
    controller = Controller(planner, case, recede=True)
    regulator, accepted = Regulator(POLICIES["steady"], HEATER, 1, np.random.default_rng(seed)), []

    def pi(reading: np.ndarray, set_point: np.ndarray) -> np.ndarray:
        regulator.setpoint = set_point[None]
        return regulator(reading[None])[0]

    def predictive(reading: np.ndarray, set_point: np.ndarray) -> np.ndarray:
        action = controller.step(reading, target=set_point)
        accepted.append(action.accepted)
        return action.best_effort

    runs = {"the PI loop": _operate(pi, seed), "pdeguard": _operate(predictive, seed)}
    rows: dict[str, dict[str, float | str]] = {
        name: {
            "RMS error, °C": np.sqrt(np.mean((temperature - SET_POINTS) ** 2)),
            "highest, °C": temperature.max(),
            "steps past the limit": int((temperature > limit).sum()),
            "mean move, %": abs(np.diff(power)).mean(),
        }
        for name, (temperature, power) in runs.items()
    }
    rows["pdeguard"]["steps refused"] = accepted.count(False)
    result = Comparison(f"Heater: {len(SET_POINTS)} steps in closed loop", rows)
    story = (
        f"A heater warms a block, which must follow a set-point and stay under {limit:g} °C. Its sensor lags "
        "and is noisy, and an unmeasured load comes and goes. The model learned from one series of "
        f"{len(log['control'][0]):,} steps, logged while a PI loop ran the plant. That loop and pdeguard's "
        "controller then meet the same set-points, load and noise, and neither is told of a change ahead."
    )
    figure = loops_figure((log["state"][0][1:, 0], log["control"][0][:, 0]), runs, SET_POINTS, limit)
    caption = "The only log, and the temperature without the sensor's noise under each controller."
    note = "The PI loop knows nothing of the limit. pdeguard stays short of it by a margin for its own error."
    return result, [
        Section("A closed loop from one noisy series", [story], [(figure, caption)]),
        Section(result.title, [note], table=result.cells()),
    ]


def _operate(
    policy: Callable[[np.ndarray, np.ndarray], np.ndarray], seed: int
) -> tuple[np.ndarray, np.ndarray]:
    """The heater's temperature after each step of `policy(reading, set_point)`, and its power in it."""
    plant, temperature, power = Operation(HEATER, 1, np.random.default_rng([seed, 1])), [], []
    for set_point in SET_POINTS[:, None]:
        control = policy(plant.measure()[0], set_point)
        plant.advance(control[None], np.empty((1, 0)))
        temperature.append(plant.truth().item())
        power.append(control.item())
    return np.array(temperature), np.array(power)
