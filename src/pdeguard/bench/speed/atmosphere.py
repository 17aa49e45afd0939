"""The budgets of dry air, water and energy at 1° on 8 levels, beside the corrector of the `fme` package.

Both get the same float32 fields on the CPU, under the names that `fme` knows. It is used through its
configuration and its call alone. It closes an energy of another definition, so only its time, its dry air
and its water are compared.
"""

import math
import os
from collections.abc import Callable
from datetime import timedelta
from functools import partial

import torch
from torch import Tensor

import pdeguard as pg
from pdeguard.bench.options import Options
from pdeguard.bench.speed.clock import fastest
from pdeguard.bench.table import Row
from pdeguard.conservation.nn.atmosphere import GRAVITY, HEAT_CAPACITY, LATENT_HEAT

Fields = dict[str, Tensor]

TIMESTEP = 21600.0
AK = torch.tensor([64.0, 5100, 13900, 19300, 20100, 15600, 8900, 3100, 0], dtype=torch.float64)
BK = torch.tensor([0.0, 0, 0.005, 0.06, 0.2, 0.44, 0.68, 0.87, 1], dtype=torch.float64)
WATER, TEMPERATURE = (
    [f"{name}_{k}" for k in range(8)] for name in ("specific_total_water", "air_temperature")
)
PRESSURE, RAIN, LATENT, SUN = "PRESsfc", "PRATEsfc", "LHTFLsfc", "DSWRFtoa"
HEATING = {  # W/m² into the atmosphere
    SUN: 340, "USWRFtoa": -100, "ULWRFtoa": -240, "DSWRFsfc": -185, "USWRFsfc": 25, "DLWRFsfc": -342,
    "ULWRFsfc": 398, LATENT: 84, "SHTFLsfc": 20,
}  # fmt: skip
SIGNS = {name: math.copysign(1, flux) for name, flux in HEATING.items()}


def atmosphere_rows(options: Options) -> list[Row]:
    torch.manual_seed(options.seed)
    rows, columns = (6, 12) if options.quick else (180, 360)
    latitudes = (torch.arange(rows, dtype=torch.float64) + 0.5) * 180 / rows - 90
    area = latitudes.deg2rad().cos()[:, None].expand(rows, columns)
    before, after, forcing = _step((1, rows, columns))
    atmosphere = pg.Atmosphere(
        area,
        AK,
        BK,
        timestep=TIMESTEP,
        pressure=PRESSURE,
        water=WATER,
        precipitation=RAIN,
        evaporation={LATENT: 1 / LATENT_HEAT},
        temperature=TEMPERATURE,
        heating=SIGNS,
        surface_geopotential=GRAVITY * forcing["HGTsfc"][0],
    )
    ours = partial(atmosphere, before, **forcing)
    closed = ours(after)
    left = _residuals(area, before | forcing, closed | forcing)
    seconds = [fastest(work, options) for work in _uses(ours, after)]
    found = [
        *(
            Row(f"atmosphere_{key}", f"atmosphere: {key} left open", x, target=("≤", 1e-6))
            for key, x in left.items()
        ),
        Row(
            "atmosphere_least",
            "atmosphere: least water",
            min(closed[q].min().item() for q in WATER),
            target=("≥", 0),
        ),
        Row("atmosphere_ms", f"atmosphere: ms at {rows} × {columns} × 8", 1e3 * seconds[0]),
    ]
    try:
        peer = _fme(latitudes, columns, before, forcing)
    except ImportError as error:
        return [*found, Row("atmosphere_fme", f"atmosphere: fme is not timed ({error})", math.nan)]
    left = _residuals(area, before | forcing, peer(after) | forcing)
    found += [Row(f"fme_{key}", f"fme: {key} left open", left[key]) for key in ("dry_air", "water")]
    for key, work, own in zip(("", "_gradient"), _uses(peer, after), seconds, strict=True):
        label = f"atmosphere: times faster than fme{key and ', with the gradient'}"
        found.append(Row(f"atmosphere_fme{key}", label, fastest(work, options) / own, target=("≥", 2)))
    return found


