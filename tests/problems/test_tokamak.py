import shutil
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pooch
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from pdeguard.control.task.sections import Task
from pdeguard.errors import InputError
from pdeguard.io.arrays import joined
from pdeguard.problems.tokamak import Tokamak, kstar, networks
from pdeguard.problems.tokamak import weights as kstar_weights

WEIGHTS = Path(__file__).parents[3] / "shared" / "kstar"
STATE = [1, 4, 6]  # the columns of the reference's outputs


def close(actual, expected, tolerance):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance)


@pytest.fixture(scope="module")
def weights():
    if not WEIGHTS.is_dir():
        pytest.skip("the KSTAR weights are not beside this checkout")
    return WEIGHTS


@pytest.fixture
def plant(weights, monkeypatch):
    monkeypatch.setenv("PDEGUARD_KSTAR", str(weights))
    return Tokamak()


@pytest.fixture
def upstream(tmp_path, monkeypatch):
    """An empty folder that a loopback server offers in place of the author's repository."""
    served = tmp_path / "served"
    served.mkdir()
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=served)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.delenv("PDEGUARD_KSTAR", raising=False)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(kstar_weights, "UPSTREAM", f"http://127.0.0.1:{server.server_port}/")
        monkeypatch.setattr(pooch, "os_cache", lambda name: tmp_path / "cache" / name)
        yield served
        server.shutdown()


def copy_weights(source, destination):
    for name in [*kstar_weights.SHA256, "LICENSE"]:
        (destination / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source / name, destination / name)


@pytest.mark.parametrize("kind", ["open", "policy"])
def test_replay_matches_the_reference(plant, golden, kind):
    reference = golden("tokamak")
    state = reference[f"{kind}_outputs"][..., STATE]
    close(
        plant.replay({"initial": state[:, 0], "control": reference[f"{kind}_actions"]})["state"], state, 2e-4
    )


def test_actions_are_truncated_as_in_the_reference(golden):
    reference = golden("tokamak")
    close(kstar.applied(reference["policy_actions"]), reference["policy_applied"], 1e-12)


def test_policy_answers_the_reference_states_with_the_reference_actions(weights, golden):
    reference = golden("tokamak")
    operator = kstar.ActorPolicy(kstar.read_actor(weights), 3)
    for step in range(121):
        state, setpoint = (
            reference["policy_outputs"][:, step, STATE],
            reference["policy_setpoints"][:, step + 1],
        )
        close(operator.act(state, setpoint), reference["policy_actions"][:, step], 1e-9)


def test_episodes_are_rebuilt_from_their_seeds(plant, golden):
    reference = golden("tokamak")
    error = plant.episodes(reference["policy_seeds"])["state"] - reference["policy_outputs"][..., STATE]
    assert abs(error).max() < 0.1
    assert (error[..., ::2] ** 2).mean(1).sum(1).max() < 3e-4


def test_paper_cases_hide_q95(plant, golden):
    cases = plant.paper_cases(50)
    assert {name: array.shape for name, array in cases.items()} == {
        "initial": (50, 3),
        "target": (50, 122, 3),
    }
    assert np.isnan(cases["target"][..., 1]).all()
    close(cases["target"][:2, :, ::2], golden("tokamak")["policy_outputs"][1:, :, [1, 6]], 0.1)


def test_logs_replay_to_their_states_whatever_the_count_and_threads(plant, request):
    logs = joined(plant.logs(70, seed=0))
    close(
        plant.replay({"initial": logs["state"][:5, 0], "control": logs["control"][:5]})["state"],
        logs["state"][:5],
        2e-4,
    )
    request.addfinalizer(lambda: torch.set_num_threads(1))
    torch.set_num_threads(2)
    np.testing.assert_array_equal(joined(plant.logs(66, seed=0))["state"], logs["state"][:66])
    assert torch.get_num_threads() == 2


@settings(max_examples=5)
@given(st.integers(0, 2**32 - 1), st.integers(1, 23))
def test_sliding_windows_agree_with_a_plain_lstm_on_each_window(weights, seed, steps):
    layers = networks.read_layers(weights / kstar_weights.DYNAMICS)
    norm = layers["batch_normalization"]
    noise = torch.from_numpy(np.random.default_rng(seed).normal(size=(steps + 1, 2, 18)))
    rows = norm["moving_mean"] + norm["moving_variance"].sqrt() * noise
    sliding = networks.SlidingLSTM(layers, rows[0])
    outputs = [sliding.push(row) for row in rows[1:]]

    x = rows[np.arange(steps - 9, steps + 1).clip(0)]
    for end in ("", "_1"):
        n, w = layers[f"batch_normalization{end}"], layers[f"lstm{end}"]
        lstm = torch.nn.LSTM(x.shape[-1], 100).double()
        stored = w["kernel"].T, w["recurrent_kernel"].T, w["bias"], 0 * w["bias"]
        lstm.load_state_dict(dict(zip(lstm.state_dict(), stored, strict=True)))
        x = lstm(n["gamma"] * (x - n["moving_mean"]) / (n["moving_variance"] + 1e-3).sqrt() + n["beta"])[0]
    close(outputs[-1], x[-1].detach(), 1e-4)


def test_another_start_is_refused(plant):
    with pytest.raises(InputError, match=r"always starts from \(1.7458, 4.9933, 0.9064\).* 2 of 2"):
        plant.replay({"initial": np.ones((2, 3)), "control": np.ones((2, 3, 9))})


def test_the_task_needs_no_weights(monkeypatch, tmp_path):
    monkeypatch.setenv("PDEGUARD_KSTAR", str(tmp_path))
    ranges = Task.of(Tokamak().task()).control
    assert kstar.applied(np.float32(ranges.min))[7] > 1.2651
    with pytest.raises(InputError, match=r"has no file weights/nn/best_model0.*Jaemin Seo"):
        Tokamak().cases(1, seed=0)


def test_a_changed_file_in_the_folder_is_refused(weights, monkeypatch, tmp_path):
    copy_weights(weights, tmp_path)
    shutil.copyfile(weights / kstar_weights.STEADY, tmp_path / kstar_weights.BETA)
    monkeypatch.setenv("PDEGUARD_KSTAR", str(tmp_path))
    with pytest.raises(InputError, match=r"bpw.best_model0 is damaged"):
        kstar_weights.weights_folder()


def test_weights_are_downloaded_once_with_their_licence(weights, upstream):
    copy_weights(weights, upstream)
    assert "Jaemin Seo" in (kstar_weights.weights_folder() / "LICENSE").read_text()
    shutil.rmtree(upstream)
    close(Tokamak().episodes([0])["initial"], [[1.746, 4.993, 0.906]], 1e-3)


def test_a_failed_download_says_how_to_get_the_weights(upstream):
    with pytest.raises(InputError, match=r"failed \(HTTPError\).*set PDEGUARD_KSTAR"):
        kstar_weights.weights_folder()


def test_a_download_with_the_wrong_hash_is_not_kept(upstream, tmp_path):
    (upstream / "LICENSE").write_text("something else")
    with pytest.raises(InputError, match="wrong SHA-256"):
        kstar_weights.weights_folder()
    assert not [path for path in (tmp_path / "cache").rglob("*") if path.is_file()]
