import multiprocessing

import numpy as np
import pytest
from scipy.stats import beta
from toy_plants import LIMIT, TASK, furnace, furnace_cases, furnace_logs, furnace_planner, replayed

import pdeguard as pg
from pdeguard.control.certify.certificate import Ledger, Outcomes

COUNT = 40


@pytest.fixture
def folder(tmp_path):
    furnace_planner().save(tmp_path / "model")
    return tmp_path / "model"


@pytest.fixture(scope="module")
def honest():
    cases = furnace_cases(COUNT + 1)
    cases["initial"][-1, 0] = LIMIT + 1
    replay = replayed(furnace_planner().plan(cases))
    assert replay["accepted"].sum() == COUNT
    return replay


@pytest.fixture
def replay(honest):
    return {name: array.copy() for name, array in honest.items()}


def rows(replay, index):
    return {name: array[index] for name, array in replay.items()}


def test_a_clean_audit_is_stored_and_repeating_it_changes_nothing(folder, replay):
    assert "estimate" in pg.load_planner(folder).assurance()
    certificate = pg.certify(folder, replay)
    assert (certificate.runs, certificate.unsafe, certificate.confidence) == (COUNT, 0, 0.95)
    assert certificate.failure_bound == pytest.approx(1 - 0.025 ** (1 / COUNT))
    assert certificate.refused_share == pytest.approx(1 / (COUNT + 1))
    assert pg.certify(folder, rows(replay, slice(None, None, -1))) == certificate
    assert pg.load_planner(folder).assurance().startswith("Certified")


def test_any_change_to_the_planner_voids_its_certificate(folder, replay):
    pg.certify(folder, replay)
    planner = pg.load_planner(folder)
    assert (
        planner.certificate()
        and not planner.certificate(seed=1)
        and not planner.using(refinement=5).certificate()
    )
    assert not pg.calibrate(folder, TASK | {"safety": {"max": 639}}).certificate()
    with pytest.raises(pg.InputError, match="not planned by this model"):
        pg.certify(folder, replay)


def test_failures_nans_and_dropped_rows_all_count(folder, replay):
    replay["state"][0, 3, 1] = LIMIT + 1e-6
    replay["state"][1, 2:] = replay["state"][2] = replay["control"][2] = np.nan
    certificate = pg.certify(folder, rows(replay, np.r_[:6, 8 : COUNT + 1]))
    assert (certificate.runs, certificate.unsafe, certificate.missing) == (COUNT, 5, 4)
    assert certificate.failure_bound == pytest.approx(beta.ppf(0.975, 6, COUNT - 5))


def test_a_failure_cannot_be_edited_or_planned_away(folder, replay, honest):
    replay["state"][0, 3, 1] = LIMIT + 1
    first = pg.certify(folder, replay)
    second = pg.certify(folder, honest)
    assert second.unsafe == 1 and second.failure_bound > first.failure_bound
    successes = {name: honest[name][1:COUNT] for name in ("initial", "target")}
    with pytest.raises(pg.InputError, match="fresh cases"):
        pg.certify(folder, replayed(pg.plan(folder, successes)))
    with pytest.raises(pg.InputError, match="without those that failed"):
        pg.certify(folder, replayed(pg.plan(folder, successes, seed=1)))


def test_one_case_planned_many_times_counts_once(folder):
    assert pg.certify(folder, replayed(pg.plan(folder, rows(furnace_cases(1), [0] * 20)))).runs == 1


