"""Both halves from nothing, on a short budget, with one report."""

from pathlib import Path

import numpy as np

from pdeguard.bench.control.burgers import LOGS, NOTES, score_burgers
from pdeguard.bench.fields.tables import score_field, stefan_section
from pdeguard.bench.table import Table
from pdeguard.io.arrays import joined
from pdeguard.io.atomic import PathLike, check_page
from pdeguard.problems.burgers import FRAME, LIMIT, Burgers, X
from pdeguard.problems.plant import CASES
from pdeguard.report.page import Section, write_page
from pdeguard.report.waves import comparison
from pdeguard.training.budget import Budget
from pdeguard.workflows.control import train_planner
from pdeguard.workflows.field import train_field

REPORT = "report.html"
MINUTES, TEST_CASES = 2.5, 200


def demo(
    folder: PathLike = "demo",
    *,
    minutes: float | None = None,
    steps: int | None = None,
    seed: int = 0,
    device: str | None = None,
) -> list[Table]:
    """Write `report.html` and two models to `folder`. They share `minutes`, or each take `steps`."""
    folder, plant = Path(folder), Burgers()
    seconds = Budget.of(minutes, steps, default_minutes=MINUTES).seconds
    each = None if seconds is None else seconds / 120
    check_page(folder / REPORT)

    field = train_field("stefan", folder / "stefan", minutes=each, steps=steps, seed=seed, device=device)
    stefan = score_field(field, "stefan", cases=TEST_CASES, seed=seed)

    logs = joined(plant.logs(LOGS // 2, seed))
    planner = train_planner(
        logs, plant.task(), folder / "burgers", minutes=each, steps=steps, seed=seed, device=device
    )
    rows, trial = score_burgers(planner, plant.cases(TEST_CASES, seed))
    burgers = Table("Safe control of Burgers' equation", rows, [*NOTES, *str(planner.account).splitlines()])

    # The first test cases come from the first piece of their stream, which holds their logged runs too.
    drawn = plant.record(plant.piece, np.random.default_rng([seed, CASES, 0]))
    logged = drawn["state"][plant.instructive(drawn)]
    shown = int(np.abs(logged).max((1, 2)).argmax())
    verdict = "accepted" if trial.replay["accepted"][shown] else "refused, so this is its best effort"
    story = (
        f"The flow must go from a first state to a target with |u| ≤ {LIMIT}. The logged run that joined the "
        f"two broke that limit on the way. The planner learned from {LOGS // 2:,} other logs, nine in ten of "
        f"them unsafe, and never saw the equation. Its plan for this case was {verdict}."
    )
    figure = comparison(X, FRAME, logged[shown], trial.replay["state"][shown], LIMIT)
    caption = (
        "A logged run, and the true simulator's response to our plan for the same first state and target."
    )
    sections = [
        stefan_section(field, seed=seed),
        Section("A Burgers plan that stays safe", [story], [(figure, caption)]),
        stefan.section("Stefan, as measured in this run"),
        burgers.section("Burgers, as measured in this run"),
    ]
    write_page(folder / REPORT, "pdeguard: predictions that conserve, controls that stay safe", sections)
    return [stefan, burgers]
