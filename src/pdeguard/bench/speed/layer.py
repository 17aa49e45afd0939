"""What a conserving layer adds to the training step of a Fourier neural operator."""

import math
from functools import partial
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch

import pdeguard as pg
from pdeguard.bench.options import Options
from pdeguard.bench.speed.clock import fastest
from pdeguard.bench.table import Row


def layer_rows(options: Options) -> list[Row]:
    if find_spec("neuralop") is None:
        return [
            Row("layer", "a conserving layer: not timed, since neuraloperator is not installed", math.nan)
        ]
    sizes = [(16, (64,), 16), (32, (256,), 32), (8, (32, 32), 16), (16, (64, 64), 32)]
    return [row for size in ([(2, (16, 16), 4)] if options.quick else sizes) for row in _rows(*size, options)]


def _rows(batch: int, grid: tuple[int, ...], width: int, options: Options) -> list[Row]:
    """The state has one channel for each axis of the grid, as a velocity has."""
    from neuralop.models import FNO

    torch.manual_seed(options.seed)
    model = FNO(
        n_modes=(16,) * len(grid), in_channels=len(grid), out_channels=len(grid), hidden_channels=width
    )
    optimiser, state = torch.optim.Adam(model.parameters()), torch.rand(batch, len(grid), *grid)
    output = model(state).detach().requires_grad_()

    def step() -> None:
        optimiser.zero_grad()
        (model(state) - state).square().mean().backward()
        optimiser.step()

    def added(layer: Any) -> None:  # timed alone, since it is below the noise of a whole step
        layer.correct(state, output).backward(state)

    laws: dict[str, tuple[str, list, float]] = {
        "layer": ("a conserving layer", [pg.Total(np.ones(grid))], 5),
        "layer_bounded": ("with a bound", [pg.Total(np.ones(grid), lower=0.0)], 5),
    }
    if len(grid) > 1:
        flow = pg.DivergenceFree(*map(np.arange, grid), period=grid, stencil="spectral")
        laws["layer_divergence"] = ("divergence-free", [flow], 10)
        laws["layer_momentum"] = ("divergence-free with momentum", [flow, pg.Total()], 10)
    bare, rows, cells = fastest(step, options), [], "x".join(map(str, grid))
    for key, (what, held, most) in laws.items():
        share = 100 * fastest(partial(added, pg.Conserving(model, *held)), options) / bare
        label = f"{what}: % added to an FNO's step, on {batch} fields of {cells} at width {width}"
        rows.append(Row(f"{key}_{cells}", label, share, target=("≤", most)))
    return rows