@pytest.mark.parametrize(
    ("tamper", "message"),
    [
        (lambda r: r["control"].__setitem__((2, 1, 0), r["control"][2, 1, 0] + 0.5), "not the planned one"),
        (lambda r: r.update(control=0.5 * r["control"], best_effort=0.5 * r["best_effort"]), "edited"),
        (lambda r: r["accepted"].__setitem__(0, False), "edited"),
        (lambda r: r["target"].__setitem__(0, 600), "edited"),
        (lambda r: r["initial"].__setitem__((4, 1), r["initial"][4, 1] + 0.01), "1 rows .* edited"),
        (lambda r: r["best_effort"].__setitem__((4, 1, 1), r["best_effort"][4, 1, 1] + 1e-6), "edited"),
        (lambda r: r.update(best_effort=r["best_effort"][:, ::-1], control=r["control"][:, ::-1]), "edited"),
        (lambda r: r.update(initial=r["initial"].round(1)), "6 significant digits"),
        (lambda r: r["plan_id"].__setitem__(0, "run 1"), "not planned"),
        (lambda r: r.update(rows(r, [0, 1, 1])), "repeated"),
        (lambda r: r.update(state=np.roll(r["state"], 1, 0)), "initial state"),
        (lambda r: r.update(state=r["predicted_state"]), "copy of"),
        (lambda r: r["state"].__setitem__(3, r["predicted_state"][3]), "1 rows .* copy of"),
        (lambda r: r.update(state=r.pop("predicted_state")), "copy of"),
        (lambda r: r["state"][:, 1:].__isub__(273.15), "could not have given.*units"),
        (lambda r: r["state"][:, 1:, 2].fill(0), "state value 2 reads 0 at step 1"),
        (lambda r: r["state"].__setitem__(np.s_[:, 1:], r["state"][:, :1]), "frozen"),
        (lambda r: r.update(state=r["state"][:, :-1]), "has shape"),
        (lambda r: r.pop("state"), "no array 'state'"),
    ],
)
def test_a_replay_that_is_not_of_these_plans_is_an_error(folder, replay, tamper, message):
    tamper(replay)
    with pytest.raises(pg.InputError, match=message):
        pg.certify(folder, replay)
    assert not pg.load_planner(folder).ledger.audits


def test_two_batches_cannot_be_pooled(folder, replay):
    other = replayed(pg.plan(folder, furnace_cases(2, seed=7)))
    with pytest.raises(pg.InputError, match="mixes 2"):
        pg.certify(folder, {name: np.concatenate([replay[name], other[name]]) for name in replay})


def test_rounded_set_points_are_allowed(folder, replay):
    replay["control"] = np.stack([replay["control"][..., 0].round(), replay["control"][..., 1].round(5)], -1)
    assert pg.certify(folder, replay).runs == COUNT


def test_a_narrow_range_does_not_make_rounding_an_alteration():
    narrow = pg.calibrate(furnace_planner(), TASK | {"control": {"min": [-20, 0], "max": [-19.999, 0.003]}})
    replay = replayed(pg.Planner(narrow.model, narrow.settings).plan(furnace_cases(5)))
    replay["control"][..., 0] = replay["control"][..., 0].round(2) + 0.01
    assert pg.certify(pg.Planner(narrow.model, narrow.settings), replay).runs == replay["accepted"].sum() > 0


def test_an_audit_of_refusals_alone_bounds_nothing(folder):
    cases = furnace_cases(3) | {"initial": np.full((3, 3), LIMIT + 1)}
    certificate = pg.certify(folder, replayed(pg.plan(folder, cases)))
    assert (certificate.runs, certificate.unsafe, certificate.failure_bound) == (0, 0, 1)


def test_bounds_hold_at_their_rate_however_often_one_looks():
    random, rate, understated = np.random.default_rng(0), 0.05, 0
    for _ in range(400):
        ledger, bounds = Ledger(), []
        for look in range(6):
            failed = random.random(150) < rate
            safe, unsafe = ([f"{look}.{i}" for i in np.flatnonzero(kind)] for kind in (~failed, failed))
            bounds.append(
                ledger.enter(Outcomes("p", str(look), 150, 150, safe, unsafe), 0.8, "").failure_bound
            )
        understated += min(bounds) < rate
    assert 0.04 < understated / 400 <= 0.2


def test_the_smallest_margin_that_certifies_is_chosen(folder):
    planner = pg.load_planner(folder)
    cases = furnace_cases(60) | {"target": np.full((60, 3), LIMIT + 10)}
    peaks = (
        planner.using(margin_scale=scale).plan(cases)["predicted_state"][:, 1:].max() for scale in (15, 1)
    )
    drift = LIMIT - sum(peaks) / 2  # too much for the narrow margin, and not for the wide ones

    def hotter(plans):  # a plant that has drifted since the logs
        state = furnace(plans["initial"], plans["control"])
        state[:, 1:] += drift
        return state

    chosen = pg.choose_margin(planner, cases, hotter, 0.1, scales=(25, 15, 1, 12))
    assert chosen.settings.margin_scale == 15 and chosen.certificate().failure_bound == 0.1
    with pytest.raises(pg.InputError, match="does not certify"):
        pg.choose_margin(planner, furnace_cases(5, seed=3), hotter, 0.1)


def test_a_run_that_blew_up_counts_as_unsafe(folder, replay, tmp_path):
    replay["state"][0, 2, 0], replay["state"][1, 4] = -np.inf, np.inf
    np.savez(tmp_path / "replay.npz", **replay)
    assert pg.certify(folder, replay).unsafe == pg.certify(folder, tmp_path / "replay.npz").unsafe == 2


