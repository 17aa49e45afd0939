from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from scipy.integrate import trapezoid
from scipy.special import erfc

from pdeguard.bench.demo import stefan_section
from pdeguard.bench.fields.scores import noise_rows, score_field
from pdeguard.errors import InputError
from pdeguard.fields import predict
from pdeguard.fields.belief import Belief
from pdeguard.fields.data import Gridded, draw, random_layout
from pdeguard.fields.model import Units
from pdeguard.fields.noise import noise_level
from pdeguard.problems.families import FAMILIES
from pdeguard.workflows.field import load_field, predict_field, train_field

STEFAN = FAMILIES["stefan"]
FIELDS = ["mean", "variance", "prior_mean", "prior_variance"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("stefan")
    train_field("stefan", path, steps=400, device="cpu")
    return path


@pytest.fixture
def contexts():
    return STEFAN.contexts([0.58, 0.6, 0.66], seed=3)


def waves(t_unit=1.0, x_unit=1.0, u_unit=1.0):
    """Travelling waves as a user's arrays, and contexts on four that training does not see."""
    rng = np.random.default_rng(0)
    t, x = np.linspace(0, 1, 11), np.linspace(0, 1, 32)
    u = u_unit * (3 + np.sin(4 * (x - t[:, None]) + rng.uniform(0, 6.3, (64, 1, 1))))
    t, x, i, j = t_unit * (t + 1000), x_unit * x, rng.integers(11, size=40), rng.integers(32, size=40)
    contexts = {"t": t[i], "x": x[j], "u": u[:4, i, j], "query_t": t[5], "query_x": x}
    return {"t": t, "x": x, "u": u[4:]}, contexts | {"total": trapezoid(u[:4, 5], x)}, u[:4, 5]


def layers():
    """Boundary layers on logarithmic grids, and contexts on four others at a time when they are thin."""
    rng = np.random.default_rng(0)
    t, x = np.geomspace(1, 1000, 12), np.r_[0, np.geomspace(1e-4, 1, 40)]
    height, diffusivity = rng.uniform(0.5, 2, (2, 64, 1, 1))
    u = height * erfc(x / np.sqrt(4e-6 * diffusivity * t[:, None]))
    i, j = rng.integers(12, size=60), rng.integers(41, size=60)
    contexts = {"t": t[i], "x": x[j], "u": u[:4, i, j], "query_t": t[2], "query_x": x}
    return {"t": t, "x": x, "u": u[4:]}, contexts, u[:4, 2]


def test_a_few_seconds_of_training_beat_the_paper(folder, golden):
    data = golden("stefan_contexts")
    contexts = {name: data[name] for name in "txu"}
    contexts |= {"query_t": 0.05, "query_x": np.linspace(0, 1, 201), "total": data["eval_mass"]}
    assert np.mean((predict_field(folder, contexts)["mean"] - data["eval_u"]) ** 2) < 1e-3


def test_the_benchmark_scores_a_trained_model(folder):
    rows = {row.key: row.value for row in score_field(load_field(folder), "stefan", cases=30).rows}
    assert rows["mse_range"] < min(1e-3, rows["prior_mse_range"])
    assert rows["conservation_error"] < 1e-12
    assert rows["shock_error_range"] < 1
    assert rows["coverage_range"] > 0.7  # of 30 cases, after seconds of training
    noisy = {row.key: row.value for row in noise_rows(load_field(folder), "stefan", 6, seed=0)}
    assert rows["mse_range"] < noisy["noisy_mse_0.3"] < 0.02
    assert stefan_section(load_field(folder)).table[2][1] == "0.1859462"


@pytest.mark.parametrize(("kind", "steps"), [("anp", 120), ("gp", 30), ("ensemble", 160)])
def test_each_model_learns_a_users_solutions_in_any_units(tmp_path, monkeypatch, kind, steps):
    monkeypatch.setattr("pdeguard.fields.train.CHECKS", 3)  # or scoring takes longer than so few steps
    solutions, contexts, truth = waves(t_unit=86_400, x_unit=1e5, u_unit=1e-12)
    train_field(solutions, tmp_path, model=kind, steps=steps)
    out = predict_field(tmp_path, contexts)
    assert np.mean((out["mean"] - truth) ** 2) < 0.2 * truth.var()
    assert np.mean(np.abs(out["mean"] - truth) < 1.96 * np.sqrt(out["variance"])) > 0.8
    np.testing.assert_allclose(trapezoid(out["mean"], contexts["query_x"]), contexts["total"], rtol=1e-12)


def test_detail_is_learned_where_the_grid_is_crowded(tmp_path):
    solutions, contexts, truth = layers()
    train_field(solutions, tmp_path, steps=1)
    nodes = torch.tensor(np.c_[np.ones(41), solutions["x"]])
    seen = load_field(tmp_path).units.standard(nodes)[:, 1]
    np.testing.assert_allclose(seen, np.linspace(-1, 1, 41), atol=2 / 40)
    drawn = draw(Gridded(*map(torch.from_numpy, solutions.values())), random_layout(50), 100)[1]
    assert 0.35 < (drawn[..., 1] < 0.01).double().mean() < 0.65  # where half of the nodes lie
    trained = Path(__file__).parents[1] / "stored" / "field-2"  # on such layers
    assert np.mean((predict_field(trained, contexts)["mean"] - truth) ** 2) < 0.05 * truth.var()


def test_steps_and_seed_fix_the_model(cli, tmp_path):
    np.savez(tmp_path / "waves.npz", **waves()[0])
    for name, seed in ("a", 1), ("b", 1), ("c", 2):
        arguments = "-o", tmp_path / name, "--steps", 3, "--seed", seed, "--device", "cpu"
        assert cli("field", "train", tmp_path / "waves.npz", *arguments).status == 0
    a, b, c = (next((tmp_path / name).glob("*.safetensors")).read_bytes() for name in "abc")
    assert a == b != c


def test_the_command_writes_bounded_conserving_fields(cli, folder, tmp_path):
    contexts = STEFAN.contexts([0.6, 0.7], query_t=np.linspace(0, 0.1, 6))
    np.savez(tmp_path / "in.npz", **{name: values.astype("f4") for name, values in contexts.items()})
    options = "--lower", 0, "--upper", 1, "--report", tmp_path / "page.html"
    assert (
        cli("field", "predict", folder, tmp_path / "in.npz", "-o", tmp_path / "out.npz", *options).status == 0
    )
    out = dict(np.load(tmp_path / "out.npz"))
    assert {name: (a.shape, a.dtype) for name, a in out.items()} == dict.fromkeys(FIELDS, ((2, 6, 201), "f4"))
    assert 0 <= out["mean"].min() <= out["mean"].max() <= 1
    np.testing.assert_allclose(trapezoid(out["mean"], contexts["query_x"]), contexts["total"], atol=1e-7)
    assert "After the update" in (tmp_path / "page.html").read_text()


def test_the_prior_does_not_see_the_total(folder, contexts):
    known = predict_field(folder, contexts)
    del contexts["total"]
    unknown = predict_field(folder, contexts)
    for name in "mean", "variance":
        np.testing.assert_array_equal(unknown[name], known[f"prior_{name}"])


def test_neither_the_pieces_nor_the_order_of_queries_matter(folder, monkeypatch):
    contexts = STEFAN.contexts([0.58, 0.6, 0.66], query_t=[0.02, 0.05, 0.09])
    whole, order = predict_field(folder, contexts), np.random.default_rng(0).permutation(201)
    monkeypatch.setattr(predict, "POINTS", 500)
    pieces = predict_field(folder, contexts | {"query_x": contexts["query_x"][order]})
    for name in FIELDS:
        np.testing.assert_allclose(pieces[name], whole[name][..., order], atol=1e-3)


@pytest.mark.parametrize("masked", [False, True])
def test_absent_points_are_left_out(folder, contexts, masked):
    absent = np.arange(100) % [[3], [100], [3]] == 1
    u = np.ma.array(contexts["u"] + absent, mask=absent)
    out = predict_field(folder, contexts | {"u": u if masked else u.filled(np.nan)})
    for case, kept in enumerate(~absent):
        alone = {name: contexts[name][case, kept] for name in "txu"} | {"total": contexts["total"][case]}
        for name, values in predict_field(folder, contexts | alone).items():
            np.testing.assert_allclose(out[name][case], values[0], atol=1e-3)


def test_shock_draws_are_seeded_and_lie_at_the_front(folder):
    contexts = STEFAN.contexts([0.6] * 3, seed=3)
    first, again = (predict_field(folder, contexts, shock_draws=200, seed=1)["shock"] for _ in range(2))
    np.testing.assert_array_equal(first, again)
    np.testing.assert_allclose(first.mean(-1), [0.2350867] * 3, atol=0.005)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("u", lambda u: u[:, :99], "(3, 99)"),
        ("u", lambda u: np.where(u == u.max(), np.inf, u), "infinite"),
        ("u", lambda u: u * [[1], [np.nan], [1]], "NaN at every point, first case 1"),
        ("u", lambda u: 1000 * u, "Check the units"),
        ("u", lambda u: u - 5, "Check the units"),
        ("query_t", lambda t: 60 * t, "trained on 0 to 0.1"),
        ("query_x", lambda x: x.round(1), "11 distinct"),
        ("query_x", lambda x: x[:1], "at least 2"),
        ("total", lambda total: total[:2], "must be (3,)"),
        ("total", lambda total: -total, ""),
        ("x", None, "no array 'x'"),
    ],
)
def test_bad_contexts_are_refused(cli, folder, contexts, tmp_path, name, change, message):
    values = contexts.pop(name)
    np.savez(tmp_path / "in.npz", **contexts, **({name: change(values)} if change else {}))
    result = cli("field", "predict", folder, tmp_path / "in.npz", "-o", tmp_path / "out.npz", "--lower", 0)
    assert (result.status, message in result.err) == (2, True)
    assert not (tmp_path / "out.npz").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["stefn"], "Did you mean 'stefan'"),
        (["absent.npz"], "no file"),
        (["heat", "--model", "forest"], "anp, ensemble, gp"),
        (["heat", "--minutes", 0], "positive"),
        (["heat", "--minutes", 1, "--steps", 5], "not both"),
    ],
)
def test_bad_training_requests_are_refused(cli, tmp_path, arguments, message):
    result = cli("field", "train", *arguments, "-o", tmp_path / "model")
    assert (result.status, message in result.err) == (2, True)
    assert not (tmp_path / "model").exists()