def _step(shape: tuple[int, ...]) -> tuple[Fields, Fields, Fields]:
    """A state, a prediction that gains mass and heat and has some negative water and rain, and forcing."""

    def around(value: float, spread: float) -> Tensor:
        return value * (1 + spread * torch.randn(shape))

    before = {PRESSURE: around(98500, 0.03)}
    before |= {name: around(3e-6 * 3.2**k, 0.4).relu() for k, name in enumerate(WATER)}
    before |= {name: around(210 + 10 * k, 0.04) for k, name in enumerate(TEMPERATURE)}
    after = {name: field * around(1.001, 0.001) for name, field in before.items()}
    after |= {name: before[name] + before[name].mean() * 0.05 * torch.randn(shape) for name in WATER}
    after |= {name: around(abs(flux), 0.2) for name, flux in HEATING.items()} | {RAIN: around(3e-5, 0.6)}
    after["tendency_of_total_water_path_due_to_advection"] = 1e-5 * torch.randn(shape)
    forcing = {SUN: after.pop(SUN), "HGTsfc": around(230, 1).relu()}
    return before, after, forcing


def _uses(correct: Callable[[Fields], Fields], after: Fields) -> list[Callable[[], object]]:
    def with_gradient() -> None:
        closed = correct({name: field.detach().requires_grad_() for name, field in after.items()})
        names = [PRESSURE, RAIN, *WATER, *TEMPERATURE]
        torch.autograd.backward([closed[name] for name in names], [after[name] for name in names])

    return [partial(correct, after), with_gradient]


def _residuals(area: Tensor, before: Fields, after: Fields) -> dict[str, float]:
    """What each budget misses by, relative to its total, from the definitions in float64."""

    def mean(field: Tensor) -> float:
        return float((area * field).sum() / area.sum())

    def totals(state: Fields) -> Tensor:
        pressure = state[PRESSURE].double()
        thickness = AK.diff()[:, None, None] + BK.diff()[:, None, None] * pressure
        water, heat = (
            mean(thickness * torch.cat([state[n] for n in names])) for names in (WATER, TEMPERATURE)
        )
        energy = HEAT_CAPACITY * heat + LATENT_HEAT * water + mean(GRAVITY * state["HGTsfc"] * pressure)
        return torch.tensor([mean(pressure) - water, water, energy], dtype=torch.float64)

    heating = sum(sign * mean(after[name]) for name, sign in SIGNS.items())
    sources = torch.tensor([0, mean(after[LATENT]) / LATENT_HEAT - mean(after[RAIN]), heating])
    left = (totals(after) - GRAVITY * TIMESTEP * sources.double()) / totals(before) - 1
    return dict(zip(("dry_air", "water", "energy"), left.abs().tolist(), strict=True))


def _fme(latitudes: Tensor, columns: int, before: Fields, forcing: Fields) -> Callable[[Fields], Fields]:
    os.environ.setdefault("FME_FORCE_CPU", "1")
    from fme.core.coordinates import HybridSigmaPressureCoordinate, LatLonCoordinates
    from fme.core.corrector.atmosphere import AtmosphereCorrectorConfig, EnergyBudgetConfig
    from fme.core.dataset_info import DatasetInfo

    config = AtmosphereCorrectorConfig(
        conserve_dry_air=True,
        moisture_budget_correction="precipitation",
        force_positive_names=[RAIN, *WATER],
        total_energy_budget_correction=EnergyBudgetConfig("constant_temperature"),
    )
    grid = LatLonCoordinates(lon=torch.arange(columns) * 360 / columns, lat=latitudes.float())
    levels = HybridSigmaPressureCoordinate(AK.float(), BK.float())
    corrector = config.get_corrector(DatasetInfo(grid, levels, timestep=timedelta(seconds=TIMESTEP)))
    return lambda after: corrector(before | forcing, after, forcing, None).corrected
