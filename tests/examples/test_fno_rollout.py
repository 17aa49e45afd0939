import runpy
import sys
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[2] / "examples" / "fno_rollout.py"


def test_rollouts_through_pdeguard_keep_their_total_and_sign(monkeypatch, capsys):
    pytest.importorskip("neuralop.models")
    monkeypatch.setattr(sys, "argv", [EXAMPLE.name, "--steps", "40", "--cases", "2"])
    runpy.run_path(str(EXAMPLE), run_name="__main__")
    lines = [line.rsplit(maxsplit=4) for line in capsys.readouterr().out.splitlines()[1:]]
    drift, lowest = ({line[0]: float(line[column]) for line in lines} for column in (1, 2))
    ours = [name for name in drift if "pdeguard" in name]
    assert len(ours) == 3
    assert all(drift[name] < 1e-6 and lowest[name] >= 0 for name in ours)
    assert drift["raw"] > 1e-2
