"""xarray in and out. A DataArray is known by its attributes, so xarray is not imported for other arrays."""

from .error_bars import Band, ErrorModel
from .grid.cell_weights import cell_weights
from .laws import Bounds, DivergenceFree, Fixed, Fractions, Integral, Ordered, budget
from .priors import Gaussian

__all__ = [
    "Band",
    "Bounds",
    "DivergenceFree",
    "ErrorModel",
    "Fixed",
    "Fractions",
    "Gaussian",
    "Integral",
    "Ordered",
    "budget",
    "cell_weights",
]
