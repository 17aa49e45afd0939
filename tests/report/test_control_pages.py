"""What the pages on control draw is read back from their figures, and compared with the plant or plans."""

import functools
import html
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from toy_plants import GAIN, furnace_cases, furnace_logs

import pdeguard as pg
from pdeguard.report.page import write_page
from pdeguard.report.plans import plan_sections
from pdeguard.report.signals import signals_of
from pdeguard.report.validation import validation_sections

STEPS, PAST, PHASES = 6, 4, [0, 5, 2]
CEILING = np.array([3.0, 3.0, 3.0, 2.5, 2.5, 2.5, 2.8, 2.8])
LEVEL = r"<b>$\level$"  # neither markup nor a formula
TASK = {
    "objective": {"kind": "track", "channels": [LEVEL], "band": 0.1},
    "safety": [{"channels": [LEVEL], "max": CEILING.tolist()}, {"of": "output", "min": -400}],
    "plant": {"horizon": STEPS, "history": PAST},
    "table": {
        "state": [LEVEL, "pressure"],
        "output": "_flow",
        "control": "pump",
        "disturbance": "feed",
        "interval": 120,
    },
}


def tank_logs(steps, seed):
    """One series in unlike units. A unit of `pump` adds 0.01 to the level, which keeps 80% of itself."""
    random = np.random.default_rng(seed)
    pump, feed = random.uniform(-100, 100, (2, steps, 1)) * [[[1]], [[1e-3]]]
    level = np.zeros((steps + 1, 1))
    for step in range(steps):
        level[step + 1] = 0.8 * level[step] + 0.01 * pump[step] + feed[step]
    read = level + random.normal(0, 0.01, (steps + 1, 3))
    read[17::23, 0] = np.nan
    state, output = read[:, :2] * [1, 1e4] + [0, 1e5], 100 * read[:, 2:]
    return {"state": state[None], "output": output[None], "control": pump[None], "disturbance": feed[None]}


@functools.cache
def tank():
    """A planner, and its plans for three cases: with a lost reading, with a short history, and unsafe."""
    planner, logs = pg.train_planner(tank_logs(400, 0), TASK, steps=5, device="cpu"), tank_logs(100, 1)
    now = np.array([19, 30, 50])
    cases = {f"history_{role}": logs[role][0, now[:, None] + np.arange(-PAST, 0)] for role in logs}
    for history in cases.values():
        history[1, :-1] = np.nan
    cases |= {
        "initial": logs["state"][0, now],
        "initial_output": logs["output"][0, now],
        "disturbance": logs["disturbance"][0, now[:, None] + np.arange(STEPS)],
        "target": np.tile([2.7, np.nan], (3, 1)),
        "phase": np.array(PHASES),
        "case": np.array(["<i>first", "second", "third"]),
    }
    cases["initial"][2, 0] = 3.5
    return planner, planner.plan(cases)


def panels(section, title):
    return [one for figure, _ in section.figures for one in figure.axes if one.get_title("left") == title]


def drawn(panel, label):
    return next(artist for artist in panel.get_children() if artist.get_label() == label)


def edges(band):
    """The lowest and the highest point of a filled band at each of its times."""
    x, y = band.get_paths()[0].vertices.T
    return np.array([(y[x == at].min(), y[x == at].max()) for at in np.unique(x)]).T


def titled(sections, start):
    return [section for section in sections if section.title.startswith(start)]


