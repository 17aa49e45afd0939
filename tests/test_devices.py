"""Another device against the CPU: a stand-in for one on any machine, and CUDA where there is a GPU."""

import itertools
import os
import subprocess
import sys
from pathlib import Path

import dask
import numpy as np
import pytest
import scipy.sparse
import torch
import xarray as xr
from toy_plants import LIMIT, STEPS, TASK, furnace, furnace_cases, furnace_logs, networks_only, replayed

import pdeguard as pg
from pdeguard.progress import listening
from pdeguard.training.device import choose_device

DEVICE = "standin" if "stand_in_device" in sys.modules else "cuda" if torch.cuda.is_available() else None
X = np.linspace(0, 1, 12)


@pytest.fixture
def device():
    return DEVICE or pytest.skip("needs a CUDA GPU; the stand-in runs it in a process of its own")


@pytest.mark.skipif(DEVICE == "standin", reason="this is that process")
def test_this_file_on_the_stand_in():
    path = os.pathsep.join([str(Path(__file__).parent), *sys.path])
    command = [sys.executable, "-m", "pytest", "-q", "-pstand_in_device", "-pno:cacheprovider", __file__]
    done = subprocess.run(command, env=os.environ | {"PYTHONPATH": path}, capture_output=True, text=True)
    assert done.returncode == 0 and " 1 skipped" in done.stdout, done.stdout + done.stderr


def test_the_device_refuses_what_cuda_refuses(device):
    here, there = torch.ones(3), torch.ones(3, device=device)
    for mistake in (
        lambda: here + there,
        lambda: torch.stack([here[0], there[0]]),
        lambda: here[0].add_(there[0]),
        lambda: here[there > 0],
        lambda: there.index_select(0, here.long()),
        lambda: there.index_put((here > 0,), here),
        lambda: there.long()[None] @ there.long()[:, None],
        lambda: there.numpy(),
        lambda: np.asarray(there),
        lambda: torch.rand(3, device=device, generator=torch.Generator()),
        lambda: torch.rand(3, generator=torch.Generator(device)),
    ):
        with pytest.raises((RuntimeError, TypeError), match=r"device|generator|not implemented"):
            mistake()
    assert here.copy_((there + here[0])[here > 0]).tolist() == [2, 2, 2]


def uniform(*shape, seed=0):
    return np.random.default_rng(seed).uniform(0.1, 1, shape)


def assert_alike(run, device, **tolerances):
    """`run(put)` gives the same tensors on both devices, each on the one where `put` lays its arrays."""
    there, here = (run(lambda array, to=to: torch.tensor(array, device=to)) for to in (device, "cpu"))
    assert {value.device.type for value in there} == {device}
    torch.testing.assert_close([value.cpu() for value in there], list(here), equal_nan=True, **tolerances)


def diagonal(mean):
    return pg.Gaussian(mean, 0.01 * uniform(12))


PRIORS = {
    "diagonal": diagonal,
    "low rank": lambda mean: pg.Gaussian(mean, 0.01, factor=0.1 * uniform(12, 2)),
    "dense": lambda mean: pg.Gaussian(mean, covariance=0.01 * np.exp(-9 * abs(X - X[:, None]))),
    "ensemble": lambda mean: pg.Gaussian.from_samples([mean, mean**2, mean.flip(-1)], variance=0.01),
    "smooth": lambda mean: pg.smooth(diagonal(mean), rho=0.1),
    "mixture": lambda mean: pg.Mixture([diagonal(mean), diagonal(mean.flip(-1))], [0.3, 0.7]),
}
MASS = pg.Integral(X, total=np.array([0.5, 0.6]))
LAWS = {
    "linear": [
        MASS,
        pg.Integral(weights=X, mask=X < 0.9, total=2.5, noise_std=0.1),
        pg.Linear(np.eye(12)[:1], 0.5),
        pg.Linear(scipy.sparse.eye(1, 12, 5), 0.4),
    ],
    "bounds": [MASS, pg.Bounds(lower=0.2, upper=0.8 + 0.1 * X)],
    "monotone": [MASS, pg.Monotone("decreasing")],
    "invariant": [pg.Invariant.quadratic(X, total=0.35, tolerance=1e-9)],
}


