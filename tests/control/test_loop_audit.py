"""Audits of a controller that is stepped by hand."""

import json

import numpy as np
import pytest
from kettle import LIMIT, NOISE, TASK, advance, kettle_planner
from scipy.stats import beta

import pdeguard as pg
from pdeguard.control.certify.certificate import Ledger, Sample, Verdict

STEPS = 12


@pytest.fixture
def planner():
    return kettle_planner()


@pytest.fixture
def folder(planner, tmp_path):
    planner.save(tmp_path / "model")
    return tmp_path / "model"


def noisy(state, step, random):
    return state + random.normal(0, NOISE, 2)


def play(audit, seed, *, steps=STEPS, sensor=noisy, loss=0.0, end=True, **inputs):
    random = np.random.default_rng(seed)
    state = random.uniform(35, 45, 2)
    reading = sensor(state, 0, random)
    episode = audit.start({"initial": reading, "target": [np.nan, random.uniform(55, 62)]})
    for step in range(steps):
        state = advance(state, episode.step(reading, **inputs).best_effort, loss)
        reading = sensor(state, step + 1, random)
    if end:
        episode.end(reading)
    return episode


def reads(value, at):
    return lambda state, step, random: (
        np.array([state[0], value]) if step == at else noisy(state, step, random)
    )


def rows(arrays, index):
    return {name: array[index] for name, array in arrays.items()}


@pytest.mark.parametrize("suffix", [".npz", ".h5"])
def test_a_file_of_episodes_certifies_the_loop_and_not_the_plans(folder, cli, tmp_path, suffix):
    audit = pg.LoopAudit(folder, 3, STEPS, file := tmp_path / f"episodes{suffix}")
    (identity,) = {play(audit, seed).controller.identity for seed in range(3)}
    found = json.loads(cli("control", "certify", folder, file, "--json").out)
    assert [found[name] for name in ("runs", "unsafe", "scope", "steps")] == [3, 0, "closed loop", STEPS]
    assert found["failure_bound"] == pytest.approx(1 - 0.025 ** (1 / 3))
    stored = pg.load_planner(folder)
    assert stored.ledger.latest(identity) == pg.Certificate(**found) and stored.ledger.looks == 1
    assert f"an episode of {STEPS} steps" in str(stored.ledger.latest(identity))
    assert stored.certificate() is None and "estimate" in stored.assurance()
    with pytest.raises(pg.InputError, match="All 3 episodes"):
        play(audit, 3)


def test_every_episode_that_is_not_shown_safe_counts(planner):
    audit = pg.LoopAudit(planner, 10, STEPS)
    for seed in range(3):
        play(audit, seed)
    play(audit, 3, sensor=reads(LIMIT + 1e-9, STEPS))
    play(audit, 4, sensor=reads(np.nan, 5))
    play(audit, 5, steps=STEPS - 1)
    play(audit, 6, end=False)
    play(audit, 7, applied=[0.5])
    play(audit, 8, sensor=reads(-9999, 4))
    certificate = audit.certify()
    assert (certificate.runs, certificate.unsafe, certificate.missing) == (10, 7, 6)
    assert certificate.failure_bound == pytest.approx(beta.ppf(0.975, 8, 3))
    assert "in episode 4, a reading that a limit needs is missing" in str(certificate)
    arrays = audit.arrays
    refused = (arrays["steps"] - arrays["accepted"].sum(1))[arrays["ended"]].sum()
    assert certificate.refused_share == refused / (8 * STEPS - 1) > 0


def test_certifying_on_the_way_is_one_look_and_giving_up_costs_one(folder):
    play(pg.LoopAudit(folder, 2, STEPS), 0, steps=1)
    audit, bounds = pg.LoopAudit(folder, 2, STEPS), []
    for seed in (1, 2):
        play(audit, seed)
        bounds.append(audit.certify().failure_bound)
    assert bounds == pytest.approx([beta.ppf(1 - 0.05 / 6, 2, 1), beta.ppf(1 - 0.05 / 6, 1, 2)])
    episode = play(pg.LoopAudit(folder, 2, STEPS), 3, steps=1)  # which hides no earlier certificate
    assert pg.load_planner(folder).ledger.latest(episode.controller.identity).failure_bound == bounds[1]


