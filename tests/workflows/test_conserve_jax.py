import numpy as np
import pytest
from numpy.testing import assert_allclose

import pdeguard as pg

jax = pytest.importorskip("jax")
jnp = jax.numpy

X = np.linspace(0, 1, 12)
W = np.diff(X, prepend=0) / 2 + np.diff(X, append=1) / 2
U, V = np.random.default_rng(0).uniform(0.1, 1, (2, 3, 12)).astype(np.float32)
TOTALS = np.float32([0.2, 0.5, 0.9])


def ours(u, variance, total):
    posterior = pg.conserve(pg.Gaussian(u, variance), pg.Integral(X, total=total))
    return posterior.mean, posterior.variance


def by_hand(u, variance, total):
    gain = variance * W / ((variance * W) @ W)[..., None]
    return u - gain * (u @ W - total)[..., None], variance * (1 - gain * W)


def gradients(function):
    return jax.grad(lambda *args: sum((part**2).sum() for part in function(*args)), argnums=(0, 1, 2))


@pytest.mark.parametrize(
    "transform",
    [lambda f: f, jax.jit, jax.vmap, gradients, lambda f: jax.jit(jax.vmap(gradients(f)))],
    ids=["plain", "jit", "vmap", "grad", "all three"],
)
def test_matches_the_update_written_in_jax(transform):
    arguments = [jnp.asarray(array) for array in (U, V, TOTALS)]
    for found, expected in zip(transform(ours)(*arguments), transform(by_hand)(*arguments), strict=True):
        assert isinstance(found, jax.Array) and found.dtype == jnp.float32
        assert_allclose(found, expected, atol=2e-5)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16, jnp.int32])
@pytest.mark.parametrize("transform", [lambda f: f, jax.jit])
def test_a_plain_array_keeps_its_kind(dtype, transform):
    u, laws = jnp.asarray(9 * U - 2, dtype), (pg.Integral(jnp.asarray(X), total=1.0), pg.Bounds(lower=0))
    found = transform(lambda u: pg.conserve(u, *laws))(u)
    assert isinstance(found, jax.Array) and found.dtype == jnp.result_type(dtype, float)
    assert_allclose(np.float64(found), pg.conserve(np.float64(u), *laws), rtol=2 * jnp.finfo(found.dtype).eps)


@pytest.mark.parametrize(
    "call",
    [
        lambda u, b: pg.conserve(
            u, pg.Integral(X, total=0.0).with_total(b), pg.Bounds(upper=b[:, None] + 0.1)
        ),
        lambda u, b: pg.conserve(u, pg.budget([0, 1, 2], X, initial=b[0], flux=b)),
        lambda u, b: pg.conserve(u, pg.Invariant.quadratic(X, total=b)),
        lambda u, b: pg.conserve(U, pg.Linear(u, b)),
        lambda u, b: pg.conserve(
            u.reshape(2, 3, 6), pg.DivergenceFree(X[:3], X[:6], period=(3 / 11, 6 / 11))
        ),
        lambda u, b: pg.conserve(pg.Gaussian(U, V), pg.Integral(X, total=b)).std,
        lambda u, b: pg.conserve(pg.Gaussian.from_samples(u), pg.Integral(X, total=b[1])).mean,
        lambda u, b: pg.conserve(pg.smooth(pg.Gaussian(u, V)), pg.Integral(X, total=b)).log_density(u),
        lambda u, b: pg.conserve(pg.Gaussian(u, V), pg.Integral(X, total=b)).sample(2, seed=b.argmax()),
        lambda u, b: (
            pg.conserve(pg.Mixture([pg.Gaussian(u, V), pg.Gaussian(V, U)]), pg.Integral(X, total=b)).mean
        ),
    ],
)
def test_every_kind_of_law_and_prior_takes_tracers(call):
    assert_allclose(jax.jit(call)(U, TOTALS), call(U, TOTALS), rtol=1e-5, atol=1e-6)


def test_a_rollout_under_scan_keeps_its_total_and_the_gradient_of_that():
    def last_total(u):
        def step(u, _):
            return pg.conserve(jnp.sin(5 * u), pg.Integral(X, total=u @ W), pg.Bounds(lower=0)), None

        return jax.lax.scan(step, u, length=5)[0] @ W

    total, gradient = jax.jit(jax.value_and_grad(last_total))(jnp.asarray(U[0]))
    assert_allclose(total, U[0] @ W, rtol=1e-5)
    assert_allclose(gradient, W, atol=1e-4)


def test_a_gradient_for_a_python_number_and_a_seed_from_a_key():
    assert_allclose(jax.grad(lambda b: pg.conserve(U[0], pg.Integral(X, total=b)) @ W)(0.5), 1, rtol=1e-5)
    draw = jax.jit(
        lambda u, seed: pg.conserve(pg.Gaussian(u, V), pg.Integral(X, total=1)).sample(2, seed=seed)
    )
    assert_allclose(draw(U, jax.random.bits(jax.random.key(0))) @ W, 1, rtol=1e-5)
    with pytest.raises(pg.InputError, match=r"random\.bits"):
        draw(U, jax.random.key(0))


def test_a_complex_field_has_the_gradient_of_jax():
    def loss(normalised):
        return jax.grad(lambda z: (normalised(z) * (V[1] + 2j)).real.sum())(jnp.asarray(U[0] + 1j * U[1]))

    law = pg.Invariant.quadratic(X, total=1.0)
    assert_allclose(
        loss(lambda z: pg.conserve(z, law)), loss(lambda z: z / jnp.sqrt(abs(z) ** 2 @ W)), atol=1e-4
    )


def test_a_law_that_cannot_be_met_is_an_error_with_its_numbers():
    def negative(u):
        return pg.conserve(u, pg.Integral(X, total=-1.5), pg.Bounds(lower=0)).block_until_ready()

    with pytest.raises(pg.InputError, match=r"-1\.5"):
        negative(jnp.asarray(U))
    with pytest.raises(Exception, match=r"-1\.5"):  # which JAX wraps
        jax.jit(lambda u: pg.conserve(u, pg.Integral(X, total=-1.5), pg.Bounds(lower=0)))(
            U
        ).block_until_ready()
