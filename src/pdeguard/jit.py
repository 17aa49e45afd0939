"""Loops compiled by Numba. The cache on disk saves time where it works, and is never needed."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from numba import config, njit
from numba.core.caching import FunctionCache


class _OptionalCache(FunctionCache):
    """Takes an entry that cannot be read for one that is absent, and carries on if it cannot write."""

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        try:
            return super().load_overload(sig, target_context)
        except Exception:  # a damaged file can fail in any way
            with suppress(OSError):
                self.flush()
            return None

    def save_overload(self, sig: Any, data: Any) -> None:
        with suppress(Exception):
            super().save_overload(sig, data)


def compiled(loop: Callable | None = None, /, **options: Any) -> Any:
    """`numba.njit`, as `@compiled` or `@compiled(**options)`. The loop is cached, and releases the GIL.

    The cache watches a loop's own file only: after changing a function that a loop in another file calls,
    delete `__pycache__`.
    """
    if loop is None:
        return partial(compiled, **options)
    dispatcher = njit(**{"nogil": True, **options})(loop)
    if not config.DISABLE_JIT:  # type: ignore[attr-defined]
        with suppress(RuntimeError, OSError):  # no folder can be written to
            dispatcher._cache = _OptionalCache(loop)
    return dispatcher
