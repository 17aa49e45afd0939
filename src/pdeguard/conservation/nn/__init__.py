"""The update as a layer of a torch model.

layer is the way in. total, channels and atmosphere (on a globe) are its laws, which read a state and forcing.
They are evaluated to terms, groups meets those that share channels, and sweeps repeats that where laws read
the output. rounding keeps a total in float32, and failures reports what cannot be met.
"""

from .atmosphere import Atmosphere
from .channels import OnChannels
from .layer import Conserving
from .total import Total

__all__ = ["Atmosphere", "Conserving", "OnChannels", "Total"]
