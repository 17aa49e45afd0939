"""Priors, laws and the update that makes one meet the other, on tensors with no files or labels.

`conserve(prior, *laws)` takes any array, checks it, and raises where the laws cannot be met. `project` is the
same update for tensors inside a model, and flags the problems that it cannot solve.
"""

from .laws import (
    Bounds,
    DivergenceFree,
    Fixed,
    Fractions,
    Integral,
    Invariant,
    Law,
    Linear,
    Monotone,
    Ordered,
    budget,
)
from .posterior import Posterior
from .priors import Gaussian, Mixture, smooth
from .update import conserve, project

__all__ = [
    "Bounds",
    "DivergenceFree",
    "Fixed",
    "Fractions",
    "Gaussian",
    "Integral",
    "Invariant",
    "Law",
    "Linear",
    "Mixture",
    "Monotone",
    "Ordered",
    "Posterior",
    "budget",
    "conserve",
    "project",
    "smooth",
]
