import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import pdeguard as pg
from pdeguard.control.data.runs import Layout, Runs
from pdeguard.control.task.actuators import Actuators
from pdeguard.control.task.criteria import Criteria

GOOD = '[objective]\nkind = "final"\n[safety]\nmax = 650.0\n[control]\nmin = -2\nmax = [5.0, 0.3]\n'


def field_runs(seed=0):
    random = np.random.default_rng(seed)
    shapes = {"state": (5, 4, 6, 2), "control": (5, 3, 2), "output": (5, 4, 3)}
    return {name: random.normal(size=shape) for name, shape in shapes.items()}


def bound(task, arrays):
    runs = Runs.of(arrays)
    return Criteria(
        pg.Task.of({"objective": {"kind": "final"}, "safety": {"max": 1}} | task), Layout.of(runs)
    ), runs


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: f"# in °C\n{text}".replace("\n", "\r\n").encode("cp1252"),
        lambda text: text.upper().encode(),
    ],
)
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, save):
    (tmp_path / "task.toml").write_bytes(save(GOOD))
    task = pg.Task.of(tmp_path / "task.toml")
    assert (task.safety[0].max, task.control.min, task.control.max) == (650, -2, [5, 0.3])


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("max = 650", "maxx = 650", "Did you mean 'max'"),
        ("kind", "knid", "Did you mean 'kind'"),
        ("[safety]", "[saftey]", "Did you mean 'safety'"),
        ("max = 650.0", "max = 650\nMax = 700", "'max' twice"),
        ('"final"', "“final”", "kind = “final”.*straight"),
        ('"final"', '"finale"', "'final', 'track'"),
        ("max = 650.0", "", "give a min, a max or both"),
        ("650.0", "nan", "finite"),
        ("650.0", "true", "number"),
        ("650.0", "650,5", "line 4.*max = 650,5"),
        ("[safety]\nmax = 650.0", "", r"\[safety\] is missing"),
    ],
)
def test_a_faulty_file_names_its_fault(tmp_path, old, new, message):
    (tmp_path / "task.toml").write_text(GOOD.replace(old, new), encoding="utf-8")
    with pytest.raises(pg.InputError, match=message):
        pg.Task.of(tmp_path / "task.toml")


def test_limits_read_their_channels_regions_and_steps():
    arrays = field_runs()
    limits = [
        {"max": 1.0, "channels": [1], "region": [[2, 5]]},
        {"min": [-1.0, -2.0]},
        {"of": "output", "channels": [2], "max": 0.5, "at": "final"},
        {"reduce": "sum", "max": 3.0},
    ]
    criteria, runs = bound({"safety": limits}, arrays)
    later = arrays["state"][:, 1:]
    expected = [
        later[:, :, 2:5, 1].max((1, 2)) - 1,
        -1 - later[..., 0].min((1, 2)),
        -2 - later[..., 1].min((1, 2)),
        arrays["output"][:, -1, 2] - 0.5,
        later.sum((2, 3)).max(1) - 3,
    ]
    np.testing.assert_allclose(criteria.scores(runs), np.stack(expected, 1))


def test_objectives_match_their_formulas():
    arrays, other = field_runs(), field_runs(1)["state"]
    state, effort = arrays["state"], (arrays["control"] ** 2).mean((1, 2))
    gap = (state - other) ** 2
    for objective, target, expected in [
        ({"kind": "final", "effort": 0.3}, other[:, -1], gap[:, -1].mean((1, 2)) + 0.3 * effort),
        ({"kind": "track", "weights": [1, 4]}, other, (gap[:, 1:] * [1, 4]).mean((1, 2, 3))),
        ({"kind": "raise", "of": "output", "channels": [1]}, other, -arrays["output"][:, -1, 1]),
        ({"kind": "lower", "at": "every", "region": [[0, 2]]}, other, state[:, 1:, :2].mean((1, 2, 3))),
    ]:
        criteria, runs = bound({"objective": objective}, arrays)
        np.testing.assert_allclose(
            criteria.cost(Runs(**runs.tensors(), target=torch.tensor(target))), expected
        )


def test_a_nan_or_an_unsafe_first_frame_is_not_safe():
    criteria, runs = bound({"safety": {"max": 9.0}}, field_runs())
    runs.state[1, 2, 0, 0], runs.state[3, 0, 0, 0] = torch.nan, 10
    assert criteria.safe(runs).tolist() == [True, False, True, False, True]


@pytest.mark.parametrize(
    ("limit", "message"),
    [
        ({"max": 1, "channels": [2]}, "channel 2"),
        ({"max": 1, "region": [[4, 9]]}, "does not fit"),
        ({"max": [1, 2, 3]}, "fits the shape"),
        ({"min": 2, "max": 1}, "not below"),
    ],
)
def test_a_limit_that_does_not_fit_the_plant_is_refused(limit, message):
    with pytest.raises(pg.InputError, match=message):
        bound({"safety": limit}, field_runs())


@given(st.integers(0, 10_000), st.floats(1e-3, 2), st.floats(-1e4, 1e4))
def test_projected_controls_meet_range_and_rate_exactly(seed, rate, offset):
    random, low, high = np.random.default_rng(seed), offset - 1, offset + 1
    task = pg.Task.of(
        {
            "objective": {"kind": "final"},
            "safety": {"max": 1},
            "control": {"min": low, "max": high, "rate": rate},
        }
    )
    logged = torch.tensor([[low] * 2, [high] * 2], dtype=torch.float64)
    actuators = Actuators.of(
        task, Layout((1,), (2,), (0,), (0,), 9), logged, logged[None] * torch.rand(5, 1, 1)
    )
    now, wild = random.uniform(low, high, (4, 2)), offset + 3 * random.normal(size=(4, 9, 2))
    control = actuators.project(torch.tensor(wild), torch.tensor(now))
    assert (control.numpy() >= low).all() and (control.numpy() <= high).all()
    assert (np.abs(np.diff(control.numpy(), axis=1, prepend=now[:, None])) <= rate).all()
    assert torch.equal(actuators.project(control, torch.tensor(now)), control)
