"""Run one function over many pieces of work, here or on a Dask cluster."""

import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Generic, TypeVar

from pdeguard.errors import InputError

if TYPE_CHECKING:
    from distributed import Client, Future

__all__ = ["fan_out"]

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
        window = AHEAD * max(1, sum(client.nthreads().values()))
        under_way: deque[Future] = deque()
        for piece in pieces:
            under_way.append(_submit(client, _call, shared, _Sealed(piece)))
            if len(under_way) >= window:
                yield under_way.popleft().result()
        while under_way:
            yield under_way.popleft().result()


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
