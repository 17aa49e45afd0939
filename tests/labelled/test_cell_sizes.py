"""Cell sizes from labels, against the sphere, exact formulas, pyproj's geodesics and cf-xarray."""

import cf_xarray  # noqa: F401
import numpy as np
import pyproj
import pytest
import xarray as xr
from gridded import RADIUS
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial import ConvexHull

import pdeguard as pg
from pdeguard.io.gridded.names import role_of_name
from pdeguard.labelled.grid.sizes import polygons
from pdeguard.labelled.grid.units import is_amount

SPHERE = 4 * np.pi * RADIUS**2
NORTH, EAST = {"units": "degrees_north"}, {"units": "degrees_east"}


def line(x, attrs=None, **field):
    return xr.DataArray(np.ones((2, len(x))), {"x": ("x", x, attrs)}, ("time", "x"), attrs=field)


def patch(lat, lon, step):
    """Exact areas of cells on a sphere."""
    return (
        RADIUS**2 * np.deg2rad(step) * np.ptp(np.sin(np.deg2rad([lat - step / 2, lat + step / 2])), 0)
        + 0 * lon
    )


def curved(corners=True):
    """A globe of 4° cells, stored as a curvilinear grid."""
    lon, lat = np.meshgrid(np.arange(2.0, 360, 4), np.arange(-88.0, 90, 4))
    dims = ("nlat", "nlon")
    data = xr.Dataset(
        {"u": (dims, np.ones_like(lat))}, {"TLAT": (dims, lat, NORTH), "TLONG": (dims, lon, EAST)}
    )
    if corners:
        data["TLAT_bnds"] = (*dims, "v"), lat[..., None] + [-2, -2, 2, 2]
        data["TLONG_bnds"] = (*dims, "v"), lon[..., None] + [-2, 2, 2, -2]
    return data, patch(lat, lon, 4)


@pytest.mark.parametrize(
    ("name", "role"),
    {
        "Time (s)": "time", "time_s": "time", "t-coordinate": "time", "lead_time": "lead", "x_grid": "plane",
        "nCells": "index", "LATS": "latitude", "run_id": "batch", "density": None, "t2m": None,
        "xt_ocean": "longitude", "XLONG_M": "longitude", "lat_rho": "latitude", "latent": None,
        "nlat": "index", "nod2": "index",
    }.items(),
)  # fmt: skip
def test_roles_of_names(name, role):
    assert role_of_name(name) == role


def test_metadata_outrank_names():
    axes = {
        "t": ([850, 500], {"units": "hPa"}),
        "a": ([0.0, 1], {"axis": "X"}),
        "lat": ([0.0, 2e3], {"units": "m"}),
    }
    field = xr.DataArray(np.ones((2, 2, 2)), {name: (name, *axis) for name, axis in axes.items()}, [*axes])
    weights = pg.cell_weights(field, points="nodes")
    assert (weights.dims, weights.sum()) == (("a", "lat"), 2e3)


@given(st.integers(3, 300), st.sampled_from([1, 1.2345, 2 * np.pi, 1e4]))
def test_points_are_nodes_as_they_are_for_an_integral(n, length):
    x = np.linspace(0, length, n)
    np.testing.assert_allclose(pg.cell_weights(line(x)), pg.Integral(x, total=0).weights, rtol=1e-12)


@given(st.permutations(range(7)))
def test_uneven_points_in_any_order_follow_the_trapezoid_rule(order):
    x = np.linspace(0, 1, 7) ** 2
    assert pg.cell_weights(line(x[order])).values @ np.sin(x[order]) == pytest.approx(
        np.trapezoid(np.sin(x), x)
    )


@pytest.mark.parametrize("x", [np.arange(0.05, 1, 0.1), np.arange(10) / 10])
def test_points_that_could_be_cells_are_asked_about_unless_the_metadata_say(x):
    with pytest.raises(pg.InputError, match="--points cells or --points nodes"):
        pg.cell_weights(line(x))
    np.testing.assert_allclose(pg.cell_weights(line(x), points="cells"), 0.1)
    np.testing.assert_allclose(pg.cell_weights(line(x, cell_methods="x: mean")), 0.1)
    assert pg.cell_weights(line(x, cell_methods="x: point")).sum() == pytest.approx(0.9)


