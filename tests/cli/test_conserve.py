import json
import os

import numpy as np
import pytest
import xarray as xr
from gridded import drifting, globe, globe_area

pytestmark = pytest.mark.filterwarnings("ignore:Consolidated metadata")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    globe().to_netcdf("in.nc")
    return tmp_path


def snapshot(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def test_it_says_what_it_did(cli):
    result = cli("conserve", "in.nc", "--var", "q", "--total", "first", "--lower", 0, "-o", "out.nc")
    said = {line[:17].strip(): line[17:] for line in result.out.splitlines()}
    totals = (globe().q * globe_area()).sum(("lat", "lon")).data
    assert result.status == 0
    assert said["integrated over"] == "lat, lon, for each time"
    assert "midway" in said["weights"]
    drift = abs(totals - totals[0]) / np.maximum(totals, totals[0])
    assert float(said["drift before"]) == pytest.approx(drift.max(), rel=1e-3)
    assert float(said["drift after"]) < 1e-12


def test_json_and_a_report_with_names_as_text(cli, folder):
    np.savez("in.npz", **{"<b>u\x1b": drifting(4, 9)})
    result = cli("conserve", "in.npz", "--total", "-2.5", "-o", "out.npz", "--json", "--report", "drift.html")
    (field,) = json.loads(result.out)["fields"]
    assert field["drift_after"] < 1e-12 < field["drift_before"]
    page = (folder / "drift.html").read_text(encoding="utf-8")
    assert "&lt;b&gt;u" in page and "<b>u" not in page and "image/png" in page
    assert "\x1b" not in cli("conserve", "in.npz", "-o", "out.npz").out


@pytest.mark.parametrize(
    "arguments",
    [
        "in.nc -o in.nc",
        "in.nc -o soft.nc",
        "in.nc -o hard.nc",
        "in.nc -o out.npz",
        "in.nc -o notes",
        "in.nc -o out.nc --report in.nc",
        "in.nc -o out.nc --report out.nc",
        "in.nc -o out.nc --report notes",
        "in.nc -o hard.nc --upper 0",
        "in.nc -o copy.nc --upper 0",
        "in.nc -o copy.nc --weights copy.nc:other",
        "absent.nc -o out.nc",
        "notes -o out.nc",
        "in.zarr -o in.zarr",
        "in.zarr -o in.zarr/q",
        "in.zarr -o link.zarr/new.zarr",
        "in.zarr -o out.zarr --report in.zarr/drift.html",
        "in.zarr -o .",
        "in.zarr -o notes",
        "in.zarr -o mixed.zarr",
        "in.zarr -o notes/keep.me",
    ],
)
def test_a_refusal_leaves_every_file_as_it_was(cli, folder, arguments):
    if "zarr" in arguments:
        globe().to_zarr("in.zarr")
        globe().to_zarr("mixed.zarr")
        (folder / "mixed.zarr" / "thesis.tex").write_text("mine")
        (folder / "link.zarr").symlink_to("in.zarr")
    (folder / "soft.nc").symlink_to("in.nc")
    os.link("in.nc", "hard.nc")
    globe().to_netcdf("copy.nc")
    (folder / "notes").mkdir()
    (folder / "notes" / "keep.me").write_text("mine")
    before = snapshot(folder)
    result = cli("conserve", "--var", "q", *arguments.split())
    assert (result.status, result.err.strip()[:6]) == (2, "Error:")
    assert snapshot(folder) == before


@pytest.mark.parametrize("version", [2, 3])
def test_an_earlier_zarr_output_is_replaced(cli, folder, version):
    globe().to_zarr("in.zarr", zarr_format=version)
    for total in (1e15, 2e15):
        assert cli("conserve", "in.zarr", "--var", "q", "--total", total, "-o", "out.zarr").status == 0
    np.testing.assert_allclose((xr.load_dataset("out.zarr").q * globe_area()).sum(("lat", "lon")), 2e15)
    assert sorted(path.name for path in folder.iterdir()) == ["in.nc", "in.zarr", "out.zarr"]


def test_a_private_output_stays_private(cli, folder):
    (folder / "out.nc").touch(0o600)
    assert cli("conserve", "in.nc", "--var", "q", "-o", "out.nc").status == 0
    assert (folder / "out.nc").stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("heat -n 2 -o a.csv", ".npz"),
        ("stefn -n 2 -o a.npz", "'stefan'?"),
        ("heat -n 9999999 -o a.npz", "GiB"),
    ],
)
def test_contexts_that_cannot_be_simulated(cli, line, message):
    result = cli("simulate", *line.split())
    assert result.status == 2
    assert message in result.err
