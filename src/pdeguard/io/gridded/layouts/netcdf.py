"""NetCDF 3 and 4, with groups."""

import math
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import netCDF4

from pdeguard.io.cf_decoding import attributes
from pdeguard.io.gridded.blocks import MOST_VALUES, blocks, check_count
from pdeguard.io.gridded.stored import ROOT, Contents, Stored
from pdeguard.io.raw.netcdf import netcdf_attributes, netcdf_variables, open_netcdf


@contextmanager
def read(path: Path) -> Iterator[Contents]:
    with open_netcdf(path) as root:
        yield {ROOT: Stored(ROOT, attrs=netcdf_attributes(root))} | {
            name: Stored(name, stored, stored.dimensions, attributes(stored))
            for name, stored in netcdf_variables(root).items()
        }


@contextmanager
def rewrite(path: Path, draft: Path, fields: Sequence[Stored]) -> Iterator[list[Any]]:
    if all(field.keeps_encoding and not any(map(_rounds, field.attrs)) for field in fields):
        shutil.copyfile(path, draft)
    else:  # NetCDF can neither remove a variable nor change its type
        with open_netcdf(path) as old, netCDF4.Dataset(draft, "w", format=old.data_model) as new:
            _copy_group(old, new, {field.name: field for field in fields}, {})
    with open_netcdf(draft, "r+") as root:
        yield [root[field.name] for field in fields]


def _path(stored: Any) -> str:
    return f"{stored.group().path}/{stored.name}".lstrip("/")


def _rounds(attribute: str) -> bool:
    """Whether an attribute has the library round whatever is written."""
    return attribute == "least_significant_digit" or attribute.startswith("_Quantize")


def _copy_group(old: Any, new: Any, fields: Mapping[str, Stored], types: Mapping[str, Any]) -> None:
    """Copy everything but the values of `fields`, which become floats."""
    new.setncatts(netcdf_attributes(old))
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
            _create(new, stored, field.corrected_dtype, attrs, "native")
        else:
            kind = types.get(getattr(stored.datatype, "name", ""), stored.dtype)
            copy = _create(new, stored, kind, netcdf_attributes(stored), stored.endian())
            _copy_values(Stored(stored.name, stored), copy)
    for name, child in old.groups.items():
        _copy_group(child, new.createGroup(name), fields, types)


def _copy_values(old: Stored, new: Any) -> None:
    check_count(old.name, math.prod(old.shape), MOST_VALUES, "values")
    if isinstance(kind := new.datatype, netCDF4.EnumType):  # or the library would refuse its own fill value
        kind.enum_dict = {**kind.enum_dict, "": int(netCDF4.default_fillvals[kind.dtype.str[1:]])}
    for index in blocks(old.shape, grain=old.chunks):
        new[index or ...] = old.data[index or ...]


def _compression(filters: Mapping[str, Any]) -> dict[str, Any]:
    """The options that compress a new variable as `filters` says that an old one is."""
    options = {key: filters[key] for key in ("complevel", "shuffle", "fletcher32") if key in filters}
    if blosc := filters.get("blosc"):
        return options | {"compression": blosc["compressor"], "blosc_shuffle": blosc["shuffle"]}
    if szip := filters.get("szip"):
        return {
            "compression": "szip",
            "szip_coding": szip["coding"],
            "szip_pixels_per_block": szip["pixels_per_block"],
        }
    return options | {"compression": next(filter(filters.get, ("zlib", "zstd", "bzip2")), None)}


def _create(group: Any, like: Any, kind: Any, attrs: dict[str, Any], endian: str) -> Any:
    chunks = like.chunking()
    stored = group.createVariable(
        like.name,
        kind,
        like.dimensions,
        **_compression(like.filters() or {}),
        chunksizes=chunks if isinstance(chunks, list) else None,
        endian=endian,
        fill_value=attrs.pop("_FillValue", None),
    )
    stored.set_auto_maskandscale(False)
    stored.set_auto_chartostring(False)
    stored.setncatts(attrs)
    return stored