@pytest.mark.parametrize(
    "lon",
    [
        [350, 355, 0, 5],
        [0, 5, 10, 350, 355],
        [-175, -170, 170, 175, 180],
        [0, 5, 355],
        [355, 0, 5],
        [5, 0, 355],
    ],
)
def test_a_region_may_cross_the_seam(lon):
    field = xr.DataArray(np.ones((2, len(lon))), {"lat": [10.0, 15], "lon": lon})
    np.testing.assert_allclose(pg.cell_weights(field), patch(np.c_[[10, 15]], np.array(lon), 5))


def test_bounds_of_other_points_are_refused():
    data = xr.Dataset({"u": (("lat", "lon"), np.ones((2, 2)))}, {"lat": [45.0, -45], "lon": [0.0, 180]})
    with pytest.raises(pg.InputError, match="do not surround 2 of its 2"):
        pg.cell_weights(data.assign(lat_bnds=(("lat", "two"), [[-90, 0], [0, 90]])))


def test_gaussian_grids_integrate_polynomials_exactly():
    lat = np.rad2deg(np.arcsin(np.polynomial.legendre.leggauss(16)[0]))[::-1]
    full = xr.DataArray(np.ones((16, 4)), {"lat": lat.astype("f4"), "lon": np.arange(4) * 90.0})
    counts = 4 + 2 * np.minimum(np.arange(16), np.arange(16)[::-1])
    where = {"lat": lat.repeat(counts), "lon": np.concatenate([np.arange(n) * 360 / n for n in counts])}
    reduced = xr.DataArray(
        np.ones(counts.sum()), {name: ("values", x) for name, x in where.items()}, "values"
    )
    for field in (full, reduced):
        mean = (pg.cell_weights(field) * np.sin(np.deg2rad(field.lat)) ** 10).sum() / SPHERE
        assert mean == pytest.approx(1 / 11, rel=1e-6)


@pytest.mark.parametrize("corners", [True, False])
def test_a_curvilinear_globe(corners):
    data, exact = curved(corners)
    data = data.assign_coords(nlat=("nlat", np.arange(45), {"units": "1", "axis": "Y"}))
    np.testing.assert_allclose(pg.cell_weights(data), exact, rtol=3e-3)


def test_true_coordinates_outrank_nominal_ones():
    data, exact = curved(corners=False)
    nominal = {"lat": ("lat", np.linspace(0, 44, 45), NORTH), "lon": ("lon", data.TLONG[0].data, EAST)}
    np.testing.assert_allclose(
        pg.cell_weights(data.rename(nlat="lat", nlon="lon").assign_coords(nominal)), exact, 3e-3
    )


@pytest.mark.parametrize("listed", [False, True])
@pytest.mark.parametrize("wrong", [0.0, np.nan, 1e20])
def test_a_few_bad_corners_are_mended_and_many_are_refused(listed, wrong):
    data, exact = curved()

    def weights():
        flat = data.stack(cell=("nlat", "nlon"), create_index=False).transpose("cell", ...)
        return pg.cell_weights(flat if listed else data)

    data.TLAT_bnds[30, 20:80:9, 2:] = data.TLONG_bnds[30, 20:80:9, 2:] = wrong
    np.testing.assert_allclose(weights().values.reshape(exact.shape), exact, rtol=0.05)
    assert weights().notes.startswith("7 of 4,050 cells")
    data.TLONG_bnds[10:20] += [0, 40, 40, 0]
    with pytest.raises(pg.InputError, match=r"cells have corners .* first at"):
        weights()


def test_false_positions_over_land_and_a_halo_do_no_harm():
    data, exact = curved(corners=False)
    data = data.isel(nlon=np.arange(-1, 91) % 90).copy(deep=True)
    data.u[20:25, 30:40], data.TLAT[20:25, 30:40], data.TLONG[20:25, 30:40] = np.nan, -1, -1
    exact[20:25, 29:39] = 0
    assert (pg.cell_weights(data) * data.u).sum() == pytest.approx(exact.sum(), rel=3e-3)


def test_areas_beyond_the_globe_are_refused_unless_they_are_given():
    data, exact = curved()
    data["cell_area"] = data.u.dims, 2 * exact, {"units": "m2"}
    with pytest.raises(pg.InputError, match="2 times the Earth"):
        pg.cell_weights(data)
    np.testing.assert_allclose(pg.cell_weights(data, weights="cell_area"), 2 * exact)


