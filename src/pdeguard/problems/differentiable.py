"""Plants whose simulator is written in torch, so that gradient descent can find what the plant allows."""

from abc import abstractmethod
from collections.abc import Callable, Mapping

import numpy as np
import torch
from numpy.typing import ArrayLike
from scipy.special import ndtr
from torch import Tensor

from pdeguard.io.arrays import Arrays
from pdeguard.problems.plant import Plant

CHUNK_VALUES = 2**15  # states simulated together stay in the processor's cache


class DifferentiablePlant(Plant):
    """A plant that gives gradients. Only benchmarks use them."""

    @abstractmethod
    def simulate(self, inputs: Mapping[str, Tensor]) -> Tensor:
        """The states (runs, steps + 1, ...) for float64 inputs. Control k holds from state k to k + 1."""

    def tensors(self, inputs: Mapping[str, np.ndarray]) -> dict[str, Tensor]:
        """What `simulate` reads of these arrays."""
        return {
            name: torch.from_numpy(np.array(array, np.float64))
            for name, array in self._checked(inputs).items()
        }

    def respond(self, inputs: Mapping[str, np.ndarray]) -> Arrays:
        tensors = self.tensors(inputs)
        size = CHUNK_VALUES // int(np.prod(self.state_shape))
        chunks = zip(*(tensor.split(size) for tensor in tensors.values()), strict=True)
        states = [self.simulate(dict(zip(tensors, chunk, strict=True))) for chunk in chunks]
        return {"state": torch.cat(states).numpy()}


def runge_kutta(slope: Callable[..., Tensor], u: Tensor, dt: float, *held: Tensor) -> Tensor:
    """One classical fourth-order step of u' = slope(u, *held)."""
    k1 = slope(u, *held)
    k2 = slope(u.add(k1, alpha=dt / 2), *held)
    k3 = slope(u.add(k2, alpha=dt / 2), *held)
    k4 = slope(u.add(k3, alpha=dt), *held)
    return u.add((k1 + k4).add(k2 + k3, alpha=2), alpha=dt / 6)


def wander(
    random: np.random.Generator, count: int, steps: int, low: ArrayLike, high: ArrayLike
) -> np.ndarray:
    """Signals (count, steps, channels), uniform between `low` and `high`. Some jump about, and some drift."""
    low, high = np.asarray(low), np.asarray(high)
    z = random.standard_normal((count, steps, len(low)))
    memory = random.uniform(0.3, 0.95, (count, len(low)))
    for k in range(1, steps):
        z[:, k] = memory * z[:, k - 1] + np.sqrt(1 - memory**2) * z[:, k]
    return low + (high - low) * ndtr(z)
