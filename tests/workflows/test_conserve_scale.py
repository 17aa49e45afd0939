"""Files in pieces, on a cluster, and written by a process that fails."""

import errno
import signal
import subprocess
import sys

import numpy as np
import pytest
import xarray as xr
import zarr
from cluster import cluster  # noqa: F401
from gridded import assert_held, globe, globe_area

import pdeguard as pg
from pdeguard.io.gridded import blocks
from pdeguard.progress import listening
from pdeguard.workflows.slices import Stored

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
    monkeypatch.setattr(blocks, "MOST_HELD", 48)


@pytest.mark.parametrize("suffix", [".zarr", ".nc"])
@pytest.mark.parametrize("limits", [{}, {"lower": 0, "upper": 0.8}])
def test_chunks_that_cut_the_slices_are_read_whole(tmp_path, request, monkeypatch, suffix, limits):
    source = save(tmp_path / f"in{suffix}", (12, 2, 4))
    pg.conserve_file(source, tmp_path / f"whole{suffix}", **limits)
    request.getfixturevalue("small_blocks")
    read, seen = Stored.read, []
    monkeypatch.setattr(Stored, "read", lambda self, index: seen.append(index) or read(self, index))
    pg.conserve_file(source, tmp_path / f"pieces{suffix}", **limits)
    assert {tuple(cut.stop - cut.start for cut in index) for index in seen} == {(12, 2, 4)}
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
from pdeguard.workflows.slices import Stored
write = Stored.write
Stored.write = lambda *arguments: (write(*arguments), os.kill(os.getpid(), 9))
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
main(["conserve", sys.argv[1], "--total", "1", "-o", sys.argv[2]])
"""


def test_a_write_that_the_system_refuses_is_an_error_message(tmp_path):
    data = xr.Dataset({"q": (("time", "x"), np.ones((100, 1000), np.int8))})  # which grows as floats
    data.to_netcdf(tmp_path / "in.nc")
    line = [sys.executable, "-c", LIMITED, tmp_path / "in.nc", tmp_path / "out.nc"]
    done = subprocess.run(line, capture_output=True, text=True)
    assert (done.returncode, "Traceback" in done.stderr) == (2, False)
    assert [path.name for path in tmp_path.iterdir()] == ["in.nc"]


def test_a_header_that_claims_a_huge_chunk_is_refused(tmp_path):
    shape = (10_000, 1000, 1000)
    zarr.create_array(tmp_path / "in.zarr", shape=shape, chunks=shape, dtype="f4")
    with pytest.raises(pg.InputError, match="values in a chunk"):
        pg.conserve_file(tmp_path / "in.zarr", tmp_path / "out.zarr")
