"""What a field must obey. A new law is a file here: see `base`."""

from .base import Law, LinearLaw
from .bounds import Bounds, Fixed
from .divergence import DivergenceFree
from .fractions import Fractions
from .integral import Integral, budget
from .invariant import Invariant, Quadratic
from .linear import Linear
from .order import Monotone, Ordered

__all__ = [
    "Bounds",
    "DivergenceFree",
    "Fixed",
    "Fractions",
    "Integral",
    "Invariant",
    "Law",
    "Linear",
    "LinearLaw",
    "Monotone",
    "Ordered",
    "Quadratic",
    "budget",
]
