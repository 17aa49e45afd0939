"""Run one function over many pieces of work, or compute a Dask array, here or on a Dask cluster."""

import threading
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from pdeguard.errors import InputError
from pdeguard.progress import announce

if TYPE_CHECKING:
    from distributed import Client, Future

__all__ = ["fan_out", "runner_at"]

Piece = TypeVar("Piece")
Result = TypeVar("Result")

PATIENCE = 5  # seconds to wait for the scheduler to answer
FIRST_WORKER = 60  # seconds to wait for a cluster that has no worker yet
AHEAD = 2  # pieces under way for each thread of the cluster


def fan_out(
    function: Callable[[Piece], Result], pieces: Iterable[Piece], scheduler: str | None = None
) -> Iterator[Result]:
    """Yield ``function(piece)`` for each piece, in order.

    Without a scheduler's address the work is done in this process. With one, ``function`` is sent
    once and only a few pieces are under way at a time, so memory does not grow with their number.
    Dask repeats the pieces of a worker that dies: ``function`` must be safe to call twice.
    """
    if scheduler is None:
        yield from map(function, pieces)
        return
    with _connected(scheduler) as client:
        # A task, not scattered data: the scheduler can then restore it when its worker is lost.
        shared = _submit(client, _Sealed.open, _Sealed(function))
        window = _window(client)
        under_way: deque[Future] = deque()
        for piece in pieces:
            under_way.append(_submit(client, _call, shared, _Sealed(piece)))
            if len(under_way) >= window:
                yield under_way.popleft().result()
        while under_way:
            yield under_way.popleft().result()


@contextmanager
def runner_at(scheduler: str | None, check: Callable[[], None] | None = None) -> Iterator[Any]:
    """The `Runner` for graphs that read and write files.

    Where workers can share the files, `check` raises on one that does not see them, and a cluster runs the
    whole graph. Without it the files stay in this process, which sends the workers their blocks.
    """
    if scheduler is None:
        yield _Here()
        return
    with _connected(scheduler) as client:
        yield _There(client, check) if check else _Through(client)


class _Here:
    """One task after another, in this thread."""

    def remote(self, work: Callable) -> Callable:
        return work

    def compute(self, array: Any, job: str | None) -> Any:
        def tell(key: Any, result: Any, graph: Any, state: dict, worker: Any) -> None:
            left = sum(len(state[stage]) for stage in ("waiting", "ready", "running"))
            announce(str(job), 1 - left / (left + len(state["finished"])))

        after_each_task = (None, None, None, tell, None)
        return array.compute(scheduler=self._get, callbacks=[after_each_task] if job else [])

    def _get(self, *graph: Any, **options: Any) -> Any:
        from dask.local import get_sync

        return get_sync(*graph, **options)


class _Through(_Here):
    """Threads here that take turns, since a file can serve only one. One that awaits a worker lets go."""

    def __init__(self, client: "Client") -> None:
        self.client, self.turn = client, threading.Lock()

    def remote(self, work: Callable) -> Callable:
        sent = _submit(self.client, _Sealed.open, _Sealed(work))

        def at_worker(block: Any) -> Any:
            self.turn.release()
            try:
                return _submit(self.client, _call, sent, _Sealed(block)).result()
            finally:
                self.turn.acquire()

        return at_worker

    def _get(self, *graph: Any, **options: Any) -> Any:
        from dask.local import get_async

        def in_turn(task: Callable, *arguments: Any) -> Any:
            with self.turn:
                return task(*arguments)

        with ThreadPoolExecutor(threads := _window(self.client)) as pool:
            return get_async(lambda *task: pool.submit(in_turn, *task), threads, *graph, **options)


class _There:
    """The cluster's own scheduler."""

    def __init__(self, client: "Client", check: Callable[[], None]) -> None:
        self.client, self.check = client, check

    def remote(self, work: Callable) -> Callable:
        return partial(_checked, self.check, work)

    def compute(self, array: Any, job: str | None) -> Any:
        from distributed import as_completed, futures_of

        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sending large graph")  # cell weights may be part of it
            parts = futures_of(array := self.client.persist(array))
        for done, _ in enumerate(as_completed(parts, loop=self.client.loop, with_results=True), 1):
            if job:
                announce(job, done / len(parts))
        return self.client.compute(array).result()


def _checked(check: Callable[[], None], work: Callable[[Piece], Result], piece: Piece) -> Result:
    check()
    return work(piece)


def _window(client: "Client") -> int:
    return AHEAD * max(1, sum(client.nthreads().values()))


def _submit(client: "Client", function: Callable, *arguments: object) -> "Future":
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Sending large graph")  # a piece carries its data on purpose
        return client.submit(function, *arguments, pure=False)


@contextmanager
def _connected(scheduler: str) -> Iterator["Client"]:
    """A client of the scheduler at this address, once it has a worker."""
    from distributed import Client

    try:
        client = Client(scheduler, timeout=PATIENCE, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(
            f"No Dask scheduler answers at {scheduler}. Give the address that `dask scheduler` prints, "
            "such as tcp://HOST:8786."
        ) from error
    with client:
        try:
            client.wait_for_workers(1, timeout=FIRST_WORKER)
        except TimeoutError as error:
            raise InputError(
                f"The scheduler at {scheduler} has had no worker for {FIRST_WORKER} s. "
                f"Start one with `dask worker {scheduler}`."
            ) from error
        yield client


class _Sealed(Generic[Piece]):
    """Hides a value from Dask, which would look for tasks and keys inside tuples, lists and strings."""

    def __init__(self, value: Piece) -> None:
        self.value = value

    def open(self) -> Piece:
        return self.value


def _call(function: Callable[[Piece], Result], piece: _Sealed[Piece]) -> Result:
    return function(piece.open())
