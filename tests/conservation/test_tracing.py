"""A trace of the update must give what an eager call does, on inputs other than its example."""

import numpy as np
import pytest
import torch
from scipy import sparse
from torch.testing import assert_close

import pdeguard as pg
from pdeguard.conservation import project

pytestmark = pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")

X = np.arange(9.0)
WEIGHTS = torch.linspace(1, 2, 81).reshape(9, 9)
FLOW = pg.DivergenceFree(X, X, stencil="staggered")
PAIRS = pg.Linear(sparse.eye(80, 81) + sparse.eye(80, 81, 1), 1.0)
ENERGY = pg.Invariant.quadratic(weights=WEIGHTS, total=100.0)


def totals(u):
    law = pg.Integral(weights=WEIGHTS, total=(WEIGHTS * u.abs()).sum((-2, -1)), ndim=2)
    return pg.conserve(u, law, pg.Bounds(lower=0)) + pg.conserve(u, ENERGY)


def flow(u):
    field, met = project(u, FLOW, pg.Bounds(-1, 1), variance=1 + u**2)
    return field * met[:, None, None, None]


def channels(u):
    return pg.conserve(u, pg.Fractions(axis=1), pg.Ordered(0, 1, axis=1))


def posterior(u):
    found = pg.conserve(
        pg.Gaussian(u, 1 + u**2, factor=WEIGHTS[..., None]), PAIRS, pg.Fixed(u[:, :1], WEIGHTS == 1)
    )
    return found.mean + found.variance


class Model(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, u):
        return self.function(u)


TRACERS = {
    "compile": lambda model, u: torch.compile(model, fullgraph=True, backend="aot_eager"),
    "export": lambda model, u: torch.export.export(model, (u,)).module(),
    "jit": lambda model, u: torch.jit.trace(model, (u,), check_trace=False),
    "vmap": lambda model, u: lambda v: torch.vmap(model, 1)(torch.stack([u, v], 1))[1],
}


def fields(count):
    return torch.randn(count, 2, 2, 9, 9, generator=torch.Generator().manual_seed(0), dtype=torch.float64)


@pytest.mark.parametrize("tracer", TRACERS)
@pytest.mark.parametrize("function", [totals, flow, channels, posterior])
def test_a_trace_gives_the_answer_and_gradient_of_each_new_input(function, tracer):
    example, u, probe = fields(3)
    traced, u = TRACERS[tracer](Model(function), example), u.requires_grad_()
    found, expected = traced(u), function(u)
    assert_close(found, expected)
    assert_close(*(torch.autograd.grad(one, u, probe) for one in (found, expected)))


@pytest.mark.parametrize("law", [FLOW, PAIRS])
def test_gradients_for_each_sample_of_what_all_share(law):
    def loss(variance, u):
        return pg.conserve(pg.Gaussian(u, variance), law, pg.Bounds(-1, 1)).mean.square().sum()

    batch, variance = fields(2), WEIGHTS.double().requires_grad_()
    each = torch.vmap(torch.func.grad(loss), (None, 0))(variance, batch)
    assert_close(each, torch.stack([torch.autograd.grad(loss(variance, u), variance)[0] for u in batch]))


def test_a_compiled_function_takes_other_sizes_and_laws():
    compiled = torch.compile(lambda u, law: pg.conserve(u, law), fullgraph=True, backend="eager")
    for count, n in ((2, 9), (3, 8), (4, 7)):
        u, law = fields(count)[..., :n, :n], pg.DivergenceFree(X[:n], X[:n], period=n)
        assert_close(compiled(u, law), pg.conserve(u, law))


def test_a_divergence_follows_its_input_and_forward_mode_is_refused():
    example, u = torch.randn(2, 3, 2, 9, 9, generator=torch.Generator().manual_seed(0))
    assert_close(torch.jit.trace(lambda x: FLOW.divergence(x), example)(u), FLOW.divergence(u))
    assert_close(torch.vmap(FLOW.divergence)(u), FLOW.divergence(u))
    with pytest.raises(pg.InputError, match="reverse-mode"):
        torch.func.jvp(lambda x: pg.conserve(x, FLOW), (u,), (u,))


def test_mapping_over_a_law_alone():
    u, sums = fields(1)[0], torch.tensor([1.0, 2.0, 3.0])
    found = torch.vmap(lambda total: pg.conserve(u, pg.Integral(weights=1.0, total=total), pg.Bounds(0)))(
        sums
    )
    assert_close(found.sum(-1).float(), sums[:, None, None, None].expand(3, 2, 2, 9))


@pytest.mark.parametrize(
    "function",
    [
        lambda u: pg.conserve(u, pg.Invariant(lambda v: v.square().sum(-1), 1.0)),
        lambda u: pg.conserve(pg.Gaussian(u, 1.0), PAIRS).sample(1, seed=0),
    ],
)
def test_what_has_no_operator_is_refused_or_left_out_of_the_graph(function):
    example, u = fields(2)
    with pytest.raises(pg.InputError, match="cannot be traced"):
        torch.jit.trace(function, (example,))
    compiled = torch.compile(function, backend="eager")
    compiled(example)
    assert_close(compiled(u), function(u))
