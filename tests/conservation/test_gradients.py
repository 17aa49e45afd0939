"""Training through the update: its derivatives, and the entry that flags failures."""

import pytest
import torch
from torch.autograd import gradcheck
from torch.testing import assert_close

from pdeguard.conservation import (
    Bounds,
    Gaussian,
    Integral,
    Invariant,
    Linear,
    Mixture,
    Monotone,
    budget,
    conserve,
    project,
    smooth,
)

N = 7
PRIORS = {
    "diagonal": lambda mean, v, u: Gaussian(mean, v),
    "low_rank": lambda mean, v, u: Gaussian(mean, v, factor=u),
    "dense": lambda mean, v, u: Gaussian(mean, covariance=v.diag_embed() + u @ u.mT),
    "smoothed": lambda mean, v, u: smooth(Gaussian(mean, v)),
    "mixture": lambda mean, v, u: Mixture([Gaussian(mean, v), Gaussian(1 - mean, v, factor=u)], v[:, 0]),
}


def inputs():
    """A mean, variance, factor, weights and totals for two problems, and a lower bound."""
    generator = torch.Generator().manual_seed(0)
    mean, v, w, *u = torch.rand(5, 2, N, generator=generator, dtype=torch.float64)
    values = (
        2 * mean - 0.5,
        v + 0.2,
        torch.stack(u, -1) - 0.5,
        w + 0.5,
        mean.new([2.5, 3.0]),
        mean.new([0.35]),
    )
    return [value.clone().requires_grad_() for value in values]


@pytest.mark.parametrize("prior", PRIORS)
def test_everything_that_a_posterior_gives_is_differentiable(prior):
    def update(mean, v, u, w, total):
        posterior = conserve(
            PRIORS[prior](mean, v, u), Integral(weights=w, total=total), Linear(w[0] ** 2, 3.0)
        )
        joint = posterior.joint_log_density(posterior.mean)
        draws = posterior.sample(2, seed=0)
        return posterior.mean, posterior.variance, posterior.log_density(mean), joint, draws

    assert gradcheck(update, inputs()[:5], fast_mode=True)


@pytest.mark.parametrize("prior", PRIORS)
@pytest.mark.parametrize("monotone", [[], [Monotone()]])
def test_bounds_by_implicit_differentiation(prior, monotone):
    def update(mean, v, u, w, total, lower):
        laws = Integral(weights=w, total=total), Bounds(lower, 0.8), *monotone
        return conserve(PRIORS[prior](mean, v, u), *laws).mean

    assert update(*inputs()).min() < 0.36
    assert gradcheck(update, inputs(), fast_mode=True)


def test_plain_arrays_budgets_and_invariants():
    mean, v, _, w, total, _ = inputs()
    law = lambda w, total: budget([0, 1], weights=w, initial=total[0], flux=total[1:])  # noqa: E731
    assert gradcheck(lambda u, *a: conserve(u, law(*a), Bounds(0)), (mean, w, total), fast_mode=True)

    def update(mean, v, w, total):
        return conserve(Gaussian(mean, v), Invariant.quadratic(weights=w, total=total)).mean

    assert gradcheck(update, (mean, v, w, total), fast_mode=True)


@pytest.mark.parametrize("fault", ["mean", "weights", "total", "contradiction"])
@pytest.mark.parametrize("parts", [[], ["variance"], ["variance", "factor"]])
@pytest.mark.parametrize("bounds", [[], [Bounds(0)]])
def test_a_bad_sample_is_flagged_and_harms_nothing(fault, parts, bounds):
    leaves = dict(zip(["mean", "variance", "factor", "weights", "total"], inputs(), strict=False))

    def update(gap):
        law = Integral(weights=leaves["weights"], total=leaves["total"])
        other = law.with_total(leaves["total"] + torch.tensor([gap, 0]))
        return project(leaves["mean"], law, other, *bounds, **{part: leaves[part] for part in parts})

    expected = update(0)
    if fault in leaves:
        leaves[fault].detach()[0] = torch.nan
    field, met = update(fault == "contradiction" and 1.0)
    assert expected.met.all() and met.tolist() == [False, True] and field.isfinite().all()
    assert_close(field[1], expected.field[1])
    field.square().sum().backward()
    assert all(leaf.grad.abs().max() < 1e3 for leaf in leaves.values() if leaf.grad is not None)


def test_an_infeasible_sample_stays_in_bounds_and_still_learns():
    mean, _, _, w, total, _ = inputs()
    field, met = project(mean, Integral(weights=w, total=total * torch.tensor([-1, 1])), Bounds(0))
    assert met.tolist() == [False, True] and not field[0].any()
    assert_close(torch.autograd.grad(field.sum(), mean)[0][0], torch.ones_like(mean[0]))


@pytest.mark.parametrize("correlated", [False, True])
def test_linear_laws_compile_to_one_graph(correlated):
    def update(mean, v, u, w, total):
        laws = Integral(weights=w, total=total), Linear(w[0] ** 2, 3.0)
        return project(mean, *laws, **({"variance": v, "factor": u} if correlated else {}))

    leaves = inputs()[:5]
    traced, eager = torch.compile(update, fullgraph=True, backend="eager")(*leaves), update(*leaves)
    assert traced.met.all()
    assert_close(traced.field, eager.field)
    assert_close(*(torch.autograd.grad(one.field.square().sum(), leaves[0]) for one in (traced, eager)))


def test_inference_mode_and_autocast():
    mean, v, u, w, total = (leaf.detach().float() for leaf in inputs()[:5])
    laws = Integral(weights=w, total=total), Invariant.quadratic(weights=w, total=total), Bounds(0)
    expected = conserve(Gaussian(mean, v, factor=u), *laws).mean
    with torch.inference_mode(), torch.autocast("cpu"):
        assert_close(conserve(Gaussian(mean.clone(), v, factor=u), *laws).mean, expected)
