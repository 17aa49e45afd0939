"""How many threads torch works with. More are slower on little work, and far slower on a busy machine."""

import math
from collections import deque
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from threading import Lock, Thread
from time import perf_counter

import torch

PROBING = 0.03  # the share of the time that goes on finding out whether the slower choice still is

_changing_threads = Lock()


def threads_for(values: int) -> AbstractContextManager[None]:
    """A block that works on about this many values. On few, waking threads costs more than it saves."""
    return one_thread() if values < 2**15 else nullcontext()


@contextmanager
def one_thread() -> Iterator[None]:
    """A block in which the calling thread's torch uses no others. Other threads keep their own numbers."""
    with _changing_threads:
        if (before := torch.get_num_threads()) > 1:
            # This also sets the number that new threads start with, which another thread can put back.
            torch.set_num_threads(1)
            restorer = Thread(target=torch.set_num_threads, args=(before,))
            restorer.start()
            restorer.join()
    try:
        yield
    finally:
        if before > 1:
            torch.set_num_threads(before)


class Race:
    """Runs each of many like steps on all the threads or on one, whichever has lately been quicker.

    Threads wait for each other at every operation, so another program on one core can slow them tenfold.
    """

    def __init__(self) -> None:
        # For all threads and for one. The least of a few steps ignores those that do extra work.
        self._seconds = deque([math.inf], maxlen=3), deque([math.inf], maxlen=3)
        self._next_probe = -math.inf  # so the first step takes one thread, which is never far slower

    @contextmanager
    def step(self) -> Iterator[None]:
        start = perf_counter()
        probing = start > self._next_probe
        alone = (min(self._seconds[True]) < min(self._seconds[False])) != probing
        with one_thread() if alone else nullcontext():
            yield
        self._seconds[alone].append(seconds := perf_counter() - start)
        if probing:
            self._next_probe = start + seconds / PROBING
