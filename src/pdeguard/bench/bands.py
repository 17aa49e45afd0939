"""How often 90% conformal bands hold the truth, around the conserved predictions of a learned model."""

from typing import Any

import torch
from torch import Tensor

from pdeguard.bench.options import Options
from pdeguard.bench.table import Row, Table
from pdeguard.conformal.bands import Band
from pdeguard.conservation import Bounds, Integral, conserve
from pdeguard.conservation.error_model import ErrorModel

__all__ = ["bench_bands"]

COVERAGE, SLACK = 0.9, 0.02
HEAVY = 10
CELLS, TRAINING, VALIDATION = 64, 1000, 500


def bench_bands(options: Options) -> Table:
    """Coverage on fresh cases, with separate sets for the model, its error model and the bands."""
    calibration, cases = (1000, 1000) if options.quick else (4000, 8000)
    sizes = [TRAINING, VALIDATION, calibration, cases]
    start, end = _burgers(sum(sizes), torch.Generator().manual_seed(options.seed))
    starts, truths = start.split(sizes), end.split(sizes)
    matrix = torch.linalg.lstsq(_features(starts[0]), truths[0], driver="gelsd").solution
    predictions = [_features(u) @ matrix for u in starts]
    errors = ErrorModel.fit(predictions[1], truths[1])
    cells = torch.ones(CELLS, dtype=torch.float64)
    known, fresh = (
        conserve(errors(predictions[i]), Integral(weights=cells, total=starts[i].sum(-1)), Bounds(lower=0))
        for i in (2, 3)
    )
    spreads = known.variance.sqrt(), fresh.variance.sqrt()

    rows = []
    for kind in ("pointwise", "simultaneous"):
        for key, (std, new_std) in {kind: (None, None), f"{kind}_std": spreads}.items():
            band = Band.fit(
                known.mean, truths[2], coverage=COVERAGE, std=std, simultaneous=kind != "pointwise"
            )
            lower, upper = band(fresh.mean, new_std)
            inside = (lower <= truths[3]) & (truths[3] <= upper)
            share = float((inside if kind == "pointwise" else inside.all(dim=-1)).double().mean())
            what = kind if std is None else f"{kind}, following the posterior's std"
            rows += [
                Row(key, f"{what}: coverage", share),
                Row(f"{key}_gap", f"{what}: distance from 90%", abs(share - COVERAGE), target=("≤", SLACK)),
                Row(f"{key}_width", f"{what}: mean width", float((upper - lower).mean())),
            ]
    rows += _rain(calibration, cases, torch.Generator().manual_seed(options.seed))
    notes = [
        f"A quadratic regression predicts Burgers' equation on {CELLS} cells, through the forming of shocks. "
        "Its predictions are conserved under an error model, with a lower bound of 0.",
        f"Rain is mostly light, with log-normal errors. It is heavy from {HEAVY}, in 1 value of 30.",
        f"Bands from {calibration:,} cases, checked on {cases:,} fresh ones. Seed {options.seed}.",
    ]
    return Table("Coverage of 90% bands", rows, notes)


def _rain(calibration: int, cases: int, generator: torch.Generator) -> list[Row]:
    """How often heavy rain is held by one band for all values, and by one that has it as a group."""
    draws = torch.randn(2, calibration + cases, CELLS, generator=generator, dtype=torch.float64)
    forecast = 2.2 * draws[0].square()
    fallen = forecast * (0.5 * draws[1]).exp()
    known, (forecast, fallen) = (
        (forecast[:calibration], fallen[:calibration]),
        (forecast[calibration:], fallen[calibration:]),
    )

    def held(heavy: Tensor, **options: Any) -> float:
        lower, upper = Band.fit(*known, coverage=COVERAGE, lower=0, **options)(forecast)
        return float(((lower <= fallen) & (fallen <= upper))[heavy].double().mean())

    least, bins = ("≥", COVERAGE - SLACK), (1, HEAVY)
    return [
        Row("rain", "heavy rain: coverage of one band for all values", held(fallen >= HEAVY)),
        Row(
            "rain_forecast",
            "heavy forecasts: coverage with bins of the prediction",
            held(forecast >= HEAVY, bins=bins),
            target=least,
        ),
        Row(
            "rain_fallen",
            "heavy rain: coverage with bins of the truth",
            held(fallen >= HEAVY, bins=bins, by="truth"),
            target=least,
        ),
    ]


def _burgers(runs: int, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """Random positive waves on a ring, and their upwind solutions at t = 0.2."""
    x = torch.arange(CELLS, dtype=torch.float64) / CELLS
    height, phase = torch.rand(2, runs, 3, 1, generator=generator, dtype=torch.float64)
    waves = torch.arange(1, 4)[:, None]
    start = u = 1 + (height / waves / 2 * torch.sin(2 * torch.pi * (waves * x + phase))).sum(dim=1)
    for _ in range(32):
        flux = u.square() / 2
        u = u - 0.4 * (flux - flux.roll(1, -1))
    return start, u


def _features(u: Tensor) -> Tensor:
    """Every fourth cell, and its square."""
    sensors = u[:, ::4]
    return torch.cat([sensors, sensors.square()], dim=-1)