@pytest.mark.parametrize(
    ("prior", "laws"),
    [(prior, "linear") for prior in PRIORS]
    + [("diagonal", "bounds"), ("low rank", "monotone"), ("smooth", "bounds"), ("dense", "bounds")]
    + [("mixture", "invariant")],
)
def test_a_posterior_under_numpy_laws(device, prior, laws):
    def run(put):
        mean = put(uniform(2, 12)).requires_grad_()
        belief = PRIORS[prior](mean)
        posterior = pg.conserve(belief, *LAWS[laws])
        found = [posterior.mean, posterior.variance, posterior.std, posterior.residual, *posterior.residuals]
        found += [
            posterior.log_density(uniform(2, 12)).exp(),
            *torch.autograd.grad(posterior.mean[0, 3], mean),
        ]
        found += [posterior.weights] if prior == "mixture" else [belief.mean, belief.variance]
        found += [posterior.members] if prior == "ensemble" else []
        if laws == "linear":
            found += [posterior.joint_log_density(posterior.mean)]
        if laws != "invariant":  # each device has its own random numbers
            found += [MASS.integrate(posterior.sample(1, seed=0))]
        return found

    assert_alike(run, device, atol=1e-6, rtol=1e-6)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_a_plain_field_with_any_part_of_its_laws_on_either_device(device, dtype):
    def run(put):
        field, found = put(uniform(2, 3, 12)).to(dtype), []
        for first, second in itertools.permutations([put, np.asarray]):
            for laws in (
                [pg.Integral(first(X[:3]), second(X), total=first(0.1))],
                [pg.Integral(first(X), weights=second(1 + X), mask=first(X > 0), total=second(0.7))],
                [pg.Integral(first(X), period=2, total=1), pg.Bounds(first(0.1 * X), second(1 + X))],
                [pg.Integral.on_sphere(first(30 * X[:3]), second(90 * X), total=0.1)],
                [pg.budget(first(X[:3]), X, initial=second([0.5, 0.6]), flux=first(X[:3]), source=0.1)],
                [pg.Linear(first(np.eye(12)[:2]), second([0.3, 0.4]))],
            ):
                found.append(pg.conserve(field, *laws))
        return found

    assert_alike(run, device)


def test_odd_fields_and_refusals(device):
    def run(put):
        land = np.where(X < 0.2, np.nan, 1.0)
        with pytest.raises(pg.InputError, match="the total is 5, but the bounds allow only 0 to 1"):
            pg.conserve(put(X), pg.Integral(X, total=5), pg.Bounds(0, 1))
        with pytest.raises(pg.InputError, match="contradict"):
            pg.conserve(put(X), pg.Integral(X, total=1), pg.Integral(X, total=2))
        pairs = scipy.sparse.eye(1100, 1101) + scipy.sparse.eye(1100, 1101, 1) / 9
        rough = np.where(np.arange(20)[:, None] < 5, uniform(20, 12) ** 4, 0.4)  # a few take longer to solve
        many = pg.Gaussian(put(rough), 0.01, factor=0.3 * uniform(20, 12, 2, seed=1))
        return [
            pg.conserve(many, pg.Integral(X, total=0.4), pg.Bounds(0.2, 0.7)).mean,
            pg.conserve(put(land * X), pg.Integral(weights=land, total=4)),
            pg.conserve(put(X + 1j * X**2), pg.Invariant.quadratic(X, total=0.5)),
            pg.conserve(put(uniform(1101)), pg.Linear(pairs, 0.5)),
            pg.conserve(pg.Gaussian(put(X), 0.0), pg.Integral(X, total=1)).mean,
        ]

    assert_alike(run, device)
    for mean in (X, xr.DataArray(X, dims="x")):  # the other way round
        law = pg.Integral(torch.tensor(X, device=device), total=torch.ones((), device=device))
        np.testing.assert_allclose(pg.conserve(mean, law), X + 0.5)


