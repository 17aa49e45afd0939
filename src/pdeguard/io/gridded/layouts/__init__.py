"""Files of gridded fields: one module for each layout.

A layout has two context managers. `read(path)` gives the file's variables without loading them.
`rewrite(path, draft, fields)` copies the file to `draft` and gives, for each of `fields`, an array there
into which every corrected slice must be assigned. The folder of `draft` is scratch space.
"""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any

from pdeguard.errors import InputError
from pdeguard.io.arrays import reading
from pdeguard.io.atomic import PathLike
from pdeguard.io.gridded.variable import Variable, Variables

__all__ = ["is_shared", "is_zarr", "layout_of", "open_variables", "require_shared", "rewriting"]

_LAYOUTS = {
    ".nc": "netcdf",
    ".nc4": "netcdf",
    ".cdf": "netcdf",
    ".zarr": "zarr",
    ".h5": "hdf5",
    ".hdf5": "hdf5",
    ".npz": "npz",
    ".npy": "npy",
    ".csv": "csv",
    ".tsv": "csv",
    ".txt": "csv",
}


def is_zarr(path: PathLike) -> bool:
    """Whether a path is the folder of a Zarr store."""
    return _zarr_metadata(path) is not None


def is_shared(array: Any) -> bool:
    """Whether other processes can read a stored array, and write its chunks, side by side."""
    return hasattr(array, "store_path")


def require_shared(array: Any) -> None:
    """Refuse an array whose store this machine does not see, since every chunk would read as missing."""
    if not is_zarr(folder := Path(array.store.root, array.path)):
        raise InputError(f"A worker cannot see {folder}. Keep the input and output on a shared file system.")


def layout_of(path: PathLike) -> str | None:
    """The name of a path's layout, if it has one that is known."""
    return "zarr" if is_zarr(path) else _LAYOUTS.get(Path(path).suffix.lower())


@contextmanager
def open_variables(path: PathLike) -> Iterator[Variables]:
    """The variables of a file by their paths in it, to be read inside the block."""
    module = _module(path)
    with ExitStack() as stack:
        with reading(_zarr_metadata(path) or path):
            variables = stack.enter_context(module.read(Path(path)))
        yield variables


def rewriting(
    path: PathLike, draft: Path, fields: Sequence[Variable]
) -> AbstractContextManager[Sequence[Any]]:
    """Copy a file to `draft`, and give the arrays there that take the corrected `fields`."""
    return _module(path).rewrite(Path(path), draft, fields)


def _zarr_metadata(path: PathLike) -> Path | None:
    files = (Path(path, name) for name in ("zarr.json", ".zgroup", ".zarray"))
    return next((file for file in files if file.is_file()), None)


def _module(path: PathLike) -> Any:
    if not Path(path).exists():
        raise InputError(f"There is no file {path}. Check the path.")
    if Path(path).is_dir() and not is_zarr(path):
        raise InputError(f"{path} is a folder but not a Zarr store. Give a file, or the store's own folder.")
    if (layout := layout_of(path)) is None:
        raise InputError(f"Cannot tell the format of {path} by its suffix. Use {', '.join(_LAYOUTS)}.")
    return import_module(f"{__name__}.{layout}")