def test_constant_solutions_are_refused():
    with pytest.raises(InputError, match="nothing to learn"):
        train_field({"t": [0, 1], "x": [0, 1], "u": np.full((3, 2, 2), 7.0)}, steps=1)


def test_noisy_measurements_widen_the_error_bars_of_their_case_alone(folder):
    rng, model = np.random.default_rng(0), load_field(folder)
    clean = STEFAN.contexts(rng.uniform(0.56, 0.69, 40), seed=5)
    noise = np.repeat([0, 0.03], 20)
    noisy = clean | {"u": clean["u"] + noise[:, None] * rng.normal(size=clean["u"].shape)}
    levels = noise_level(model, torch.from_numpy(np.stack([noisy[name] for name in "txu"], -1))).numpy()
    assert not levels[:20].any()
    assert np.median(levels[20:]) == pytest.approx(0.03, rel=0.25)

    out = predict_field(model, noisy)
    covered = np.abs(out["mean"] - clean["truth"]) < 1.96 * np.sqrt(out["variance"])
    assert covered[20:][clean["truth"][20:] > 0].mean() > 0.85
    np.testing.assert_allclose(out["variance"][:20], predict_field(model, clean)["variance"][:20], rtol=1e-3)
    last = noisy | {name: noisy[name][-1:, ::-1] for name in "txu"} | {"total": noisy["total"][-1:]}
    np.testing.assert_allclose(predict_field(model, last)["variance"][0], out["variance"][-1], rtol=1e-2)


