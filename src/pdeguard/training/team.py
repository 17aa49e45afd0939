"""Training on several processes, as `torchrun` starts them. Alone, all of this does nothing."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch import Tensor


def size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def rank() -> int:
    """0 for the leader, which alone writes files."""
    return dist.get_rank() if size() > 1 else 0


@contextmanager
def process_group() -> Iterator[None]:
    """Join the other processes for a block, if `torchrun` started some and the caller has not joined them."""
    if int(os.environ.get("WORLD_SIZE", "1")) < 2 or "MASTER_ADDR" not in os.environ or size() > 1:
        yield
        return
    dist.init_process_group("gloo")  # NCCL refuses processes that share a GPU, and these gradients are small
    try:
        yield
    finally:
        dist.destroy_process_group()


def broadcast(value: float) -> float:
    """The leader's value, so that all take the same decisions."""
    if size() == 1:
        return value
    device = "cpu" if "cpu" in dist.get_backend_config() else "cuda"  # a caller's own group may be NCCL alone
    shared = torch.tensor(value, dtype=torch.float64, device=device)
    dist.broadcast(shared, 0)
    return float(shared)


def average(tensors: list[Tensor]) -> None:
    """Replace each tensor by its mean over the processes, in one exchange."""
    if size() > 1:
        joined = torch.cat([tensor.flatten() for tensor in tensors])
        dist.all_reduce(joined)
        for tensor, part in zip(tensors, (joined / size()).split([t.numel() for t in tensors]), strict=True):
            tensor.copy_(part.view_as(tensor))