def test_a_concave_polygon_padded_with_nan():
    corners = polygons.on_plane(np.array([2, 1, 1, 0, 0, 2, np.nan]), np.array([1, 1, 2, 2, 0, 0, np.nan]))
    assert polygons.polygon_areas(corners, sphere=False) == 3


def mesh(start=0, transposed=False):
    """Triangles all over the sphere, and their areas by pyproj."""
    points = np.random.default_rng(0).normal(size=(40, 3))
    points /= np.linalg.norm(points, axis=1, keepdims=True)
    faces = ConvexHull(points).simplices
    lat, lon = np.rad2deg(np.arcsin(points[:, 2])), np.rad2deg(np.arctan2(points[:, 1], points[:, 0]))
    areas = [abs(pyproj.Geod(a=RADIUS, f=0).polygon_area_perimeter(lon[f], lat[f])[0]) for f in faces]
    topology = {"cf_role": "mesh_topology", "node_coordinates": "a b", "face_node_connectivity": "table"}
    table = xr.Variable(("n_face", "four"), np.c_[faces + start, [-1] * len(faces)], {"start_index": start})
    variables = {
        "a": ("n_node", lon, EAST),
        "b": ("n_node", lat, NORTH),
        "table": table.T if transposed else table,
    }
    return (
        xr.Dataset({"mesh": ((), 0, topology | {"face_dimension": "n_face"}), **variables}),
        faces,
        np.array(areas),
    )


@pytest.mark.parametrize(("start", "transposed"), [(0, False), (1, True)])
def test_faces_and_nodes_of_a_mesh_in_another_dataset(start, transposed):
    grid, faces, areas = mesh(start, transposed)
    on_faces, on_nodes = (xr.DataArray(np.ones((3, n)), dims=("time", "ncol")) for n in (len(faces), 40))
    np.testing.assert_allclose(pg.cell_weights(on_faces, weights=grid), areas, rtol=1e-9)
    dual = [areas[(faces == node).any(1)].sum() / 3 for node in range(40)]
    np.testing.assert_allclose(pg.cell_weights(on_nodes, weights=grid), dual, rtol=1e-9)
    with pytest.raises(pg.InputError, match="No axis of the --weights file"):
        pg.cell_weights(on_nodes[:, 1:], weights=grid)


@pytest.mark.parametrize(
    ("dims", "attrs"),
    [
        (["nod2"], {}),
        (["nCells"], {}),
        (["anything"], {}),
        (["nlat", "nlon"], {}),
        (["lat", "lon"], {}),
        (["j", "i"], {"cell_measures": "area: areacello"}),
        (["y", "x"], {"coordinates": "nav_lat nav_lon"}),
    ],
)
def test_a_mesh_or_curved_grid_never_gets_equal_weights_unasked(dims, attrs):
    field = xr.DataArray(np.ones((3,) * (len(dims) + 1)), dims=["time", *dims], attrs=attrs)
    with pytest.raises(pg.InputError, match="--weights its mesh or grid file"):
        pg.cell_weights(field)
    assert (pg.cell_weights(field, weights="equal") == 1).all()


@pytest.mark.parametrize("code", ["EPSG:3413", "EPSG:3035", "EPSG:2263"])  # conformal, of equal area, in feet
def test_areas_on_a_projection_are_those_of_geodesic_polygons(code):
    crs = pyproj.CRS(code)
    x, y, metre = 1e6 + 2e4 * np.arange(3), 2e6 - 2e4 * np.arange(4), crs.axis_info[0].unit_conversion_factor
    axes = {k: (k, v * metre / 1e3, {"units": "km"}) for k, v in {"x": x, "y": y}.items()}
    field = xr.DataArray(
        np.ones((3, 4)), axes | {"crs": ((), 0, crs.to_cf())}, ("x", "y"), attrs={"grid_mapping": "crs"}
    )
    ring = pyproj.Proj(crs)(
        x[2] + np.array([-1, 1, 1, -1]) * 1e4, y[3] + np.array([-1, -1, 1, 1]) * 1e4, inverse=True
    )
    assert pg.cell_weights(field)[2, 3] == pytest.approx(
        crs.get_geod().polygon_area_perimeter(*ring)[0], rel=1e-4
    )
    with pytest.raises(pg.InputError, match="refers to `crs`"):
        pg.cell_weights(field.drop_vars("crs"))


