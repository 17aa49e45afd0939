"""Five families of conservation laws in one dimension, each with one parameter and an exact solution.

They are those of Hansen et al. (2023), "Learning physical models that can respect conservation laws".
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from pdeguard.errors import unknown
from pdeguard.fields.data import in_domain, product_grid
from pdeguard.training.loop import seeded

__all__ = ["FAMILIES", "Family", "family", "stefan_front"]

TINY = 1e-300


@dataclass(frozen=True)
class Family:
    """Solutions `exact(parameter, t, x)` with totals `integral(parameter, t)`, on broadcast float64 tensors.

    They solve u_t + F_x = 0 for F = `flux(parameter, u, u_x)`, and jump at `shock(parameter, t)`, which is
    NaN where they are continuous. Training draws the parameter uniformly from `parameters`; the paper scores
    `test_values` at `test_time`.
    """

    symbol: str
    exact: Callable[[Tensor, Tensor, Tensor], Tensor]
    integral: Callable[[Tensor, Tensor], Tensor]
    domain: tuple[tuple[float, float], tuple[float, float]]
    parameters: tuple[float, float]
    test_values: tuple[float, ...]
    test_time: float
    flux: Callable[[Tensor, Tensor, Tensor], Tensor]
    shock: Callable[[float, float], float | np.ndarray] = lambda parameter, t: math.nan

    def solution(self, parameter: ArrayLike, t: ArrayLike, x: ArrayLike) -> np.ndarray:
        """u(t, x). The arguments broadcast."""
        return self.exact(_tensor(parameter), _tensor(t), _tensor(x)).numpy()

    def total(self, parameter: ArrayLike, t: ArrayLike) -> np.ndarray:
        """∫ u dx over the whole domain, in closed form."""
        return self.integral(_tensor(parameter), _tensor(t)).numpy()

    def contexts(
        self, parameters: ArrayLike, *, query_t: ArrayLike | None = None, seed: int = 0
    ) -> dict[str, np.ndarray]:
        """A case for each parameter, drawn as in the paper: 10 sensors read 10 times, and 201 query points.

        These are the arrays of a CONTEXTS file, with the exact field added as `truth`.
        """
        values = np.atleast_1d(parameters)
        with seeded(seed):
            t, x = np.moveaxis(in_domain(self, product_grid(len(values), 10, 10)).numpy(), -1, 0)
        times = np.asarray(self.test_time if query_t is None else query_t)
        query_x = np.linspace(*self.domain[1], 201)
        each = values.reshape(-1, *[1] * times.ndim)
        return {
            "t": t,
            "x": x,
            "u": self.solution(values[:, None], t, x),
            "query_t": times,
            "query_x": query_x,
            "total": self.total(each, times),
            "truth": self.solution(each[..., None], times[..., None], query_x),
        }

    def random_parameters(self, rows: int) -> Tensor:
        """A column of parameters from the training range."""
        return torch.empty(rows, 1, dtype=torch.float64).uniform_(*self.parameters)

    def measure(self, parameter: Tensor, points: Tensor) -> Tensor:
        """(t, x, u) at `points` (rows, n, 2)."""
        return torch.cat([points, self.exact(parameter, *points.unbind(-1))[..., None]], -1)

    def observe(self, points: Tensor) -> Tensor:
        return self.measure(self.random_parameters(len(points)), points)

    def split(self) -> tuple["Family", None]:
        return self, None


def _tensor(values: ArrayLike) -> Tensor:
    return torch.from_numpy(np.array(values, dtype=np.float64))


def _heat(k: Tensor, t: Tensor, x: Tensor) -> Tensor:
    """u_t = k u_xx, periodic, from sin x."""
    return (-k * t).exp() * x.sin()


def _pme(m: Tensor, t: Tensor, x: Tensor) -> Tensor:
    """The porous medium equation u_t = (uᵐ u_x)_x, fed from the left. Its front is at x = t."""
    return (m * (t - x).clamp_min(0)) ** (1 / m)


def _stefan_constants(threshold: Tensor) -> tuple[Tensor, Tensor]:
    """The root z of u* √π z erf(z) exp(z²) = 1 - u*, by Newton's method; and c = (1 - u*)/erf z."""
    goal = (1 - threshold) / (threshold * math.sqrt(math.pi))
    z = (goal * math.sqrt(math.pi) / 2).log1p().sqrt()  # right at both ends of 0 < u* < 1
    for _ in range(4):
        slope = 1 / z + 2 * z + 2 / math.sqrt(math.pi) * (-z * z).exp() / z.erf()
        z = z - ((z * z.erf() / goal).log() + z * z) / slope
    return z, (1 - threshold) / z.erf()


