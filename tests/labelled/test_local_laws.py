"""The laws of every cell, on DataArrays in any order, against the same laws on plain arrays."""

import numpy as np
import pytest
import xarray as xr

import pdeguard as pg

GRID = {"time": [0, 1, 2], "kind": ["v", "u"], "y": np.arange(4) / 4, "x": np.arange(6) / 6}
FIELD = xr.DataArray(np.random.default_rng(0).random((3, 2, 4, 6)), GRID)
EDGE = (FIELD.x == 0) & (FIELD.y > 0.3)
FLOW = {"period": (1, 1), "stencil": "staggered"}
DENSITY = 1 + FIELD.x * FIELD.y

LAWS = {
    "fixed": (pg.Fixed(FIELD.y, EDGE), pg.Fixed(GRID["y"][:, None], EDGE.values.T)),
    "ordered": (pg.Ordered("u", "v", axis="kind"), pg.Ordered(1, 0, axis=1)),
    "fractions": (pg.Fractions(axis="kind", mask=~EDGE), pg.Fractions(axis=1, mask=~EDGE.values.T)),
    "flow": (
        pg.DivergenceFree(FIELD.y, FIELD.x, density=DENSITY, **FLOW),
        pg.DivergenceFree(GRID["y"], GRID["x"], density=DENSITY.values.T, **FLOW),
    ),
}


@pytest.mark.parametrize("name", LAWS)
@pytest.mark.parametrize("lazy", [False, True])
def test_a_law_meets_the_field_by_name(name, lazy):
    labelled, plain = LAWS[name]
    field = FIELD.transpose("x", "kind", "time", "y")
    fixed = pg.conserve(field.chunk(time=1, x=2) if lazy else field, labelled)
    assert (fixed.dims, bool(fixed.chunks)) == (field.dims, lazy)
    np.testing.assert_allclose(fixed.transpose(*GRID), pg.conserve(FIELD.values, plain), atol=1e-9)


def test_a_flow_reads_a_new_source_and_gives_its_divergence_by_name():
    labelled, plain = LAWS["flow"]
    field = FIELD.transpose("x", "kind", "time", "y")
    source = labelled.divergence(field)
    assert source.dims == ("x", "time", "y")
    np.testing.assert_allclose(source.transpose("time", "y", "x"), plain.divergence(FIELD.values))
    expected = pg.conserve(FIELD.values**2, plain.with_total(plain.divergence(FIELD.values)))
    for given in (FIELD**2, FIELD.values**2):
        found = pg.conserve(given, labelled.with_total(source.sortby("y", ascending=False)))
        np.testing.assert_allclose(found, expected, atol=1e-9)


def test_a_residual_for_each_cell_keeps_its_dimensions():
    residual = pg.conserve(pg.Gaussian(FIELD, 0.1), LAWS["flow"][0]).residual
    assert residual.dims == ("time", "y", "x") and abs(residual).max() < 1e-8


@pytest.mark.parametrize(
    ("field", "law", "message"),
    [
        (FIELD, pg.Ordered("u", "w", axis="kind"), "channel 'w'"),
        (FIELD.values, LAWS["ordered"][0], "must be a DataArray"),
        (FIELD[:2], LAWS["flow"][0], "`component`"),
        (FIELD[:, :, ::-1], LAWS["flow"][0], "coordinate 'y'"),
    ],
)
def test_names_that_do_not_fit_are_refused(field, law, message):
    with pytest.raises(pg.InputError, match=message):
        pg.conserve(field, law)
