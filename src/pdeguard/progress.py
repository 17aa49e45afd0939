"""Progress of long jobs. The library is silent until someone listens."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

Listener = Callable[[str, float], None]

_listener: ContextVar[Listener | None] = ContextVar("listener", default=None)


def announce(job: str, done: float) -> None:
    """Say that the share `done` of `job` is finished."""
    if listener := _listener.get():
        listener(job, done)


@contextmanager
def listening(listener: Listener) -> Iterator[None]:
    """Call `listener(job, done)` as the jobs inside this block advance."""
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)
