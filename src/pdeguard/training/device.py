"""Where the tensors live."""

import os
from collections.abc import Mapping

import torch

from pdeguard.errors import InputError


def choose_device(name: str | torch.device | None = None) -> torch.device:
    """The device of that name; by default a CUDA GPU where there is one, or else the CPU."""
    if name in (None, "auto", "cuda") and torch.cuda.is_available():
        if "LOCAL_RANK" in os.environ:  # each of torchrun's processes takes its own GPU
            torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
        return torch.device("cuda", torch.cuda.current_device())
    if name in (None, "auto"):
        return torch.device("cpu")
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