def test_a_plan_is_drawn_in_real_units_and_time_with_the_margin_of_its_verdict():
    planner, plans = tank()
    sections = titled(plan_sections(planner, plans, ""), "Case ")
    assert [section.title for section in sections[1:]] == ["Case second: accepted", "Case third: refused"]
    assert np.isnan(plans["history_state"][0]).any() and "starts unsafe" in sections[2].paragraphs[0]
    for i, section in enumerate(sections):
        (level,), (pump,), (feed,) = (panels(section, name) for name in (LEVEL, "pump", "feed"))
        assert level.get_xlabel() == "time (min)"
        past = np.r_[plans["history_state"][i, :, 0], plans["initial"][i, 0]]
        np.testing.assert_allclose(drawn(level, "measured").get_data(), [2 * np.arange(-PAST, 1), past])
        np.testing.assert_allclose(
            drawn(level, "predicted").get_ydata(), plans["predicted_state"][i, :, 0], atol=1e-4
        )
        np.testing.assert_allclose(drawn(level, "target").get_ydata(), 2.7)
        plan = drawn(pump, "plan" if plans["accepted"][i] else "best effort")
        np.testing.assert_allclose(plan.get_data().values, plans["best_effort"][i, :, 0])
        np.testing.assert_allclose(
            drawn(feed, "forecast").get_data().values, plans["disturbance"][i, :, 0], atol=1e-7
        )

        limit = drawn(level, "limit").get_data().values
        np.testing.assert_array_equal(limit, np.roll(CEILING, -PHASES[i])[:STEPS])
        low, high = edges(drawn(level, "margin"))[:, 1:]
        assert (high - low).max() == pytest.approx(plans["margin"][i], abs=1e-4)
        assert (limit - high).min() == pytest.approx(plans["slack"][i], abs=1e-4)
        (flow,) = panels(section, "_flow")
        assert (drawn(flow, "limit").get_data().values == -400).all()


def test_the_overview_follows_each_case_s_phase():
    planner, plans = tank()
    panel = plan_sections(planner, plans, "")[0].figures[0][0].axes[0]
    lines = [line[1:, 1] for lines in panel.collections for line in lines.get_segments()]
    limits = [np.roll(CEILING, -phase)[:STEPS] for phase in PHASES]
    np.testing.assert_allclose(lines, plans["predicted_state"][:, 1:, 0] - limits, atol=1e-6)


def test_a_late_refusal_gets_a_picture(monkeypatch):
    monkeypatch.setattr("pdeguard.report.plans.ALONE", 2)
    sections = plan_sections(*tank(), "")
    assert [one.title for one in titled(sections, "Case ")] == [
        "Case <i>first: accepted",
        "Case third: refused",
    ]
    assert "2 of the 3 cases are drawn." in titled(sections, "One by one")[0].paragraphs
    assert len(sections[-1].table) == 1 + 3


def test_the_validation_shows_each_signal_on_its_own_scale():
    planner, logs = tank()[0], tank_logs(150, 2)
    logs["state"][0, PAST + 1 :, 1] = np.nan  # a sensor that fails for good
    validation = replace(planner.validate(logs), upper_missed=0.25, lower_missed=0.0)
    findings, windows, steps, _ = validation_sections(planner, validation)

    assert [row[0] for row in findings.table[1:]] == [LEVEL, "pressure", "_flow"]
    assert findings.table[2][1] == "no reading"
    level, flow = (float(findings.table[row][1]) for row in (1, 3))
    assert level < 0.1 and 30 < flow / level < 300
    (coverage,) = panels(findings, "Real coverage of the band")
    assert [bar.get_width() for bar in coverage.patches] == [100, 75]
    assert drawn(coverage, "nominal coverage, 99%").get_xdata()[0] == 99

    first = panels(windows, "_flow")[0]
    np.testing.assert_allclose(drawn(first, "measured").get_ydata(), logs["output"][0, : PAST + STEPS + 1, 0])
    bounds = [validation.examples[edge][0, :, 2] for edge in ("lower", "upper")]
    np.testing.assert_allclose(edges(drawn(first, "99% band")), bounds)

    (response,) = panels(steps, f"pump → {LEVEL}")
    exact = 0.05 * (1 - 0.8 ** np.arange(STEPS + 1))
    np.testing.assert_allclose(response.lines[-1].get_ydata(), exact, atol=0.003)


def test_both_pages_open_with_any_obstacle_and_keep_text_as_text(tmp_path):
    planner, plans = tank()
    findings = replace(planner.model.findings, obstacles=["the <pump> never moved."])
    planner = replace(planner, model=replace(planner.model, findings=findings))
    pg.validate(planner, tank_logs(40, 2), report=tmp_path / "validation.html")
    case = {name: array[:1] for name, array in plans.items()}
    pg.plan(planner, case, report=tmp_path / "plans.html")
    for name, text in (("validation", LEVEL), ("plans", "<i>first")):
        page = (tmp_path / f"{name}.html").read_text()
        assert page.index("The &lt;pump&gt; never moved.") < page.index("<img")
        assert html.escape(text) in page and not any(tag in page for tag in ("<b>", "<i>", "<pump>"))


