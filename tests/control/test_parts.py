import numpy as np
import pytest
import torch
from scipy.optimize import minimize, rosen
from scipy.stats import binomtest

from pdeguard.conformal.failure import failure_bound
from pdeguard.control.models.codec import Codec
from pdeguard.control.optimize.lbfgs import minimise


def test_compression_keeps_small_quantities_beside_large_ones():
    random = np.random.default_rng(0)
    scale, offset = np.logspace(-9, 4, 40), np.linspace(0, 1e5, 40) * (np.arange(40) > 25)
    rows = random.normal(size=(500, 3)) @ random.normal(size=(3, 40)) * scale + offset
    rows[:, 7] = 2.5
    codec = Codec.fit(torch.tensor(rows), unexplained=1e-8, most=20)
    assert codec.rank == 3
    back = codec.decode(codec.encode(torch.tensor(rows)), torch.float64).numpy()
    assert np.abs((back - rows) / scale).max() < 1e-4


def test_compression_drops_a_floor_of_noise():
    random = np.random.default_rng(0)
    signal = random.normal(size=(3000, 4)) @ random.choice([-1, 1], (4, 200))
    rows = signal + 0.5 * random.normal(size=signal.shape)
    assert Codec.fit(torch.tensor(rows), unexplained=1e-6, most=48).rank == 4


def test_batched_bfgs_finds_what_scipy_finds():
    starts = np.random.default_rng(0).uniform(0.2, 1.6, (5, 6))

    def cost(x):
        return (100 * (x[:, 1:] - x[:, :-1] ** 2) ** 2 + (1 - x[:, :-1]) ** 2).sum(1)

    found = minimise(cost, torch.tensor(starts), 150, longest=0.5)
    np.testing.assert_allclose(found, [minimize(rosen, start).x for start in starts], atol=1e-3)
    np.testing.assert_allclose(
        minimise(cost, torch.tensor(starts[2:3]), 150, longest=0.5)[0], found[2], atol=1e-6
    )


@pytest.mark.parametrize(("failures", "trials"), [(0, 50), (0, 299), (3, 100), (10, 10)])
def test_the_failure_bound_is_clopper_pearson(failures, trials):
    exact = binomtest(failures, trials, alternative="less").proportion_ci(0.95).high
    assert failure_bound(failures, trials) == pytest.approx(exact, rel=1e-8)
