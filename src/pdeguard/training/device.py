"""Where the tensors live."""

from collections.abc import Mapping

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


def low_precision(device: torch.device) -> torch.autocast:
    """A block whose matrix products run in bfloat16, where the hardware makes that faster."""
    if device.type == "cuda":
        return torch.autocast("cuda", enabled=False)  # these networks are too small for it to pay there
    abilities: Mapping[str, object] = getattr(torch.cpu, "get_capabilities", dict)()
    native = bool(abilities.get("avx512_bf16") or abilities.get("amx_bf16"))
    return torch.autocast("cpu", torch.bfloat16, enabled=native)
