import numpy as np
import pytest
import torch
from scipy.optimize import minimize, rosen
from scipy.stats import binomtest
from toy_plants import TASK, furnace_logs, furnace_planner

from pdeguard.conformal.failure import failure_bound
from pdeguard.control.data.cases import Cases
from pdeguard.control.data.logs import Logs
from pdeguard.control.data.runs import Runs
from pdeguard.control.models.codec import Codec
from pdeguard.control.optimize.lbfgs import minimise
from pdeguard.control.safety.margin import Hindcast, Margin
from pdeguard.training.loop import seeded


def test_compression_keeps_small_quantities_beside_large_ones():
    random = np.random.default_rng(0)
    scale, offset = np.logspace(-9, 4, 40), np.linspace(0, 1e5, 40) * (np.arange(40) > 25)
    rows = random.normal(size=(500, 3)) @ random.normal(size=(3, 40)) * scale + offset
    rows[:, 7] = 2.5
    codec = Codec.fit(torch.tensor(rows), lost=1e-8, most=20)
    assert codec.rank == 3
    back = codec.decode(codec.encode(torch.tensor(rows)), torch.float64).numpy()
    assert np.abs((back - rows) / scale).max() < 1e-4


def test_compression_drops_a_floor_of_noise():
    random = np.random.default_rng(0)
    signal = random.normal(size=(3000, 4)) @ random.choice([-1, 1], (4, 200))
    rows = signal + 0.5 * random.normal(size=signal.shape)
    assert Codec.fit(torch.tensor(rows), lost=1e-6, most=48).rank == 4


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


def test_a_series_is_split_by_time_with_a_gap():
    start = np.random.default_rng(0).permutation(400) * 60.0
    with seeded(0):
        training, first, second = (start[part.rows] for part in Logs.of(furnace_logs(400)).split(start, 0.99))
    assert training.max() + 120 == first.min() and first.max() + 120 == second.min()
    assert len(second) >= 99


def test_the_margin_covers_whole_runs_under_its_own_tilt_over_repeated_draws():
    model = furnace_planner().model
    criteria = model.recalibrated(model.task.of(TASK | {"margin": {"coverage": 0.9}})).criteria
    runs = Runs.of(furnace_logs(8000, seed=5))
    pool = Hindcast.of(runs.chunks(), model.surrogate, criteria)
    situation = model.surrogate.situate(Cases.from_logs(runs, criteria))
    worst = (runs.state - model.surrogate.predict(situation, runs.control).runs.state)[:, 1:].amax((1, 2))
    random, misses = np.random.default_rng(0), []
    for _ in range(200):
        order = torch.from_numpy(random.permutation(len(pool)))
        margin, fresh = Margin.calibrate(pool[order[:60]], pool[order[60:260]], criteria), pool[order[260:]]
        missed = worst[order[260:]] > margin.width(fresh.doubt)[:, 0]
        misses.append(np.average(missed, weights=margin.weights(fresh, criteria)))
    assert 0.06 < np.mean(misses) <= 0.1 + 2 * np.std(misses) / 200**0.5
