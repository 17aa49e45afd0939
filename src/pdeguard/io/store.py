"""A model on disk: a folder with `manifest.json` and the safetensors file that it names.

The tensors are written first, under a name made from their hash, and the manifest is swapped in last.
A reader therefore sees the old model or the new one.
"""

import hashlib
import json
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor

from pdeguard.errors import InputError
from pdeguard.io.atomic import PathLike, check_output, replacing

FORMAT = 2
MANIFEST = "manifest.json"
TENSORS = re.compile(r"tensors-[0-9a-f]{16}\.safetensors")


def digest(value: Any) -> str:
    """The SHA-256 of a JSON value."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def check_folder(folder: PathLike) -> Path:
    """Refuse a place that holds something other than a model. Call it before training."""
    folder = Path(folder)
    if folder.is_file():
        raise InputError(f"{folder} is a file, and a model is a folder. Choose another output path.")
    if (folder / MANIFEST).exists() and not any(TENSORS.fullmatch(file.name) for file in folder.iterdir()):
        raise InputError(f"{folder} holds a {MANIFEST} that is not a model's. Choose another output path.")
    check_output(folder / MANIFEST)
    return folder


def save(folder: PathLike, kind: str, config: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> None:
    """Store a model of some `kind`: its JSON `config` and its tensors."""
    folder = check_folder(folder)
    data = safetensors.torch.save({key: value.detach().cpu().contiguous() for key, value in tensors.items()})
    sha256 = hashlib.sha256(data).hexdigest()
    name = f"tensors-{sha256[:16]}.safetensors"
    manifest = {"format": FORMAT, "kind": kind, "tensors": name, "sha256": sha256, "config": dict(config)}
    text = json.dumps(manifest | {"checksum": digest(manifest)}, indent=2)
    with replacing(folder / name) as draft:
        draft.write_bytes(data)
    with replacing(folder / MANIFEST) as draft:
        draft.write_text(text, encoding="utf-8")
    for file in folder.iterdir():
        if file.name != name and TENSORS.fullmatch(file.name):
            file.unlink()


def load(folder: PathLike, kind: str) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The config and tensors of a stored model, checked against their hashes."""
    folder = Path(folder)
    if not (folder / MANIFEST).is_file():
        raise InputError(
            f"{folder} is not a model: it has no {MANIFEST}. Give the folder that training wrote."
        )
    with _intact(folder, MANIFEST):
        manifest = json.loads((folder / MANIFEST).read_bytes())
        if manifest["format"] > FORMAT:
            raise InputError(
                f"The model {folder} has format {manifest['format']}, and this pdeguard reads up to "
                f"{FORMAT}. Upgrade pdeguard."
            )
        if manifest.pop("checksum") != digest(manifest) or not TENSORS.fullmatch(manifest["tensors"]):
            raise ValueError
    if manifest["kind"] != kind:
        raise InputError(f"{folder} is a {manifest['kind']} model, and this needs a {kind} model.")
    with _intact(folder, manifest["tensors"]):
        data = (folder / manifest["tensors"]).read_bytes()
        if hashlib.sha256(data).hexdigest() != manifest["sha256"]:
            raise ValueError
        return manifest["config"], safetensors.torch.load(data)


@contextmanager
def _intact(folder: Path, name: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except (ValueError, KeyError, TypeError, FileNotFoundError, safetensors.SafetensorError):
        raise InputError(
            f"The model {folder} is damaged: {name} is missing, cut short or altered. "
            "Restore the folder from a copy, or train again."
        ) from None
