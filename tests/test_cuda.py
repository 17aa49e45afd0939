"""The CUDA path against the CPU's. These tests are skipped where there is no GPU."""

import numpy as np
import pytest
import torch
from toy_plants import LIMIT, TASK, furnace_cases, furnace_logs, replayed

import pdeguard as pg

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


@pytest.mark.parametrize("rank", [0, 3])
@pytest.mark.parametrize("extra", [(), (pg.Bounds(lower=0),), (pg.Monotone("decreasing"),)])
def test_the_update_and_its_gradient(rank, extra):
    generator = torch.Generator().manual_seed(0)
    mean, variance, *factor = torch.rand(2 + rank, 4, 50, generator=generator, dtype=torch.float64)

    def run(device):
        centre = mean.to(device, copy=True).requires_grad_()
        low_rank = 0.1 * torch.stack(factor, -1).to(device) if rank else None
        prior = pg.Gaussian(centre, variance.to(device) + 0.1, factor=low_rank)
        posterior = pg.conserve(prior, pg.Integral(np.linspace(0, 1, 50), total=0.2), *extra)
        assert posterior.mean.device == posterior.sample(2, seed=0).device == centre.device
        (gradient,) = torch.autograd.grad(posterior.mean.square().sum(), centre)
        return [value.detach().cpu() for value in (posterior.mean, posterior.variance, gradient)]

    torch.testing.assert_close(run("cuda"), run("cpu"), atol=1e-8, rtol=1e-6)


def test_the_layer_in_mixed_precision():
    step = pg.Conserving(torch.nn.Conv1d(1, 1, 3, padding=1), pg.Total(lower=0)).cuda()
    state = torch.rand(8, 1, 64, device="cuda")
    with torch.autocast("cuda", torch.float16):
        after = step(state)
    after.square().sum().backward()
    torch.testing.assert_close(after.sum(-1), state.sum(-1))
    assert after.min() >= 0 and step.model.weight.grad.isfinite().all()


@pytest.mark.parametrize("model", ["anp", "gp", "ensemble"])
def test_a_field_model_predicts_alike_on_both(tmp_path, model):
    pg.train_field("stefan", tmp_path / "model", model=model, steps=30, device="cuda")
    contexts = pg.simulate("stefan", 3)
    gpu, cpu = (pg.predict_field(tmp_path / "model", contexts, device=device) for device in ("cuda", "cpu"))
    np.testing.assert_allclose(gpu["mean"], cpu["mean"], atol=2e-3)


def test_a_planner_plans_alike_on_both_and_keeps_its_identity(tmp_path):
    planner = pg.train_planner(furnace_logs(1000), TASK, tmp_path / "model", steps=500, device="cuda")
    cases = furnace_cases(30)
    gpu, cpu = (replayed(pg.plan(tmp_path / "model", cases, device=device)) for device in ("cuda", "cpu"))
    assert gpu["accepted"].all() and gpu["state"].max() <= LIMIT
    np.testing.assert_allclose(gpu["state"][:, -1], cpu["state"][:, -1], atol=0.5)
    assert pg.certify(tmp_path / "model", gpu).runs == 30
    assert pg.calibrate(planner, coverage=0.9).model.margin.quantile <= planner.model.margin.quantile
    controller = pg.Controller(planner, {name: array[0] for name, array in cases.items()})
    assert all(controller.step(state).accepted for state in gpu["state"][0, :2])
