"""`.npz` and `.npy`, whose axes have no names."""

import math
import tracemalloc
import zipfile

import dask
import numpy as np
import pytest
from gridded import LAT, LON, assert_held, drifting, globe_area
from hypothesis import given
from hypothesis import strategies as st

import pdeguard as pg
from pdeguard.io.gridded import blocks
from pdeguard.io.gridded.layouts import npy, npz

X, Y, T = np.linspace(0, 1, 9), np.linspace(0, 2, 7) ** 2, np.arange(5.0)


@pytest.fixture(scope="module")
def correct(tmp_path_factory):
    folder = tmp_path_factory.mktemp("numpy")

    def run(arrays, **options):
        np.savez(folder / "in.npz", **arrays)
        pg.conserve_file(folder / "in.npz", folder / "out.npz", **options)
        with np.load(folder / "out.npz") as new:
            np.testing.assert_equal({**new, "u": arrays["u"]}, arrays)
            return new["u"]

    return run


@given(st.permutations(range(3)), st.booleans())
def test_axes_are_found_by_length_in_any_order(correct, order, longer):
    u = drifting(5, 9, 7)
    new = correct({"u": u.transpose(order), "X": X, "y": Y, "times": np.arange(5.0 + longer)})
    assert_held(*(np.trapezoid(np.trapezoid(v, Y), X) for v in (new.transpose(np.argsort(order)), u)))


@pytest.mark.parametrize("shape", [(3, 5, 9), (5, 5, 9), (9, 5, 9), (9, 9, 9)])
def test_samples_come_before_time(correct, shape):
    u = drifting(*shape, time=1)
    new = correct({"u": u, "x": X, "t": np.arange(shape[1])})
    assert_held(np.trapezoid(new, X), np.trapezoid(u, X), axis=1)


@pytest.mark.parametrize("times", [{"t": T}, {}])
def test_a_square_grid_with_one_coordinate(correct, times):
    u = drifting(5, 9, 9)
    new = correct({"u": u, "x": X, **times})
    assert_held(*(np.trapezoid(np.trapezoid(v, X), X) for v in (new, u)))
    np.testing.assert_allclose(np.ptp(new - u, axis=(1, 2)), 0, atol=1e-12)


def test_one_coordinate_is_enough(correct):
    u = drifting(3, 5, 9, 7, time=1)
    assert_held(correct({"u": u, "t": T}).sum((2, 3)), u.sum((2, 3)), axis=1)
    u = u[..., 0]
    assert_held(np.trapezoid(correct({"u": u, "x": X}), X), np.trapezoid(u, X), axis=1)


def test_a_total_named_like_cell_sizes_is_not_taken_for_them(correct):
    arrays = {"u": drifting(9, 9), "x": X, "volume": 1 + X}
    np.testing.assert_allclose(np.trapezoid(correct(arrays, total="volume"), X), 1 + X)


def test_latitude_and_longitude(correct):
    u = drifting(5, 6, 8)
    new = correct({"u": u, "lat": LAT, "lon": LON})
    assert_held(*((v * globe_area().data).sum((1, 2)) for v in (new, u)))


def test_edges_weights_and_totals_stored_beside_the_field(correct):
    u, mass = drifting(3, 5, 6), drifting(3, 5) * 4
    np.testing.assert_allclose(correct({"u": u, "x": Y, "mass": mass}, total="mass") @ np.diff(Y), mass)
    new = correct({"u": u, "w": np.diff(Y), "mass": mass[:, 0], "t": T}, total="mass", weights="w")
    np.testing.assert_allclose(new @ np.diff(Y), mass[:, :1] * np.ones(5))


def test_a_periodic_axis_with_and_without_its_endpoint(correct):
    u = drifting(5, 8)
    assert_held(correct({"u": u, "x": np.linspace(0, 1, 8)}, periodic="x").sum(1), u.sum(1))
    new = correct({"u": np.c_[u, u[:, 0]], "x": X}, periodic="x")
    assert_held(new[:, :-1].sum(1), u.sum(1))


def test_axes_that_cannot_be_told_apart_ask_for_names(correct):
    runs = np.random.default_rng(0).random((6, 1, 1)) + 0.01 * drifting(6, 5, 9, time=1)
    for arrays in [
        {"u": runs},
        {"u": drifting(2, 3, 4, 5)},
        {"u": drifting(5, 9, 9), "t": T, "x": X, "y": X**2},
    ]:
        with pytest.raises(pg.InputError, match="--dims"):
            correct(arrays)
    assert_held(correct({"u": runs}, dims="sample,time,x").sum(-1), runs.sum(-1), axis=1)


@pytest.mark.parametrize("dtype", ["<f8", ">f4", "<f2", "<i4"])
@pytest.mark.parametrize("shape", [(5, 9), (5, 9, 7)])
def test_npy_keeps_its_order_and_a_type_that_holds_the_correction(tmp_path, dtype, shape):
    u = np.asfortranarray(100 * drifting(*shape), dtype)
    np.save(tmp_path / "in.npy", u)
    pg.conserve_file(tmp_path / "in.npy", tmp_path / "out.npy", var="u")
    new = np.load(tmp_path / "out.npy")
    assert_held(*(v.reshape(5, -1).sum(1, float) for v in (new, u)), rtol=1e-6)
    assert new.flags.f_contiguous
    assert new.dtype == {"<f2": "<f4", "<i4": "<f8"}.get(dtype, dtype)


