"""A model on disk: a folder with `manifest.json` and the safetensors file that it names.

The tensors are written first, under a name made from their hash, and the manifest is swapped in last.
A reader therefore sees the old model or the new one. Writers take turns, under a lock.
A config's `ledger` belongs to the folder, and outlives the model that is stored there.
"""

import hashlib
import json
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
from filelock import FileLock
from torch import Tensor

from pdeguard.errors import InputError
from pdeguard.io.atomic import PathLike, check_output, patiently, replacing

FORMAT = 3
MANIFEST, LOCK, LEDGER = "manifest.json", ".lock", "ledger"
TENSORS = re.compile(r"tensors-[0-9a-f]{16}\.safetensors")
DAMAGE = (ValueError, KeyError, TypeError, FileNotFoundError, safetensors.SafetensorError)


class StoredModel(NamedTuple):
    """A model as it was saved, and the number of the format that it was saved in."""

    config: dict[str, Any]
    tensors: dict[str, Tensor]
    format: int


def digest(value: Any) -> str:
    """The SHA-256 of a JSON value."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def check_folder(folder: PathLike) -> Path:
    """Refuse a place that holds something other than a model. Call it before training."""
    folder = Path(folder)
    if folder.is_file():
        raise InputError(f"{folder} is a file, and a model is a folder. Choose another output path.")
    if (folder / MANIFEST).exists():
        try:
            _manifest(folder)  # which refuses a later format, whose ledger could not be kept
        except InputError:
            raise
        except DAMAGE:
            if not any(TENSORS.fullmatch(file.name) for file in folder.iterdir()):
                raise InputError(
                    f"{folder} holds a {MANIFEST} that is not a model's. Choose another output path."
                ) from None
    check_output(folder / MANIFEST)
    return folder


@contextmanager
def locked(folder: PathLike) -> Iterator[None]:
    """Keep other writers out of a folder, waiting for any that is in it. A thread may nest these.

    Hold it from reading a model to saving the changed one. The system frees it if the process dies.
    """
    folder = check_folder(folder).resolve()
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / LOCK, mode=0o666, is_singleton=True):  # for all who share the folder
        yield


def save(folder: PathLike, kind: str, config: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> None:
    """Store a model of some `kind`: its JSON `config` and its tensors.

    The folder's ledger stays, unless `config` brings one.
    """
    data = safetensors.torch.save({key: value.detach().cpu().contiguous() for key, value in tensors.items()})
    sha256 = hashlib.sha256(data).hexdigest()
    folder, name = Path(folder), f"tensors-{sha256[:16]}.safetensors"
    with locked(folder):
        if ledger := stored_ledger(folder):
            config = {LEDGER: ledger, **config}
        manifest = {"format": FORMAT, "kind": kind, "tensors": name, "sha256": sha256, "config": dict(config)}
        text = json.dumps(manifest | {"checksum": digest(manifest)}, indent=2)
        with replacing(folder / name) as draft:
            draft.write_bytes(data)
        with replacing(folder / MANIFEST) as draft:
            draft.write_text(text, encoding="utf-8")
        for file in folder.iterdir():
            if file.name != name and TENSORS.fullmatch(file.name):
                with suppress(PermissionError):  # Windows, while it is being read; the next save removes it
                    file.unlink()


def read(folder: PathLike, kind: str) -> StoredModel:
    """A stored model of some `kind`, checked against its hashes. It takes no lock, and writes nothing."""
    folder = Path(folder)
    if not (folder / MANIFEST).is_file():
        raise InputError(
            f"{folder} is not a model: it has no {MANIFEST}. Give the folder that training wrote."
        )
    while True:
        version = _version(folder)
        with _intact(folder, MANIFEST):
            manifest = _manifest(folder)
        if manifest["kind"] != kind:
            raise InputError(f"{folder} is a {manifest['kind']} model, and this needs a {kind} model.")
        with _intact(folder, manifest["tensors"]):
            try:
                data = patiently((folder / manifest["tensors"]).read_bytes)
            except FileNotFoundError:
                if _version(folder) != version:  # a save came between the manifest and its tensors
                    continue
                raise
            if hashlib.sha256(data).hexdigest() != manifest["sha256"]:
                raise ValueError
            return StoredModel(manifest["config"], safetensors.torch.load(data), manifest["format"])


def load(folder: PathLike, kind: str) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The config and the tensors of `read`, for a kind of model that is the same in every format."""
    return read(folder, kind)[:2]


def stored_ledger(folder: PathLike) -> dict[str, Any]:
    """The ledger in a folder's manifest, whatever its kind of model. Empty if there is none to be read."""
    try:
        return dict(_manifest(Path(folder))["config"].get(LEDGER, {}))
    except InputError:
        raise
    except DAMAGE:
        return {}


def _manifest(folder: Path) -> dict[str, Any]:
    manifest: dict[str, Any] = json.loads(patiently((folder / MANIFEST).read_bytes))
    if manifest["format"] > FORMAT:
        raise InputError(
            f"The model {folder} has format {manifest['format']}, and this pdeguard reads up to "
            f"{FORMAT}. Upgrade pdeguard."
        )
    if manifest.pop("checksum") != digest(manifest) or not TENSORS.fullmatch(manifest["tensors"]):
        raise ValueError
    return manifest


def _version(folder: Path) -> tuple[int, int]:
    status = (folder / MANIFEST).stat()
    return status.st_ino, status.st_mtime_ns


@contextmanager
def _intact(folder: Path, name: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except DAMAGE:
        raise InputError(
            f"The model {folder} is damaged: {name} is missing, cut short or altered. "
            "Restore the folder from a copy, or train again."
        ) from None
