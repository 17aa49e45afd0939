"""The interface that the compared field methods share, and the two that the product itself provides.

A method trains a network and then turns its belief into a prediction. To add one, subclass `Anp` in a file
of its own, override what differs, and list it in `catalogue.METHODS`.
"""

import torch
from torch import Tensor

from pdeguard.fields.belief import Belief
from pdeguard.fields.model import FieldModel
from pdeguard.fields.train import train
from pdeguard.fields.update import conserved_moments, conserved_samples
from pdeguard.problems.families import Family
from pdeguard.training.budget import Budget

__all__ = ["Anp", "ProbConserv"]


class Anp:
    """The neural process as it is, which ignores the total.

    Methods with the same `network` share one trained model, so one that overrides `train` needs its own.
    Beliefs are (..., n) at increasing points `x`, and `total` is (...); all are float64 on one device.
    """

    name = "ANP"
    network = "anp"

    def train(self, family: Family, budget: Budget, *, seed: int, device: torch.device) -> FieldModel:
        return train(family, "anp", budget, seed=seed, device=device)

    def moments(self, belief: Belief, x: Tensor, total: Tensor) -> tuple[Tensor, Tensor]:
        """Each point's mean and variance."""
        return belief.moments()

    def samples(self, belief: Belief, x: Tensor, total: Tensor, count: int) -> Tensor:
        """Whole profiles, along a new first axis."""
        return belief.sample(count)


class ProbConserv(Anp):
    """The belief conditioned on the total, as `predict_field` does it."""

    name = "ProbConserv-ANP"

    def moments(self, belief: Belief, x: Tensor, total: Tensor) -> tuple[Tensor, Tensor]:
        return conserved_moments(belief, x, total)

    def samples(self, belief: Belief, x: Tensor, total: Tensor, count: int) -> Tensor:
        return conserved_samples(belief, x, total, count=count)
