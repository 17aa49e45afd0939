"""Descent's Gauss-Newton curvature, and the proposals that it starts from."""

import copy
from dataclasses import replace

import numpy as np
import pytest
import torch
from toy_plants import AMBIENT, GAIN, LIMIT, TASK, furnace, furnace_cases, furnace_logs, networks_only

import pdeguard as pg
from pdeguard.control.data.cases import Cases
from pdeguard.control.models.codec import Codec
from pdeguard.control.models.neural.stepper import Stepper
from pdeguard.control.optimize.curvature import Curvature
from pdeguard.control.optimize.descent import ROUNDS, _converged, _Merit, descend, refine
from pdeguard.control.optimize.lbfgs import Point, Search
from pdeguard.control.proposals.diffusion import Diffusion, Examples, _context
from pdeguard.training.loop import seeded


@pytest.fixture(scope="module")
def planner():
    with pytest.MonkeyPatch.context() as patch:
        networks_only(patch)
        trained = pg.train_planner(furnace_logs(600), TASK, steps=300, device="cpu")
    assert isinstance(trained.model.plant.dynamics, Stepper)
    return trained


def test_known_curvature_solves_an_ill_conditioned_problem_in_a_few_steps():
    with seeded(0):
        rows, wanted = torch.randn(3, 30, 20) * torch.logspace(0, 3, 20), torch.randn(3, 30)

    def cost(x):
        return ((rows @ x[..., None])[..., 0] - wanted).square().sum(1)

    least = cost(torch.linalg.lstsq(rows.double(), wanted.double()).solution.float())
    start = Point.at(cost, torch.zeros(3, 20))
    assert (Search(start, 3, 1e4, rows).lowered(cost, 3).value < 1.001 * least).all()
    assert (Search(start, 3, 1e4).lowered(cost, 3).value > 1.1 * least).all()


@pytest.mark.parametrize("curved", [True, False])
def test_a_search_that_drops_cases_takes_the_same_steps_for_the_rest(curved):
    with seeded(0):
        rows, wanted = torch.randn(4, 30, 20).double() * torch.logspace(0, 2, 20), torch.randn(4, 30).double()

    def cost(x, cases=slice(None)):
        return ((rows[cases] @ x[..., None])[..., 0] - wanted[cases]).pow(4).sum(1)

    start, kept = Point.at(cost, torch.zeros(4, 20).double()), torch.tensor([False, True, False, True])
    whole, thinned = (Search(start, 12, 1.0, rows if curved else None) for _ in range(2))
    halfway = thinned.lowered(cost, 6).value[kept]
    thinned.keep(kept)
    end = thinned.lowered(lambda x: cost(x, kept), 6)
    torch.testing.assert_close(end.x, whole.lowered(cost, 12).x[kept])
    assert (end.value < halfway).all()


def test_descent_without_curvature_stops_when_less_than_js_error_is_left_to_gain(planner, monkeypatch):
    monkeypatch.setattr(Curvature, "pays", False)
    problem, calls = planner.model.problem(planner.settings), []
    estimate = problem.plant.estimate(Cases.of(furnace_cases(8), problem.criteria))
    total = _Merit.total
    monkeypatch.setattr(_Merit, "total", lambda merit, x: calls.append(len(x)) or total(merit, x))
    merit = _Merit.of(problem, estimate, torch.zeros(8, 6, 2), 1.0)

    def reached(code):
        forecast = problem.plant.predict_code(estimate, code)
        return merit.weight * problem.cost(forecast) + problem.penalty(estimate, forecast, 1.0)

    early, spent = reached(_converged(merit, 300, None)), sum(calls)
    late = reached(descend(problem, estimate, merit.start, 300, 1.0))
    assert spent < (sum(calls) - spent) / 2
    assert (early - late).median() < problem.scale.resolution


@pytest.mark.parametrize("objective", [{"kind": "final"}, {"kind": "final", "weights": [3.0, 1.0, 0.2]}])
def test_the_curvature_is_the_hessian_where_the_model_is_linear(planner, objective, monkeypatch):
    monkeypatch.setattr("pdeguard.control.optimize.curvature.HINGES", 1000)
    monkeypatch.setattr("pdeguard.control.safety.support.Support.penalty", lambda *_: 0.0)
    task = TASK | {"objective": objective, "control": TASK["control"] | {"rate": [12.0, 0.001]}}
    model = pg.calibrate(planner, task).model
    linear = Stepper(**model.plant.dynamics.state_dict())
    linear.exit, linear.exit_bias = (torch.zeros_like(part) for part in (linear.exit, linear.exit_bias))
    linear.reach = 100 * linear.reach
    problem = replace(model.problem(planner.settings), plant=replace(model.plant, dynamics=linear.train()))
    cases = furnace_cases(2) | {"current_control": np.zeros((2, 2))}
    estimate = problem.plant.estimate(Cases.of(cases, model.criteria))
    with seeded(0):
        code, weight = 0.5 + torch.randn(2, 6, 2), torch.tensor([1.0, 0.3])

    def total(code):
        forecast = problem.plant.predict_code(estimate, code)
        return (weight * problem.cost(forecast) + problem.penalty(estimate, forecast, 2.0)).sum()

    forecast = problem.plant.predict_code(estimate, code)
    pressed = next(problem.hinges(forecast))[0], *problem.actuators.excesses(forecast, estimate.in_force)
    assert len(pressed) == 3 and all((past > 0).any() for past in pressed)
    rows = Curvature(problem).rows(estimate, code, weight, 2.0, 2).flatten(2)
    hessian = torch.autograd.functional.hessian(total, code).view(24, 24)
    torch.testing.assert_close(torch.block_diag(*(2 * rows.mT @ rows)), hessian, rtol=1e-2, atol=1e-3)


