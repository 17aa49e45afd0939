"""What is believed about a field before the laws. A new covariance is a `Covariance`: see `covariance`."""

from .gaussian import Gaussian, Mixture, smooth

__all__ = ["Gaussian", "Mixture", "smooth"]