def test_error_models_and_bands(device):
    predicted = uniform(40, 2, 12)
    true = 1.1 * predicted + 0.1 * uniform(40, 1, 1, seed=1) * X + 0.02 * uniform(40, 2, 12, seed=2)
    true[0, 0, 0] = np.nan

    def run(put):
        found, new = [], put(predicted[:2])
        for fitted in (put(predicted), predicted):
            found.append(pg.conserve(pg.ErrorModel.fit(fitted, true)(new), MASS).mean)
            found += pg.Band.fit(fitted, true)(new)
            found += pg.Band.fit(fitted, true, std=1 + X, simultaneous=True)(new, 1 + X)
        return found

    assert_alike(run, device)


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("moved", ["the layer", "its model"])
def test_the_layer(device, moved, training):
    errors = pg.ErrorModel.fit(uniform(20, 2, 12), uniform(20, 2, 12, seed=1))

    def run(put):
        state, found = put(uniform(3, 2, 12)).float(), []
        level = pg.Total(channels=1, change=lambda *_: 0.5, lower=put(X - 9), upper=X + 9)
        for prior in (None, [1.0, 2.0], errors):
            torch.manual_seed(0)
            totals = pg.Total(1 + X, channels=[0], lower=0), level
            model = torch.nn.Linear(12, 12).train(training)
            step = pg.Conserving(model, *totals, mean=[1.0, 0.0], std=[2.0, 3.0], prior=prior)
            (step if moved == "the layer" else model).to(state.device)
            after = step(state)
            found += [after, *torch.autograd.grad(after.square().sum(), model.weight)]
        return found

    assert_alike(run, device, atol=1e-4, rtol=1e-4)


def test_the_layer_in_mixed_precision(device):
    torch.manual_seed(0)
    step = pg.Conserving(torch.nn.Conv1d(1, 1, 3, padding=1), pg.Total(lower=0)).to(device)
    state = torch.rand(8, 1, 64).to(device)
    with torch.autocast("cuda", torch.float16, enabled=device == "cuda"):
        after = (step if device == "cuda" else step.half())(state)
    after.square().mean().backward()
    torch.testing.assert_close(after.sum(-1), state.sum(-1))
    assert after.min() >= 0 and step.model.weight.grad.isfinite().all()


@pytest.mark.parametrize("in_pieces", [False, True])
def test_a_file(device, tmp_path, monkeypatch, in_pieces):
    if in_pieces:
        monkeypatch.setattr("pdeguard.io.gridded.blocks.BLOCK_VALUES", 12)
        monkeypatch.setitem(dask.config.config["array"], "chunk-size", 24)
    u = np.where(X < 0.1, np.nan, uniform(3, 12)).astype(np.float32)
    dataset = xr.Dataset({"u": (("time", "x"), u), "v": (("time", "x"), u**4)}, {"time": [0, 1, 2], "x": X})
    dataset.to_netcdf(tmp_path / "in.nc")
    for variance in (None, "v"):
        for to in (device, "cpu"):
            pg.conserve_file(
                tmp_path / "in.nc", tmp_path / f"{to}.nc", var="u", lower=0, variance=variance, device=to
            )
        xr.testing.assert_allclose(*(xr.load_dataset(tmp_path / f"{to}.nc") for to in (device, "cpu")))


@pytest.mark.parametrize("stencil", ["spectral", "staggered"])
def test_laws_for_every_cell(device, stencil):
    flow = pg.DivergenceFree(X, X, period=12 / 11 if stencil == "spectral" else None, stencil=stencil)

    def run(put):
        field = put(uniform(2, 2, 12, 12) - 0.5).requires_grad_()
        varied, shared = pg.Gaussian(field, uniform(12, 12)), pg.Gaussian(field, 1.0, factor=uniform(12, 1))
        projected = pg.conserve(field, flow)
        return [
            projected,
            *torch.autograd.grad(projected[0, 0, 3, 3], field),
            pg.conserve(varied, flow, pg.Bounds(-0.4, 0.4)).mean,
            pg.conserve(shared, flow, pg.Fixed(0, X == 0)).mean,
            pg.conserve(pg.Gaussian(field, 1.0), flow).variance,
            pg.conserve(field, pg.Fractions(axis=1), pg.Ordered(0, 1, axis=1)),
        ]

    assert_alike(run, device)


@pytest.fixture
def resumed(monkeypatch):
    """Kills a training at the second step of `job`, and calls it again."""

    def run(train, job):
        def kill(name, _):
            if name.startswith(job) and next(count):
                raise KeyboardInterrupt

        count, jobs = itertools.count(), []
        with monkeypatch.context() as patch, listening(kill), pytest.raises(KeyboardInterrupt):
            patch.setattr("pdeguard.training.checkpoint.EVERY", 0.0)
            train()
        with listening(lambda name, _: jobs.append(name)):
            trained = train()
        assert "Resuming from a checkpoint" in jobs
        return trained

    return run


