"""Each example runs from its command line, on little training, and its table shows the laws held."""

import runpy
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def table(monkeypatch, capsys):
    """Runs an example, and gives each of the columns that it prints as a dictionary by method."""

    def run(name, columns, steps, cases):
        monkeypatch.setattr(sys, "argv", [name, "--steps", str(steps), "--cases", str(cases)])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        lines = [line.rsplit(maxsplit=columns) for line in capsys.readouterr().out.splitlines()[1:]]
        return [{line[0]: float(line[1 + column]) for line in lines} for column in range(columns)]

    return run


def test_rollouts_through_pdeguard_do_not_drift(table):
    pytest.importorskip("neuralop.models")
    mass, momentum, *_ = table("fno_rollout.py", 4, steps=100, cases=2)
    assert mass["raw"] > 1e-2 and momentum["proportional fix"] > 1e-2
    assert max(mass["pdeguard: mass"], mass["pdeguard: all three"], momentum["pdeguard: all three"]) < 1e-6


def test_the_layer_projects_turbulence_as_an_fft_by_hand_does(table):
    pytest.importorskip("neuralop.models")
    divergence, _, error, _ = table("fno_turbulence.py", 4, steps=5, cases=2)
    assert divergence.pop("raw") > 1e-5 > max(divergence.values())
    assert error["pdeguard"] == pytest.approx(error["FFT by hand"], rel=1e-3)


def test_conserving_at_every_step_of_a_sampler_beats_the_last_step_alone(table):
    mass, error, _ = table("flow_sampler.py", 3, steps=300, cases=64)
    assert max(mass["last step"], mass["every step"]) < 1e-6 and mass["no step"] > 0.1
    assert error["every step"] < error["last step"]
