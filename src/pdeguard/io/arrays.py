"""Named arrays in `.npz`, HDF5, NetCDF and MATLAB files. The suffix chooses the format."""

import math
import zipfile
import zlib
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from pdeguard.errors import InputError
from pdeguard.io.atomic import PathLike, check_output, replacing
from pdeguard.io.raw.hdf5 import hdf5_datasets
from pdeguard.io.raw.netcdf import netcdf_attributes, netcdf_variables, open_netcdf
from pdeguard.io.raw.truncation import npz_headers

Arrays = dict[str, np.ndarray]

HDF5_SUFFIXES = (".h5", ".hdf5")
ARRAY_SUFFIXES = (".npz", *HDF5_SUFFIXES, ".nc", ".mat")
TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".dat", ".parquet", ".xlsx")
MAX_BYTES = 16 * 2**30
HDF5_WRITING = {"rdcc_nbytes": 0}  # HDF5 crashes if its cached chunks meet a full disk
MATLAB_VECTORS = "pdeguard_vectors"  # lists the arrays that have one axis, since MATLAB gives each two
_PACKAGES = {
    ".npz": (),
    **dict.fromkeys((*HDF5_SUFFIXES, ".mat"), ("h5py",)),
    ".nc": ("netCDF4",),
    ".xlsx": ("pyarrow", "duckdb", "python_calamine", "openpyxl"),
}
_UNREADABLE = (
    OSError,
    ValueError,
    KeyError,
    EOFError,
    RuntimeError,
    TypeError,
    AttributeError,
    zipfile.BadZipFile,
    zlib.error,
)


def check_suffix(path: PathLike, suffixes: Collection[str] = ARRAY_SUFFIXES) -> str:
    """The lower-case suffix of a path, if it is a format that can be used. Call it before the work starts."""
    suffix = Path(path).suffix.lower()
    if suffix not in suffixes:
        raise InputError(f"Cannot tell the format of {path} by its suffix. Use one of {', '.join(suffixes)}.")
    for package in _PACKAGES.get(suffix, ("pyarrow", "duckdb")):
        if find_spec(package) is None:
            raise InputError(f"{suffix} files need {package}. Run: pip install 'pdeguard[files]'")
    return suffix


def check_destination(path: PathLike, suffixes: Collection[str] = ARRAY_SUFFIXES, *inputs: object) -> str:
    """As `check_suffix`, for a file that is to be written, and must be none of the `inputs`."""
    if check_output(path, *inputs).is_dir():
        raise InputError(f"{path} is a folder. Choose another output path.")
    return check_suffix(path, suffixes)


def check_size(source: PathLike, size: int) -> None:
    """Refuse data that would take more than `MAX_BYTES` of memory."""
    if size > MAX_BYTES:
        raise InputError(
            f"{source} would take {size / 2**30:,.1f} GiB of memory, and the limit is "
            f"{MAX_BYTES / 2**30:g} GiB. Use a part of the data."
        )


@contextmanager
def reading(path: PathLike) -> Iterator[None]:
    """Turn the ways in which a file fails to decode into one message."""
    if not Path(path).is_file():
        raise InputError(f"There is no file {path}. Check the path.")
    try:
        yield
    except InputError:
        raise
    except _UNREADABLE as error:
        cause = str(error).strip().partition("\n")[0]
        raise InputError(
            f"Cannot read {path} ({cause}). If it is damaged, or not in the format that its name says, "
            "export it again."
        ) from None


def read_arrays(path: PathLike) -> Arrays:
    """Every array of a file, by lower-case name. One inside an HDF5 group is named `group/name`."""
    reader = {".npz": _read_npz, ".nc": _read_netcdf, ".mat": _read_matlab}.get(
        check_suffix(path), _read_hdf5
    )
    with reading(path):
        stored = reader(path)
    arrays: Arrays = {}
    for name, array in stored.items():
        if name.lower() in arrays:
            raise InputError(f"{path} has two arrays named {name.lower()!r} but for letter case. Rename one.")
        arrays[name.lower()] = _native(array)
    return arrays


