"""Timings of the update through each interface, beside a peer or a baseline in the same run."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
import xarray

import pdeguard as pg
from pdeguard.bench.options import Options
from pdeguard.bench.speed import atmosphere, layer, local, peers, planning
from pdeguard.bench.speed.clock import Work, cost, fastest
from pdeguard.bench.speed.files import file_timings
from pdeguard.bench.table import Comparison, Row, Table
from pdeguard.training.device import choose_device

Part = tuple[list[Comparison], list[Row]]

SMALL, LONG, MANY, TENFOLD = (201,), (10_000_000,), (50_000, 201), (500_000, 201)


def bench_speed(options: Options) -> Table:
    """`options.methods` chooses among the parts."""
    parts: dict[str, Callable[[Options], Part]] = {
        "planning": lambda o: ([], planning.rows(o)),  # first, since Dask's threads leave torch's slower
        "arrays": _arrays,
        "features": _features,
        "peers": lambda o: ([], peers.dense_rows(o) + peers.solver_rows(o)),
        "local": local.local_timings,
        "layer": lambda o: ([], layer.layer_rows(o)),
        "atmosphere": lambda o: ([], atmosphere.atmosphere_rows(o)),
        "files": file_timings,
    }
    found = [parts[name](options) for name in options.chosen(parts)]
    notes = [
        "Each time is the shortest of several calls, with input checks and after compiling.",
        "A pass is `mean + 0.5 * variance` in NumPy, on the same float32 arrays.",
        "Peak MB is sampled. For a call it is what the call adds; for a command, the whole process.",
        f"Tensors are on {choose_device(options.device)}. Threads: {torch.get_num_threads()}.",
    ]
    comparisons = [comparison for some, _ in found for comparison in some]
    return Table("Speed", [row for _, rows in found for row in rows], notes, comparisons=comparisons)


class _Case:
    """A float32 prediction that dips below zero and is 5% off its total."""

    def __init__(self, shape: tuple[int, ...], options: Options) -> None:
        self.options, self.random = options, np.random.default_rng(options.seed)
        self.name = " × ".join(f"{size:,}" for size in shape)
        self.x = np.linspace(0, 1, shape[-1])
        self.mean = self.random.random(shape, np.float32) - np.float32(0.05)
        self.variance = self.random.random(shape, np.float32) + np.float32(0.1)
        self.law, self.bounds = pg.Integral(self.x, total=0.43), pg.Bounds(lower=0)
        self.one_pass = fastest(lambda: self.mean + 0.5 * self.variance, options)

    def figures(self, work: Work) -> dict[str, Any]:
        seconds, megabytes = cost(work, self.options)
        return {"ms": 1e3 * seconds, "passes": seconds / self.one_pass, "peak MB": round(megabytes)}


def _arrays(options: Options) -> Part:
    """The posterior mean under a diagonal prior."""
    figures: dict[str, dict] = {}
    rows = []
    for shape in [SMALL, (20_000,), (100, 201)] if options.quick else [SMALL, LONG, MANY, TENFOLD]:
        case = _Case(shape, options)
        found = {what: case.figures(work) for what, work in _interfaces(case).items()}
        figures |= {f"{case.name}: {what}": numbers for what, numbers in found.items()}
        key = "x".join(map(str, shape))
        if shape == SMALL:
            rows.append(Row("small", "201 points, µs", 1e3 * found["NumPy"]["ms"], target=("≤", 200)))
            continue
        for suffix, what, most in (("", "NumPy", 3), ("_bounded", "NumPy, bounds", 10)):
            label = f"{case.name}, {what}: passes"
            rows.append(Row(f"passes_{key}{suffix}", label, found[what]["passes"], target=("≤", most)))
    return [Comparison("The posterior mean", figures)], rows


def _interfaces(case: _Case) -> dict[str, Work]:
    device, arrays = choose_device(case.options.device), (case.mean, case.variance)
    tensors = [torch.from_numpy(array).to(device) for array in arrays]
    labelled = [xarray.DataArray(array, dims=("case", "x")[-array.ndim :]) for array in arrays]
    chunked = [array.chunk({array.dims[0]: math.ceil(len(array) / 10)}) for array in labelled]
    on_device = pg.Integral(torch.from_numpy(case.x).to(device), total=0.43)

    def on_tensors(*laws: Any, gradient: bool = False) -> float:
        mean = tensors[0].detach().requires_grad_(gradient)
        result = _mean((mean, tensors[1]), on_device, *laws)
        result = torch.autograd.grad(result, mean, tensors[1])[0] if gradient else result
        return result.flatten()[0].item()  # which waits for a GPU

    return {
        "NumPy": partial(_mean, arrays, case.law),
        "NumPy, bounds": partial(_mean, arrays, case.law, case.bounds),
        "NumPy, building the law too": lambda: _mean(arrays, pg.Integral(case.x, total=0.43)),
        "NumPy, no variance": partial(pg.conserve, case.mean, case.law),
        "torch": on_tensors,
        "torch, bounds and gradient": partial(on_tensors, case.bounds, gradient=True),
        "xarray": partial(_mean, labelled, case.law),
        "xarray on Dask": lambda: _mean(chunked, case.law).compute(),
        "a pass on Dask, to compare": lambda: (chunked[0] + 0.5 * chunked[1]).compute(),
    }


def _features(options: Options) -> Part:
    """The other priors and laws, at a usual size and at ten times that."""
    figures: dict[str, dict] = {}
    for shape in [(4, 201)] if options.quick else [(100, 201), (1000, 201)]:
        case = _Case(shape, options)
        figures |= {f"{case.name}: {what}": case.figures(work) for what, work in _other_uses(case).items()}
    return [Comparison("Other priors and laws", figures)], []


def _other_uses(case: _Case) -> dict[str, Work]:
    law, bounds, prior = case.law, case.bounds, pg.Gaussian(case.mean, case.variance)
    members = case.mean + 0.1 * case.random.standard_normal((10, *case.mean.shape), np.float32)
    moment, by_cell = (
        pg.Integral(case.x, weights=case.x, total=0.2),
        pg.Bounds(0.05 * case.x, 1 - 0.1 * case.x),
    )
    factor = 0.3 * case.random.standard_normal((*case.mean.shape, 5), np.float32)
    low_rank = pg.Gaussian(case.mean, case.variance, factor=factor)
    return {
        "variances": lambda: pg.conserve(prior, law).variance,
        "10 samples": lambda: pg.conserve(prior, law).sample(10, seed=0),
        "10 samples, bounds": lambda: pg.conserve(prior, law, bounds).sample(10, seed=0),
        "two totals": lambda: pg.conserve(prior, law, moment),
        "two totals, bounds": lambda: pg.conserve(prior, law, moment, bounds),
        "bounds by cell": lambda: pg.conserve(prior, law, by_cell),
        "monotone": lambda: pg.conserve(prior, law, pg.Monotone()),
        "smoothed": lambda: pg.conserve(pg.smooth(prior), law),
        "energy": lambda: pg.conserve(prior, law, pg.Invariant.quadratic(case.x, total=0.27)),
        "rank 5": lambda: pg.conserve(low_rank, law),
        "rank 5, bounds": lambda: pg.conserve(low_rank, law, bounds),
        "ensemble of 10": lambda: pg.conserve(pg.Gaussian.from_samples(members), law),
        "ensemble of 10, bounds": lambda: pg.conserve(pg.Gaussian.from_samples(members), law, bounds),
    }


def _mean(arrays: Any, *laws: Any) -> Any:
    return pg.conserve(pg.Gaussian(*arrays), *laws).mean
