"""The update as a layer of a torch model."""

from .layer import Conserving
from .total import Total

__all__ = ["Conserving", "Total"]