@pytest.mark.parametrize("model", ["anp", "gp", "ensemble"])
def test_a_field_model(device, tmp_path, monkeypatch, resumed, model):
    monkeypatch.setattr("pdeguard.fields.denoise.ROUNDS", 1)
    trained = resumed(
        lambda: pg.train_field("stefan", tmp_path / "m", model=model, steps=4, device=device), "Training"
    )
    plain = pg.train_field("stefan", model=model, steps=4, device="cpu")
    assert trained.device.type == device
    assert trained.training["held_out_mse"] == pytest.approx(plain.training["held_out_mse"], rel=0.02)

    contexts = pg.simulate("stefan", 2)
    contexts["u"][0] = 2 * np.sign(uniform(contexts["u"].shape[1]) - 0.55)  # noise takes a path of its own
    contexts["query_x"] = contexts["query_x"][::10]
    given = {name: torch.tensor(array, device=device) for name, array in contexts.items()}
    there = pg.predict_field(tmp_path / "m", given, lower=0, shock_draws=2, device=device)
    here = pg.predict_field(tmp_path / "m", contexts, lower=0, shock_draws=2, device="cpu")
    for name in here:
        np.testing.assert_allclose(there[name], here[name], atol=2e-3, rtol=1e-3, err_msg=name)


def plans_on_both(folder, cases, device, functions=(), **settings):
    """A short search on each device, since a long one magnifies rounding. Gives the device's."""
    short = {"refinement": 2, "denoising": 2, "joins": 6} | settings
    planners = [
        pg.load_planner(folder, functions=functions, device=to).using(**short) for to in (device, "cpu")
    ]
    assert planners[0].model.plant.device.type == device
    assert planners[0].identity(0) == planners[1].identity(0)
    there = planners[0].plan({name: torch.tensor(array, device=device) for name, array in cases.items()})
    here = planners[1].plan(cases)
    assert there["accepted"].tolist() == here["accepted"].tolist()
    for name in ("best_effort", "predicted_state", "margin"):
        np.testing.assert_allclose(
            there[name], here[name], atol=0.02 * np.ptp(here[name]) + 1e-2, err_msg=name
        )
    return planners[0], there


@pytest.mark.parametrize("networks", [True, False])
def test_a_planner_from_training_to_its_certificate_and_the_closed_loop(
    device, tmp_path, resumed, monkeypatch, networks
):
    if networks:
        networks_only(monkeypatch)

    def train(folder=None):
        return pg.train_planner(logs, TASK, folder, steps=30, device=device)

    logs = {name: torch.tensor(array, device=device) for name, array in furnace_logs(300).items()}
    trained, cases = (
        resumed(lambda: train(tmp_path / "m"), "Learning how") if networks else train(tmp_path / "m"),
        furnace_cases(8),
    )
    assert device == "cuda" or trained.fingerprint == train().fingerprint  # CUDA sums in no fixed order

    cases["initial"][0] = LIMIT + 100
    planner, plans = plans_on_both(tmp_path / "m", cases, device)
    assert "outside the logs" in plans["reason"][0] and plans["accepted"][1:].any()
    state = torch.tensor(replayed(plans)["state"], device=device)
    certificate = pg.certify(planner, plans | {"state": state})
    assert (certificate.runs, certificate.unsafe) == (plans["accepted"].sum(), 0)

    on_cpu = pg.load_planner(tmp_path / "m", device="cpu")
    there, here = (
        pg.calibrate(one, coverage=0.9, runs=furnace_logs(20, 3)).account for one in (planner, on_cpu)
    )
    assert there.error == pytest.approx(here.error, rel=0.01)
    assert there.margins == pytest.approx(here.margins, rel=0.02)

    controller = pg.Controller(
        planner, {name: torch.tensor(a[1], device=device) for name, a in cases.items()}
    )
    first = controller.step(state[1, 0])
    following = furnace(cases["initial"][1:2], first.control[None, None])[0, 1]
    second = controller.step(following, applied=torch.tensor(first.control, device=device))
    assert furnace(following[None], second.plan[None]).max() <= LIMIT
    assert planner.validate(furnace_logs(20, 4)).error == pytest.approx(
        on_cpu.validate(furnace_logs(20, 4)).error, rel=0.05, abs=1e-3
    )


