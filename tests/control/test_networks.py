"""The networks' rollouts and slopes, each against the same obtained another way."""

import copy

import numpy as np
import pytest
import torch
from toy_plants import networks_only

import pdeguard as pg
from pdeguard.control.models.dynamics import Coded
from pdeguard.control.models.neural.predictor import Predictor
from pdeguard.control.models.neural.stepper import Stepper
from pdeguard.training.loop import seeded

SHAPES = pytest.mark.parametrize(("lags", "delay"), [(1, (0, 0)), (3, (0, 0)), (2, (2, 1))])


def network(kind, lags, delay, cases=19):
    """With random weights, and states and inputs for it."""
    with seeded(0):
        runs = Coded(torch.randn(200, 12, 3), torch.randn(200, 11, 2))
        model = kind.start(runs, lags, delay).eval()
        model.exit.data.normal_(0, 0.05)
    return model, model.estimate(Coded(runs.z[:cases, :5], runs.v[:cases, :4])).detach(), runs.v[:cases, 4:]


@SHAPES
@pytest.mark.parametrize("kind", [Stepper, Predictor])
def test_the_compiled_rollout_and_its_gradient_are_torchs(kind, lags, delay):
    model, x, v = network(kind, lags, delay)
    compiled = copy.deepcopy(model).requires_grad_(False)
    drift, pull = torch.linspace(-1, 1, 19 * 3).view(19, 3), torch.linspace(-1, 2, 19 * 7 * 3).view(19, 7, 3)
    v[0] *= 300  # into the bound on the states
    for part in (x, v, drift):  # repeats, of which the first is pulled alike and the second is not
        part[3:5] = part[2]
    pull[3], v[6] = pull[2], v[5]

    def rolled(model):
        inputs = v.clone().requires_grad_()
        rollout = model.simulate(x, inputs, drift)
        total = (pull * rollout.mean).sum() + rollout.variance.sum()
        return rollout.mean, rollout.variance, torch.autograd.grad(total, inputs)[0]

    found = rolled(compiled)
    assert "_compiled" in vars(compiled) and "_compiled" not in vars(model)
    torch.testing.assert_close(found, rolled(model), rtol=1e-3, atol=1e-3)
    with torch.no_grad():
        v[1, 0] = torch.nan
        lost = compiled.simulate(x, v, drift).mean.isnan().any(2)[:, -1]
    assert lost.tolist() == [case == 1 for case in range(19)]


@SHAPES
def test_a_predictor_follows_readings_with_the_memory_of_its_run(lags, delay):
    model, x, v = network(Predictor, lags, delay)
    for part in model.parameters():  # members that agree have a mean that is itself a run
        if part.ndim == 3 and len(part) == model.members and part is not model.opening:
            part.data[1:] = part.data[0]
    for cell in model.cells[1:]:
        cell.load_state_dict(model.cells[0].state_dict())
    z = model.simulate(x, v).mean.detach()
    torch.testing.assert_close(model.followed(x, v, z), z, rtol=1e-3, atol=1e-4)
    z[:, 3] += 1
    moved = (model.followed(x, v, z) - model.simulate(x, v).mean).abs().amax((0, 2))
    assert moved[:4].max() < 1e-3 < moved[4]


def test_the_variance_is_the_members_disagreement_near_each_step():
    model, x, v = network(Stepper, 1, (0, 0))
    v[:, 5] += 5  # a brief move far from the logs
    squares = model(model.past_of(x, 2), v).var(0, correction=0).sum(-1)
    near = torch.stack([squares[:, max(step - 2, 0) : step + 3].mean(1) for step in range(7)], 1)
    variance = model.simulate(x, v).variance
    torch.testing.assert_close(variance, near[..., None])
    assert variance[:, 5].mean() > 3 * variance[:, 0].mean()


@SHAPES
def test_many_slopes_are_pulled_back_as_autograd_pulls_each(lags, delay):
    model, x, v = network(Stepper, lags, delay, cases=2)
    for name, weights in model.named_parameters():
        if name != "opening":
            weights.data[1:] = weights.data[0]
    z, rows = model.simulate(x, v.requires_grad_()).mean, torch.eye(21).view(1, 21, 7, 3).repeat(2, 1, 1, 1)
    each = [torch.autograd.grad(z, v, row, retain_graph=True)[0] for row in rows.unbind(1)]
    with torch.no_grad():
        pulled = model.pulled_back(x, v, z, rows)
    torch.testing.assert_close(pulled, torch.stack(each, 1), rtol=1e-3, atol=1e-4)


@SHAPES
def test_a_predictors_rollout_is_torchs_lstm_on_its_own_predictions(lags, delay):
    model, x, v = network(Predictor, lags, delay)
    past, v = model.felt(model.past_of(x, 2), v)
    z = model(past, v)
    past, v = past.map(lambda part: part.expand(3, *part.shape)), v.expand(3, *v.shape)
    torch.testing.assert_close(model.fitted(past, v, z), z, rtol=1e-3, atol=1e-4)


def test_logs_made_under_feedback_get_a_predictor_that_holds_for_other_controls(tmp_path, monkeypatch):
    """A thermostat answers pushes that were never logged, so its moves seem to do little."""
    networks_only(monkeypatch)
    monkeypatch.setattr(
        "pdeguard.control.models.neural.fit._Candidate.score",
        lambda self: 0.0 if isinstance(self.model, Predictor) else 1.0,
    )
    random = np.random.default_rng(0)

    def run(policy, count, push):
        states, controls = [random.normal(size=(count, 1))], []
        for step in range(10):
            controls.append(policy(step, states[-1]))
            states.append(0.8 * states[-1] + np.tanh(controls[-1]) + push * random.normal(size=(count, 1)))
        return {"state": np.stack(states, 1), "control": np.stack(controls, 1)}

    logs = run(lambda _, state: -0.8 * state + random.normal(0, 0.3, state.shape), 600, 0.4)
    task = {"objective": {"kind": "final"}, "safety": {"max": 4}}
    pg.train_planner(logs, task, tmp_path / "model", steps=150, device="cpu")
    planner = pg.load_planner(tmp_path / "model", device="cpu")
    assert planner.account.feedback and type(planner.model.plant.dynamics) is Predictor

    held = run(lambda _, state: np.full_like(state, 0.15), 50, 0.0)
    predicted = planner.predict({"initial": held["state"][:, 0], "control": held["control"]})
    rise = predicted["predicted_state"][:, -1].mean() / held["state"][:, -1].mean()
    assert 0.6 < rise < 1.4
