"""xarray in and out. A DataArray is known by its attributes, so xarray is not imported for other arrays."""

from .laws import Bounds, Integral, budget
from .priors import Gaussian
from .weights import cell_weights

__all__ = ["Bounds", "Gaussian", "Integral", "budget", "cell_weights"]
