"""Work that is done once, and kept for later runs."""

from collections.abc import Callable
from pathlib import Path

from filelock import FileLock

from pdeguard.io.atomic import check_output, replacing


def kept(path: Path, make: Callable[[Path], object]) -> Path:
    """The file or folder `path`, which `make` writes unless it exists. Other processes wait for it."""
    if not path.exists():
        check_output(path).parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{path}.lock"):
            if not path.exists():
                with replacing(path) as draft:
                    make(draft)
    return path
