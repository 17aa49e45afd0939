"""The closed loop and the guard, on a noisy plant with a hidden state and dead time."""

import copy
import functools
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import linprog, minimize

import pdeguard as pg
from pdeguard.control.data.runs import Runs
from pdeguard.control.optimize.constraints import CUSHION, Constraints
from pdeguard.control.optimize.lbfgs import minimise
from pdeguard.control.optimize.quadratic import Instance, Program

NOISE, LIMIT, H = 0.01, 1.5, 10
TASK = {
    "objective": {"kind": "track"},
    "safety": {"max": LIMIT},
    "control": {"min": -1, "max": 1},
    "plant": {"horizon": H},
}
CASE = {"initial": np.zeros(1), "target": np.ones(1)}


class Oven:
    """An element heats the air a step after it is set, and only the air is read. The gain is 2."""

    def __init__(self, seed=0):
        self.random, self.element, self.air = np.random.default_rng(seed), 0.0, 0.0

    def read(self):
        return np.array([self.air + NOISE * self.random.normal()])

    def apply(self, control, upset=0.0):
        self.air, self.element = (
            0.7 * self.air + 0.6 * self.element,
            0.4 * self.element + 0.6 * (control[0] + upset),
        )
        return self.air


@functools.cache
def trained():
    oven, control, state = Oven(), np.random.default_rng(1).uniform(-1, 1, (300, 1)).repeat(5, 0), []
    for setting in [*control, [0]]:
        state.append(oven.read())
        oven.apply(setting)
    return pg.train_planner({"state": [np.array(state)], "control": [control]}, TASK, steps=60, device="cpu")


def with_task(**sections):
    return pg.calibrate(trained(), TASK | sections)


@functools.cache
def with_band(band):
    return with_task(objective={"kind": "track", "band": band})


def run(controller, steps, oven=None, upset=0.0, read=Oven.read, **given):
    oven, actions, air = oven or Oven(2), [], []
    for _ in range(steps):
        actions.append(controller.step(read(oven), **{name: make() for name, make in given.items()}))
        air.append(oven.apply(actions[-1].best_effort, upset))
    return np.array(air), actions


def loop(planner=None, **case):
    return pg.Controller(planner or trained(), CASE | case, recede=True)


def test_it_settles_with_no_offset_under_a_lasting_upset():
    air, actions = run(loop(), 150, upset=0.3)
    # The upset alone would add 0.6.
    assert abs(air[50:].mean() - 1) < 0.01 and air[50:].std() < 3 * NOISE
    assert all(action.accepted and not action.note for action in actions[50:])


@pytest.mark.parametrize("seed", range(3))
def test_a_faint_gain_within_the_dead_time_does_not_throw_the_control_about(seed):
    planner, faint = trained(), 2e-3 * (-1) ** seed
    stack = planner.model.for_a_loop.plant.dynamics
    models = [replace(model, weights=model.weights.copy()) for model in stack.models]
    for model in (model for model in models if not model.delay[0]):
        model.weights[:, 0, model.lags * model.gain.shape[1]] += faint
    model = replace(planner.model, loop_stack=replace(stack, models=models))
    controller = pg.Controller(replace(planner, model=model), CASE | {"target": [2.0]}, recede=True)
    air, _ = run(controller, 100, Oven(seed))
    assert air[30:].min() > LIMIT - 0.2


def test_it_says_when_the_margin_holds_it_back_and_keeps_the_limit():
    air, actions = run(loop(target=[2.0]), 200)
    assert air.max() <= LIMIT and air[50:].mean() > LIMIT - 10 * NOISE
    assert np.mean([action.accepted for action in actions]) > 0.95
    assert np.mean(["holds the plan back" in action.note for action in actions[50:]]) > 0.9
    assert all(NOISE < action.margin < 20 * NOISE for action in actions[70:])


def test_the_margin_widens_when_the_plant_grows_rougher():
    controller, random = loop(target=[2.0]), np.random.default_rng(0)
    calm = run(controller, 80, oven := Oven(2))[1][-1].margin
    rough = run(controller, 80, oven, read=lambda oven: oven.read() + 5 * NOISE * random.normal())[1]
    assert np.median([action.margin for action in rough[40:]]) > 2 * calm


def test_a_brief_visit_to_a_limit_is_spared_the_sensors_noise_unless_the_readings_must_keep_it():
    def margins(planner):
        run(controller := loop(planner), 30, oven := Oven(2))
        actions = run(controller, 30, oven, target=lambda: [2.0])[1]
        return actions[0].margin, actions[-1].margin

    (brief, long), (of_readings, _) = margins(trained()), margins(with_task(margin={"on": "readings"}))
    assert brief < 2 * NOISE < 2.6 * NOISE < min(long, of_readings)


