"""xarray in and out. A DataArray is known by its attributes, so xarray is not imported for other arrays."""

from pdeguard.conformal.bands import Band
from pdeguard.conservation.error_model import ErrorModel

from .laws import Bounds, Integral, budget
from .priors import Gaussian
from .weights import cell_weights

__all__ = ["Band", "Bounds", "ErrorModel", "Gaussian", "Integral", "budget", "cell_weights"]
