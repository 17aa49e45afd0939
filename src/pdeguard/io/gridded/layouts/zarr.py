"""Zarr stores of versions 2 and 3, with the attributes that xarray writes."""

import asyncio
import base64
import json
import os
import shutil
import struct
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import zarr
from zarr.core.sync import sync

from pdeguard.io.cf_decoding import attributes
from pdeguard.io.gridded.stored import ROOT, UNNAMED, Contents, Stored


@contextmanager
def read(path: Path) -> Iterator[Contents]:
    root = zarr.open(path.resolve(), mode="r")
    members = [(UNNAMED, root)] if isinstance(root, zarr.Array) else root.members(max_depth=None)
    arrays = {name: item for name, item in members if isinstance(item, zarr.Array)}
    yield {ROOT: Stored(ROOT, attrs=dict(root.attrs))} | {
        name: _stored(name, arrays[name]) for name in sorted(arrays)
    }


@contextmanager
def rewrite(path: Path, draft: Path, fields: Sequence[Stored]) -> Iterator[list[Any]]:
    replaced = [path / field.data.path for field in fields]
    consolidated = []
    for name, _, files in os.walk(path, followlinks=True):
        if any(Path(name).is_relative_to(array) for array in replaced):
            continue
        folder = draft / Path(name).relative_to(path)
        folder.mkdir()
        for file in files:
            shutil.copyfile(Path(name, file), folder / file)
        if _is_consolidated(folder):
            consolidated.append(folder)
    try:
        yield [_create(draft, field) for field in fields]
    except BaseException:
        sync(_writes_ended())  # or they would go on filling the draft while it is removed
        raise
    for field in fields:
        for unfinished in (draft / field.data.path).rglob("*.partial"):  # left by a worker that died
            unfinished.unlink()
    with warnings.catch_warnings(action="ignore"):  # that version 3 has no standard for what the input did
        for folder in reversed(consolidated):
            zarr.consolidate_metadata(folder)


async def _writes_ended() -> None:
    await asyncio.gather(*asyncio.all_tasks() - {asyncio.current_task()}, return_exceptions=True)


def _stored(name: str, array: Any) -> Stored:
    attrs = attributes(array)
    dims = getattr(array.metadata, "dimension_names", None) or attrs.get("_ARRAY_DIMENSIONS")
    fill = array.fill_value if array.dtype.kind in "iuf" else None
    if array.metadata.zarr_format == 2:
        # xarray keeps its marker there. Zero is the library's default, unless the values are packed.
        if fill is not None and (fill != 0 or "scale_factor" in attrs):
            attrs.setdefault("_FillValue", fill)
    elif isinstance(attrs.get("_FillValue"), str) and array.dtype.kind == "f":
        attrs["_FillValue"] = struct.unpack("<d", base64.b64decode(attrs["_FillValue"]))[0]
    return Stored(name, array, tuple(dims) if dims and all(dims) else None, attrs)


def _is_consolidated(folder: Path) -> bool:
    metadata = folder / "zarr.json"
    if metadata.is_file():
        return bool(json.loads(metadata.read_bytes()).get("consolidated_metadata"))
    return (folder / ".zmetadata").is_file()


def _create(draft: Path, field: Stored) -> Any:
    """An array like the field's, without its filters: most of them round."""
    old, version = field.data, field.data.metadata.zarr_format
    attrs = dict(old.attrs)
    if not field.keeps_encoding:
        attrs = {
            key: value.tolist() if isinstance(value, np.ndarray | np.generic) else value
            for key, value in field.corrected_attrs.items()
            if key not in ("_FillValue", "missing_value")  # JSON has no NaN, and NaN needs no marker
        }
    return zarr.create_array(
        draft,
        name=old.path or None,
        shape=old.shape,
        dtype=field.corrected_dtype,
        chunks=old.chunks,
        shards=old.shards,
        filters=None,
        compressors=old.compressors or None,
        fill_value=old.fill_value if field.keeps_encoding else np.nan,
        attributes=attrs,
        zarr_format=version,
        **({"dimension_names": old.metadata.dimension_names} if version == 3 else {"order": old.order}),
    )
