"""Both halves from nothing, on a short budget, with one report."""

from pathlib import Path

import numpy as np

from pdeguard.bench.control.burgers import LOGS, NOTES, score_burgers
from pdeguard.bench.fields.scores import score_field
from pdeguard.bench.plots.waves import comparison
from pdeguard.bench.table import Table
from pdeguard.fields.model import FieldModel
from pdeguard.io.arrays import joined
from pdeguard.io.atomic import PathLike, check_page
from pdeguard.problems.burgers import FRAME, LIMIT, Burgers, X
from pdeguard.problems.families import FAMILIES, stefan_front
from pdeguard.problems.plant import CASES
from pdeguard.report.field import field_section
from pdeguard.report.page import Section, write_page
from pdeguard.training.budget import Budget
from pdeguard.workflows.control import train_planner
from pdeguard.workflows.field import predict_field, train_field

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
    logged = drawn["state"][plant.instructive(drawn)][:TEST_CASES]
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
