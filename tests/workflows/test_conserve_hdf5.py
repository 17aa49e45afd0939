"""PDEBench, The Well and plain HDF5."""

import h5py
import numpy as np
import pytest
from gridded import assert_held, drifting

import pdeguard as pg


def centres(n):
    return ((np.arange(n) + 0.5) / n).astype(np.float32)


def contents(path):
    with h5py.File(path) as file:
        items = {"": file}
        file.visititems(items.__setitem__)
        arrays = {name: item[()] for name, item in items.items() if isinstance(item, h5py.Dataset)}
        return arrays, {name: dict(item.attrs) for name, item in items.items()}


@pytest.fixture
def correct(tmp_path):
    """Saves arrays and attributes, corrects the file, and checks that only the arrays `changed` differ."""

    def run(arrays, changed, attrs=None, **options):
        with h5py.File(tmp_path / "in.h5", "w") as file:
            file.update(arrays)
            for name, values in (attrs or {}).items():
                (file[name] if name in file else file.create_group(name)).attrs.update(values)
        drifts = pg.conserve_file(tmp_path / "in.h5", tmp_path / "out.h5", **options)
        (old, old_attrs), (new, new_attrs) = contents(tmp_path / "in.h5"), contents(tmp_path / "out.h5")
        np.testing.assert_equal(new_attrs, old_attrs)
        np.testing.assert_equal(new | {name: old[name] for name in changed}, old)
        assert all(new[name].dtype == old[name].dtype for name in old)
        return (
            np.float64([new[name] for name in changed]),
            np.float64([old[name] for name in changed]),
            drifts[0],
        )

    return run


@pytest.mark.parametrize("shape", [(3, 5, 16), (1, 3, 5, 16), (8, 8, 8)])
def test_pdebench_tensor_with_a_time_coordinate_one_too_long(correct, shape):
    arrays = {
        "tensor": drifting(*shape, time=-2).astype(np.float32),
        "x-coordinate": centres(shape[-1]),
        "t-coordinate": np.linspace(0, 2, shape[-2] + 1),
    }
    new, old, drift = correct(arrays, ["tensor"], {"/": {"Nu": 0.01}})
    assert_held(new.sum(-1), old.sum(-1), axis=-1, rtol=1e-6)
    np.testing.assert_allclose(drift.before.total, old[0].mean(-1), rtol=1e-6)


def test_pdebench_darcy_is_steady(correct):
    arrays = {"tensor": drifting(3, 1, 8, 8), "nu": drifting(3, 8, 8)}
    new, _, _ = correct(
        arrays | {"x-coordinate": centres(8), "y-coordinate": centres(8)}, ["tensor"], total=2
    )
    np.testing.assert_allclose(new.mean((-2, -1)), 2)


def test_pdebench_compressible_flow(correct):
    arrays = {
        name: drifting(2, 4, 6, 6, time=1, seed=k)
        for k, name in enumerate(["density", "pressure", "Vx", "Vy"])
    }
    arrays |= {
        "x-coordinate": centres(6),
        "y-coordinate": centres(6),
        "z-coordinate": [0.5],
        "t-coordinate": np.arange(5.0),
    }
    new, old, _ = correct(arrays, ["density", "pressure"], var=["density", "pressure"])
    assert_held(new.sum((-2, -1)), old.sum((-2, -1)), axis=-1)
    with pytest.raises(pg.InputError, match=r"4 fields.*--var"):
        correct(arrays, [])


@pytest.mark.parametrize(("var", "seeds"), [(None, "012"), ("data", "012"), ("0001/data", "1")])
@pytest.mark.parametrize("space", ["x", "xy"])
def test_pdebench_groups_by_seed(correct, var, seeds, space):
    arrays = {}
    for seed in range(3):
        arrays[f"000{seed}/data"] = drifting(4, *[6] * len(space), 2, seed=seed)
        arrays |= {f"000{seed}/grid/{axis}": centres(6) for axis in space} | {
            f"000{seed}/grid/t": np.arange(4.0)
        }
    new, old, _ = correct(
        arrays, [f"000{seed}/data" for seed in seeds], {"0000": {"config": "a: 1"}}, var=var
    )
    cells = tuple(range(2, 2 + len(space)))
    assert_held(new.sum(cells), old.sum(cells), axis=1)


def test_pdebench_incompressible_flow(correct):
    arrays = {"velocity": drifting(2, 4, 6, 6, 2), "particles": drifting(2, 4, 6, 6, 1, time=1)}
    arrays |= {"force": drifting(2, 6, 6, 2), "t": np.ones((2, 1)) * np.arange(4)}
    new, old, _ = correct(arrays, ["particles"], var="particles")
    assert_held(new.sum((3, 4)), old.sum((3, 4)), axis=2)