def test_with_curvature_the_same_few_iterations_plan_better(planner):
    cases, plain = furnace_cases(64), copy.deepcopy(planner)
    plain.model.plant.dynamics.sloped = False
    errors = []
    for plans in (one.using(refinement=6).plan(cases) for one in (planner, plain)):
        state = furnace(cases["initial"], plans["best_effort"])
        assert state[plans["accepted"]].max() <= LIMIT
        errors.append(np.median(np.abs(state[:, -1] - cases["target"]).max(1)))
    assert errors[0] < errors[1] / 2


def test_of_two_starts_with_the_same_cost_the_one_further_from_the_limit_wins(planner):
    """The last move of the second heater reaches the limited zone, and not the one that is aimed at."""
    objective, limit = {"kind": "final", "weights": [1.0, 0.0, 0.0]}, {"max": 615.0, "channels": [2]}
    model = pg.calibrate(planner, TASK | {"objective": objective, "safety": limit}).model
    problem, rest = model.problem(planner.settings), np.full((1, 3), AMBIENT)
    estimate = model.plant.estimate(Cases.of({"initial": rest, "target": rest}, model.criteria))
    room = float((model.margin.scales[0].error[-1] * model.margin.size).sqrt())
    control = torch.zeros(1, 2, 6, 2)
    control[0, :, -1, 1] = (15 - room * torch.tensor([0.6, 2.0])) / GAIN[1, 2]
    codes = model.plant.coding.control.encode(control)
    assert problem.accepts(problem.realise(estimate.repeat(2), codes[0])).all()
    scores = problem.guidance(estimate.repeat(2), codes[0])
    assert scores[0] - scores[1] > 0.05 * problem.lean
    assert torch.equal(problem.best(estimate, codes), codes[:, 1])


def test_a_networks_plan_does_not_depend_on_its_batch(planner):
    cases = furnace_cases(19)
    together = planner.plan(cases)["control"]
    for case in (0, 18):
        alone = planner.plan({name: array[[case]] for name, array in cases.items()})["control"]
        assert np.abs((alone - together[case]) / TASK["control"]["max"]).max() < 2e-3


@pytest.mark.parametrize("curved", [True, False])
def test_padding_stays_a_copy_of_its_case_where_rows_round_apart(planner, curved, monkeypatch):
    """A model rolls out equal rows once, so one case costs eight as soon as its copies part."""
    problem, seen = planner.model.problem(planner.settings), []
    predict = type(problem.plant).predict_code

    def rounding_by_row(plant, estimate, code, **options):
        seen.append(code.detach())
        return predict(plant, estimate, code + 1e-4 * torch.arange(len(code))[:, None, None], **options)

    monkeypatch.setattr(type(problem.plant), "predict_code", rounding_by_row)
    monkeypatch.setattr(Curvature, "pays", curved)
    estimate = problem.plant.estimate(Cases.of(furnace_cases(1), problem.criteria))
    assert refine(problem, estimate, torch.zeros(1, 6, 2), 12).any()
    searched = [code for code in seen if len(code) > 1]
    assert len(seen) - len(searched) <= ROUNDS  # only each attempt's acceptance is checked without padding
    assert len(searched) > 6 and all(len(code) == 8 and (code == code[0]).all() for code in searched)


def test_a_proposals_context_is_the_code_of_each_tokens_start_and_inputs():
    with seeded(0):
        x, given, target = 5 + torch.randn(40, 7), torch.randn(40, 9, 3), torch.randn(40, 9, 2)
        targets = Codec.fit(target.flatten(0, 1), unexplained=0.0, most=2)
        examples = Examples(x, given, targets.encode(target), torch.randn(40, 9, 2), torch.randn(40, 9, 1))
        known = Diffusion.start(examples, targets).known
    whole = known.encode(torch.cat([x[:, None].expand(-1, 9, -1), given], 2)) / (known.spread + 0.003)
    assert known.rank == 10
    torch.testing.assert_close(
        _context(known, targets, x, given, examples.target)[..., :10], whole, rtol=1e-3, atol=1e-4
    )
