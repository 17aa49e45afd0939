import numpy as np
import pytest
from scipy.integrate import trapezoid

from pdeguard.bench.fields import score_field, stefan_section
from pdeguard.errors import InputError
from pdeguard.fields import predict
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
    assert rows["coverage_range"] > 0.9
    assert stefan_section(load_field(folder)).table[2][1] == "0.1859462"


@pytest.mark.parametrize(("kind", "steps"), [("anp", 120), ("gp", 30), ("ensemble", 160)])
def test_each_model_learns_a_users_solutions_in_any_units(tmp_path, kind, steps):
    solutions, contexts, truth = waves(t_unit=86_400, x_unit=1e5, u_unit=1e-12)
    train_field(solutions, tmp_path, model=kind, steps=steps)
    out = predict_field(tmp_path, contexts)
    assert np.mean((out["mean"] - truth) ** 2) < 0.1 * truth.var()
    assert np.mean(np.abs(out["mean"] - truth) < 1.96 * np.sqrt(out["variance"])) > 0.8
    np.testing.assert_allclose(trapezoid(out["mean"], contexts["query_x"]), contexts["total"], rtol=1e-12)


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


def test_shock_draws_are_seeded_and_lie_at_the_front(folder):
    contexts = STEFAN.contexts([0.6] * 3, seed=3)
    first, again = (predict_field(folder, contexts, shock_draws=200, seed=1)["shock"] for _ in range(2))
    np.testing.assert_array_equal(first, again)
    np.testing.assert_allclose(first.mean(-1), [0.2350867] * 3, atol=0.005)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("u", lambda u: u[:, :99], "(3, 99)"),
        ("u", lambda u: np.where(u == u.max(), np.nan, u), "NaN"),
        ("u", lambda u: 1000 * u, "Check the units"),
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
