"""Fields backed by Dask give what the same fields give in memory, and are computed only when asked."""

import tracemalloc

import dask
import dask.array as da
import numpy as np
import pytest
import xarray as xr
from cluster import cluster  # noqa: F401
from gridded import globe, globe_area

import pdeguard as pg

CUTS = {"maps": {"time": 1}, "series": {"lat": 4, "lon": 3}, "both": {"time": 3, "lat": 2}}


def never(*_, **__):
    raise AssertionError("something was computed")


@pytest.fixture(params=["joined", "summed"])
def route(request):
    with dask.config.set({"array.chunk-size": "128MiB" if request.param == "joined" else "64B"}):
        yield


def coast():
    q = globe().q - 1.2
    return q.where((q.lat > -50) | (q.lon > 100)).transpose("lat", "time", "lon")


def updates(q, area):
    first = (q.isel(time=0, drop=True) * area).sum(["lat", "lon"])
    law = pg.Integral(weights=area, total=first)
    northern = pg.Integral(weights=area, mask=q.notnull() & (q.lat > 0), total=first / 3, over=["lat", "lon"])
    posterior = pg.conserve(pg.Gaussian(q, 0.1 + q**2), law, pg.Bounds(0, 0.6))
    return {
        "even": pg.conserve(q, law),
        "rescaled": pg.conserve(q, law, pg.Bounds(lower=0)),
        "regions": pg.conserve(q, law, northern, pg.Bounds(lower=0 * q.fillna(0) - 0.1)),
        "mean": posterior.mean,
        "std": posterior.std,
        "met": abs(posterior.residual / first) < 1e-12,
        "totals": law.integrate(q),
    }


@pytest.mark.parametrize("cuts", CUTS)
def test_chunks_change_nothing(route, cuts):
    q = coast().chunk(CUTS[cuts])
    with dask.config.set(scheduler=never):
        lazy = updates(q, pg.cell_weights(q).chunk(lat=3))
    assert lazy["rescaled"].chunks == q.chunks
    for name, expected in updates(coast(), globe_area()).items():
        xr.testing.assert_allclose(lazy[name].compute(), expected, rtol=1e-10, atol=1e-12)
    assert lazy["met"].all()


@pytest.mark.parametrize(
    ("values", "total", "bounds"),
    [
        (np.zeros(40), 3.0, (0, None)),  # all dry
        (np.r_[np.zeros(30), np.full(10, 0.5)], 25.0, (0, 1)),  # the wet cells fill up
        (np.linspace(-1, 2, 40), 0.0, (0, None)),
        (np.linspace(5, 9, 40), 1.0, (None, 1)),  # every cell starts beyond the bound
        (np.linspace(-1, 1, 40) + 1e-3, 0.0, None),
    ],
)
def test_hard_slices_in_pieces(route, values, total, bounds):
    laws = [pg.Integral(weights=np.ones(40), total=total), *([pg.Bounds(*bounds)] if bounds else [])]
    lazy = pg.conserve(da.from_array(values, 7), *laws)
    assert isinstance(lazy, da.Array)
    np.testing.assert_allclose(lazy, pg.conserve(values, *laws), atol=1e-10)


def test_an_impossible_total_is_refused_when_computed(route):
    lazy = pg.conserve(da.ones(40, chunks=7), pg.Integral(weights=np.ones(40), total=90), pg.Bounds(0, 2))
    with pytest.raises(pg.InputError, match=r"total is 90, .* only 0 to 80"):
        lazy.compute()


def test_a_slice_in_pieces_is_never_held_whole():
    field = da.random.default_rng(0).random(4_000_000, chunks=50_000) - 0.1
    with dask.config.set({"array.chunk-size": "1MiB", "num_workers": 2}):
        fixed = pg.conserve(field, pg.Integral(weights=1.0, total=1e6), pg.Bounds(lower=0)).sum()
        tracemalloc.start()
        total, peak = fixed.compute(), tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert total == pytest.approx(1e6, rel=1e-12)
    assert peak < field.nbytes / 4


def test_a_cluster_gives_the_same(route, cluster):  # noqa: F811
    from distributed import Client

    laws = pg.Integral(weights=globe_area(), total=1e14), pg.Bounds(lower=0)
    with Client(cluster.address):
        for q in (coast().chunk(CUTS["both"]), coast().chunk(CUTS["both"]).persist()):
            xr.testing.assert_allclose(
                pg.conserve(q, *laws).compute(), pg.conserve(coast(), *laws), rtol=1e-10
            )


def test_lazy_laws_and_priors_still_do_all_else():
    q, area = coast(), globe_area()
    law = pg.Integral(weights=area.chunk(), total=xr.DataArray(1e14).chunk())
    draws = pg.conserve(pg.Gaussian(q.chunk(time=1), 0.1), law).sample(3, seed=0)
    np.testing.assert_allclose((draws * area).sum(["lat", "lon"]), 1e14, rtol=1e-12)
    np.testing.assert_allclose((pg.conserve(globe().q.values, law) * area.values).sum((1, 2)), 1e14)
