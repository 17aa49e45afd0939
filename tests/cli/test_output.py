import io
import sys

import pytest
from rich.text import Text
from typer.main import get_command

from pdeguard.cli import app, main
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


def test_no_help_loses_words_to_markup():
    """Rich takes a word in brackets for a style, and drops it."""
    commands, texts = [get_command(app)], []
    for command in commands:
        commands += getattr(command, "commands", {}).values()
        texts += filter(None, [command.help, *(parameter.help for parameter in command.params)])
    assert len(texts) > 100
    assert [Text.from_markup(text).plain for text in texts] == texts