def _stefan(threshold: Tensor, t: Tensor, x: Tensor) -> Tensor:
    """u_t = (1[u ≥ u*] u_x)_x with u(t, 0) = 1. It drops from u* to 0 at x = 2z√t."""
    z, c = _stefan_constants(threshold)
    similarity = x / (2 * t.sqrt()).clamp_min(TINY)
    return torch.where(similarity <= z, 1 - c * similarity.erf(), 0.0)


def stefan_front(threshold: ArrayLike, t: ArrayLike) -> np.ndarray:
    """The exact position of the Stefan problem's front."""
    return (2 * _stefan_constants(_tensor(threshold))[0] * _tensor(t).sqrt()).numpy()


def _advection(a: Tensor, t: Tensor, x: Tensor) -> Tensor:
    """u_t + a u_x = 0, from a step down at x = 1/2."""
    return (x <= 0.5 + a * t).double()


def _burgers(a: Tensor, t: Tensor, x: Tensor) -> Tensor:
    """u_t + (u²/2)_x = 0, from max(-ax, 0). The ramp breaks at t = 1/a, and the shock then moves at a/2."""
    ramp = (-x / (1 - a * t).clamp_min(TINY)).clamp(0, 1)
    return a * torch.where(a * t < 1, ramp, (x <= (a * t - 1) / 2).double())


FAMILIES = {
    "heat": Family(
        "k", _heat, lambda k, t: torch.zeros_like(k * t),
        ((0, 1), (0, 2 * math.pi)), (1, 5), (1, 5), 0.5,
        flux=lambda k, u, u_x: -k * u_x,
    ),
    "pme": Family(
        "m", _pme, lambda m, t: (m * t) ** (1 + 1 / m) / (m + 1),
        ((0, 1), (0, 1)), (1, 6), (1, 3, 6), 0.5,
        flux=lambda m, u, u_x: -u.clamp_min(1e-9) ** m * u_x,
    ),
    "stefan": Family(
        "u*", _stefan, lambda threshold, t: 2 * _stefan_constants(threshold)[1] * (t / math.pi).sqrt(),
        ((0, 0.1), (0, 1)), (0.55, 0.7), (0.6, 0.5), 0.05,
        flux=lambda threshold, u, u_x: -u_x * (u >= threshold),
        shock=stefan_front,
    ),
    "advection": Family(
        "a", _advection, lambda a, t: (0.5 + a * t).clamp_max(1),
        ((0, 1), (0, 1)), (1, 5), (1, 3), 0.1,
        flux=lambda a, u, u_x: a * u,
        shock=lambda a, t: 0.5 + a * t if a * t < 0.5 else math.nan,
    ),
    "burgers-shock": Family(
        "a", _burgers, lambda a, t: a * (1 + (a * t).clamp_max(3)) / 2,
        ((0, 1), (-1, 1)), (1, 4), (1, 3), 0.5,
        flux=lambda a, u, u_x: u**2 / 2,
        shock=lambda a, t: (a * t - 1) / 2 if 1 <= a * t < 3 else math.nan,
    ),
}  # fmt: skip


def family(name: str) -> Family:
    """The family of that name."""
    if name not in FAMILIES:
        raise unknown("field problem", name, FAMILIES)
    return FAMILIES[name]