def well(axes, fields, grid="cartesian"):
    arrays = {f"dimensions/{name}": points for name, points in axes.items()} | {
        "dimensions/time": np.arange(4.0)
    }
    attrs = {"/": {"grid_type": grid}, "dimensions": {"spatial_dims": list(axes)}}
    attrs["boundary_conditions/first"] = {"bc_type": "PERIODIC", "associated_dims": next(iter(axes))}
    for name, (values, per_sample) in fields.items():
        arrays[name], attrs[name] = values, {"sample_varying": per_sample, "time_varying": True}
    return arrays, attrs


@pytest.mark.parametrize(
    ("var", "name", "shape", "time"),
    [("density", "t0_fields/density", (2, 4, 8, 7), 1), ("t1_fields/v", "t1_fields/v", (4, 8, 7, 2), 0)],
)
def test_the_well_with_a_periodic_and_a_chebyshev_axis(correct, var, name, shape, time):
    y = (1 - np.cos(np.linspace(0, np.pi, 7))) / 2
    arrays, attrs = well(
        {"x": np.linspace(0, 1, 8), "y": y}, {name: (drifting(*shape, time=time), time == 1)}
    )
    new, old, _ = correct(arrays, [name], attrs, var=var)
    assert_held(*(np.trapezoid(u[0].sum(time + 1), y, axis=time + 1) for u in (new, old)), axis=time)


def test_the_well_on_a_sphere(correct):
    theta = centres(6).astype(float) * np.pi
    axes = {"phi": np.arange(8) * np.pi / 4, "theta": theta}
    arrays, attrs = well(axes, {"t0_fields/h": (drifting(2, 4, 8, 6, time=1), True)}, "spherical")
    new, old, _ = correct(arrays, ["t0_fields/h"], attrs)
    assert_held(*((u * np.sin(theta)).sum((-2, -1)) for u in (new, old)), axis=-1, rtol=1e-6)


def test_a_plain_file_with_groups(correct):
    x = np.linspace(0, 1, 9) ** 2
    new, old, _ = correct(
        {"run/u": drifting(9, 4, time=1), "run/x": x, "t": np.arange(4.0)}, ["run/u"], var="u"
    )
    assert_held(*(np.trapezoid(u[0], x, axis=0) for u in (new, old)))


def test_integers_become_floats_and_keep_their_scales(tmp_path):
    counts = (100 * drifting(9, 4, time=1)).astype(np.int32)
    with h5py.File(tmp_path / "in.h5", "w") as file:
        u = file.create_dataset("u", data=counts, compression="gzip")
        u.attrs["units"] = "1"
        for axis, (name, points) in enumerate({"x": centres(9), "time": np.arange(4)}.items()):
            file.create_dataset(name, data=points).make_scale()
            u.dims[axis].attach_scale(file[name])
    pg.conserve_file(tmp_path / "in.h5", tmp_path / "out.h5", points="cells")
    with h5py.File(tmp_path / "out.h5") as file:
        assert_held(file["u"][:].sum(0), counts.sum(0))
        assert (file["u"].compression, file["u"].attrs["units"], file["u"].dims[1][0].name) == (
            "gzip",
            "1",
            "/time",
        )


def test_the_source_of_a_virtual_dataset_is_left_alone(tmp_path):
    values = drifting(4, 9)
    with h5py.File(tmp_path / "part.h5", "w") as part, h5py.File(tmp_path / "in.h5", "w") as file:
        layout = h5py.VirtualLayout(values.shape, float)
        layout[:] = h5py.VirtualSource(part.create_dataset("u", data=values))
        file.create_virtual_dataset("u", layout)
    pg.conserve_file(tmp_path / "in.h5", tmp_path / "out.h5")
    assert_held(contents(tmp_path / "out.h5")[0]["u"].sum(1), values.sum(1))
    np.testing.assert_array_equal(contents(tmp_path / "part.h5")[0]["u"], values)


@pytest.mark.parametrize("shape", [(10**6, 10**6), (2, 10**9), (2, 10**5, 10**5)])
def test_a_small_file_that_claims_a_huge_field_is_refused(tmp_path, shape):
    with h5py.File(tmp_path / "in.h5", "w") as file:
        file.create_dataset("u", shape, "f4", chunks=True)
    with pytest.raises(pg.InputError, match="the limit is"):
        pg.conserve_file(tmp_path / "in.h5", tmp_path / "out.h5")


def test_the_suffix_hdf_is_not_taken_for_netcdf(tmp_path):
    with h5py.File(tmp_path / "in.hdf", "w") as file:
        file["u"] = [[1.0, 3.0], [2.0, 4.0]]
    pg.conserve_file(tmp_path / "in.hdf", tmp_path / "out.hdf")
    np.testing.assert_allclose(contents(tmp_path / "out.hdf")[0]["u"], [[1, 3], [1, 3]])
