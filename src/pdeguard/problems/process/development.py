"""The process plants on which designs may be tried and tuned."""

import numpy as np

from pdeguard.problems.process.process import Process

Array = np.ndarray


def _heater(x: Array, u: Array, d: Array, w: Array) -> list[Array]:
    """A block in °C, heated in %, behind a slow sensor."""
    block, sensor = x
    return [(20 + 0.6 * u[0] + 1.5 * w[0] - block) / 12, (block - sensor) / 3]


def _house(x: Array, u: Array, d: Array, w: Array) -> list[Array]:
    """A room in °C, with hidden walls and radiator, a logged outdoor temperature and unlogged occupants."""
    room, wall, radiator = x
    return [
        0.08 * (wall - room) + 0.01 * (d[0] - room) + radiator + 0.04 * w[0],
        0.01 * (room - wall) + 0.001 * (d[0] - wall),
        (0.012 * u[0] - radiator) / 2,
    ]


def _conveyor(x: Array, u: Array, d: Array, w: Array) -> list[Array]:
    """Moisture in %, at the end of a belt. More heat dries it, after a long dead time."""
    return [(20 - 0.16 * u[0] + 0.35 * w[0] - x[0]) / 4]


def _surge(x: Array, u: Array, d: Array, w: Array) -> list[Array]:
    """A level in %, which integrates a valve's flow less an unlogged draw."""
    _, flow = x
    return [0.05 * (flow - 50) - 0.1 * w[0], (u[0] - flow) / 1.5]


def _valve(x: Array, u: Array, d: Array, w: Array) -> list[Array]:
    """A flow through a valve that does little near its seat and saturates when open. The log is short."""
    return [(40 * (1 + np.tanh((u[0] - 50) / 25)) * (1 + 0.015 * w[0]) - x[0]) / 3]


def _drum(x: Array, u: Array, d: Array, w: Array) -> list[Array]:
    """A level in mm, which first falls when cold feed is raised: an inverse response."""
    water, bubbles = x
    return [(3 * (u[0] - 50) + 5 * w[0] - water) / 12, (0.9 * (u[0] - 50) - bubbles) / 2]


def _boom(x: Array, u: Array, d: Array, w: Array) -> list[Array]:
    """The tip of a lightly damped boom in cm, in gusts. Its speed is not measured."""
    position, speed = x
    return [speed, 0.3 * (12 * u[0] + 0.12 * w[0] - position) - 0.16 * speed]


def _exotherm(x: Array, u: Array, d: Array, w: Array) -> list[Array]:
    """A reactor in K, held by its coolant at a point from which it would otherwise ignite or go out."""
    core, jacket = x
    released = 6 * np.tanh((core - 350) / 20)
    return [released + 0.2 * (jacket - core) + 0.06 * w[0], (u[0] - jacket) / 0.8]


def _column(x: Array, u: Array, d: Array, w: Array) -> list[Array]:
    """Two coupled temperatures of a column in °C, under reflux and steam. Readings get lost."""
    top, bottom, trays = x
    reflux, steam = u - 50
    return [
        (80 - 0.2 * reflux + 0.1 * trays + 0.25 * w[0] - top) / 8,
        (110 - 0.08 * reflux + 0.24 * trays + 0.2 * w[0] + 0.2 * w[1] - bottom) / 6,
        (steam - trays) / 3,
    ]


def _fouling(x: Array, u: Array, d: Array, w: Array) -> list[Array]:
    """An outlet in °C. Its gain falls with a logged flow, and drifts as the tubes foul and are cleaned."""
    outlet, shell = x
    transfer = 0.5 * (1 + 0.05 * w[1]) * shell
    return [(transfer + d[0] * (30 - outlet) + 0.5 * w[0]) / 5, (u[0] - shell) / 2]


def _cascade(x: Array, u: Array, d: Array, w: Array) -> list[Array]:
    """The lower of two draining tanks, in cm. The upper one is hidden, and overflows."""
    upper, _ = x
    spill = 2 * np.maximum(upper - 30, 0)
    drained = 0.9 * np.sqrt(np.maximum(x, 0))
    return [0.06 * u[0] * (1 + 0.02 * w[0]) - drained[0] - spill, drained[0] - drained[1]]


def _neutraliser(x: Array, u: Array, d: Array, w: Array) -> list[Array]:
    """The pH of a stirred tank, which is steep near neutral. Its logs are 30 short runs."""
    return [((u[0] - 50) / 10 + 0.08 * w[0] - x[0]) / 5]