def test_a_reading_past_the_limit_is_refused_unless_noise_explains_it():
    def last(reading):
        run(controller := loop(target=[2.0]), 30, Oven(2), read=lambda oven: [oven.air])
        return controller.step([reading]).reason

    assert "starts unsafe" not in last(LIMIT + NOISE / 2) and "starts unsafe" in last(LIMIT + 4 * NOISE)


@given(st.integers(0, 99), st.sampled_from([{}, {"rate": 0.5}]))
def test_a_recovery_is_the_best_that_the_later_moves_can_do(seed, rate):
    model, random = trained().model, np.random.default_rng(seed)
    problem = model.problem(trained().settings)
    program = Program(problem, model.plant.dynamics.box)
    if rate:
        program.rate = program.stride = rate["rate"] / program.span
    spread, w = program.spread[0], 0.9 * random.random() + 0.1 * random.random((H, 1))
    slopes = (np.tri(H) * random.uniform(-0.05, 0.1, (H, H)) * (0.1 + np.eye(1, H)))[:, None]
    slopes[:, 0, 0] = 1.0
    z, wide = np.full((H, 1), program.bounds(0, H)[0, 0] / program.matrix[0, 0]), np.full((H, 1), spread / 2)
    limits = Constraints(program, Instance(None, None, None, 0 * wide, open_loop=wide), H, None)
    limits.linearise(w, z, slopes)
    assert limits.at[0].tolist() == list(range(H))
    for frame, gain, bound in zip(limits.at[0], limits.gains, limits.recoverable, strict=True):
        # With a rate, each later move is bound to the first alone.
        effect, far = program.matrix[0, 0] * slopes[frame, 0], np.arange(H) * program.stride
        best = linprog(effect, bounds=np.clip(w[0] + np.c_[-far, far], 0, 1)).fun - effect @ w[:, 0]
        assert bound - gain @ w[0] == pytest.approx(-best - (1 + CUSHION[0]) / 2, abs=1e-7)


@functools.cache
def scored():
    return with_task(
        safety={"score": pg.named("peak")(lambda runs: runs.state[:, 1:].amax((1, 2))), "max": LIMIT}
    )


def test_the_margin_of_a_python_score_widens_too():
    controller, oven, random = (
        pg.Controller(scored(), CASE, recede=True, deadline=1e-9),
        Oven(2),
        np.random.default_rng(0),
    )
    calm = run(controller, 15, oven)[1][-1].margin
    rough = run(controller, 15, oven, read=lambda oven: oven.read() + 10 * NOISE * random.normal())[1]
    assert rough[-1].margin > 2 * calm


def test_it_coasts_over_a_lost_reading_and_falls_back_when_they_stay_lost():
    run(controller := loop(), 30, oven := Oven(2))
    air, actions = run(controller, 25, oven, read=lambda _: [np.nan])
    assert actions[0].accepted and "coasting" in actions[0].note
    last = max(i for i, action in enumerate(actions) if action.accepted)
    assert "no reading" in actions[last + 1].reason and np.isnan(actions[-1].control).all()
    np.testing.assert_array_equal(
        [action.best_effort for action in actions[last : last + H]], actions[last].plan
    )
    assert np.abs(air - 1).max() < 0.2 and run(controller, 3, oven)[1][-1].accepted


@pytest.mark.parametrize(
    ("given", "reason"),
    [
        ({"state": [1.0, 2.0]}, "shape"),
        ({"state": "hot"}, "not an array"),
        ({"state": [274.15]}, "units"),
        ({"state": [3.5]}, "units"),  # off by less than the logs' range, as °F for °C often is
        ({"target": [np.nan]}, "`target` is NaN"),
        ({"applied": [np.inf]}, "`applied`"),
        ({"applied": [50.0]}, "`applied` is far outside the logs"),
        ({"proposed": [[1, 2]]}, "`proposed`"),
    ],
)
def test_bad_input_gets_a_reason_and_the_rest_of_the_last_plan(given, reason):
    before = run(controller := loop(), 30, oven := Oven(2))[1][-1]
    action = controller.step(**{"state": oven.read()} | given)
    assert not action.accepted and reason in action.reason and action.best_effort == before.plan[1]
    assert np.abs(action.predicted_state + action.margin + action.slack - LIMIT).min() < 1e-5
    oven.apply(action.best_effort)
    air, actions = run(controller, 10, oven)
    assert actions[0].accepted and np.abs(air - 1).max() < 0.1