def saved_with(digits, arrays):
    rounded = np.vectorize(lambda value: float(f"{value:.{digits}g}"))
    return {name: rounded(array) if array.dtype.kind == "f" else array for name, array in arrays.items()}


@pytest.mark.parametrize("digits", [6, 7, 9, 15])
def test_a_replay_saved_with_fewer_digits_is_the_same_audit(folder, replay, digits):
    rounded = saved_with(digits, replay)
    assert pg.certify(folder, rounded) == pg.certify(folder, replay)
    with pytest.raises(pg.InputError, match="fresh cases"):
        cases = {name: rounded[name][:5] for name in ("initial", "target")}
        pg.certify(folder, replayed(pg.plan(folder, cases)))
    rounded["initial"][7, 0] += 0.05
    with pytest.raises(pg.InputError, match="edited"):
        pg.certify(folder, rounded)


def test_a_noisy_coarse_sensor_on_another_plant_certifies(folder, replay):
    state = furnace(replay["initial"], 0.9 * replay["control"], -3.0)
    replay["state"] = (state + np.random.default_rng(0).normal(0, 1, state.shape)).round()
    certificate = pg.certify(folder, replay)
    assert (certificate.missing, certificate.unsafe) == (
        0,
        (replay["state"][:COUNT] > LIMIT).any((1, 2)).sum(),
    )


def test_a_reading_past_a_limit_counts_whatever_else_is_wrong(folder, replay):
    replay["state"][:, 1:] -= 273.15
    replay["state"][0, 0, 0] = replay["state"][1, 2, 0] = 9999
    certificate = pg.certify(folder, replay)
    assert (certificate.unsafe, certificate.missing, certificate.failure_bound) == (COUNT, COUNT - 2, 1)
    assert "in row 2, state value" in str(certificate)


def test_a_few_implausible_runs_count_as_unsafe(folder, replay):
    replay["state"][:3, 4, 1] = -9999
    assert pg.certify(folder, replay).unsafe == 3


def test_audits_survive_training_and_calibrating_into_their_folder(folder, replay):
    first = pg.certify(folder, replay)
    trained = pg.train_planner(furnace_logs(600), TASK, folder, steps=5)
    assert len(trained.ledger.audits) == 1 and not trained.certificate()
    assert len(pg.calibrate(furnace_planner(), output=folder, coverage=0.9).ledger.audits) == 1
    furnace_planner().save(folder)
    assert pg.load_planner(folder).certificate() == first and not furnace_planner().ledger.audits


def test_a_stale_planners_audit_takes_its_place_after_the_folders(folder, replay, honest):
    stale = pg.load_planner(folder)
    pg.certify(stale, honest)
    replay["state"][0, 3, 1] = LIMIT + 1
    pg.certify(folder, replay)
    for _ in range(2):
        stale.save(folder)
    second = pg.load_planner(folder).certificate()
    assert (second.audit, second.unsafe) == (2, 1)
    assert second.failure_bound == pytest.approx(beta.ppf(1 - 0.05 / 6, 2, COUNT - 1))


def test_a_stale_planner_cannot_bring_picked_cases_into_a_folder(folder, replay):
    stale = pg.load_planner(folder)
    pg.certify(folder, replay)
    pg.certify(stale, replayed(stale.plan({name: replay[name][:5] for name in ("initial", "target")})))
    with pytest.raises(pg.InputError, match="another folder"):
        stale.save(folder)


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="it needs fork")
def test_commands_at_once_take_turns(folder, replay):
    fork = multiprocessing.get_context("fork")

    def together(*commands):
        gate = fork.Barrier(len(commands))
        jobs = [fork.Process(target=lambda run=run: (gate.wait(), run())) for run in commands]
        for act in ("start", "join"):
            for job in jobs:
                getattr(job, act)()
        return [job.exitcode for job in jobs]

    other = replayed(pg.plan(folder, furnace_cases(4, seed=7)))
    assert together(lambda: pg.certify(folder, replay), lambda: pg.certify(folder, other)) == [0, 0]
    assert [audit["certificate"]["audit"] for audit in pg.load_planner(folder).ledger.audits] == [1, 2]
    tighter = TASK | {"safety": {"max": 635}}
    assert together(lambda: pg.certify(folder, replay), lambda: pg.calibrate(folder, tighter))[1] == 0
    planner = pg.load_planner(folder)
    assert planner.task.safety[0].max == 635 and len(planner.ledger.audits) == 2
