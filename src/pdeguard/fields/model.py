"""A trained model of a field: a network, and the physical units that it works in."""

from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from pdeguard.errors import InputError, unknown
from pdeguard.fields.anp import NeuralProcess
from pdeguard.fields.belief import Belief
from pdeguard.fields.ensemble import Ensemble
from pdeguard.fields.gp import GaussianProcess
from pdeguard.io import store
from pdeguard.io.atomic import PathLike

__all__ = ["NETWORKS", "FieldModel", "Units", "new_network"]

NETWORKS: dict[str, type[nn.Module]] = {"anp": NeuralProcess, "gp": GaussianProcess, "ensemble": Ensemble}
OVERHANG = 0.1  # how far past the training domain a point may lie, as a share of its length


def new_network(kind: str) -> nn.Module:
    """An untrained network of that kind."""
    if kind not in NETWORKS:
        raise unknown("field model", kind, NETWORKS)
    return NETWORKS[kind]()


@dataclass(frozen=True)
class Units:
    """The middle and half the length of the domain in t and x, then the mean and standard deviation of u.

    Format 1 stored no `reach` or `knots`, and the defaults are what its models had.
    """

    centre: list[float]
    scale: list[float]
    reach: float = 100.0  # how far u may lie from its mean, in standard deviations
    knots: list[list[float]] = field(default_factory=list)  # of t and of x; networks see them evenly spaced

    def standard(self, values: Tensor) -> Tensor:
        """(t, x) or (t, x, u) along the last axis, as the networks take them."""
        centre, scale = values.new_tensor([self.centre, self.scale])[:, : values.shape[-1]]
        standard = (values - centre) / scale
        for axis, knots in enumerate(self.knots):
            if len(knots) > 2:
                uneven = (np.array(knots) - self.centre[axis]) / self.scale[axis]
                shift = np.interp(values[..., axis].cpu(), knots, np.linspace(-1, 1, len(knots)) - uneven)
                standard[..., axis] += values.new_tensor(shift)
        return standard.float()

    def check(self, axis: int, values: Tensor, name: str) -> None:
        """Refuse values of t, x or u (`axis` 0, 1 or 2) that lie far from those of training."""
        centre, scale = self.centre[axis], self.scale[axis]
        if (values - centre).abs().max() > scale * (self.reach if axis == 2 else 1 + 2 * OVERHANG):
            seen = (
                f"values of mean {centre:.4g} and standard deviation {scale:.4g}"
                if axis == 2
                else f"{centre - scale:.6g} to {centre + scale:.6g}"
            )
            raise InputError(
                f"`{name}` runs from {values.min():.6g} to {values.max():.6g}, but the model was trained on "
                f"{seen}. Check the units, or train on solutions that cover this range."
            )


@dataclass
class FieldModel:
    """Predicts a field from a few of its points. `widen` multiplies its spread, to cover held-out data."""

    kind: str
    network: nn.Module
    units: Units
    widen: float = 1.0
    training: dict[str, Any] = field(default_factory=dict)

    @property
    def device(self) -> torch.device:
        return next(self.network.parameters()).device

    @torch.no_grad()
    def belief(self, context: Tensor, points: Tensor) -> Belief:
        """The belief at `points` (cases, times, n, 2) given `context` (cases, m, 3), in physical units."""
        belief = self.network(*(self.units.standard(part).to(self.device) for part in (context, points)))
        return belief.scaled(self.units.centre[2], self.units.scale[2], self.widen)

    def save(self, folder: PathLike) -> None:
        """Write the model as a folder."""
        config = {
            "kind": self.kind,
            "units": asdict(self.units),
            "widen": self.widen,
            "training": self.training,
        }
        store.save(folder, "field", config, self.network.state_dict())

    @classmethod
    def load(cls, folder: PathLike, device: torch.device) -> "FieldModel":
        """Read a folder that `save` wrote."""
        config, tensors = store.load(folder, "field")
        config.pop(store.LEDGER, None)
        with torch.random.fork_rng(devices=[]):
            network = new_network(config["kind"])
        network.load_state_dict(tensors)
        config.update(network=network.to(device).eval(), units=Units(**config["units"]))
        return cls(**config)
