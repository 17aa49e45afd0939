"""Writes that leave the old file or the new one, never half of either."""

import os
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TypeVar

from pdeguard.errors import InputError

PathLike = str | os.PathLike[str]
T = TypeVar("T")

_NO_ROOM = re.compile("NetCDF|errno = |No space|File too large|quota exceeded")


def check_output(path: PathLike, *inputs: object) -> Path:
    """Refuse an output path that is an input file or cannot be written. Call it before the work starts."""
    path = Path(path)
    for source in (Path(one) for one in inputs if isinstance(one, str | os.PathLike)):
        if source.exists() and path.exists() and path.samefile(source):
            raise InputError(f"The output {path} is also an input. Choose another output path.")
    folder = next(parent for parent in path.resolve().parents if parent.exists())
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise InputError(f"Cannot write {path}: {folder} is not a writable folder. Choose another path.")
    return path


def check_page(path: PathLike, *inputs: object) -> None:
    """The same for a report, whose name must also say that it is a web page."""
    if check_output(path, *inputs).suffix.lower() not in (".html", ".htm"):
        raise InputError(f"The report {path} is a web page. Give it a name that ends in .html.")


@contextmanager
def replacing(path: PathLike) -> Iterator[Path]:
    """Yield a scratch path with the same name; what the block writes there then takes the place of `path`."""
    path = Path(path).resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    mode = path.stat().st_mode if path.exists() else None  # a private file stays private
    with TemporaryDirectory(dir=path.parent, prefix=f".{path.name}.", ignore_cleanup_errors=True) as scratch:
        draft = Path(scratch, path.name)
        try:
            yield draft
        except (OSError, RuntimeError) as error:  # which is how NetCDF and HDF5 report a failed write
            if not _NO_ROOM.search(str(error)):
                raise
            raise OSError(f"Cannot write {path} ({str(error)[:120]}). Is the disk full?") from None
        if draft.is_file():
            with draft.open("rb+") as file:
                os.fsync(file.fileno())
        if mode is not None:
            draft.chmod(mode)
        if not (draft.is_dir() and path.is_dir()):
            patiently(lambda: draft.replace(path))
            return
        # No system puts one folder in another's place in one step, so the old one first steps aside.
        old = path.rename(Path(scratch, f"{path.name}.old"))
        try:
            draft.rename(path)
        except BaseException:
            old.rename(path)
            raise


def patiently(action: Callable[[], T]) -> T:
    """Try for half a second. Windows will not replace a file that is open, or open one that it replaces."""
    for pause in (0.01, 0.03, 0.1, 0.4):
        with suppress(PermissionError):
            return action()
        time.sleep(pause)
    return action()