def test_a_restarted_program_goes_on_and_cannot_run_a_failure_again(folder, tmp_path):
    audit = pg.LoopAudit(folder, 3, STEPS, file := tmp_path / "episodes.npz")
    play(audit, 0)
    before = file.read_bytes()
    play(audit, 1, steps=3, end=False, sensor=reads(LIMIT + 1, 0))
    audit = pg.LoopAudit(folder, 3, STEPS, file)
    assert audit.remaining == 1
    play(audit, 2)
    assert (pg.certify(folder, file).unsafe, pg.certify(folder, rows(audit.arrays, [2, 0])).missing) == (1, 0)
    file.write_bytes(before)
    audit = pg.LoopAudit(folder, 3, STEPS, file)
    play(audit, 3)
    assert (audit.certify().unsafe, audit.certify().audit) == (1, 1)
    with pytest.raises(pg.InputError, match="audit of 3 episodes"):
        pg.LoopAudit(folder, 2, STEPS, file)
    with pytest.raises(pg.InputError, match="another controller's"):
        play(pg.LoopAudit(folder, 3, STEPS, file, seed=1), 4)
    np.savez(other := tmp_path / "logs.npz", state=[1.0])
    with pytest.raises(pg.InputError, match="exists"):
        pg.LoopAudit(folder, 3, STEPS, other)


