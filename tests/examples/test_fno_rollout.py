import runpy
import sys
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[2] / "examples" / "fno_rollout.py"


def test_rollouts_through_pdeguard_do_not_drift(monkeypatch, capsys):
    pytest.importorskip("neuralop.models")
    monkeypatch.setattr(sys, "argv", [EXAMPLE.name, "--steps", "300", "--cases", "2"])
    runpy.run_path(str(EXAMPLE), run_name="__main__")
    lines = [line.rsplit(maxsplit=4) for line in capsys.readouterr().out.splitlines()[1:]]
    mass, momentum = ({line[0]: float(line[column]) for line in lines} for column in (1, 2))
    assert mass["raw"] > 1e-2 and momentum["proportional fix"] > 1e-2
    assert max(mass["pdeguard: mass"], mass["pdeguard: all three"], momentum["pdeguard: all three"]) < 1e-6
