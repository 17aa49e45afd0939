"""Where the tensors live."""

import torch

from pdeguard.errors import InputError


def choose_device(name: str | torch.device | None = None) -> torch.device:
    """The device of that name; by default a CUDA GPU where there is one, or else the CPU."""
    if name is None or name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        return torch.empty(0, dtype=torch.float64, device=name).device
    except (RuntimeError, AssertionError, TypeError, ImportError):
        raise InputError(f"The device {name!r} is not available here. Use 'cpu' or 'auto'.") from None