PROCESSES = (
    Process(
        "heater",
        _heater,
        rest=(50, 50),
        read=lambda x: x[1:],
        noise=(0.15,),
        upsets=(8,),
        controls=((0, 100),),
        spans=((35, 65),),
        gains=(3,),
        reset=12,
        limit=(0, "max", 59),
        target=(59,),
        policies=("open", "moves", "steady", "onoff", "fast"),
        lengths=(1000,),
    ),
    Process(
        "house",
        _house,
        rest=(20, 18.7, 0.25),
        read=lambda x: x[:1],
        noise=(0.02,),
        upsets=(30,),
        controls=((0, 50),),
        spans=((18, 22),),
        gains=(20,),
        reset=12,
        limit=(0, "min", 18.8),
        target=(18.8,),
        policies=("dither", "moves", "onoff"),
        lengths=(6000,),
        horizon=24,
        history=12,
        disturbances=((6, 3, 96),),
    ),
    Process(
        "conveyor",
        _conveyor,
        rest=(12,),
        read=lambda x: x,
        noise=(0.08,),
        upsets=(15,),
        controls=((0, 100),),
        spans=((7, 17),),
        gains=(-1.8,),
        reset=5,
        limit=(0, "max", 15),
        target=(15,),
        policies=("open", "moves", "operator"),
        lengths=(1500,),
        horizon=25,
        history=14,
        delay=6.5,
    ),
    Process(
        "surge",
        _surge,
        rest=(50, 50),
        read=lambda x: x[:1],
        noise=(0.3,),
        upsets=(6,),
        controls=((0, 100),),
        spans=((25, 75),),
        gains=(3,),
        reset=30,
        limit=(0, "max", 65),
        target=(65,),
        policies=("moves", "operator", "steady", "fast"),
        lengths=(800,),
        horizon=16,
    ),
    Process(
        "valve",
        _valve,
        rest=(40,),
        read=lambda x: x,
        noise=(0.6,),
        upsets=(10,),
        controls=((0, 100),),
        spans=((10, 70),),
        gains=(0.4,),
        reset=3,
        limit=(0, "max", 58),
        target=(58,),
        policies=("open", "moves"),
        lengths=(300,),
        horizon=12,
        history=6,
    ),
    Process(
        "drum",
        _drum,
        rest=(0, 0),
        read=lambda x: [x[0] - x[1]],
        noise=(0.8,),
        upsets=(10,),
        controls=((0, 100),),
        spans=((-70, 70),),
        gains=(0.25,),
        reset=12,
        limit=(0, "max", 42),
        target=(42,),
        policies=("open", "moves", "dither"),
        lengths=(1200,),
        horizon=24,
    ),
    Process(
        "boom",
        _boom,
        rest=(0, 0),
        read=lambda x: x[:1],
        noise=(0.08,),
        upsets=(2,),
        controls=((-1, 1),),
        spans=((-10, 10),),
        gains=(0.004,),
        reset=0.8,
        limit=(0, "max", 6),
        target=(6,),
        policies=("open", "dither", "moves"),
        lengths=(1500,),
    ),
    Process(
        "exotherm",
        _exotherm,
        rest=(350, 350),
        read=lambda x: x[:1],
        noise=(0.05,),
        upsets=(4,),
        controls=((335, 365),),
        spans=((344, 356),),
        gains=(1.8,),
        reset=15,
        limit=(0, "max", 353.6),
        target=(353.6,),
        policies=("moves", "dither", "fast"),
        lengths=(1000,),
        horizon=8,
        history=6,
    ),
    Process(
        "column",
        _column,
        rest=(80, 110, 0),
        read=lambda x: x[:2],
        noise=(0.06, 0.1),
        upsets=(20, 5),
        controls=((0, 100), (0, 100)),
        spans=((76, 84), (105, 115)),
        gains=(-6, 4),
        reset=8,
        limit=(1, "max", 113),
        target=(79, 113),
        policies=("open", "moves", "operator"),
        lengths=(2000,),
        delay=1,
        missing=0.06,
    ),
    Process(
        "fouling",
        _fouling,
        rest=(55, 50),
        read=lambda x: x[:1],
        noise=(0.15,),
        upsets=(6, 2000),
        controls=((0, 100),),
        spans=((42, 68),),
        gains=(2,),
        reset=6,
        limit=(0, "max", 63),
        target=(63,),
        policies=("moves", "dither"),
        lengths=(10_000,),
        disturbances=((1, 0.12, 60),),
    ),
    Process(
        "cascade",
        _cascade,
        rest=(16, 16),
        read=lambda x: x[1:],
        noise=(0.12,),
        upsets=(12,),
        controls=((20, 100),),
        spans=((6, 26),),
        gains=(3,),
        reset=14,
        limit=(0, "max", 22),
        target=(22,),
        policies=("open", "moves", "onoff"),
        lengths=(420, 150, 260, 90),
        horizon=25,
    ),
    Process(
        "neutraliser",
        _neutraliser,
        rest=(0,),
        read=lambda x: 7 + 1.2 * np.arcsinh(x),
        noise=(0.03,),
        upsets=(8,),
        controls=((0, 100),),
        spans=((4.8, 9.2),),
        gains=(10,),
        reset=5,
        limit=(0, "max", 8.3),
        target=(8.3,),
        policies=("open", "moves"),
        lengths=(40,) * 30,
        horizon=15,
        history=6,
    ),
)
