"""HDF5. The root's keys tell PDEBench and The Well from a plain file."""

import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import h5py

from pdeguard.io.arrays import HDF5_WRITING
from pdeguard.io.gridded.variable import Variable, Variables, with_fill

from . import pdebench, well


@contextmanager
def read(path: Path) -> Iterator[Variables]:
    with h5py.File(path, "r") as file:
        items: dict[str, Any] = {}
        file.visititems(items.__setitem__)
        variables = {
            name: Variable(name, item, _dimensions(item), _attributes(item))
            for name, item in items.items()
            if getattr(item, "shape", None) is not None
        }
        yield well.label(variables, file) if well.matches(file) else pdebench.label(variables)


@contextmanager
def rewrite(path: Path, draft: Path, fields: Sequence[Variable]) -> Iterator[list[Any]]:
    shutil.copyfile(path, draft)
    with h5py.File(draft, "r+", **HDF5_WRITING) as file:
        yield [
            pdebench.Stack([_writable(file, field, part.name) for part in field.data.parts])
            if isinstance(field.data, pdebench.Stack)
            else _writable(file, field, field.name)
            for field in fields
        ]


def _attributes(dataset: Any) -> Mapping[str, Any]:
    return with_fill(dataset.attrs, dataset.fillvalue if dataset.dtype.kind in "iuf" else None)


def _dimensions(dataset: Any) -> tuple[str, ...] | None:
    if "DIMENSION_LIST" not in dataset.attrs and "DIMENSION_LABELS" not in dataset.attrs:
        return None
    names = tuple(
        axis.label or (axis[0].name.rpartition("/")[2] if len(axis) else "") for axis in dataset.dims
    )
    return names if all(names) else None


def _writable(file: Any, field: Variable, name: str) -> Any:
    """The dataset itself, or a new one where it would round its values or keeps them in other files."""
    old = file[name]
    if field.keeps_encoding and old.scaleoffset is None and not old.is_virtual and not old.external:
        return old
    attrs = Variable(name, old, attrs=old.attrs).corrected_attrs
    scales = [axis.values() for axis in old.dims]
    for axis, attached in zip(old.dims, scales, strict=True):
        for scale in attached:
            axis.detach_scale(scale)
    storage = ("chunks", "compression", "compression_opts", "shuffle", "fletcher32")
    options = {key: getattr(old, key) for key in storage} | ({"maxshape": old.maxshape} if old.chunks else {})
    del file[name]
    new = file.create_dataset(name, old.shape, field.float_dtype, **options)
    new.attrs.update({key: value for key, value in attrs.items() if key != "DIMENSION_LIST"})
    for axis, attached in zip(new.dims, scales, strict=True):
        for scale in attached:
            axis.attach_scale(scale)
    return new
