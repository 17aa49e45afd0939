"""Where a corrected copy may be written, and how it takes the place of an earlier one."""

import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from pdeguard.errors import InputError
from pdeguard.io.atomic import PathLike, check_output, replacing

from . import is_zarr, layout_of

_ZARR_FILE = re.compile(r"zarr\.json|\.z(group|array|attrs|metadata)|c|(c\.)?[\d.]+|\.DS_Store")


def check_apart(output: PathLike, *inputs: PathLike) -> None:
    """Refuse an output that is an input, lies inside one or holds one, by whatever link it is reached."""
    check_output(output, *inputs)
    for source in inputs:
        here, there = Path(output).resolve(), Path(source).resolve()
        if here.is_relative_to(there) or there.is_relative_to(here):
            raise InputError(f"Writing {output} would change {source}. Choose a path apart from it.")


def check_like(output: PathLike, source: PathLike) -> None:
    """Refuse an output that cannot have the layout of `source`, or that would replace something else."""
    path, layout = Path(output), layout_of(source)
    if layout_of(path) not in (None, layout):
        raise InputError(f"The output has the format of the input, so name it like {Path(source).name}.")
    if path.is_dir() and (layout != "zarr" or not all(map(_in_store, _contents(path)))):
        raise InputError(f"{path} is a folder that holds more than an earlier output. Choose another path.")
    if path.exists() and not path.is_dir() and (layout == "zarr" or not path.is_file()):
        raise InputError(f"{path} exists, and is not an earlier output. Choose another path.")


@contextmanager
def replacing_any(path: PathLike) -> Iterator[Path]:
    """As `replacing`, for a folder too. The old folder goes only once the new one is in place."""
    path, aside = Path(path).resolve(), None
    try:
        with replacing(path) as draft:
            yield draft
            if path.is_dir():
                aside = Path(tempfile.mkdtemp(dir=path.parent, prefix=f".{path.name}.old."))
                path.replace(aside)
    finally:
        if aside and path.exists():
            shutil.rmtree(aside)
        elif aside:
            aside.replace(path)


def _contents(folder: Path) -> Iterator[Path]:
    """What a folder holds, down through any groups and arrays of Zarr."""
    for entry in folder.iterdir():
        yield entry
        if is_zarr(entry):
            yield from _contents(entry)


def _in_store(entry: Path) -> bool:
    return is_zarr(entry.parent) and bool(is_zarr(entry) or _ZARR_FILE.fullmatch(entry.name))
