"""Grids and headings as people really save them."""

import numpy as np
import pytest
from gridded import drifting

import pdeguard as pg

X, Y = np.linspace(0, 1, 7) ** 2, np.linspace(0, 2, 5) ** 2


@pytest.mark.parametrize(
    "grid", [{"x": X[:, None], "y": Y[None]}, dict(zip("XY", np.meshgrid(X, Y), strict=True))]
)
def test_columns_and_meshgrids_are_coordinates(tmp_path, grid):
    np.savez(tmp_path / "in.npz", u=drifting(4, 5, 7), **grid)
    pg.conserve_file(tmp_path / "in.npz", tmp_path / "out.npz", var="u", total=3)
    np.testing.assert_allclose(np.trapezoid(np.trapezoid(np.load(tmp_path / "out.npz")["u"], X), Y), 3)


@pytest.mark.parametrize(("steps", "area"), [({"dx": 0.1}, 0.01), ({"dx": 0.1, "dy": 0.5}, 0.05)])
def test_a_stored_spacing_gives_the_cell_size(tmp_path, steps, area):
    np.savez(tmp_path / "in.npz", u=drifting(4, 5, 7), **steps)
    pg.conserve_file(tmp_path / "in.npz", tmp_path / "out.npz", var="u", total=3)
    np.testing.assert_allclose(np.load(tmp_path / "out.npz")["u"].sum((1, 2)) * area, 3)


def correct(tmp_path, header):
    (tmp_path / "in.csv").write_text(f"{header}\n0,1,2,3,2\n1,1,2,4,2\n2,1,3,4,2\n")
    return pg.conserve_file(tmp_path / "in.csv", tmp_path / "out.csv")


@pytest.mark.parametrize(
    "header",
    ["t,0.0,0.5O,0.75,1.0", "t,0.0,,0.5,1.0", "t,0,0.5,0.75,l.0", "t,u_0,u_1,u_2,u_3x", "t,#REF!,1,2,3"],
)
def test_a_garbled_heading_is_refused(tmp_path, header):
    with pytest.raises(pg.InputError, match="is not named like them"):
        correct(tmp_path, header)


@pytest.mark.parametrize("header", ["t,u_0,u_1,u_2,u_mean", "t,mass,0.0,0.5,1.0", "t,0.0,0.5,1.0,co2"])
def test_another_quantity_beside_the_field_is_kept(tmp_path, header):
    assert correct(tmp_path, header)[0].drift_after < 1e-12


def test_no_setting_is_offered_that_the_command_lacks(tmp_path):
    (tmp_path / "in.csv").write_text("t;x;u\n0;0;1.000\n0;1;2.000\n1;0;1.500\n1;1;2.500\n")
    with pytest.raises(pg.InputError, match=r"commas between cells\.$"):
        pg.conserve_file(tmp_path / "in.csv", tmp_path / "out.csv")
