"""What a kind of model must do.

To add one, subclass `Dynamics`, offer it in `select.py`, and name it in KINDS.

A kind works on codes: z for the readings, and v for the inputs, both scaled so that their variances sum to 1.
`PlantModel` puts it into physical units.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from pdeguard.control.data.runs import Batch

BOUND = 1e3  # on a code, whose logged values are within about 10: it keeps what is wild finite
SLIGHT = 1e-4  # the least push on the codes whose response stands clear of rounding
NUDGE = 0.02  # of a direction, for finite differences: well above single precision's rounding


@dataclass(frozen=True)
class Coded(Batch):
    """Runs as codes, or their part up to now: `z` has one more step than `v`, and NaN for no reading."""

    z: Tensor
    v: Tensor


def delayed(v: Tensor, delay: tuple[int, ...]) -> Tensor:
    """The inputs (..., steps, m) as the plant feels them, each `delay` steps late.

    The result begins at the first step at which all are known, so it is shorter by the longest delay.
    """
    if not (longest := max(delay, default=0)):
        return v
    return torch.stack([v[..., longest - d : v.shape[-2] - d, i] for i, d in enumerate(delay)], -1)


def without(fold: Tensor | None, members: Tensor) -> Tensor:
    """Of each case's members (batch, folds, steps, r), the one that left its `fold` out, or their mean."""
    if fold is None:
        return members.mean(1)
    fold = fold.to(members.device)
    return members[torch.arange(len(members)), fold].where(fold[:, None, None] >= 0, members.mean(1))


@dataclass(frozen=True)
class Rollout:
    """A prediction of the readings after each step."""

    mean: Tensor  # (batch, steps, r)
    variance: Tensor  # the same, or with axes of length 1. The margin sets its scale, so only ratios matter
    novelty: Tensor  # (batch,), large where the logs hold nothing like the run


class Dynamics(ABC):
    """Estimate the present state from the past, then step it, with uncertainty."""

    affine = False  # whether the readings are affine in the inputs
    compiled = False  # whether `mean` and `linearised` are quick enough to plan by
    sloped = False  # whether it has `pulled_back`
    own_share = 1.0  # of its error's size, the part that is the model's own and not the plant's noise
    optimism = 1.0  # its errors on new logs, beside those out of fold, by which it was chosen
    work = 0  # the multiplications in a rough step of a compiled kind
    box: np.ndarray | None = None  # (2, r): a box of codes, where that is how it measures novelty
    stops: np.ndarray | None = None  # (2, r): codes at which readings saturate, and which it predicts past

    @property
    @abstractmethod
    def memory(self) -> int:
        """The earlier steps that it reads."""

    @property
    @abstractmethod
    def description(self) -> str:
        """What it is, in a few words."""

    @property
    @abstractmethod
    def error(self) -> Tensor:
        """(r,), about the size of each code's error in one step."""

    @abstractmethod
    def estimate(self, past: Coded) -> Tensor:
        """The hidden state x (batch, size) after a past of any length."""

    @abstractmethod
    def simulate(
        self, x: Tensor, v: Tensor, drift: Tensor | None = None, fold: Tensor | None = None
    ) -> Rollout:
        """The response to inputs v (batch, steps, m), with gradients for them.

        `drift` (batch, r) is an error of the one-step prediction that is taken to recur at every step.
        `fold` (batch,) asks for the mean of only what was fitted without that fold, or of all where it is −1.
        """

    @abstractmethod
    def tensors(self) -> dict[str, Tensor]:
        """All that is stored of it."""

    def response(
        self, x: Tensor, v: Tensor, z: Tensor, error: Tensor, drift: Tensor | None, fold: Tensor | None
    ) -> Tensor:
        """How the rollout z moves if every step errs by a further `error` (r,)."""
        scale = max(SLIGHT / float(error.norm()), 1)
        push = (scale * error).to(z).expand(len(z), -1)
        return (self.pushed(x, v, push if drift is None else push + drift, fold) - z) / scale

    def pushed(self, x: Tensor, v: Tensor, drift: Tensor, fold: Tensor | None) -> Tensor:
        """The mean of `simulate`, which may be cheaper alone."""
        return self.simulate(x, v, drift, fold).mean

    def followed(self, x: Tensor, v: Tensor, z: Tensor) -> Tensor | None:
        """Each step's prediction along the readings z, if a run remembers more than `estimate` reads."""
        return None

    def pulled_back(self, x: Tensor, v: Tensor, z: Tensor, rows: Tensor) -> Tensor:
        """Many slopes in z (batch, rows, steps, r) as slopes in v, roughly, along the rollout z from x."""
        raise NotImplementedError

    def latest(self, z: np.ndarray, v: np.ndarray, device: torch.device) -> Tensor:
        """`estimate` for one case."""
        with torch.no_grad():
            return self.estimate(
                Coded(*(torch.from_numpy(part)[None].to(device, torch.float32) for part in (z, v)))
            )

    def mean(self, x: Tensor, v: np.ndarray, drift: np.ndarray, rough: bool = False) -> np.ndarray:
        """The mean of `simulate` for one case under several inputs. A `rough` one may be cheaper."""
        inputs, push = (torch.from_numpy(array).to(x.device, torch.float32) for array in (v, drift))
        with torch.no_grad():
            rollout = self.simulate(x.expand(len(v), -1), inputs, push.expand(len(v), -1))
        return rollout.mean.double().cpu().numpy()

    def linearised(
        self,
        x: Tensor,
        v: np.ndarray,
        drift: np.ndarray,
        directions: np.ndarray,
        hold: int,
        nominal: np.ndarray | None = None,
    ) -> tuple[np.ndarray, np.ndarray]:
        """z, and ∂z / ∂w (steps, r, steps / hold · q) where w moves `hold` rows of v by w · directions.

        Where it can, a model takes both along the `nominal` readings, since an unstable run would stray.
        """
        moves = np.kron(np.eye(len(v) // hold).repeat(hold, 1), NUDGE * directions).reshape(-1, *v.shape)
        z = self.mean(x, np.concatenate([v[None], v + moves]), drift)
        return z[0], np.moveaxis(z[1:] - z[0], 0, -1) / NUDGE
