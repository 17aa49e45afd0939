"""Times a call or a command, and watches its memory."""

import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import NamedTuple

import psutil

from pdeguard.bench.options import Options

Work = Callable[[], object]


class Cost(NamedTuple):
    seconds: float
    megabytes: float


def fastest(work: Work, options: Options) -> float:
    """The shortest of several calls after a first, which may compile. Other load only ever adds time."""
    work()
    times: list[float] = []
    while not times or (not options.quick and (sum(times) < 0.25 or (len(times) < 5 and sum(times) < 2))):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return min(times)


def cost(work: Work, options: Options) -> Cost:
    """The time of a call, and the most that it adds to this process's memory."""
    return Cost(fastest(work, options), peak_megabytes(work))


def peak_megabytes(work: Work) -> float:
    with _watching(psutil.Process()) as seen:
        work()
    return (max(seen) - seen[0]) / 1e6


def command(*arguments: object, environment: Mapping[str, str] | None = None) -> Cost:
    """The time and peak memory of a `pdeguard` command in a process of its own, start-up included."""
    line, start = [sys.executable, "-m", "pdeguard", *map(str, arguments)], time.perf_counter()
    with (
        subprocess.Popen(line, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, env=environment) as child,
        _watching(psutil.Process(child.pid), every=0.01) as seen,
    ):
        errors = child.communicate()[1]
    if child.returncode:
        raise RuntimeError(f"`pdeguard {arguments[0]}` failed: {errors.decode(errors='replace')[-500:]}")
    return Cost(time.perf_counter() - start, max(seen) / 1e6)


@contextmanager
def _watching(process: psutil.Process, every: float = 0.001) -> Iterator[list[int]]:
    """Samples resident memory, since the system's own peak cannot be reset and is inherited by children."""
    seen, done = [process.memory_info().rss], threading.Event()

    def watch() -> None:
        with suppress(psutil.Error):
            while not done.wait(every):
                seen.append(process.memory_info().rss)

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield seen
    finally:
        done.set()
        watcher.join()
