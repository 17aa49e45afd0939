import json
import multiprocessing
import os
from contextlib import nullcontext
from pathlib import Path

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
    assert config == {"size": 2} and tensors["weights"].tolist() == [1, 1]
    assert (folder / "notes.txt").exists() and len(list(folder.glob("*.safetensors"))) == 1
    assert store.read(folder, "toy").format == store.FORMAT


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


def test_a_ledger_outlives_the_model_and_a_later_format_is_not_overwritten(folder):
    store.save(folder, "toy", {"ledger": {"audits": [1]}}, {})
    store.save(folder, "other", {"size": 1}, {})
    assert store.stored_ledger(folder) == {"audits": [1]}
    manifest = folder / store.MANIFEST
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format": 99}))
    with pytest.raises(InputError, match="format 99"):
        store.save(folder, "toy", {}, {})


def count_up(folder, times):
    for _ in range(times):
        with store.locked(folder):
            size = store.load(folder, "toy")[0]["size"] + 1
            store.save(folder, "toy", {"size": size}, {"weights": torch.arange(float(size))})


@pytest.mark.skipif(not hasattr(os, "fork"), reason="fresh processes would each import torch")
def test_processes_lose_no_update_and_a_reader_sees_whole_models(folder):
    writers = [multiprocessing.get_context("fork").Process(target=count_up, args=(folder, 25)) for _ in "abc"]
    for writer in writers:
        writer.start()
    while any(writer.is_alive() for writer in writers):
        config, tensors = store.load(folder, "toy")
        assert len(tensors["weights"]) == config["size"]
    assert [writer.exitcode for writer in writers] == [0, 0, 0]
    assert store.load(folder, "toy")[0]["size"] == 3 + 75


def test_a_save_between_the_manifest_and_its_tensors_is_no_damage(folder, monkeypatch):
    read_bytes = Path.read_bytes

    def overtaken(path):
        if path.suffix == ".safetensors":
            monkeypatch.undo()
            count_up(folder, 1)
        return read_bytes(path)

    monkeypatch.setattr(Path, "read_bytes", overtaken)
    assert store.load(folder, "toy")[0] == {"size": 4}


def test_reading_writes_nothing_so_a_read_only_folder_opens(folder):
    (folder / store.LOCK).unlink(missing_ok=True)
    before = sorted(folder.iterdir())
    folder.chmod(0o555)
    try:
        assert store.load(folder, "toy")[0] == {"size": 3} and sorted(folder.iterdir()) == before
    finally:
        folder.chmod(0o755)


@pytest.mark.parametrize("fails", [False, True])
def test_a_folder_is_replaced_under_the_rules_of_windows(tmp_path, monkeypatch, fails):
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / "old").touch()
    rename = os.rename

    def windows(source, target):
        if Path(target).is_dir() or (fails and Path(source, "new").exists()):
            raise PermissionError(13, "[WinError 5] Access is denied")
        rename(source, target)

    monkeypatch.setattr(os, "rename", windows)
    monkeypatch.setattr(os, "replace", windows)
    with pytest.raises(PermissionError) if fails else nullcontext(), replacing(tmp_path / "out") as draft:
        draft.mkdir()
        (draft / "new").touch()
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["old" if fails else "new", "out"]