@given(st.permutations(range(3)), st.sampled_from("CF"), st.sampled_from([4, 30, 100]))
def test_a_stored_array_is_corrected_in_blocks_whatever_its_order(correct, order, memory, block):
    u = drifting(5, 9, 7)
    with pytest.MonkeyPatch.context() as patch, dask.config.set({"array.chunk-size": 8 * block}):
        for module, name in [(blocks, "BLOCK_VALUES"), (npz, "PIECE")]:
            patch.setattr(module, name, block)
        patch.setattr(npy, "RUN", 3)
        new = correct(
            {"u": u.transpose(order).copy(memory), "t": T}, dims=np.array(["t", "y", "x"])[order].tolist()
        )
    shift = (u[0].sum() - u.sum((1, 2), keepdims=True)) / u[0].size
    np.testing.assert_allclose(new.transpose(np.argsort(order)), u + shift, rtol=1e-12)


def test_a_large_archive_is_never_held_whole_but_its_checksum_is_tested(tmp_path, monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_VALUES", 2**15)
    np.savez(source := tmp_path / "in.npz", u=drifting(500, 4000))
    pg.conserve_file(source, tmp_path / "out.npz")
    tracemalloc.start()
    pg.conserve_file(source, tmp_path / "out.npz")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < source.stat().st_size / 3
    with source.open("r+b") as file:
        file.seek(10**6)
        file.write(b"oops")
    with pytest.raises(pg.InputError, match="damaged"):
        pg.conserve_file(source, tmp_path / "out.npz")


@pytest.mark.parametrize("dims", ["b,t,h,w", "batch,time,Height,Width"])
def test_the_axes_of_an_image_are_space_and_no_others(correct, dims):
    u = drifting(3, 5, 4, 6, time=1)
    assert_held(correct({"u": u}, dims=dims).sum((2, 3)), u.sum((2, 3)), axis=1)


@pytest.mark.parametrize("times", [[1, 2, 0, 3, 4], np.datetime64("2024-01-31") + np.array([4, 3, 0, 1, 2])])
def test_the_first_time_is_the_earliest(correct, times):
    u = drifting(5, 9)
    np.testing.assert_allclose(correct({"u": u, "t": np.array(times)}).sum(1), u[2].sum())


def test_months_may_wrap_around(correct):
    u = drifting(5, 9)
    assert_held(correct({"u": u, "month": np.array([10, 11, 12, 1, 2])}).sum(1), u.sum(1))


def test_float32_over_millions_of_cells(tmp_path):
    u = 1 + np.random.default_rng(0).random((1, 2_000_000), np.float32) * np.float32([[1], [1.001]])
    np.save(tmp_path / "in.npy", u)
    pg.conserve_file(tmp_path / "in.npy", tmp_path / "out.npy")
    assert_held(
        *([math.fsum(row.tolist()) for row in v] for v in (np.load(tmp_path / "out.npy"), u)), rtol=1e-7
    )


def test_pickled_members_and_compression_are_kept(tmp_path):
    np.savez_compressed(tmp_path / "in.npz", u=drifting(5, 9), settings={"a": 1})
    pg.conserve_file(tmp_path / "in.npz", tmp_path / "out.npz")
    with zipfile.ZipFile(tmp_path / "in.npz") as old, zipfile.ZipFile(tmp_path / "out.npz") as new:
        assert new.read("settings.npy") == old.read("settings.npy")
        assert new.getinfo("u.npy").compress_type == zipfile.ZIP_DEFLATED


@pytest.mark.parametrize(
    ("u", "options", "message"),
    [
        (drifting(5, 9) * 1j, {"var": "u"}, "real numbers"),
        (drifting(5, 9) * np.inf, {}, "infinite"),
        (drifting(5, 9) * np.nan, {}, "Every value"),
        (drifting(5, 9) * [[np.nan], [1], [1], [1], [1]], {}, "missing for 4 slices"),
        (drifting(9), {"var": "u"}, "--time"),
        (drifting(5, 9), {"total": "nan"}, "finite"),
        (drifting(5, 9), {"total": "frist"}, "'first', a number or a variable"),
        (drifting(5, 9), {"total": "x"}, "--total `x` has shape"),
        (drifting(5, 9), {"var": "uu"}, "Did you mean 'u'"),
        (drifting(5, 9), {"over": "z"}, "Choose from: time, x"),
        (drifting(5, 9), {"dims": "t"}, "2 different names"),
        (drifting(2, 5, 9), {"dims": "k,time,r"}, "Name them with --over"),
        (drifting(5, 2, 9), {"dims": "time,z,r"}, "Name them with --over"),
        (drifting(5, 9), {"upper": 0.5}, "Cannot correct `u`"),
    ],
)
def test_unusable_input_is_refused(correct, u, options, message):
    with pytest.raises(pg.InputError, match=message):
        correct({"u": u, "x": X}, **options)
