"""Predictions that conserve, controls that stay safe.

Names load on first use, so that importing the package does not import torch. `__init__.pyi` lists them.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
__version__ = "0.3.0"
