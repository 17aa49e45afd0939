"""Published model output, against areas that were found another way. The files are not ours."""

from pathlib import Path

import numpy as np
import pyproj
import pytest
import xarray as xr
from gridded import RADIUS

import pdeguard as pg

FOLDER = Path(__file__).parents[3] / "shared" / "grids"
SPHERE, OCEAN = 4 * np.pi * RADIUS**2, 3.62e14  # m²
pytestmark = pytest.mark.skipif(
    not FOLDER.is_dir(), reason="the published grids are not beside this checkout"
)


def path(start):
    return next(FOLDER.glob(f"{start}*"))


def load(start, var, **options):
    data = xr.load_dataset(path(start), decode_times=False)
    return data, pg.cell_weights(data, var, **options)


@pytest.mark.parametrize(
    ("start", "var", "options", "area", "within"),
    [
        ("tos_Omon_CESM2", "tos", {}, OCEAN, 0.01),
        ("tos_Omon_CNRM", "tos", {}, OCEAN, 0.01),
        ("pbo", "pbo", {}, OCEAN, 0.01),
        ("simass", "simass", {}, OCEAN, 0.01),
        ("triangular", "S", {}, OCEAN, 0.02),
        ("tas_Amon", "tas", {}, SPHERE, 1e-9),
        ("ov_RLL10deg_CSne4_vortex", "psi", {"weights": FOLDER / "ov_RLL10deg_CSne4.ug"}, SPHERE, 1e-9),
    ],
)
def test_the_command_finds_the_area_of_the_domain(tmp_path, start, var, options, area, within):
    total = 1.0 if var == "psi" else "first"
    (drift,) = pg.conserve_file(path(start), tmp_path / "out.nc", var=var, total=total, **options)
    assert (drift.extent[1], drift.unit) == (pytest.approx(area, rel=within), "m²")


def test_sea_ice_on_cells_with_wrong_corners():
    data, area = load("simass", "simass")
    assert (data.simass * area).sum() == pytest.approx(2.8e16, rel=0.02)
    assert "neighbours" in area.notes


def test_the_arctic_of_a_tripolar_grid():
    data, area = load("pbo", "pbo")
    assert area.where(data.pbo[0].notnull() & (data.latitude > 70)).sum() == pytest.approx(1.11e13, rel=0.005)


def test_a_mesh_in_another_file():
    with pytest.raises(pg.InputError, match="`fesom_mesh`"):
        load("sst.fesom", "sst")
    mesh = xr.load_dataset(path("fesom.mesh"))
    for given in (path("fesom.mesh"), f"{path('fesom.mesh')}:nod_area", mesh.drop_vars("nod_area")):
        data, area = load("sst.fesom", "sst", weights=given)
        assert data.sst.weighted(area).mean() == pytest.approx(18.05, abs=0.02)


def test_roms_volumes():
    data, volume = load("ocean_his", "salt")
    np.testing.assert_allclose(volume, ((data.zeta + data.h) / data.pm / data.pn / 3).broadcast_like(volume))
    inner = pg.cell_weights(data, "u").sum() / volume.sum()
    assert (volume.units, inner) == ("m³", pytest.approx(13 / 14, rel=1e-3))


def test_masses_on_hybrid_levels():
    data, mass = load("o3", "o3")
    top = data.ap_bnds[-1, 1] + data.b_bnds[-1, 1] * data.ps
    expected = (data.ps - top).weighted(np.cos(np.deg2rad(data.lat))).mean() * SPHERE / 9.80665
    assert (mass.sum(), mass.units) == (pytest.approx(expected.item(), rel=1e-3), "kg")


@pytest.mark.parametrize(
    ("start", "var", "lat", "lon"), [("wrf", "HGT_M", "XLAT_M", "XLONG_M"), ("tas_ANT", "tas", "lat", "lon")]
)
def test_a_region_has_the_area_of_its_outline(start, var, lat, lon):
    data, area = load(start, var)
    ring = [
        np.r_[x[0], x[:, -1], x[-1, ::-1], x[::-1, 0]] for x in (data[k].squeeze().values for k in (lon, lat))
    ]
    outline = abs(pyproj.Geod(a=RADIUS, f=0).polygon_area_perimeter(*ring)[0])
    assert np.trapezoid(np.trapezoid(area.squeeze())) == pytest.approx(outline, rel=1e-3)


def test_shares_of_whole_cells_cover_the_globe():
    assert load("landCover", "landCoverFrac")[1].sum() == pytest.approx(SPHERE)
