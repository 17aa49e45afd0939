"""Process plants that test a finished design. Choose and tune nothing on them."""

import numpy as np

from pdeguard.problems.process.process import Process

Array = np.ndarray


def _kiln(x: Array, u: Array, d: Array, w: Array) -> list[Array]:
    """A load in °C, behind a lining that radiates, and a burner with dead time."""
    flame, lining, load = x
    lost = 450 * ((lining + 273) / 1073) ** 4 + 0.4375 * lining
    return [(u[0] - flame) / 2, (400 + 8 * flame + 10 * w[0] - lost) / 22, (lining - load) / 4]


def _fermenter(x: Array, u: Array, d: Array, w: Array) -> list[Array]:
    """Sugar in g/l, which hidden cells consume at a rate that saturates."""
    sugar, cells = x
    uptake = cells * np.maximum(sugar, 0) / (3 + abs(sugar))
    return [0.02 * u[0] - 0.08 * sugar - uptake + 0.02 * w[0], (0.4 + uptake - cells) / 25]


def _header(x: Array, u: Array, d: Array, w: Array) -> list[Array]:
    """Two steam pressures in bar, with a boiler, a let-down valve between them, and a logged demand."""
    high, low, firing = x
    let_down = 0.01 * u[1] * np.sqrt(np.maximum(high - low, 0) / 30)
    return [
        0.03 * firing - let_down - 0.025 * high + 0.025 * w[0],
        let_down - 0.05 * d[0] * low + 0.012 * w[1],
        (u[0] - firing) / 3,
    ]


def _isomer(x: Array, u: Array, d: Array, w: Array) -> list[Array]:
    """An intermediate in mol/l, which more feed first washes out and then raises, less and less."""
    feed, product = x
    dilution = 0.002 * u[0]
    return [dilution * (10 + 0.15 * w[0] - feed) - 0.15 * feed, 0.15 * feed - (0.3 + dilution) * product]


def _greenhouse(x: Array, u: Array, d: Array, w: Array) -> list[Array]:
    """Air in °C, vented against logged sun, over slow soil. Its reading drifts, and drops out."""
    air, soil, offset = x
    vented = (0.04 + 0.002 * u[0]) * (air - 12)
    return [
        1.7 * d[0] - vented + 0.06 * (soil - air) + 0.05 * w[0],
        (air - soil) / 60,
        (0.4 * w[1] - offset) / 10,
    ]


def _penstock(x: Array, u: Array, d: Array, w: Array) -> list[Array]:
    """The level in m of a surge shaft, which swings with a tunnel's flow and is damped by its square."""
    level, flow = x
    return [flow - 0.04 * u[0] + 0.03 * w[0], 0.12 * (20 - level) - 0.15 * flow - 0.04 * flow * abs(flow)]


PROCESSES = (
    Process(
        "kiln",
        _kiln,
        rest=(50, 800, 800),
        read=lambda x: x[2:],
        noise=(1.2,),
        upsets=(25,),
        controls=((0, 100),),
        spans=((690, 890),),
        gains=(0.2,),
        reset=12,
        limit=(0, "max", 850),
        target=(850,),
        policies=("open", "operator", "onoff"),
        lengths=(1800,),
        horizon=30,
        history=14,
        delay=2.5,
        missing=0.03,
    ),
    Process(
        "fermenter",
        _fermenter,
        rest=(5, 1),
        read=lambda x: x[:1],
        noise=(0.07,),
        upsets=(7,),
        controls=((0, 100),),
        spans=((1.5, 9.5),),
        gains=(10,),
        reset=8,
        limit=(0, "max", 7.9),
        target=(7.9,),
        policies=("open", "moves"),
        lengths=(50,) * 30,
        horizon=16,
        history=8,
    ),
    Process(
        "header",
        _header,
        rest=(40, 10, 50),
        read=lambda x: x[:2],
        noise=(0.08, 0.04),
        upsets=(5, 12),
        controls=((0, 100), (0, 100)),
        spans=((34, 46), (7, 13)),
        gains=(5, 15),
        reset=16,
        limit=(1, "min", 8.2),
        target=(42, 8.2),
        policies=("moves", "dither", "fast"),
        lengths=(900,),
        horizon=16,
        disturbances=((1, 0.15, 50),),
    ),
    Process(
        "isomer",
        _isomer,
        rest=(4, 1.5),
        read=lambda x: x[1:],
        noise=(0.008,),
        upsets=(15,),
        controls=((10, 90),),
        spans=((0.8, 1.65),),
        gains=(40,),
        reset=5,
        limit=(0, "max", 1.48),
        target=(1.48,),
        policies=("open", "moves"),
        lengths=(350, 120, 230),
    ),
    Process(
        "greenhouse",
        _greenhouse,
        rest=(24, 24, 0),
        read=lambda x: [x[0] + x[2]],
        noise=(0.1,),
        upsets=(5, 1500),
        controls=((0, 100),),
        spans=((20, 30),),
        gains=(-10,),
        reset=6,
        limit=(0, "max", 28),
        target=(28,),
        policies=("moves", "onoff", "steady"),
        lengths=(4000,),
        disturbances=((1, 0.2, 72),),
        missing=0.08,
    ),
    Process(
        "penstock",
        _penstock,
        rest=(16.2, 2),
        read=lambda x: x[:1],
        noise=(0.05,),
        upsets=(3,),
        controls=((0, 100),),
        spans=((12, 19.5),),
        gains=(-4,),
        reset=6,
        limit=(0, "min", 13.5),
        target=(13.5,),
        policies=("open", "operator", "fast"),
        lengths=(700,),
        horizon=18,
    ),
)