def read_dimensions(path: PathLike) -> dict[str, tuple[str, ...]]:
    """The lower-case names of each array's axes. Only NetCDF files have them."""
    if check_suffix(path) != ".nc":
        return {}
    with reading(path), open_netcdf(path) as root:
        variables = netcdf_variables(root).items()
        return {name.lower(): tuple(map(str.lower, array.dimensions)) for name, array in variables}


def write_arrays(path: PathLike, arrays: Mapping[str, ArrayLike]) -> None:
    """Store arrays of numbers, booleans or text. The file is replaced whole or not at all."""
    writer = {".npz": _write_npz, ".nc": _write_netcdf, ".mat": _write_matlab}.get(
        check_destination(path), _write_hdf5
    )
    with replacing(path) as draft:
        writer(draft, {name: _native(np.asarray(array)) for name, array in arrays.items()})


def joined(pieces: Iterable[Arrays]) -> Arrays:
    """Pieces of runs or plans as one set of arrays."""
    parts = list(pieces)
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def require(arrays: Collection[str], names: Iterable[str], source: PathLike) -> None:
    """Refuse a `source` that lacks any of `names`."""
    if missing := [name for name in names if name not in arrays]:
        raise InputError(
            f"{source} has no array {' or '.join(map(repr, missing))}. "
            f"It holds: {', '.join(map(repr, arrays)) or 'nothing'}. Add or rename the arrays."
        )


def as_array(value: Any) -> np.ndarray:
    """`np.asarray`, also for a tensor that is on a GPU or has a gradient. Masked values become NaN.

    Both hold for the items of a list too.
    """
    if isinstance(value, list | tuple) and any(not np.isscalar(item) for item in value):
        return np.asarray([as_array(item) for item in value])
    if np.ma.is_masked(value):
        return np.where(np.ma.getmask(value), np.nan, value)
    return np.asarray(value.detach().cpu() if hasattr(value, "detach") else value)


def numeric(array: ArrayLike, name: str, *, allow_nan: bool = False) -> np.ndarray:
    """Finite real numbers, as float32 or float64. With `allow_nan`, NaN may stand for an absent value."""
    array = as_array(array)
    if array.dtype.kind not in "biuf":
        held = {"U": "text", "S": "text", "c": "complex numbers"}.get(array.dtype.kind, array.dtype.name)
        raise InputError(f"`{name}` holds {held}, and must hold real numbers.")
    if array.dtype not in (np.float32, np.float64):
        array = array.astype(np.float64)
    bad = np.isinf(array) if allow_nan else ~np.isfinite(array)
    if bad.any():
        first = [int(index) for index in np.unravel_index(bad.argmax(), bad.shape)]
        raise InputError(
            f"`{name}` is {'infinite' if allow_nan else 'NaN or infinite'} in {bad.sum():,} of its "
            f"{bad.size:,} values, first at index {first}. Repair or remove them."
        )
    return array


def without_infinities(array: Any) -> Any:
    """NaN in their place: an outcome that blew up is as unknown as a missing one."""
    array = as_array(array)
    return np.where(np.isinf(array), np.nan, array) if array.dtype.kind == "f" else array


def _native(array: np.ndarray) -> np.ndarray:
    """Text as Unicode, and numbers in this machine's byte order."""
    if array.dtype.kind in "OS":
        text = [item.decode(errors="replace") if isinstance(item, bytes) else item for item in array.flat]
        return np.array(text, dtype=object).astype(str).reshape(array.shape)
    return array.astype(array.dtype.newbyteorder("="), copy=False)


def _check_claims(path: PathLike, arrays: Iterable[Any]) -> None:
    """Any type but float32 counts as the float64 that it becomes, at least."""
    sizes = ((math.prod(array.shape), np.dtype(array.dtype)) for array in arrays)
    check_size(
        path, sum(count * (4 if dtype.char == "f" else max(dtype.itemsize, 8)) for count, dtype in sizes)
    )