def test_episodes_that_are_not_this_audits_are_an_error(planner):
    audits = [pg.LoopAudit(planner, 2, 3) for _ in range(2)]
    for seed in range(4):
        play(audits[seed // 2], seed, steps=3)
    first, second = (audit.arrays for audit in audits)
    tighter = pg.calibrate(planner, TASK | {"safety": {"max": 69, "channels": [1]}})
    for owner, arrays, message in [
        (planner, first | {"state": first["state"] - 1e-9}, "edited"),
        (planner, first | {"accepted": ~first["accepted"]}, "edited"),
        (planner, first | {"episode_id": first["episode_id"][::-1]}, "edited"),
        (planner, first | {"episode_id": first["episode_id"][:1]}, "Keep all"),
        (planner, rows(first, [0, 0]), "repeated"),
        (planner, {name: np.r_[first[name][:1], second[name][1:]] for name in first}, "mixes 2"),
        (tighter, first, "this model as it now is"),
        (kettle_planner(), first, "ledger lacks"),
    ]:
        with pytest.raises(pg.InputError, match=message):
            pg.certify(owner, arrays)
    assert [audit["verdicts"] for audit in planner.ledger.audits] == [{}, {}]


def test_identical_episodes_count_once_and_serve_one_audit(planner):
    audit, again = pg.LoopAudit(planner, 3, 4), pg.LoopAudit(planner, 1, 4)
    for owner in (audit, audit, audit, again):
        play(owner, 0, steps=4)
    assert (audit.certify().runs, audit.certify().unsafe) == (1, 0)
    with pytest.raises(pg.InputError, match="were in audit 1"):
        again.certify()


def test_the_order_of_certifying_does_not_hide_a_repeat(planner):
    first, second = pg.LoopAudit(planner, 1, 4), pg.LoopAudit(planner, 1, 4)
    for owner in (first, second):
        play(owner, 0, steps=4)
    second.certify()
    with pytest.raises(pg.InputError, match="were in audit 2"):
        first.certify()


@pytest.mark.parametrize(
    "plant",
    [
        {"sensor": lambda state, *_: state.astype(np.float32), "loss": 2.0, "steps": 60},
        {"sensor": lambda state, *_: state.round(), "steps": 30},
        {"sensor": lambda state, _, random: state + random.normal(0, 0.5, 2), "loss": -1.0, "steps": STEPS},
    ],
    ids=["comes to rest under an upset", "coarse", "noisier than its logs"],
)
def test_honest_readings_are_believed(planner, plant):
    audit = pg.LoopAudit(planner, 3, plant["steps"])
    for seed in range(3):
        play(audit, seed, **plant)
    assert audit.certify().unsafe == 0


@pytest.mark.parametrize(
    "sensor",
    [
        lambda state, step, random: np.array([state[0], 40.0]),
        lambda state, step, random: np.array([state[0], min(state[1], 50.0)]),
        lambda state, step, random: state - 273.15 * (step > 0),
    ],
    ids=["frozen", "at the end of its range", "other units"],
)
def test_a_faulty_sensor_certifies_nothing(planner, sensor):
    audit = pg.LoopAudit(planner, 3, STEPS)
    for seed in range(3):
        play(audit, seed, sensor=sensor)
    with pytest.raises(pg.InputError, match="could not have given"):
        audit.certify()


@pytest.mark.parametrize("digits", [4, 15])
def test_a_loop_on_its_own_prediction_is_an_error(planner, digits):
    audit, state = pg.LoopAudit(planner, 1, STEPS), np.array([40.0, 40.0])
    episode = audit.start({"initial": state, "target": [np.nan, 60]})
    for _ in range(STEPS):
        state = episode.step(state).predicted_state[1].round(digits)
    episode.end(state)
    with pytest.raises(pg.InputError, match="copy of the model's prediction"):
        audit.certify()


def test_a_guards_certificate_is_not_the_controllers(planner):
    audit = pg.LoopAudit(planner, 1, STEPS, guarding="full heat")
    episode = play(audit, 0, proposed=[1.0])
    certificate, identity = audit.certify(), episode.controller.identity
    assert (certificate.scope, certificate.unsafe) == ("guard", 0) and "'full heat'" in str(certificate)
    assert planner.ledger.latest(identity, "full heat") == certificate and not planner.ledger.latest(identity)
    for guarding, inputs in (("full heat", {}), ("", {"proposed": [1.0]})):
        with pytest.raises(pg.InputError, match="`proposed`"):
            play(pg.LoopAudit(planner, 1, STEPS, guarding=guarding), 0, **inputs)
    episode = play(audit := pg.LoopAudit(planner, 1, 2), 1, steps=1, end=False)
    episode.end(episode.step([45, 42], proposed=[0.5]).predicted_state[1])
    assert "a move was proposed" in audit.certify().fault


def test_a_guards_episode_in_which_the_controller_took_over_does_not_count(planner):
    audit = pg.LoopAudit(planner, 2, 2, guarding="thermostat")
    for seed, later in enumerate(([np.nan], None)):  # the first gets the guard's own fallback
        episode = play(audit, seed, steps=1, end=False, proposed=[0.3])
        state = advance(episode.arrays["state"][0, 0], np.array([0.3]))
        episode.end(advance(state, episode.step(state, proposed=later).best_effort))
    certificate = audit.certify()
    assert certificate.unsafe == 1 and "in episode 1, no move was proposed" in certificate.fault


def test_an_applied_control_that_cannot_be_read_is_not_taken_for_the_best_effort(planner):
    audit = pg.LoopAudit(planner, 2, STEPS)
    play(audit, 0)
    play(audit, 1, applied="manual")
    certificate = audit.certify()
    assert certificate.unsafe == 1 and "in episode 1, another control" in certificate.fault


def test_a_loop_lives_on_past_its_record(planner):
    audit = pg.LoopAudit(planner, 1, 4)
    episode = play(audit, 0, steps=7, end=False)
    assert episode.ended and episode.arrays["state"].shape == (1, 5, 2) and audit.certify().unsafe == 0


def test_an_audit_in_memory_follows_the_folders_and_none_overwrites_a_new_model(folder):
    stale, audit = pg.load_planner(folder), pg.LoopAudit(folder, 2, 3)
    play(audit, 0, steps=3)
    own = pg.LoopAudit(stale, 1, 3)
    identity = play(own, 1, steps=3).controller.identity
    assert own.certify().audit == 1
    for _ in range(2):
        saved = stale.save(folder).ledger
    assert saved.looks == 2 and saved.latest(identity).failure_bound == pytest.approx(1 - 0.05 / 6)
    pg.calibrate(folder, coverage=0.9)
    with pytest.raises(pg.InputError, match="has changed"):
        audit.certify()


def test_bounds_hold_at_their_rate_wherever_one_stops():
    random, rate, understated = np.random.default_rng(0), 0.3, 0
    for _ in range(200):
        ledger, bounds = Ledger(), []
        for look in range(3):
            batch, failed = ledger.open(Sample("c", 12, 1, "")), random.random(12) < rate
            for last in (9, 12):
                seen = {str(i): Verdict(f"{look}.{i}", not failed[i], False, "", 1, 0) for i in range(last)}
                bounds.append(ledger.settle(batch, seen, 0.6, "").failure_bound)
        understated += min(bounds) < rate
    assert 0.02 < understated / 200 <= 0.4
