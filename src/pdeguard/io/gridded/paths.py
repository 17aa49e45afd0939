"""Which files are the input, where their corrected copies may be written, and what those may replace."""

import glob
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from pdeguard.errors import InputError
from pdeguard.io.atomic import PathLike, check_output
from pdeguard.io.gridded.layouts import is_zarr, layout_of

_ZARR_FILE = re.compile(r"zarr\.json|\.z(group|array|attrs|metadata)|c|(c\.)?[\d.]+|\.DS_Store")


def input_files(given: PathLike | Sequence[PathLike]) -> tuple[list[Path], bool]:
    """The files that some paths or patterns name, and whether they are a run and not one file."""
    named = [str(name) for name in ([given] if isinstance(given, str | os.PathLike) else given)]
    paths: list[Path] = []
    for name in named:
        found = [name] if Path(name).exists() else sorted(glob.glob(name), key=_naturally)  # noqa: PTH207
        if not found:
            raise InputError(f"There is no file {name}. Check the path.")
        paths += map(Path, found)
    if not paths:
        raise InputError("No input file was given.")
    return paths, len(named) > 1 or not Path(named[0]).exists()


def check_copy(output: PathLike, sources: Sequence[Path], report: PathLike | None, *, folder: bool) -> None:
    """Refuse an output, or a report, that cannot be written without harm. A run's output is a `folder`."""
    check_spares(output, report, sources)
    if folder:
        _check_folder(output, sources)
    else:
        _check_like(output, sources[0])
    if report:
        _check_apart(report, output)
        if Path(report).is_dir():
            raise InputError(f"{report} is a folder. Give the report a file name, such as drift.html.")


def check_spares(output: PathLike, report: PathLike | None, inputs: Sequence[PathLike]) -> None:
    """Refuse an output, or a report, that would change one of the inputs."""
    for written in (output, report) if report else (output,):
        _check_apart(written, *inputs)


def _naturally(name: str) -> list[int | str]:
    """`run_2` comes before `run_10`."""
    return [int(part) if k % 2 else part for k, part in enumerate(re.split(r"(\d+)", name))]


def _check_apart(output: PathLike, *inputs: PathLike) -> None:
    """Refuse an output that is an input, lies inside one or holds one, by whatever link it is reached."""
    check_output(output, *inputs)
    for source in inputs:
        here, there = Path(output).resolve(), Path(source).resolve()
        if here.is_relative_to(there) or there.is_relative_to(here):
            raise InputError(f"Writing {output} would change {source}. Choose a path apart from it.")


def _check_like(output: PathLike, source: PathLike) -> None:
    """Refuse an output that cannot have the layout of `source`, or that would replace something else."""
    path, layout = Path(output), layout_of(source)
    if layout and layout_of(path) not in (None, layout):
        raise InputError(f"The output has the format of the input, so name it like {Path(source).name}.")
    if path.is_dir() and (layout != "zarr" or not all(map(_in_store, _contents(path)))):
        raise InputError(f"{path} is a folder that holds more than an earlier output. Choose another path.")
    if path.exists() and not path.is_dir() and (layout == "zarr" or not path.is_file()):
        raise InputError(f"{path} exists, and is not an earlier output. Choose another path.")


def _check_folder(output: PathLike, sources: Sequence[Path]) -> None:
    """Refuse an output that cannot be a folder for the copies of `sources`, or that holds anything else."""
    path, named = Path(output), {source.name: source for source in sources}
    if len(named) < len(sources):
        raise InputError("Two of the input files have one name, and so would their copies. Rename one.")
    if layout_of(path) or path.is_file():
        raise InputError(f"Each of the {len(sources)} files gets a copy of its own. Name a folder with -o.")
    for entry in path.iterdir() if path.exists() else ():
        if entry.name not in named:
            raise InputError(
                f"{path} is a folder that holds more than an earlier output. Choose another path."
            )
        _check_like(entry, named[entry.name])


def _contents(folder: Path) -> Iterator[Path]:
    """What a folder holds, down through any groups and arrays of Zarr."""
    for entry in folder.iterdir():
        yield entry
        if is_zarr(entry):
            yield from _contents(entry)


def _in_store(entry: Path) -> bool:
    return is_zarr(entry.parent) and bool(is_zarr(entry) or _ZARR_FILE.fullmatch(entry.name))
