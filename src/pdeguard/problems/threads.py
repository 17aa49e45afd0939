"""Independent blocks of runs, on as many threads as the caller has allowed torch."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import numpy as np
import torch
from threadpoolctl import threadpool_limits

from pdeguard.io.arrays import Arrays, joined

Job = TypeVar("Job")


def side_by_side(work: Callable[[Job], Arrays], jobs: Iterable[Job]) -> Arrays:
    """The joined results, in order. Each job stays on one thread, so their number changes no result."""
    with threadpool_limits(1, "blas"), ThreadPoolExecutor(torch.get_num_threads()) as pool:
        return joined(pool.map(work, jobs))


def in_blocks(work: Callable[..., Arrays], size: int, *arrays: np.ndarray) -> Arrays:
    """`work(*arrays)`, done `size` runs at a time."""
    blocks = ([array[first : first + size] for array in arrays] for first in range(0, len(arrays[0]), size))
    return side_by_side(lambda block: work(*block), blocks)