def test_fitted_parameters_are_listed_with_their_errors():
    planner = replace(tank()[0])
    vars(planner)["account"] = replace(
        planner.account,
        parameters={"leak": 0.2, "gain": [1.5, 2.5]},
        parameter_errors={"leak": 0.01, "gain": [3, 4]},
    )
    table = validation_sections(planner, planner.validate(tank_logs(40, 2)))[-1].table
    assert table[1:] == [["leak", "0.2", "0.01"], ["gain[0]", "1.5", "3"], ["gain[1]", "2.5", "4"]]


def test_a_stored_planner_with_no_names_and_no_clock():
    planner = pg.load_planner(Path(__file__).parents[1] / "stored" / "control-2")
    steps = titled(validation_sections(planner, planner.validate(furnace_logs(30))), "Step responses")[0]
    for control, state in ((0, 0), (1, 2)):
        (panel,) = panels(steps, f"control value {control} → state value {state}")
        assert panel.lines[-1].get_ydata()[1] == pytest.approx(GAIN[control, state], rel=0.1)
    plans = planner.plan(furnace_cases(1))
    (panel,) = panels(titled(plan_sections(planner, plans, ""), "Case ")[0], "state value 1")
    assert panel.get_xlabel() == "time (steps)"
    np.testing.assert_allclose(drawn(panel, "target").get_xydata(), [[6, plans["target"][0, 1]]])


@pytest.mark.parametrize(
    ("shape", "signals"),
    [((128,), [(128,)]), ((12, 10), [(12, 10)]), ((20, 2), [(20,)] * 2), ((5, 6, 7), [(6, 7)])],
    ids=str,
)
def test_fields_with_limits_on_a_value_a_mean_and_a_score(shape, signals, tmp_path):
    random = np.random.default_rng(0)
    modes, control = random.uniform(0, 1, (2, *shape)), random.uniform(0, 1, (60, 3, 2))
    amounts = np.cumsum(np.concatenate([random.uniform(0, 1, (60, 1, 2)), control], 1), 1)
    state = np.tensordot(amounts, modes, 1) + random.normal(0, 1e-3, (60, 4, *shape))
    score = pg.named("work")(lambda runs: runs.control.square().sum(2))
    task = {
        "objective": {"kind": "final"},
        "safety": [{"max": 6}, {"min": 0.1, "reduce": "mean", "at": "final"}, {"max": 3, "score": score}],
        "margin": {"coverage": 0.8},
    }
    planner = pg.train_planner({"state": state[:50], "control": control[:50]}, task, steps=2, device="cpu")
    assert [signal.index.shape for signal in signals_of(planner, "state")] == signals

    plans = planner.using(refinement=1).plan({"initial": state[50:51, 0], "target": state[50:51, -1]})
    sections = plan_sections(planner, plans, "")
    (case,) = titled(sections, "Case ")
    (highest,), (mean,), (work,) = (
        panels(case, title) for title in ("state ≤ 6: its highest value", "mean of state ≥ 0.1", "work ≤ 3")
    )
    predicted = plans["predicted_state"].reshape(4, -1)
    np.testing.assert_allclose(drawn(highest, "predicted").get_ydata(), predicted.max(1), atol=1e-4)
    np.testing.assert_allclose(drawn(mean, "predicted").get_ydata(), predicted.mean(1), atol=1e-4)
    np.testing.assert_allclose(drawn(work, "predicted").get_ydata(), (plans["best_effort"][0] ** 2).sum(1))

    state[50:, -1, 0] = np.nan
    sections += validation_sections(
        planner, planner.validate({"state": state[50:51], "control": control[50:51]})
    )
    assert float(titled(sections, "Findings")[0].table[1][1]) < 0.1
    write_page(tmp_path / "page.html", "", [case, *titled(sections, "Measured")])