def test_heavy_noise_averages_out_and_the_error_bars_still_hold(folder):
    rng, model = np.random.default_rng(0), load_field(folder)
    contexts = STEFAN.contexts(rng.uniform(0.56, 0.69, 24), seed=5)
    contexts["u"] += 0.1 * rng.normal(size=contexts["u"].shape)
    out, behind = predict_field(model, contexts), contexts["truth"] > 0
    errors = np.abs(out["mean"] - contexts["truth"])[behind]
    assert np.median(errors) < 0.1 / 20**0.5  # about 20 of a case's points lie behind the front
    assert (errors < 1.96 * np.sqrt(out["variance"][behind])).mean() > 0.9


def test_an_absurd_spread_does_not_hide_noise():
    def vague(context, points):
        zero = 0 * points[..., 0]
        return Belief.gaussian(zero, zero + 200, zero[..., None])

    model = SimpleNamespace(belief=vague, units=Units([0, 0, 0], [1, 1, 1]))
    context = 0.3 * torch.from_numpy(np.random.default_rng(0).normal(size=(1, 1000, 3)))
    assert noise_level(model, context).item() == pytest.approx(0.3, rel=0.1)


@pytest.mark.parametrize("lower", [None, 0])
@pytest.mark.parametrize(
    ("query_t", "total_shape"),
    [(0.05, (3,)), (0.05, (3, 1)), ([0.05], (3,)), ([0.05], (3, 1)), (0.0, (3,)), ([0, 0.1, 0.05], (3, 3))],
)
def test_any_query_times_work_in_single_precision(folder, query_t, total_shape, lower):
    contexts = STEFAN.contexts([0.58, 0.6, 0.66], query_t=query_t)
    arrays = {name: values.astype(np.float32) for name, values in contexts.items()}
    out = predict_field(folder, arrays | {"total": arrays["total"].reshape(total_shape)}, lower=lower)
    for name in FIELDS:
        assert (out[name].shape, out[name].dtype) == (contexts["truth"].shape, np.float32)
        assert np.isfinite(out[name]).all()
    np.testing.assert_allclose(trapezoid(out["mean"], contexts["query_x"]), contexts["total"], atol=1e-7)
    assert np.mean((out["mean"] - contexts["truth"]) ** 2) < 1e-2


def test_a_total_outside_the_bounds_is_refused_by_its_case(folder):
    contexts = STEFAN.contexts(np.full(40, 0.6))
    contexts["total"][37] = -1
    with pytest.raises(InputError, match=r"1 of 40 cases, first at index \(37, 0\): the total is -1"):
        predict_field(folder, contexts, lower=0)
