"""HDF5. The root's keys tell PDEBench and The Well from a plain file."""

import posixpath
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Any

import h5py

from pdeguard.io.arrays import HDF5_WRITING
from pdeguard.io.cf_decoding import attributes
from pdeguard.io.gridded.stored import ALIAS, ROOT, SCALE_OF, Contents, Stored
from pdeguard.io.raw.hdf5 import hdf5_datasets

from . import hdf5_pdebench, hdf5_well


@contextmanager
def read(path: Path) -> Iterator[Contents]:
    with h5py.File(path, "r") as file:
        contents = datasets(file)
        yield hdf5_well.label(contents, file) if hdf5_well.matches(file) else hdf5_pdebench.label(contents)


@contextmanager
def rewrite(path: Path, draft: Path, fields: Sequence[Stored]) -> Iterator[list[Any]]:
    shutil.copyfile(path, draft)
    with h5py.File(path, "r") as source, h5py.File(draft, "r+", **HDF5_WRITING) as file:
        _anchor_links(source, file, set())
        yield [
            hdf5_pdebench.StackedSeeds(
                [_writable(source, file, field, part.name) for part in field.data.parts]
            )
            if isinstance(field.data, hdf5_pdebench.StackedSeeds)
            else _writable(source, file, field, field.name)
            for field in fields
        ]


def datasets(file: Any) -> dict[str, Stored]:
    """Every dataset, with the axis names and the coordinates that its dimension scales give."""
    contents, seen = {ROOT: Stored(ROOT, attrs=dict(file.attrs))}, set()
    found = hdf5_datasets(file)
    for name in sorted(found, key=lambda name: isinstance(file.get(name, getlink=True), h5py.SoftLink)):
        item = found[name]
        contents[name] = Stored(
            name, item, None, attributes(item) | ({ALIAS: True} if item.id in seen else {})
        )
        seen.add(item.id)
    for name, item in found.items():
        if "DIMENSION_LIST" in item.attrs or "DIMENSION_LABELS" in item.attrs:
            _name_axes(contents, name)
    return contents


def _name_axes(contents: dict[str, Stored], name: str) -> None:
    """An axis is named by its label, or else by its scale. The scale is its coordinate under either name."""
    axes = contents[name].data.dims
    scales = [axis[0] if len(axis) else None for axis in axes]
    dims = [
        axis.label or ("" if scale is None else posixpath.basename(scale.name))
        for axis, scale in zip(axes, scales, strict=True)
    ]
    if complete := all(dims) and len(set(dims)) == len(dims):
        contents[name] = replace(contents[name], dims=tuple(dims))
    for position, (dim, scale) in enumerate(zip(dims, scales, strict=True)):
        if scale is None or scale.ndim != 1:
            continue
        path = posixpath.join(posixpath.dirname(name), dim)
        if b"not a netCDF variable" in bytes(scale.attrs.get("NAME", b"")):  # a dimension with no coordinate
            contents.pop(scale.name[1:], None)
        elif path != name:
            attrs = attributes(scale) | {SCALE_OF: position}
            contents[path] = Stored(path, scale, (dim,) if complete else None, attrs)


def _link_to(item: Any) -> Any:
    return h5py.ExternalLink(str(Path(item.file.filename).resolve()), item.name)


def _anchor_links(old: Any, new: Any, seen: set[Any]) -> None:
    """Give links to other files their full paths, since the copy may be written in another folder."""
    seen.add(old.id)
    for name in old:
        link, item = old.get(name, getlink=True), old[name]
        if isinstance(link, h5py.ExternalLink):
            del new[name]
            new[name] = _link_to(item)
        elif isinstance(link, h5py.HardLink) and isinstance(item, h5py.Group) and item.id not in seen:
            _anchor_links(item, new[name], seen)


def _take_in_groups(source: Any, file: Any, name: str) -> None:
    """Make the groups above a dataset the copy's own, so that nothing is written to a linked file."""
    for path in map(str, reversed(PurePosixPath(name.strip("/")).parents[:-1])):
        if source[path].file != source and not isinstance(file.get(path, getlink=True), h5py.HardLink):
            del file[path]
            group = file.create_group(path)
            group.attrs.update(source[path].attrs)
            group.update({child: _link_to(item) for child, item in source[path].items()})


def _writable(source: Any, file: Any, field: Stored, name: str) -> Any:
    """The dataset itself, or a new one where it would round its values or keeps them in other files."""
    _take_in_groups(source, file, name)
    linked = source[name].file != source
    old = (source if linked else file)[name]
    if field.keeps_encoding and old.scaleoffset is None and not (linked or old.is_virtual or old.external):
        return old
    attrs = Stored(name, old, attrs=dict(old.attrs)).corrected_attrs
    scales = [axis.values() for axis in old.dims]
    for axis, attached in zip(old.dims, () if linked else scales, strict=False):
        for scale in attached:
            axis.detach_scale(scale)
    storage = ("chunks", "compression", "compression_opts", "shuffle", "fletcher32")
    options = {key: getattr(old, key) for key in storage} | ({"maxshape": old.maxshape} if old.chunks else {})
    options |= {"fillvalue": old.fillvalue} if field.keeps_encoding else {}
    del file[name]
    new = file.create_dataset(name, old.shape, field.corrected_dtype, **options)
    new.attrs.update({key: value for key, value in attrs.items() if key != "DIMENSION_LIST"})
    for axis, attached in zip(new.dims, scales, strict=True):
        for scale in attached:
            axis.attach_scale(_take_in_scale(new.parent, scale) if linked else scale)
    return new


def _take_in_scale(group: Any, scale: Any) -> Any:
    """A copy of another file's scale, since a dataset can have only those of its own."""
    name = posixpath.basename(scale.name)
    if not isinstance(link := group.get(name, getlink=True), h5py.HardLink):
        if link is not None:
            del group[name]
        attrs = {key: value for key, value in scale.attrs.items() if key != "REFERENCE_LIST"}
        group.create_dataset(name, data=scale[...]).attrs.update(attrs)
    return group[name]
