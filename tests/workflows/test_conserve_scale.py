"""Files in pieces, on a cluster, and written by a process that fails."""

import errno
import signal
import subprocess
import sys

import dask
import h5py
import numpy as np
import pytest
import xarray as xr
import zarr
from cluster import cluster  # noqa: F401
from gridded import assert_held, globe, globe_area

import pdeguard as pg
from pdeguard.io.gridded import blocks
from pdeguard.labelled.lazy import chunks as lazy
from pdeguard.progress import listening

pytestmark = pytest.mark.filterwarnings("ignore:Consolidated metadata")


def save(path, chunks=(1, 6, 8)):
    data = globe(12)[["q"]]
    data["q"] = (data.q - 1.1).where((data.lat > -50) | (data.lon > 100)).clip(min=0)
    if path.suffix == ".zarr":
        data.to_zarr(path, encoding={"q": {"chunks": chunks}})
    else:
        data.to_netcdf(path, encoding={"q": {"chunksizes": chunks}})
    return path


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_VALUES", 48)
    with dask.config.set({"array.chunk-size": 8 * 48}):
        yield


@pytest.mark.parametrize("suffix", [".zarr", ".nc"])
@pytest.mark.parametrize("limits", [{}, {"lower": 0, "upper": 0.8}])
def test_chunks_that_cut_the_slices_are_read_whole(tmp_path, request, monkeypatch, suffix, limits):
    source = save(tmp_path / f"in{suffix}", (12, 2, 4))
    pg.conserve_file(source, tmp_path / f"whole{suffix}", **limits)
    request.getfixturevalue("small_blocks")
    read, seen = lazy.read_block, []
    monkeypatch.setattr(lazy, "read_block", lambda *how: seen.append(how[1].values()) or read(*how))
    pg.conserve_file(source, tmp_path / f"pieces{suffix}", **limits)
    assert {tuple(cut.stop - cut.start for cut in index) for index in seen} == {(12, 2, 4), (1, 2, 4)}
    given, whole, pieces = (xr.load_dataset(tmp_path / (n + suffix)).q for n in ("in", "whole", "pieces"))
    xr.testing.assert_allclose(pieces, whole, rtol=1e-11, atol=1e-13)
    assert_held(*((q * globe_area()).sum(["lat", "lon"]) for q in (pieces, given)))


@pytest.mark.parametrize(
    ("suffix", "chunks"), [(".zarr", (1, 6, 8)), (".zarr", (12, 2, 4)), (".nc", (1, 6, 8))]
)
def test_a_cluster_that_loses_a_worker_equals_one_process(tmp_path, small_blocks, cluster, suffix, chunks):  # noqa: F811
    source, killed = save(tmp_path / f"in{suffix}", chunks), []

    def kill_once(job, done):
        if job == "Correcting" and not killed and chunks[0] == 1 and suffix == ".zarr":
            killed.append(cluster.kill_a_worker())

    pg.conserve_file(source, tmp_path / f"here{suffix}", lower=0)
    with listening(kill_once):
        pg.conserve_file(source, tmp_path / f"there{suffix}", lower=0, scheduler=cluster.address)
    xr.testing.assert_identical(*(xr.load_dataset(tmp_path / (name + suffix)) for name in ("here", "there")))


def test_workers_that_do_not_see_a_store_say_so(tmp_path, small_blocks, cluster):  # noqa: F811
    source = save(tmp_path / "in.zarr")

    def hide(job, done):
        if job == "Measuring" and done == 1:
            (source / "q" / "zarr.json").rename(tmp_path / "hidden.json")

    with listening(hide), pytest.raises(pg.InputError, match="A worker cannot see"):
        pg.conserve_file(source, tmp_path / "out.zarr", scheduler=cluster.address)
    assert not (tmp_path / "out.zarr").exists()


def test_a_refusal_names_its_block(tmp_path, small_blocks):
    data = globe(12)[["q"]].assign(mass=("time", np.where(np.arange(12) == 7, -1e14, 1e14)))
    data.to_netcdf(tmp_path / "in.nc")
    with pytest.raises(pg.InputError, match="starts at time 7: "):
        pg.conserve_file(tmp_path / "in.nc", tmp_path / "out.nc", total="mass", lower=0)


