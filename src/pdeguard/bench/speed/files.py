"""How long files take to correct, and in how much memory."""

import math
import os
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import xarray
import zarr

import pdeguard as pg
from pdeguard.bench.options import Options
from pdeguard.bench.speed.clock import Cost, command, cost, fastest
from pdeguard.bench.table import Comparison, Row, Table
from pdeguard.progress import announce

LARGE_GB = 20
_GLOBE = (721, 1440)  # a quarter of a degree


def file_timings(options: Options) -> tuple[list[Comparison], list[Row]]:
    """Each format through `conserve_file` and the command line, beside xarray or NumPy copying the file."""
    figures: dict[str, dict[str, float | str]] = {}
    sizes = [(4, 19, 36)] if options.quick else [(10, 91, 180), (10, *_GLOBE), (100, *_GLOBE)]
    with tempfile.TemporaryDirectory() as scratch:
        for shape in sizes:
            grid = _coordinates(shape)
            data = xarray.Dataset({"u": (tuple(grid), _drifting(shape, slice(0, shape[0])))}, grid)
            for suffix in (".nc", ".zarr", ".npz"):
                source, output = (Path(scratch, name + suffix) for name in ("in", "out"))
                _save(data, source)
                copy = fastest(partial(_copy, source, output), options)
                ours = partial(pg.conserve_file, source, output, lower=0, device=options.device)
                figures[f"{suffix}, {math.prod(shape):,} values"] = _beside(cost(ours, options), copy)
            line = ("conserve", source, "--lower", 0, "-o", output)
            figures[f"command line, {suffix}, {math.prod(shape):,} values"] = _beside(command(*line), copy)
            if shape == sizes[0] and not options.quick:
                fresh = {**os.environ, "NUMBA_CACHE_DIR": str(Path(scratch, "compiled"))}
                figures["the same, the first time ever"] = _beside(command(*line, environment=fresh), copy)
    shown = min(command("--help").seconds for _ in range(1 if options.quick else 3))
    row = Row("help", "pdeguard --help, s", shown, target=("≤", 0.5))
    return [Comparison("Files, with a lower bound", figures)], [row]


def bench_large(options: Options, gigabytes: float = LARGE_GB) -> Table:
    """Corrects a Zarr store that is far larger than the memory allowed, chunked in either direction."""
    globe = (19, 36) if options.quick else _GLOBE
    shape = (4 if options.quick else math.ceil(gigabytes * 1e9 / 4 / math.prod(globe)), *globe)
    rows = [Row("size_gb", "the field, uncompressed, GB", 4 * math.prod(shape) / 1e9)]
    layouts = {"maps": (1, *globe), "series": (min(shape[0], 1024), 64, 64)}
    for name in options.chosen(layouts):
        with tempfile.TemporaryDirectory() as scratch:
            source, output = Path(scratch, "in.zarr"), Path(scratch, "out.zarr")
            _write_store(source, shape, layouts[name])
            taken = command(
                "conserve", source, "--lower", 0, "--device", options.device or "auto", "-o", output
            )
            rows += [
                Row(f"{name}_memory", f"chunks of {name}: peak GB", taken.megabytes / 1e3, target=("≤", 2)),
                Row(f"{name}_seconds", f"chunks of {name}: seconds", taken.seconds),
                Row(f"{name}_drift", f"chunks of {name}: drift left", _drift(output), target=("≤", 1e-6)),
            ]
    notes = ["`pdeguard conserve --lower 0` on float32 (time, lat, lon), in a process of its own."]
    return Table("A store larger than memory", rows, notes)


def _save(data: Any, path: Path) -> None:
    if path.suffix == ".npz":
        np.savez(path, **data.variables)
    elif path.suffix == ".zarr":
        data.to_zarr(path, mode="w", consolidated=False)
    else:
        data.to_netcdf(path)


def _copy(source: Path, output: Path) -> None:
    if source.suffix == ".npz":
        np.savez(output, **np.load(source))
    elif source.suffix == ".zarr":
        _save(xarray.open_zarr(source, consolidated=False, chunks=None), output)
    else:
        _save(xarray.load_dataset(source), output)


def _beside(ours: Cost, copy: float) -> dict[str, float | str]:
    return {"ms": 1e3 * ours.seconds, "× a copy": ours.seconds / copy, "peak MB": round(ours.megabytes)}


def _coordinates(shape: tuple[int, ...]) -> dict[str, np.ndarray]:
    times, rows, columns = shape
    return {
        "time": np.arange(times),
        "lat": np.linspace(-90, 90, rows),
        "lon": np.arange(columns) * 360 / columns,
    }


def _drifting(shape: tuple[int, ...], times: slice, rows: slice = slice(None)) -> np.ndarray:
    """Bands that grow with time and dip below zero. They are the same at each longitude, so they compress."""
    growth, bands = 1 + 0.1 * np.arange(shape[0]) / shape[0], np.cos(np.linspace(-9, 9, shape[1])) + 0.9
    return (growth[times, None] * bands[rows]).astype(np.float32)[..., None].repeat(shape[2], -1)


def _write_store(path: Path, shape: tuple[int, ...], chunks: tuple[int, ...]) -> None:
    root, grid = zarr.open_group(path, mode="w"), _coordinates(shape)
    for name, points in grid.items():
        root.create_array(name, shape=points.shape, dtype=points.dtype, dimension_names=[name])[:] = points
    field = root.create_array("u", shape=shape, chunks=chunks, dtype="f4", dimension_names=list(grid))
    for time in range(0, shape[0], chunks[0]):
        for row in range(0, shape[1], chunks[1]):
            index = slice(time, time + chunks[0]), slice(row, row + chunks[1])
            field[index] = _drifting(shape, *index)
        announce("Making the store", min(1, (time + chunks[0]) / shape[0]))


def _drift(path: Path) -> float:
    """Between the first and the last map, worked out without the package."""
    field = zarr.open_array(path / "u", mode="r")
    centres = np.linspace(-90, 90, field.shape[1])
    bands = np.diff(np.sin(np.deg2rad(np.r_[-90, (centres[1:] + centres[:-1]) / 2, 90])))
    first, last = (bands @ np.asarray(field[time], np.float64).sum(-1) for time in (0, -1))
    return float(abs(last / first - 1))