def test_gathered_points_are_indexes_into_the_full_grid():
    lat, lon, land = np.arange(-60.0, 61, 30), np.arange(0.0, 360, 30), np.array([0, 13, 14, 59])
    data = xr.Dataset(
        {"u": ("land", np.ones(4))}, {"lat": lat, "lon": lon, "land": ("land", land, {"compress": "lat lon"})}
    )
    np.testing.assert_allclose(pg.cell_weights(data), patch(lat[:, None], lon, 30).ravel()[land])


EDGES = -(np.linspace(1, 0, 5) ** 2)
SURFACE = ("time", "y", "x"), np.random.default_rng(0).random((2, 3, 4))


@pytest.mark.parametrize(
    ("name", "along", "across"),
    [
        (
            "atmosphere_hybrid_sigma_pressure_coordinate",
            {"a": 0.1 * EDGES**2, "b": -EDGES},
            {"ps": 9e4, "p0": 1e5},
        ),
        ("atmosphere_sigma_coordinate", {"sigma": -EDGES}, {"ps": 9e4, "ptop": 100}),
        ("atmosphere_hybrid_height_coordinate", {"a": 1e4 * (1 + EDGES), "b": -EDGES}, {"orog": 800}),
        ("ocean_sigma_coordinate", {"sigma": EDGES}, {"eta": 1, "depth": 50}),
        ("ocean_s_coordinate_g2", {"s": EDGES, "C": EDGES**3}, {"eta": 1, "depth": 50, "depth_c": 9}),
    ],
)
@pytest.mark.parametrize("lazy", [False, True])
def test_layers_lie_between_the_interfaces_that_cf_xarray_decodes(name, along, across, lazy):
    data = xr.Dataset({term: (SURFACE[0], size * (1 + SURFACE[1])) for term, size in across.items()})
    for dim, mark in (("lev", ""), ("ilev", "_i")):
        stated = [f"{term}: {term}{mark}" for term in along] + [f"{term}: {term}" for term in across]
        for term, edges in along.items():
            data[term + mark] = dim, edges if mark else (edges[1:] + edges[:-1]) / 2
        data[dim] = (
            dim,
            np.arange(data.sizes[dim]),
            {"standard_name": name, "formula_terms": " ".join(stated)},
        )
    known = {
        "orog": "surface_altitude",
        "eta": "sea_surface_height_above_geoid",
        "depth": "sea_floor_depth_below_geoid",
    }
    for term in known.keys() & across.keys():
        data[term].attrs["standard_name"] = known[term]
    data["u"] = ("time", "lev", "y", "x"), np.ones((2, 4, 3, 4))
    weights = pg.cell_weights(data.chunk(time=1) if lazy else data, "u")
    data.cf.decode_vertical_coords(outnames={"lev": "middle", "ilev": "z"})
    expected = abs(data.z.diff("ilev")).transpose("time", "ilev", ...) / (9.80665 if "ps" in across else 1)
    np.testing.assert_allclose(weights, expected)
    assert bool(weights.chunks) == lazy
    fixed = pg.conserve(data.u, pg.Integral(weights=weights, total=5e4))
    np.testing.assert_allclose((fixed * weights).sum(("lev", "y", "x")), [5e4, 5e4])
    with pytest.raises(pg.InputError, match=r"formula needs .* --over y,x"):
        pg.cell_weights(data.u.reset_coords(drop=True))


@pytest.mark.parametrize("name", ["ocean_s_coordinate", "ocean_s_coordinate_g1", "ocean_sigma_coordinate"])
def test_layers_with_no_bounds_fill_the_water_column(name):
    s = (np.arange(5) + 0.5) / 5 - 1
    stated = "s: lev sigma: lev C: lev eta: eta depth: h a: a b: b depth_c: hc"
    data = xr.Dataset(
        {
            "u": (("time", "lev", "y", "x"), np.ones((2, 5, 3, 4))),
            "eta": SURFACE,
            "h": 40.0,
            "a": 5,
            "b": 0.4,
            "hc": 9,
        },
        {"lev": ("lev", s, {"standard_name": name, "formula_terms": stated})},
    )
    data = data.assign(dx=3.0)
    np.testing.assert_allclose(pg.cell_weights(data, "u").sum("lev"), 9 * (40 + data.eta))


