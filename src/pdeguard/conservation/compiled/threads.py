"""Shares a loop among as many threads as the caller has allowed torch. Their number changes no result."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from threading import main_thread
from typing import Any

import numpy as np
import torch

SEGMENT = 2**20  # values that are worth handing to a thread


def segments(n: int) -> list[tuple[int, int]]:
    return [(first, min(first + SEGMENT, n)) for first in range(0, n, SEGMENT)]


def side_by_side(work: Callable, jobs: Sequence[tuple]) -> list:
    """`work(*job)` for each job, in order."""
    threads = min(len(jobs), torch.get_num_threads())
    if threads == 1 or not main_thread().is_alive():  # after which a pool takes no work
        return [work(*job) for job in jobs]

    def run(share: slice) -> list:
        return [work(*job) for job in jobs[share]]

    own, *rest = _shares(len(jobs), threads)
    with ThreadPoolExecutor(threads - 1) as pool:  # this thread works too, so that the others get idle cores
        others = pool.map(run, rest)
        return [result for results in (run(own), *others) for result in results]


def by_rows(loop: Callable[..., bool], *arguments: Any) -> bool:
    """`loop(*arguments)`, whose first has a row for each problem."""
    rows, worth = len(arguments[0]), arguments[0].size // SEGMENT
    if worth < 2 or (threads := min(rows, worth, torch.get_num_threads())) < 2:
        return loop(*arguments)
    parts = _shares(rows, threads)
    jobs = [tuple(x[part] if np.shape(x)[:1] == (rows,) else x for x in arguments) for part in parts]
    return all(side_by_side(loop, jobs))


def _shares(count: int, threads: int) -> list[slice]:
    return [slice(count * k // threads, count * (k + 1) // threads) for k in range(threads)]
