import h5py
import numpy as np
import pytest
import xarray

from pdeguard.errors import InputError
from pdeguard.io.solutions import read_solutions

T, X = np.linspace(0, 1, 4), np.linspace(-1, 1, 6)
U = np.random.default_rng(0).random((3, 4, 6))


@pytest.mark.parametrize(
    "arrays",
    [
        {"T": T, "X": X, "U": U},
        {"t": T[:, None], "x": X[None], "u": U[..., None]},
        {"t": T, "x": X, "u": U.swapaxes(1, 2)},
        {"t": T[::-1], "x": X[::-1], "u": U[:, ::-1, ::-1]},
        {"t-coordinate": np.r_[T, 2], "x-coordinate": X, "tensor": U},
        {"t-coordinate": T, "x-coordinate": X, "tensor": U[None]},
    ],
)
def test_layouts_give_the_same_solutions(tmp_path, arrays):
    with h5py.File(tmp_path / "data.hdf5", "w") as file:
        file.update(arrays)
    np.testing.assert_equal(read_solutions(tmp_path / "data.hdf5"), (T, X, U))


def test_named_axes_settle_a_square_grid(tmp_path):
    data = xarray.Dataset({"u": (("x", "t", "run"), U[..., :4].T)}, {"t": T, "x": X[:4]})
    data.to_netcdf(tmp_path / "data.nc")
    np.testing.assert_equal(read_solutions(tmp_path / "data.nc"), (T, X[:4], U[..., :4]))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"u": U[..., :5]}, r"\(3, 4, 5\), and must be \(functions, 4, 6\)"),
        ({"u": U[:1]}, "2 or more solutions"),
        ({"u": np.where(U.max() == U, np.nan, U)}, "NaN or infinite in 1 of"),
        ({"x": np.zeros(6)}, "1 distinct"),
    ],
)
def test_unusable_solutions_are_refused(change, message):
    with pytest.raises(InputError, match=message):
        read_solutions({"t": T, "x": X, "u": U} | change)
