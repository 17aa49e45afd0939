import io
import sys

import pytest

from pdeguard.cli import main
from pdeguard.workflows import simulate


def test_output_redirected_on_windows_holds_any_text(monkeypatch):
    """There Python writes files and pipes in the system's code page, strictly."""
    redirected = io.TextIOWrapper(io.BytesIO(), "cp1252")
    monkeypatch.setattr(sys, "stdout", redirected)
    monkeypatch.setattr(simulate, "write_simulated", lambda *_, **__: None)
    with pytest.raises(SystemExit) as stop:
        main(["simulate", "tanks", "-n", "1", "-o", "σ ≤ 1.npz"])
    redirected.flush()
    assert not stop.value.code and "σ ≤ 1.npz" in redirected.buffer.getvalue().decode()