@pytest.mark.parametrize("term", ["hyam", "hyai"])
def test_hybrid_terms_may_lie_on_axes_of_their_own(term):
    attrs = {"standard_name": "hybrid_sigma_pressure", "formula_terms": f"ap: {term} b: hybm ps: aps"}
    terms = {"hyai": 50 * EDGES**2, "hybi": -EDGES}
    data = xr.Dataset(
        {name: ("nhyi", edges) for name, edges in terms.items()}, {"lev": ("lev", range(4), attrs)}
    )
    data = data.assign({f"{name[:3]}m": ("nhym", (x[1:] + x[:-1]) / 2) for name, x in terms.items()})
    data = data.assign(u=(("time", "lev", "y", "x"), np.ones((2, 4, 3, 4))), aps=SURFACE)
    np.testing.assert_allclose(pg.cell_weights(data, "u").sum("lev"), (50 + data.aps) / 9.80665)


def test_stacked_points_have_no_sizes():
    field = xr.DataArray(np.ones((2, 3)), {"lat": [0.0, 5], "lon": [0.0, 5, 10]}).stack(p=("lat", "lon"))
    with pytest.raises(pg.InputError, match="no areas or corners"):
        pg.cell_weights(field)


def test_a_pressure_axis_is_never_time(tmp_path):
    xr.Dataset({"u": (("pressure", "x"), np.ones((2, 3)))}).to_netcdf(tmp_path / "in.nc")
    with pytest.raises(pg.InputError, match="needs a time axis"):
        pg.conserve_file(tmp_path / "in.nc", tmp_path / "out.nc")


def test_wrf_has_map_factors_and_columns_of_dry_air():
    dims, factor = ("Time", "south_north", "west_east"), 1 + SURFACE[1][:1].repeat(2, 0) / 9
    data = xr.Dataset(
        {
            "QVAPOR": (("Time", "bottom_top", *dims[1:]), np.ones((2, 4, 3, 4))),
            "U": (("Time", "south_north", "west_east_stag"), np.ones((2, 3, 5))),
            "ZNW": (("Time", "bottom_top_stag"), [-EDGES] * 2),
            **{
                name: (dims, x)
                for name, x in {"MAPFAC_M": factor, "MU": SURFACE[1], "MUB": factor * 9e4}.items()
            },
        },
        attrs={"DX": 3e3, "DY": 3e3},
    )
    mass = 9e6 / factor**2 * (data.MU + data.MUB) / 9.80665
    np.testing.assert_allclose(pg.cell_weights(data, "QVAPOR").sum("bottom_top"), mass)
    np.testing.assert_allclose(
        pg.cell_weights(data, "U")[..., 1:-1], 9e6 / ((factor[..., 1:] + factor[..., :-1]) / 2) ** 2
    )


@pytest.mark.parametrize(
    ("units", "amount"),
    {"kg": True, "kg s-1": True, "m^3/s": True, "J": True, "km2": True, "Tg yr-1": True, "kg m-2": False,
     "kg/kg": False, "kg kg-1": False, "m2 s-1": False, "m**2 s**-2": False,
     "K": False, "m": False, "": False}.items(),
)  # fmt: skip
def test_units_of_an_amount_in_each_cell(units, amount):
    assert is_amount(units) == amount
    assert (pg.cell_weights(line(np.linspace(0, 1, 5), units=units)) == 1).all() == amount


def test_a_mean_over_part_of_each_cell_needs_that_share():
    data, exact = curved()
    data.u.attrs["cell_methods"] = "area: mean where land time: mean"
    with pytest.raises(pg.InputError, match=r"--density FILE.*sftlf"):
        pg.cell_weights(data)
    np.testing.assert_allclose(pg.cell_weights(data, density=1), exact, rtol=3e-3)
    data["share"] = data.u.dims, 25 * data.u.data, {"standard_name": "land_area_fraction", "units": "%"}
    np.testing.assert_allclose(pg.cell_weights(data, "u"), exact / 4, rtol=3e-3)
    data.u.attrs["cell_methods"] = "area: mean where land over all_area_types time: mean"
    np.testing.assert_allclose(pg.cell_weights(data, "u"), exact, rtol=3e-3)
