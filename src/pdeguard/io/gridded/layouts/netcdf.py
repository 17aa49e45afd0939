"""NetCDF 3 and 4, with groups."""

import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import netCDF4

from pdeguard.errors import InputError
from pdeguard.io.gridded.blocks import blocks
from pdeguard.io.gridded.variable import Variable, Variables


@contextmanager
def read(path: Path) -> Iterator[Variables]:
    with _open(path) as root:
        _check_length(path, root)
        yield {
            name: Variable(name, stored, stored.dimensions, _attributes(stored))
            for name, stored in _walk(root)
        }


@contextmanager
def rewrite(path: Path, draft: Path, fields: Sequence[Variable]) -> Iterator[list[Any]]:
    if all(field.keeps_encoding and not any(map(_rounds, field.attrs)) for field in fields):
        shutil.copyfile(path, draft)
    else:  # NetCDF can neither remove a variable nor change its type
        with _open(path) as old, netCDF4.Dataset(draft, "w", format=old.data_model) as new:
            _copy_group(old, new, {field.name: field for field in fields}, {})
    with _open(draft, "r+") as root:
        yield [root[field.name] for field in fields]


def _open(path: Path, mode: Any = "r") -> Any:
    root = netCDF4.Dataset(path, mode)
    root.set_auto_maskandscale(False)
    root.set_auto_chartostring(False)
    return root


def _check_length(path: Path, root: Any) -> None:
    """The library reads the lost end of a truncated NetCDF 3 file as zeros."""
    if root.data_model.startswith("NETCDF3"):
        needed = sum(stored.size * stored.dtype.itemsize for stored in root.variables.values())
        if (size := path.stat().st_size) < needed:
            raise InputError(f"{path} has {size:,} bytes, but its variables need {needed:,}. Copy it again.")


def _walk(group: Any) -> Iterator[tuple[str, Any]]:
    for stored in group.variables.values():
        yield _path(stored), stored
    for child in group.groups.values():
        yield from _walk(child)


def _path(stored: Any) -> str:
    return f"{stored.group().path}/{stored.name}".lstrip("/")


def _attributes(item: Any) -> dict[str, Any]:
    return {key: item.getncattr(key) for key in item.ncattrs()}


def _rounds(attribute: str) -> bool:
    """Whether an attribute has the library round whatever is written."""
    return attribute == "least_significant_digit" or attribute.startswith("_Quantize")


def _copy_group(old: Any, new: Any, fields: Mapping[str, Variable], types: Mapping[str, Any]) -> None:
    """Copy everything but the values of `fields`, which become floats."""
    new.setncatts(_attributes(old))
    for name, dimension in old.dimensions.items():
        new.createDimension(name, None if dimension.isunlimited() else len(dimension))
    types = {
        **types,
        **{name: new.createCompoundType(kind.dtype, name) for name, kind in old.cmptypes.items()},
        **{name: new.createVLType(kind.dtype, name) for name, kind in old.vltypes.items()},
        **{
            name: new.createEnumType(kind.dtype, name, kind.enum_dict) for name, kind in old.enumtypes.items()
        },
    }
    for stored in old.variables.values():
        if field := fields.get(_path(stored)):
            attrs = {key: value for key, value in field.corrected_attrs.items() if not _rounds(key)}
            _create(new, stored, stored.dtype if field.keeps_encoding else field.float_dtype, attrs, "native")
        else:
            kind = types.get(getattr(stored.datatype, "name", ""), stored.dtype)
            copy = _create(new, stored, kind, _attributes(stored), stored.endian())
            for index in blocks(stored.shape):
                copy[index or ...] = stored[index or ...]
    for name, child in old.groups.items():
        _copy_group(child, new.createGroup(name), fields, types)


def _create(group: Any, like: Any, kind: Any, attrs: dict[str, Any], endian: str) -> Any:
    filters, chunks = like.filters() or {}, like.chunking()
    stored = group.createVariable(
        like.name,
        kind,
        like.dimensions,
        compression=next((name for name in ("zlib", "zstd", "bzip2") if filters.get(name)), None),
        **{key: filters[key] for key in ("complevel", "shuffle", "fletcher32") if key in filters},
        chunksizes=chunks if isinstance(chunks, list) else None,
        endian=endian,
        fill_value=attrs.pop("_FillValue", None),
    )
    stored.set_auto_maskandscale(False)
    stored.set_auto_chartostring(False)
    stored.setncatts(attrs)
    return stored