def test_the_command_takes_a_device(cli, tmp_path):
    source = save(tmp_path / "in.nc")
    assert cli("conserve", source, "--device", "cpu", "-o", tmp_path / "out.nc").status == 0
    refused = cli("conserve", source, "--device", "abacus", "-o", tmp_path / "other.nc")
    assert refused.status == 2
    assert "abacus" in refused.err


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("suffix", [".zarr", ".nc"])
@pytest.mark.parametrize("fault", [KeyboardInterrupt(), OSError(errno.ENOSPC, "No space left on device")])
def test_a_failed_write_leaves_the_old_output(tmp_path, small_blocks, suffix, fault):
    source, output = save(tmp_path / f"in{suffix}"), tmp_path / f"out{suffix}"
    pg.conserve_file(source, output, total=1e14)
    before = contents(tmp_path)

    def fail(job, done):
        if job == "Correcting" and done > 0.4:
            raise fault

    with listening(fail), pytest.raises(type(fault)):
        pg.conserve_file(source, output)
    assert contents(tmp_path) == before


KILLED = """
import os, sys, pdeguard as pg
from pdeguard.workflows import conserve_job
write = conserve_job._write
conserve_job._write = lambda *arguments: (write(*arguments), os.kill(os.getpid(), 9))
pg.conserve_file(*sys.argv[1:])
"""


def test_a_killed_process_leaves_the_old_store(tmp_path):
    source, output = save(tmp_path / "in.zarr"), tmp_path / "out.zarr"
    pg.conserve_file(source, output, total=1e14)
    before = contents(output)
    assert subprocess.run([sys.executable, "-c", KILLED, source, output]).returncode == -signal.SIGKILL
    assert contents(output) == before


LIMITED = """
import resource, sys
from pdeguard.cli import main
resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, 200_000))
for line in sys.argv[1:]:
    try:
        main(line.split())
    except SystemExit as stop:
        assert stop.code == 2
"""


def test_a_write_that_the_system_refuses_is_an_error_message(tmp_path):
    values = np.ones((100, 1000), np.int8)  # which grow as floats
    xr.Dataset({"q": (("time", "x"), values)}).to_netcdf(tmp_path / "in.nc")
    np.save(tmp_path / "in.npy", values)
    with h5py.File(tmp_path / "in.h5", "w") as file:
        file.create_dataset("q", data=values, chunks=(10, 1000))
    before = set(tmp_path.iterdir())
    lines = [f"conserve in.{suffix} --total 1 -o out.{suffix}" for suffix in ("nc", "npy", "h5")]
    lines += [f"simulate burgers -n 50 -o out.{suffix}" for suffix in ("nc", "h5")]
    done = subprocess.run(
        [sys.executable, "-c", LIMITED, *lines], capture_output=True, text=True, cwd=tmp_path
    )
    assert (done.returncode, "Traceback" in done.stderr, done.stderr.count("disk full?")) == (0, False, 5)
    assert set(tmp_path.iterdir()) == before


TERMINATED = """
import os, signal
from zarr.storage import LocalStore
from pdeguard.cli import main
store = LocalStore.set
def set_and_signal(self, key, value):
    if key == "q/c/1/0/0":
        os.kill(os.getpid(), signal.SIGTERM)
    return store(self, key, value)
LocalStore.set = set_and_signal
main()
"""


def test_a_command_that_is_told_to_end_leaves_no_draft(tmp_path):
    source = save(tmp_path / "in.zarr", (1, 2, 2))
    line = [sys.executable, "-c", TERMINATED, "conserve", source, "-o", tmp_path / "out.zarr"]
    assert subprocess.run(line).returncode == 128 + signal.SIGTERM
    assert list(tmp_path.iterdir()) == [source]


def test_a_block_holds_only_so_many_chunks():
    rows, columns = next(blocks.blocks((10**4, 10**4), grain=(1, 2)))
    assert rows.stop * columns.stop == 2 * blocks.MOST_CHUNKS


def test_bounds_that_claim_terabytes_are_refused(tmp_path):
    with h5py.File(tmp_path / "in.h5", "w") as file:
        file["u"], file["x"] = np.ones((3, 5)), np.arange(5.0)
        file.create_dataset("x_bnds", (5, 2**38), "f4", chunks=(1, 1000))
    with pytest.raises(pg.InputError, match="`x_bnds` would take"):
        pg.conserve_file(tmp_path / "in.h5", tmp_path / "out.h5")


def test_a_header_that_claims_a_huge_chunk_is_refused(tmp_path):
    shape = (10_000, 1000, 1000)
    zarr.create_array(tmp_path / "in.zarr", shape=shape, chunks=shape, dtype="f4")
    with pytest.raises(pg.InputError, match="values in a chunk"):
        pg.conserve_file(tmp_path / "in.zarr", tmp_path / "out.zarr")
