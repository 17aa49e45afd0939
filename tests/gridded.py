"""Small drifting fields, and their totals worked out without the package."""

import numpy as np
import xarray as xr

RADIUS = 6.371e6
LAT, LON = np.arange(-75.0, 90, 30), np.arange(0.0, 360, 45)


def drifting(*shape, time=0, seed=0):
    """Positive values that grow by 2% a step along the axis `time`."""
    values = np.moveaxis(1 + np.random.default_rng(seed).random(shape), time, -1)
    return np.moveaxis(values * (1 + 0.02 * np.arange(shape[time])), -1, time)


def globe(steps=4):
    """`q` (time, lat, lon) on even bands, beside a second variable."""
    dims, shape = ("time", "lat", "lon"), (steps, len(LAT), len(LON))
    return xr.Dataset(
        {"q": (dims, drifting(*shape), {"units": "kg m-2"}), "other": (dims, drifting(*shape, seed=1))},
        {"time": ("time", np.arange(steps), {"units": "days since 2000-01-01"}), "lat": LAT, "lon": LON},
        {"title": "a test"},
    )


def globe_area():
    """On even bands, area goes as the cosine of latitude."""
    area = xr.DataArray(np.cos(np.deg2rad(LAT))[:, None] * np.ones(len(LON)), {"lat": LAT, "lon": LON})
    return area * 4 * np.pi * RADIUS**2 / area.sum()


def assert_held(totals, original, axis=0, rtol=1e-12):
    """The totals stay at the first of the `original` ones, which drift."""
    totals, original = np.asarray(totals), np.asarray(original)
    first = np.broadcast_to(np.take(original, [0], axis), original.shape)
    assert not np.allclose(original, first, rtol=1e-4, atol=0)
    np.testing.assert_allclose(totals, first, rtol=rtol)
