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
    sizes = [(2, (16,), 8)] if options.quick else [(16, (64,), 16), (32, (256,), 32), (16, (64, 64), 32)]
    return [row for size in sizes for row in _rows(*size, options)]


def _rows(batch: int, grid: tuple[int, ...], width: int, options: Options) -> list[Row]:
    from neuralop.models import FNO

    torch.manual_seed(options.seed)
    model = FNO(n_modes=(16,) * len(grid), in_channels=1, out_channels=1, hidden_channels=width)
    optimiser, state = torch.optim.Adam(model.parameters()), torch.rand(batch, 1, *grid)
    output = model(state).detach().requires_grad_()

    def step() -> None:
        optimiser.zero_grad()
        (model(state) - state).square().mean().backward()
        optimiser.step()

    def added(layer: Any) -> None:  # timed alone, since it is below the noise of a whole step
        layer.correct(state, output).backward(state)

    bare, rows, cells = fastest(step, options), [], "x".join(map(str, grid))
    for key, what, lower in (("layer", "a conserving layer", None), ("layer_bounded", "with a bound", 0.0)):
        layer = pg.Conserving(model, pg.Total(np.ones(grid), lower=lower))
        share = 100 * fastest(partial(added, layer), options) / bare
        label = f"{what}: % added to an FNO's step, on {batch} fields of {cells} at width {width}"
        rows.append(Row(f"{key}_{cells}", label, share, target=("≤", 5)))
    return rows