@pytest.mark.parametrize("name", ["target", "proposed", "applied"])
def test_the_fallback_keeps_the_limit_while_only_the_readings_are_good(name):
    run(controller := loop(), 30, oven := Oven(2))
    air, actions = run(controller, 60, oven, upset=0.5, **{name: lambda: [np.nan]})
    # The control in force would lead to 2.
    assert air[20:].max() <= LIMIT and all("bad input" in action.reason for action in actions)


def test_the_fallback_does_not_hold_a_control_that_is_predicted_to_pass_the_limit():
    air, actions = run(loop(current_control=[1.0]), 40, read=lambda _: "lost")
    assert actions[0].best_effort == 1 and air.max() <= LIMIT


def test_a_correction_of_the_fallback_is_not_held_once_it_has_done_its_work():
    schedule = [LIMIT] * 40 + [0.4] * 3 + [LIMIT] * 40
    run(controller := loop(with_task(safety={"max": schedule})), 15, oven := Oven(2))
    air, _ = run(controller, 60, oven, read=lambda _: None)
    assert (air <= schedule[15:75]).all() and air[-1] > 0.4


@pytest.mark.parametrize("first", [[-273.0], None])
def test_a_start_in_other_units_is_not_taken_for_a_plant_to_recover(first):
    controller = loop(initial=[-273.0], current_control=[0.2])
    for action in (controller.step(state) for state in (first, [-273.0], [-273.0])):
        assert "check the sensor and its units" in action.reason and action.best_effort == pytest.approx(0.2)
    assert controller.step([0.3]).accepted


def test_a_case_is_checked_as_a_step_is():
    assert loop(initial=0.0, target=1.0).step(0.0).accepted
    with pytest.raises(pg.InputError, match=r"`initial` has shape \(2,\), and this plant's is \(1,\)"):
        loop(initial=[0.0, 0.0])
    with pytest.raises(pg.InputError, match="load_planner"):
        pg.Controller("model", CASE)


def test_settings_of_any_numeric_type_give_one_identity():
    plain = pg.Controller(trained(), CASE, recede=True, deadline=1.0, seed=3)
    other = pg.Controller(trained(), CASE, recede=np.True_, deadline=np.int32(1), seed=np.int64(3))
    assert plain.identity == other.identity


@pytest.mark.parametrize("recede", [False, True])
def test_a_deadline_with_time_to_spare_changes_no_move(recede):
    free, timed = (run(pg.Controller(trained(), CASE, recede=recede, deadline=d), H) for d in (None, 1e6))
    np.testing.assert_array_equal(free[0], timed[0])
    assert not any("deadline" in action.note for action in timed[1])


def test_it_recovers_from_past_the_limit():
    oven = Oven(2)
    oven.air, oven.element = 1.8, 0.9
    air, actions = run(loop(initial=oven.read(), target=[1.8]), 12, oven)
    assert "starts unsafe" in actions[0].reason and (air[3:] < LIMIT).all() and actions[-1].accepted


def test_a_control_in_force_that_cannot_reach_the_range_is_refused():
    planner = with_task(control={"min": -0.5, "max": 0.5, "rate": 0.2})
    near, far = (
        pg.Controller(planner, CASE | {"current_control": [now]}).step(np.zeros(1)) for now in (0.6, 0.9)
    )
    assert near.accepted and 0.4 <= near.control[0] + 1e-6 <= 0.5 + 2e-6
    assert not far.accepted and "now in force" in far.reason


def test_it_is_restored_in_mid_run_with_the_same_moves(tmp_path):
    run(controller := loop(target=np.linspace(0, 1, 40)[:, None]), 15, upset=0.2)
    controller.save(tmp_path / "loop.npz")
    restored = pg.Controller.load(trained(), tmp_path / "loop.npz")
    first, second = (run(one, 5, Oven(3))[0] for one in (controller, restored))
    np.testing.assert_array_equal(first, second)
    with pytest.raises(pg.InputError, match="not a controller of this planner"):
        pg.Controller.load(pg.calibrate(trained(), coverage=0.9), tmp_path / "loop.npz")


def test_descent_stops_between_iterations():
    calls, allowed = [], iter([True, True, False])
    found = minimise(
        lambda x: calls.append(x) or (x - 9).square().sum(1),
        torch.zeros(1, 2),
        50,
        1.0,
        lambda: next(allowed),
    )
    assert len(calls) == 3 and (found > 0).all()


