import json

import pytest
import torch

from pdeguard import InputError
from pdeguard.io import store
from pdeguard.io.atomic import replacing


@pytest.fixture
def folder(tmp_path):
    store.save(tmp_path / "model", "toy", {"size": 3}, {"weights": torch.arange(3.0)})
    return tmp_path / "model"


def test_saving_again_replaces_the_model_and_spares_other_files(folder):
    (folder / "notes.txt").write_text("mine")
    store.save(folder, "toy", {"size": 2}, {"weights": torch.ones(2)})
    config, tensors = store.load(folder, "toy")
    assert (
        config == {"size": 2} and tensors["weights"].tolist() == [1, 1] and len(list(folder.iterdir())) == 3
    )


@pytest.mark.parametrize(
    ("pattern", "damage", "message"),
    [
        ("*.safetensors", lambda data: data[:-4], "tensors-.* is missing, cut short or altered"),
        ("*.safetensors", lambda data: data[:-1] + b"\x01", "tensors-.* altered"),
        ("*.json", lambda data: data[:40], "manifest.json is missing, cut short"),
        ("*.json", lambda data: data.replace(b'"size": 3', b'"size": 4'), "manifest.json .* altered"),
        ("*.json", lambda data: b"[]", "damaged"),
        ("*.json", lambda data: json.dumps(json.loads(data) | {"format": 99}).encode(), "format 99"),
    ],
)
def test_a_damaged_or_newer_model_is_refused_by_name(folder, pattern, damage, message):
    (file,) = folder.glob(pattern)
    file.write_bytes(damage(file.read_bytes()))
    with pytest.raises(InputError, match=message):
        store.load(folder, "toy")


def test_another_kind_or_another_programs_folder_is_refused(folder, tmp_path):
    with pytest.raises(InputError, match="is a toy model"):
        store.load(folder, "control")
    (tmp_path / "manifest.json").write_text("{}")
    with pytest.raises(InputError, match="not a model's"):
        store.save(tmp_path, "toy", {}, {})


@pytest.mark.parametrize("fault", [KeyboardInterrupt, OSError(28, "No space left on device")])
def test_a_failed_write_leaves_the_old_file_or_model(folder, tmp_path, monkeypatch, fault):
    (tmp_path / "plans").write_text("old")
    with pytest.raises((KeyboardInterrupt, OSError)), replacing(tmp_path / "plans") as draft:
        draft.write_text("ha")
        raise fault
    assert (tmp_path / "plans").read_text() == "old" and len(list(tmp_path.iterdir())) == 2

    def fail(*_, **__):
        raise fault

    monkeypatch.setattr("pathlib.Path.write_text", fail)
    with pytest.raises((KeyboardInterrupt, OSError)):
        store.save(folder, "toy", {"size": 2}, {"weights": torch.ones(2)})
    assert store.load(folder, "toy")[0] == {"size": 3}
