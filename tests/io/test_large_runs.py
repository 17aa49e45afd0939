import itertools
import tracemalloc

import h5py
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pdeguard.errors import InputError
from pdeguard.io import arrays
from pdeguard.io.large_runs import write_pieces


@pytest.mark.parametrize("suffix", [".h5", ".HDF5", ".npz"])
@given(cuts=st.lists(st.integers(0, 9), max_size=4))
def test_the_file_is_the_same_however_the_runs_are_cut(tmp_path_factory, suffix, cuts):
    random = np.random.default_rng(0)
    whole = {"state": random.random((9, 4, 3), np.float32), "mass": random.random(9)}
    spans = itertools.pairwise([0, *sorted(cuts), 9])
    path = tmp_path_factory.mktemp("pieces") / f"runs{suffix}"
    write_pieces(path, ({name: array[a:b] for name, array in whole.items()} for a, b in spans))
    stored = arrays.read_arrays(path)
    assert stored.keys() == whole.keys()
    for name, array in whole.items():
        np.testing.assert_array_equal(stored[name], array, strict=True)


def test_hdf5_holds_few_pieces_in_memory_and_one_large_run_in_a_chunk(tmp_path):
    tracemalloc.start()
    write_pieces(tmp_path / "runs.h5", ({"state": np.ones((2, 256, 256))} for _ in range(20)))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 5 * 2**20
    with h5py.File(tmp_path / "runs.h5") as file:
        assert (file["state"].shape, file["state"].chunks) == ((40, 256, 256), (1, 256, 256))


@pytest.mark.parametrize("name", ["runs.h5", "runs.npz"])
def test_an_interruption_leaves_the_old_file(tmp_path, name):
    def pieces():
        yield {"state": np.ones((2, 3))}
        raise KeyboardInterrupt

    (tmp_path / name).write_text("old")
    with pytest.raises(KeyboardInterrupt):
        write_pieces(tmp_path / name, pieces())
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [(name, "old")]


def test_a_refusal_draws_no_pieces(tmp_path):
    pieces = iter([{"state": np.ones((1, 100))}] * 10)
    with pytest.raises(InputError, match="format"):
        write_pieces(tmp_path / "a.pkl", pieces)
    assert len(list(pieces)) == 10