@pytest.mark.parametrize("planner", [trained, scored])
def test_a_deadline_that_has_passed_leaves_the_last_plan(planner):
    controller = pg.Controller(planner(), CASE, recede=True, deadline=1e-9)
    first, second = controller.step([0.0]), controller.step([0.0], target=[-1.0])
    np.testing.assert_allclose(second.plan[:-1], first.plan[1:], atol=1e-12)
    assert "the deadline cut the search short" in second.note


def test_what_it_remembers_does_not_grow(tmp_path):
    controller, oven = loop(), Oven(2)
    for name in ("early", "late"):
        run(controller, 100, oven)
        controller.save(tmp_path / f"{name}.npz")
    assert (tmp_path / "early.npz").stat().st_size == (tmp_path / "late.npz").stat().st_size


def test_the_guard_stops_reckless_moves_and_passes_safe_ones_as_they_are():
    air, actions = run(loop(), 80, proposed=lambda: [1.0])
    assert air[30:].mean() > LIMIT - 0.2 and air.max() <= LIMIT and "was changed" in actions[-1].note
    safe = iter(np.random.default_rng(0).uniform(-0.6, 0.6, (2, 60, 1))[0])
    moves = []
    actions = run(loop(), 60, proposed=lambda: moves.append(next(safe)) or moves[-1])[1]
    np.testing.assert_array_equal([action.control for action in actions], moves)


def test_a_proposed_move_far_out_of_range_does_not_outweigh_the_limit():
    full, wild = (run(loop(), 30, proposed=lambda move=move: [move])[0] for move in (1.0, 1e9))
    assert wild.max() <= LIMIT and wild == pytest.approx(full, abs=10 * NOISE)


def test_a_guard_that_is_held_at_a_limit_keeps_more_room_than_a_controller_with_a_target_there():
    def room(**given):
        air, _ = run(loop(target=[2.0]), 100, read=lambda oven: [oven.air], **given)
        return LIMIT - air[-1]

    # Two standard deviations of a jump, beside the margin's 2.88.
    assert room(proposed=lambda: [1.0]) / room() == pytest.approx(1 + 2 / 2.88, rel=0.1)


def test_the_guard_lets_a_brief_visit_use_some_of_the_margin_but_not_a_stay():
    """The proposer knows the guard's answer to full heat, and asks for an eighth of the margin more."""
    controller, oven, kept = loop(), Oven(2), []
    run(controller, 30, oven, read=lambda oven: [oven.air])
    for _ in range(40):
        most = copy.copy(controller).step([oven.air], proposed=[1.0])
        more = most.best_effort + most.margin / 8 / 0.4  # the effect of one move peaks near 0.4
        action = controller.step([oven.air], proposed=np.minimum(more, 1))
        assert action.accepted and oven.apply(action.best_effort) <= LIMIT
        kept += ["was changed" not in action.note] * int(more[0] < 1)
    assert kept[0] and not any(kept[10:])


@given(st.sampled_from([None, 0.3]), st.integers(0, 99))
def test_an_endless_loop_counts_its_last_step_for_a_quarter_of_the_horizon_more(band, seed):
    random = np.random.default_rng(seed)
    costs = with_band(band).loop.solver.program.costs
    plain, endless = (costs.of(H, np.ones((1, 1)), None, 0, endless=endless) for endless in (False, True))
    w, z, slopes = random.random((H, 1)), random.normal(size=(H, 1)), random.normal(size=(H, 1, H))
    stayed = plain.of_readings(np.broadcast_to(z[-1], (1, H, 1)))
    assert endless(w[None], z[None]) == pytest.approx(plain(w[None], z[None]) + stayed / 4)

    hessian, gradient, extent = endless.model(w, z, slopes)

    def modelled(step):
        """At the best of any free variables, each of which is on its own."""
        free = (-gradient[H:] / 2 - hessian[H:, :H] @ step) / hessian.diagonal()[H:]
        x = np.r_[step, free.clip(-extent, extent)]
        return x @ hessian @ x + gradient @ x

    steps = random.normal(size=(2, H))
    exact = endless(w + steps[..., None], z + np.einsum("krn,pn->pkr", slopes, steps))
    assert np.diff(exact) == pytest.approx(np.diff([modelled(step) for step in steps]))


def test_limits_follow_a_schedule_and_prices_move_the_heating():
    schedule = [1.2] * 12 + [0.4] * 12
    air, _ = run(loop(with_task(safety={"max": schedule}), target=[2.0]), 72)
    assert (air <= schedule * 3).all() and air[24:36].max() > 1.0
    priced = with_task(objective={"kind": "track", "price": [0.0] * 12 + [2.0] * 12})
    air, _ = run(loop(priced), 48)
    assert air[28:34].mean() > 0.95 and air[40:46].mean() < 0.6