def test_safediffcon_with_a_hidden_state_and_functions_of_the_users(device, tmp_path, monkeypatch):
    networks_only(monkeypatch)
    monkeypatch.setattr("pdeguard.control.models.neural.fit.POOR", 0.0)
    monkeypatch.setattr(
        "pdeguard.control.models.neural.fit._Candidate.score", lambda one: not hasattr(one.model, "cells")
    )
    monkeypatch.setattr("pdeguard.control.proposals.guidance.TUNING_STEPS", 2)
    warmth = pg.named("warmth")(lambda runs: -runs.state[:, -1].mean(1))
    peak = pg.named("peak")(lambda runs: runs.state[:, 1:].amax((1, 2)))
    task = {"objective": {"kind": "custom", "function": warmth}, "safety": {"score": peak, "max": LIMIT}}
    trained = pg.train_planner(
        furnace_logs(300), task, tmp_path / "m", method="safediffcon", steps=8, device=device
    )
    assert type(trained.model.plant.dynamics).__name__ == "Recurrent"
    cases = {"initial": furnace_cases(2)["initial"]}
    plans_on_both(tmp_path / "m", cases, device, [warmth, peak], tuning=1, refinement=0)


def test_a_planner_with_every_part_of_a_task(device, tmp_path, monkeypatch):
    """Three tanks, filled through a switch and a valve, with a known draw and a measured level."""
    monkeypatch.setattr("pdeguard.control.proposals.diffusion.STEPWISE_FROM", 2)
    monkeypatch.setattr("pdeguard.control.optimize.switching.SWEEPS", 1)
    monkeypatch.setattr("pdeguard.control.optimize.switching.ITERATIONS", 1)
    monkeypatch.setattr("pdeguard.control.optimize.descent.ROUNDS", 1)
    control = np.stack([uniform(300, 4) > 0.5, uniform(300, 4, seed=1)], -1)
    draw = uniform(300, 4, 1, seed=2)
    state = np.concatenate([uniform(300, 1, 3, seed=3), np.concatenate([control, -draw], -1)], 1).cumsum(1)
    logs = {"state": state, "control": control, "disturbance": draw, "output": state[..., :1] ** 2}
    task = {
        "objective": {"kind": "track", "channels": [1, 0], "weights": [1, 2], "effort": 0.01},
        "safety": [{"reduce": "sum", "max": 6}, {"of": "output", "max": 20}],
        "prefer": {"channels": [0], "max": 3},
        "control": {"rate": [1, 0.5]},
        "plant": {"history": 1},
        "budget": {"weights": 1, "control": 1, "disturbance": -1},
    }
    trained = pg.train_planner(logs, task, tmp_path / "m", steps=8, device=device)
    assert "settings 1 apart" in str(trained.account)
    cases = {f"history_{name}": array[:2, :1] for name, array in logs.items()}
    cases |= {"initial": state[:2, 1], "initial_output": logs["output"][:2, 1]}
    cases |= {"disturbance": draw[:2, 1:], "target": state[:2, 1:]}
    plans_on_both(tmp_path / "m", cases, device, refinement=4)


def test_long_plans_go_to_the_device_in_smaller_batches(device, monkeypatch):
    def run(work, batches):
        for batch in batches:
            sizes.append(len(batch))
            yield work(batch)

    monkeypatch.setattr("pdeguard.control.planner.BATCH", 1)
    monkeypatch.setattr("pdeguard.control.planner.GPU_STEPS", 3 * STEPS)
    planner, sizes = pg.train_planner(furnace_logs(200), TASK, steps=1, device=device), []
    planner.using(refinement=1).plan(furnace_cases(7), run=run)
    assert sizes == [3, 3, 1]


@pytest.fixture
def two_gpus(monkeypatch):
    """Makes torch report them. No tensor can go there."""
    current = [0]
    monkeypatch.setattr("torch.cuda.is_available", lambda: True)
    monkeypatch.setattr("torch.cuda.device_count", lambda: 2)
    monkeypatch.setattr("torch.cuda.set_device", current.append)
    monkeypatch.setattr("torch.cuda.current_device", lambda: current[-1])


@pytest.mark.parametrize("name", [None, "auto", "cuda"])
def test_the_processes_of_torchrun_take_the_gpus_in_turn(two_gpus, monkeypatch, name):
    monkeypatch.setenv("LOCAL_RANK", "3")
    assert choose_device(name) == torch.device("cuda", 1)


def test_a_cluster_gets_a_planner_that_needs_no_gpu(two_gpus, tmp_path, monkeypatch):
    def fan_out(work, batches, scheduler):
        assert work.func.__self__.model.plant.device.type == "cpu"
        return map(work, batches)

    monkeypatch.setattr("pdeguard.workflows.control.fan_out", fan_out)
    trained = pg.train_planner(furnace_logs(200), TASK, steps=1, device="cpu")
    trained.using(refinement=1).save(tmp_path / "m")
    assert len(pg.plan(tmp_path / "m", furnace_cases(2), scheduler="unused")["control"]) == 2
