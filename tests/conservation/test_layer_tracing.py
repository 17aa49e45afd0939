"""The layer where Python cannot read its values: compiled, exported, traced or mapped."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import pdeguard as pg

X = torch.arange(6.0)
AREA = torch.linspace(1, 2, 36).reshape(6, 6)
WAYS = {
    "compile": lambda step, z: torch.compile(step, fullgraph=True, backend="eager"),
    "export": lambda step, z: torch.export.export(step, (z,)).module(),
    "trace": lambda step, z: torch.jit.trace(step, (z,), check_trace=False),
    "vmap": lambda step, z: lambda z: torch.vmap(step)(z[:, None])[:, 0],
}

pytestmark = pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")


def draw(*shape, seed=0):
    return torch.rand(*shape, generator=torch.Generator().manual_seed(seed))


def layer(*laws, **options):
    torch.manual_seed(0)
    torch.compiler.reset()
    return pg.Conserving(nn.Conv2d(4, 4, 1), *laws, **options).eval()


def assert_same_step(traced, step, fresh):
    outputs = [call(fresh.requires_grad_()) for call in (traced, step)]
    assert_close(*outputs)
    assert_close(*[torch.autograd.grad(y.square().sum(), fresh) for y in outputs], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("way", WAYS)
def test_a_flow_and_bounded_budgets_that_read_each_other(way):
    step = layer(
        pg.OnChannels([0, 1], pg.DivergenceFree(X, X, period=(6, 6), stencil="spectral")),
        pg.Total(lambda u: 1 + u[:, 3] / 1000, channels=2),
        pg.Total(AREA, channels=3, lower=0, upper=1.5),
        pg.OnChannels([1, 3], pg.Fixed(0.0, AREA == 1)),
        std=[1.0, 2.0, 3.0, 1.0],
        sweeps=2,
    )
    traced = WAYS[way](step, draw(2, 4, 6, 6))
    if way == "compile":  # with the backward graph too
        traced = torch.compile(step, fullgraph=True, backend="aot_eager")
    assert_same_step(traced, step, draw(2, 4, 6, 6, seed=1))


@pytest.mark.parametrize("way", WAYS)
def test_the_atmosphere(way):
    names = {"pressure": 0, "water": [1], "temperature": [2], "heating": 3}
    scales = {"mean": [1e5, 1e-3, 260.0, 0.0], "std": [1e3, 4e-3, 10.0, 50.0]}
    step = layer(pg.Atmosphere(AREA, [0, 0], [0, 1], timestep=600, **names), **scales)
    with torch.no_grad():  # a quarter of the water is negative, where random weights may make all of it so
        step.model.weight[1, :, 0, 0], step.model.bias[1] = torch.eye(4)[1], -0.5
    assert_same_step(WAYS[way](step, draw(2, 4, 6, 6)), step, draw(2, 4, 6, 6, seed=1))


@pytest.mark.slow
@pytest.mark.skipif(shutil.which("c++") is None, reason="Inductor needs a C++ compiler")
def test_inductor_keeps_the_rounding_the_gradient_and_the_refusal():
    air = {"pressure": 4, "water": [5], "temperature": [6], "heating": 7}
    step = pg.Conserving(
        lambda z: z + 0.1 * z.roll(1, -1).sin(),
        pg.OnChannels([0, 1], pg.DivergenceFree(X, X, period=(6, 6), stencil="spectral")),
        pg.Total(AREA, channels=2),
        pg.Total(AREA, channels=3, lower=0),
        pg.Atmosphere(AREA, [0, 0], [0, 1], timestep=600, **air),
        mean=[0, 0, 0, 0, 1e5, 1e-3, 260.0, 0],
        std=[1, 2, 3, 1, 1e3, 4e-3, 10.0, 50],
    )
    torch.compiler.reset()
    compiled, z = torch.compile(step, fullgraph=True, backend="inductor"), draw(2, 8, 6, 6)
    assert_same_step(compiled, step, z)
    drift = (AREA.double() * (compiled(z).double() - z)[:, 2:4]).sum((2, 3))
    assert drift.abs().max() <= 2 * torch.finfo(z.dtype).eps  # one cell's step, at the greatest weight
    with pytest.raises(RuntimeError, match="cannot be met"):
        compiled((z.detach() - 2 * (torch.arange(8) == 3)[:, None, None]).requires_grad_())


@pytest.mark.parametrize("way", WAYS)
def test_a_total_that_cannot_be_met_is_never_passed_off(way):
    z = draw(2, 4, 6, 6)
    traced, spoilt = WAYS[way](layer(pg.Total(lower=0)), z), torch.stack([z[0], -z[1]])
    if way == "trace":  # which drops assertions
        assert traced(spoilt).isnan().flatten(1).float().mean(1).tolist() == [0, 1]
    else:
        with pytest.raises((RuntimeError, pg.InputError), match="cannot be met"):
            traced(spoilt)


@pytest.mark.filterwarnings("ignore:The laws of")
@pytest.mark.parametrize("way", ["compile", "vmap"])
def test_training_counts_what_cannot_be_met(way):
    step, z = layer(pg.Total(lower=0)).train(), draw(3, 4, 6, 6)
    z[1] *= -1
    assert WAYS[way](step, z)(z).isfinite().all() and step.infeasible == 1


def test_gradients_for_each_sample():
    step, z = layer(pg.Total(AREA, lower=0)).train(), draw(3, 1, 4, 6, 6)

    def loss(weight, z):
        return torch.func.functional_call(step, {"model.weight": weight}, z).square().sum()

    weight = step.model.weight
    expected = torch.stack([torch.autograd.grad(loss(weight, one), weight)[0] for one in z])
    assert_close(torch.vmap(torch.func.grad(loss), (None, 0))(weight, z), expected)


WITHOUT_FLOAT64 = """
import stand_in_device, torch, pdeguard as pg
from pdeguard.conservation import buffers

def checked(cls, inner, make=stand_in_device.Remote.__new__):
    assert inner.dtype != torch.float64
    return make(cls, inner)

buffers.NO_FLOAT64.add("standin")
stand_in_device.Remote.__new__ = checked
z, sun, errors = torch.rand(3, 2, 8), torch.rand(3), pg.ErrorModel.fit(*torch.rand(2, 9, 2, 8))
law = pg.Total(torch.rand(8), change=lambda before, after, sun: sun)
step, found = pg.Conserving(torch.nn.Linear(8, 8), law, std=[2.0, 3.0], prior=errors), []
for device in ("cpu", stand_in_device.DEVICE):
    after = step.to(device)(z.to(device), sun=sun.to(device))
    assert after.device == torch.device(device)
    found.append([after.cpu(), torch.autograd.grad(after.square().sum(), step.model.weight)[0].cpu()])
torch.testing.assert_close(*found)
"""


def test_a_device_with_no_float64_corrects_on_the_cpu():
    subprocess.run([sys.executable, "-c", WITHOUT_FLOAT64], cwd=Path(__file__).parents[1], check=True)