def _read_npz(path: PathLike) -> Arrays:
    with zipfile.ZipFile(path) as archive:
        headers = npz_headers(archive)
        if pickled := [name for name, header in headers.items() if header.dtype.hasobject]:
            raise InputError(
                f"{pickled[0]!r} in {path} holds pickled Python objects, which are never loaded. "
                "Save it as numbers or text of one shape."
            )
        _check_claims(path, headers.values())
        return {
            name: np.lib.format.read_array(archive.open(f"{name}.npy"), allow_pickle=False)
            for name in headers
        }


def _write_npz(path: Path, arrays: Arrays) -> None:
    with zipfile.ZipFile(path, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
                np.lib.format.write_array(file, array, allow_pickle=False)


def _read_hdf5(path: PathLike) -> Arrays:
    import h5py

    from pdeguard.io.cf_decoding import decode

    with h5py.File(path, "r") as file:
        datasets = hdf5_datasets(file)
        _check_claims(path, datasets.values())
        return {name: decode(dataset) for name, dataset in datasets.items()}


def _write_hdf5(path: Path, arrays: Arrays) -> None:
    import h5py

    with h5py.File(path, "w") as file:
        for name, array in arrays.items():
            file[name] = array.astype(h5py.string_dtype()) if array.dtype.kind == "U" else array


def _read_matlab(path: PathLike) -> Arrays:
    """Numbers and text, with the fields of a struct as `struct/field`."""
    import h5py
    from scipy.io import matlab

    if h5py.is_hdf5(path):  # version 7.3, which stores the axes in reverse
        return {name: array.T for name, array in _read_hdf5(path).items() if not name.startswith("#")}

    def flattened(name: str, array: Any) -> Iterator[tuple[str, np.ndarray]]:
        if isinstance(array, np.ndarray) and array.dtype.names and array.size == 1:
            for field in array.dtype.names:
                yield from flattened(f"{name}/{field}", array[field].item())
        elif isinstance(array, np.ndarray) and array.dtype == object:  # a cell array, which may hold labels
            if all(np.asarray(cell).dtype.kind == "U" for cell in array.flat):
                yield name, np.array(["".join(cell.flat) for cell in array.flat])
        elif isinstance(array, np.ndarray) and array.dtype.kind in "biufcU":
            yield name, np.char.rstrip(array) if array.dtype.kind == "U" else array

    try:
        check_size(path, sum(8 * math.prod(shape) for _, shape, _ in matlab.whosmat(path)))
        stored = matlab.loadmat(path)
    except (matlab.MatReadError, IndexError) as error:
        raise ValueError(error) from None
    arrays = dict(pair for item in stored.items() if item[0][:2] != "__" for pair in flattened(*item))
    vectors = set(arrays.pop(MATLAB_VECTORS, ()))
    return {name: array.ravel() if name in vectors else array for name, array in arrays.items()}


def _write_matlab(path: Path, arrays: Arrays) -> None:
    from scipy.io import savemat

    arrays = arrays | {MATLAB_VECTORS: np.array([name for name in arrays if arrays[name].ndim == 1], str)}
    cells = {name: array.astype(object) for name, array in arrays.items() if array.dtype.kind == "U"}
    savemat(path, arrays | cells, appendmat=False, long_field_names=True, oned_as="column")


def _read_netcdf(path: PathLike) -> Arrays:
    import netCDF4

    from pdeguard.io.cf_decoding import decode

    with open_netcdf(path) as root:
        variables = netcdf_variables(root)
        _check_claims(path, variables.values())
        arrays = {name: decode(variable) for name, variable in variables.items()}
        for name, variable in variables.items():  # what the format has no type for
            if variable.dtype == "S1" and variable.ndim:
                arrays[name] = netCDF4.chartostring(arrays[name], getattr(variable, "_Encoding", "utf-8"))
            elif netcdf_attributes(variable).get("dtype") == "bool":
                arrays[name] = arrays[name].astype(bool)
        return arrays


def _write_netcdf(path: Path, arrays: Arrays) -> None:
    import xarray

    variables = {name: ([f"{name}_{k}" for k in range(array.ndim)], array) for name, array in arrays.items()}
    xarray.Dataset(variables).to_netcdf(path, engine="netcdf4")
