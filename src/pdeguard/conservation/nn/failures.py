"""What becomes of a sample whose laws cannot be met, also where no Python can branch on its values."""

import math
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pdeguard.conservation.arrays import traced, transformed
from pdeguard.errors import InputError

from .state import State


class Check(NamedTuple):
    met: Tensor  # (batch,)
    explain: Callable[[int], str]  # why the sample with this index is not


def tracing() -> bool:
    """Whether a graph is being recorded, or `torch.func` hides the values."""
    return traced() or transformed()


def per_sample(values: Tensor) -> Tensor:
    """`values` as (batch, all the rest)."""
    return values.reshape(values.shape[0], math.prod(values.shape[1:]))


def refuse(state: State, checks: Sequence[Check]) -> State:
    """`state`, or an error. In a recorded graph, which may drop assertions, a failed sample is NaN too."""
    if not checks:
        return state
    failed = _failed(checks)
    if not tracing():
        for met, explain in checks:
            if not met.all():
                why = explain(int((~met).nonzero()[0]))
                raise InputError(
                    f"The laws of {int(failed.sum())} of {len(failed)} samples cannot be met. {why}"
                )
    elif not traced():
        _Unwrapped.apply(failed, _raise)
    else:
        if not transformed():
            torch._assert_async(~failed.any(), "The laws cannot be met. Run untraced to see the numbers.")
        for channels in state.keys() if state.named else [None]:
            z = state.take(channels, state.z)
            if z.ndim:
                state = state.replaced(
                    channels, z.masked_fill(failed.view(-1, *[1] * (z.ndim - 1)), math.nan)
                )
    return state


def count(counter: Tensor, checks: Sequence[Check]) -> None:
    """Adds the failed samples to `counter`, with a warning each time that it has doubled."""
    if checks and not traced():
        _Unwrapped.apply(_failed(checks), partial(_count, counter))
    elif checks and not transformed():
        counter += _failed(checks).sum().to(counter.device)


def _failed(checks: Sequence[Check]) -> Tensor:
    return ~torch.stack([check.met for check in checks]).all(dim=0)


def _raise(failed: Tensor) -> None:
    if failed.any():
        raise InputError(
            f"The laws of {int(failed.sum())} of {len(failed)} samples cannot be met. Call the step outside "
            "`torch.vmap` or `torch.func` to see the numbers."
        )


def _count(counter: Tensor, failed: Tensor) -> None:
    if new := int(failed.sum()):
        so_far = int(counter.add_(new))
        if so_far.bit_length() > (so_far - new).bit_length():
            warnings.warn(
                f"The laws of {new} of {len(failed)} samples cannot be met ({so_far} so far). Training goes "
                "on with a best effort. In `eval()` mode the step says why.",
                RuntimeWarning,
                stacklevel=2,
            )


class _Unwrapped(torch.autograd.Function):
    """Calls `action` on the flags themselves, which `torch.vmap` and `torch.func.grad` wrap."""

    @staticmethod
    def forward(failed: Tensor, action: Callable[[Tensor], None]) -> Tensor:
        action(failed)
        return failed.any()

    @staticmethod
    def setup_context(context: Any, inputs: Any, output: Tensor) -> None:
        context.mark_non_differentiable(output)

    @staticmethod
    def jvp(context: Any, *tangents: Any) -> None:
        return None

    @staticmethod
    def vmap(info: Any, axes: Any, failed: Tensor, action: Callable[[Tensor], None]) -> tuple[Tensor, None]:
        return _Unwrapped.apply(failed.flatten(), action), None