def test_a_band_and_a_price_on_moves_calm_the_control():
    def travel(**objective):
        planner = with_task(objective={"kind": "track"} | objective)
        air, actions = run(loop(planner, current_control=[0.0]), 90)
        assert np.abs(air[40:] - 1).max() < objective.get("band", 0) + 0.06
        return np.abs(np.diff([action.best_effort[0] for action in actions[40:]])).sum()

    assert max(travel(move=3.0), travel(band=0.2)) < travel() / 2


OBJECTIVES = [
    {"kind": "track", "effort": 0.3, "move": 0.5},
    {"kind": "track", "band": 0.2, "price": list(np.linspace(0, 1, 13))},
    {"kind": "final", "band": 0.1},
    {"kind": "raise", "at": "every", "effort": 2.0},
    {"kind": "lower", "of": "control", "move": 1.0},
]


@given(st.sampled_from(OBJECTIVES), st.integers(0, 99))
def test_the_programs_cost_is_the_tasks(objective, seed):
    model, random = trained().model, np.random.default_rng(seed)
    criteria = type(model.criteria)(pg.Task.of(TASK | {"objective": objective}), model.plant.layout)
    problem = type(problem := model.problem(trained().settings))(**vars(problem) | {"criteria": criteria})
    program = Program(problem, model.plant.dynamics.box)
    program.costs.smoothing = 0.0
    w, z, target = random.random((2, H, 1)), random.normal(size=(2, H, 1)), random.normal(size=(H + 1, 1))
    follows = criteria.objective.follows
    wanted = {"track": target[1:], "final": target[-1:], None: None}[follows]
    costs = program.costs.of(H, wanted, np.array([0.3]), seed)(w, z) * program.problem.scale.size.item()
    state = model.plant.coding.state.decode(
        torch.tensor(np.pad(z, ((0, 0), (1, 0), (0, 0)))).float(), torch.float64
    )
    aim = torch.tensor(target[None] if follows == "track" else target[-1:])
    runs = Runs(
        state,
        torch.tensor(2 * w - 1),
        state[..., :0],
        state[:, 1:, :0],
        aim,
        torch.full((2, 1), 0.3),
        torch.tensor([seed] * 2),
    )
    assert np.diff(costs) == pytest.approx(np.diff(criteria.cost(runs)), abs=1e-5)


def test_a_plan_is_what_a_general_solver_finds():
    planner = with_task(
        objective={"kind": "track", "effort": 0.05}, control={"min": -1, "max": 1, "rate": 0.4}
    )
    case = {"initial": [[0.0]], "current_control": [[0.0]]}
    plans = planner.plan(case | {"target": [[1.0]]})
    zero, *units = planner.predict(
        {"initial": np.zeros((H + 1, 1)), "control": np.eye(H + 1, H, -1)[..., None] / 2}
    )["predicted_state"][:, 1:, 0]
    response, change = 2 * (np.array(units) - zero).T, np.eye(H) - np.eye(H, k=-1)
    limits = {"type": "ineq", "fun": lambda u: 0.4 + np.r_[change @ u, -change @ u]}
    best = minimize(
        lambda u: np.mean((zero + response @ u - 1) ** 2 + 0.05 * u**2),
        np.zeros(H),
        bounds=[(-1, 1)] * H,
        constraints=limits,
    )
    assert plans["predicted_cost"][0] == pytest.approx(best.fun, rel=0.02)


def test_a_lost_reading_is_noted_and_is_refused_in_time_if_a_limit_may_read_it():
    random = np.random.default_rng(0)
    control, state = random.uniform(-1, 1, (300, 1)), [np.zeros(2)]
    for setting in control:
        state.append([0.8, 0.5] * state[-1] + setting + random.normal(0, NOISE, 2))
    task = TASK | {"safety": {"max": 3, "channels": [0]}, "plant": {"horizon": 4}}
    planner = pg.train_planner({"state": [np.array(state)], "control": [control]}, task, steps=1)
    score = {"score": pg.named("second")(lambda runs: runs.state[:, 1:, 1]), "max": 3}

    def last(planner):
        controller = pg.Controller(planner, {"initial": [0, 0], "target": [0, 0]}, recede=True, deadline=1e-9)
        return [controller.step([0, np.nan]) for _ in range(5)][-1]

    assert (action := last(planner)).accepted and "a lost reading of state value 1" in action.note
    assert "no reading" in last(pg.calibrate(planner, task | {"safety": score})).reason
