from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import settings

from pdeguard.cli import main

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")
torch.set_num_threads(1)

GOLDEN = Path(__file__).parents[2] / "shared" / "golden"


@pytest.fixture(scope="session")
def golden():
    """Opens a file of reference outputs by name, or skips the test."""

    def load(name):
        path = GOLDEN / f"{name}.npz"
        if not path.exists():
            pytest.skip(f"the reference outputs {path.name} are not beside this checkout")
        return dict(np.load(path))

    return load


@pytest.fixture
def kstar(monkeypatch):
    """Points the tokamak at its weights, or skips the test."""
    weights = GOLDEN.parent / "kstar"
    if not weights.is_dir():
        pytest.skip("the KSTAR weights are not beside this checkout")
    monkeypatch.setenv("PDEGUARD_KSTAR", str(weights))


@pytest.fixture
def cli(capsys):
    """Runs the command line in this process, and gives its status, out and err."""

    def run(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main([str(argument) for argument in arguments])
        out, err = capsys.readouterr()
        return SimpleNamespace(status=stop.value.code or 0, out=out, err=err)

    return run
