"""Files of gridded fields: one module for each layout.

A layout has two context managers. `read(path)` gives the file's contents without loading them.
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
from pdeguard.io.gridded.stored import Contents, Stored

__all__ = ["is_shared", "is_zarr", "layout_of", "open_file", "require_shared", "rewriting", "set_attribute"]

_LAYOUTS = {
    ".nc": "netcdf",
    ".nc4": "netcdf",
    ".cdf": "netcdf",
    ".zarr": "zarr",
    ".h5": "hdf5",
    ".hdf5": "hdf5",
    ".hdf": "hdf5",
    ".he5": "hdf5",
    ".mat": "mat",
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


def require_shared(*arrays: Any) -> None:
    """Refuse arrays whose store this machine does not see, since every chunk would read as missing."""
    if unseen := [path for array in arrays if not is_zarr(path := Path(array.store.root, array.path))]:
        raise InputError(
            f"A worker cannot see {unseen[0]}. Keep the input and output on a shared file system."
        )


def layout_of(path: PathLike) -> str | None:
    """The name of a path's layout, if it has one that is known."""
    return "zarr" if is_zarr(path) else _LAYOUTS.get(Path(path).suffix.lower()) or _by_signature(Path(path))


@contextmanager
def open_file(path: PathLike) -> Iterator[Contents]:
    """The arrays of a file by their paths in it, to be read inside the block."""
    module = _module(path)
    with ExitStack() as stack:
        with reading(_zarr_metadata(path) or path):
            contents = stack.enter_context(module.read(Path(path)))
        yield contents


def rewriting(path: PathLike, draft: Path, fields: Sequence[Stored]) -> AbstractContextManager[Sequence[Any]]:
    """Copy a file to `draft`, and give the arrays there that take the corrected `fields`."""
    return _module(path).rewrite(Path(path), draft, fields)


def _by_signature(path: Path) -> str | None:
    """Meshes come as NetCDF under many suffixes, such as `.ug` and `.g`."""
    if not path.is_file():
        return None
    with path.open("rb") as file:
        return "netcdf" if file.read(4) in (b"CDF\x01", b"CDF\x02", b"CDF\x05", b"\x89HDF") else None


def set_attribute(array: Any, key: str, value: Any) -> None:
    """Change an attribute of an array that `rewriting` gave."""
    for part in getattr(array, "parts", [array]):
        if hasattr(part, "setncattr"):
            part.setncattr(key, value)
        else:
            part.attrs[key] = value.tolist() if is_shared(part) else value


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
    try:
        return import_module(f"{__name__}.{layout}")
    except ModuleNotFoundError as error:
        raise InputError(f"{path} needs {error.name}. Run: pip install 'pdeguard[files]'") from None
