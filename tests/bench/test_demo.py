"""The demo's closed loop. `tests/test_install.py` runs the whole demo."""

from pdeguard.bench.demo import heater_part


def test_the_learned_controller_tracks_as_the_pi_loop_does_and_keeps_the_limit_better(tmp_path):
    result, _ = heater_part(tmp_path, seed=0, steps=5, device="cpu")
    pi, ours = result.methods.values()
    assert ours["steps past the limit"] < pi["steps past the limit"] / 4
    assert ours["RMS error, °C"] < 1.2 * pi["RMS error, °C"]
