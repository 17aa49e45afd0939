import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pdeguard.io.gridded import blocks, meshes
from pdeguard.io.gridded.roles import role_of_name
from pdeguard.io.gridded.spacing import axis_widths

DOMAINS = st.sampled_from(
    [(0, 1), (-1, 1), (0, 2 * np.pi), (-np.pi, np.pi), (0, 1e4), (-2.5, 2.5), (0, 1e-3)]
)


@given(DOMAINS, st.sampled_from([16, 50, 64, 100, 128, 1024]), st.sampled_from([np.float32, np.float64]))
def test_widths_fill_the_domain_for_nodes_centres_and_periodic_points(domain, n, dtype):
    edges = np.linspace(*domain, n + 1)
    for points, end in [
        (edges, 0.5),
        (np.linspace(*domain, n), 0.5),
        ((edges[1:] + edges[:-1]) / 2, 1),
        (edges[:-1], 1),
    ]:
        widths, _ = axis_widths(points.astype(dtype), None, lambda: False)
        assert widths.sum() == pytest.approx(domain[1] - domain[0], rel=1e-6)
        assert widths[0] / widths[1] == pytest.approx(end)


@given(st.permutations(range(7)))
def test_uneven_points_in_any_order_follow_the_trapezoid_rule(order):
    x = np.linspace(0, 1, 7) ** 2
    widths, _ = axis_widths(x[order], None, lambda: False)
    assert widths @ np.sin(x[order]) == pytest.approx(np.trapezoid(np.sin(x), x))


def test_corners_and_centres_of_a_fine_globe_give_the_areas_of_its_bands():
    lat, lon = np.meshgrid(np.arange(-60.5, 61), np.arange(170.5, 190), indexing="ij")
    exact = np.deg2rad(1) * (np.sin(np.deg2rad(lat + 0.5)) - np.sin(np.deg2rad(lat - 0.5)))
    lon = (lon + 180) % 360 - 180
    corners = meshes.on_sphere(
        lat[..., None] + [-0.5, -0.5, 0.5, 0.5], lon[..., None] + [-0.5, 0.5, 0.5, -0.5]
    )
    np.testing.assert_allclose(meshes.polygon_areas(corners, sphere=True), exact, rtol=1e-4)
    np.testing.assert_allclose(meshes.areas_from_centres(meshes.on_sphere(lat, lon)), exact, rtol=1e-3)


def test_a_concave_polygon_padded_with_nan():
    corners = meshes.on_plane(np.array([2, 1, 1, 0, 0, 2, np.nan]), np.array([1, 1, 2, 2, 0, 0, np.nan]))
    assert meshes.polygon_areas(corners, sphere=False) == 3


@pytest.mark.parametrize(
    ("name", "role"),
    {
        "Time (s)": "time", "time_s": "time", "t-coordinate": "time", "lead_time": "lead", "x_grid": "plane",
        "nCells": "index", "LATS": "latitude", "run_id": "batch", "density": None, "t2m": None,
    }.items(),
)  # fmt: skip
def test_roles_of_names(name, role):
    assert role_of_name(name) == role


@given(st.lists(st.integers(1, 5), min_size=1, max_size=4), st.sets(st.integers(0, 3)))
def test_blocks_cover_an_array_once_and_keep_whole_axes(shape, whole):
    whole, seen = [axis for axis in whole if axis < len(shape)], np.zeros(shape)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(blocks, "BLOCK_VALUES", 12)
        for index in blocks.blocks(tuple(shape), whole):
            seen[index] += 1
            assert all(seen[index].shape[axis] == shape[axis] for axis in whole)
            assert seen[index].size <= max(12, np.prod([shape[axis] for axis in whole]))
    assert (seen == 1).all()
