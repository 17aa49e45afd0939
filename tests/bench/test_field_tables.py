import json
import shutil

import numpy as np
import pytest
from scipy.integrate import trapezoid
from scipy.stats import sem

from pdeguard.baselines.fields import anp
from pdeguard.bench import options
from pdeguard.bench.catalogue import run_benchmark
from pdeguard.bench.fields.cases import read_groups
from pdeguard.bench.options import Options
from pdeguard.problems.families import FAMILIES
from pdeguard.workflows.field import predict_field

NAMES = ["ANP", "SoftC-ANP", "HardC-ANP", "ProbConserv-ANP"]
SHOCKS = {"heat": 0, "pme": 0, "stefan": 2, "advection": 2, "burgers-shock": 1}


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    return tmp_path_factory.mktemp("bench")


def stored(problem="stefan", parameters=(0.6, 0.65, 0.6, 0.65, 0.6)):
    contexts = FAMILIES[problem].contexts(parameters)
    names = {"query_t": "eval_t", "query_x": "eval_x", "truth": "eval_u", "total": "eval_mass"}
    return {names.get(name, name): values for name, values in contexts.items()} | {"param": parameters}


@pytest.mark.parametrize("problem", FAMILIES)
def test_a_quick_run_scores_every_method(cache, problem):
    table = run_benchmark(problem, quick=True, cache=cache)
    errors = [part.methods for part in table.comparisons if "CE" in part.methods["ANP"]]
    assert len(errors) == len(FAMILIES[problem].test_values) == len(table.comparisons) - SHOCKS[problem]
    for part in table.comparisons:
        assert list(part.methods) == NAMES
    for methods in errors:
        assert [abs(methods[name]["CE"]) < 1e-12 for name in NAMES] == [False, False, True, True]
        assert methods["SoftC-ANP"]["MSE"] != methods["ANP"]["MSE"]
    rows = {row.key: row.value for row in table.rows}
    assert errors[0][NAMES[3]]["MSE"] == pytest.approx(rows[f"mse_{FAMILIES[problem].test_values[0]:g}"])
    json.dumps(table.as_json(), allow_nan=False)


def test_finished_training_is_reused_and_ours_alone_gives_the_targets(cache, monkeypatch):
    first = run_benchmark("heat", quick=True, cache=cache, methods=("probconserv-anp",))
    monkeypatch.delattr(anp, "train")
    again = run_benchmark("heat", quick=True, cache=cache, methods=("probconserv-anp",))
    assert not again.comparisons
    assert "training_minutes" in [row.key for row in again.rows]
    assert [row for row in again.rows if row.key != "peak_memory_gb"] == [
        row for row in first.rows if row.key != "peak_memory_gb"
    ]


def test_work_is_kept_for_the_same_source_alone(tmp_path, monkeypatch):
    places, package = [Options(cache=tmp_path).folder("heat", "anp")], options.PACKAGE
    for name, added in ("moved", ""), ("changed", "FLOOR = 1.0"):
        shutil.copytree(package, tmp_path / name, ignore=shutil.ignore_patterns("__pycache__"))
        with (tmp_path / name / "fields" / "anp.py").open("a") as file:
            file.write(added)
        monkeypatch.setattr(options, "PACKAGE", tmp_path / name)
        places.append(Options(cache=tmp_path).folder("heat", "anp"))
    assert places[0] == places[1] != places[2]


def test_a_files_contexts_are_scored_by_the_papers_formulas(cli, cache, tmp_path):
    np.savez(tmp_path / "cases.npz", **stored())
    result = cli(
        "bench", "stefan", "--quick", "--json", "--cache", cache, "--methods", "ANP",
        "--contexts", tmp_path / "cases.npz", "--report", tmp_path / "report.html",
    )  # fmt: skip
    figures = json.loads(result.out)["comparisons"]["stefan, u* = 0.6, 3 contexts"]["ANP"]
    contexts = FAMILIES["stefan"].contexts(stored()["param"])
    out = predict_field(Options(quick=True, cache=cache, device="auto").folder("stefan", "anp"), contexts)
    error, variance = out["prior_mean"] - contexts["truth"], out["prior_variance"]
    expected = {
        "CE": trapezoid(out["prior_mean"], contexts["query_x"]) - contexts["total"],
        "LL": (-(error**2) / (2 * variance) - np.log(2 * np.pi * variance) / 2).mean(-1),
        "MSE": (error**2).mean(-1),
    }
    for name, values in expected.items():
        assert figures[name] == pytest.approx(values[::2].mean(), rel=1e-3)
        assert figures[f"{name} s.e."] == pytest.approx(sem(values[::2]), rel=1e-3)
    assert figures["paper MSE"] == "5.38e-3"
    assert (tmp_path / "report.html").read_text(encoding="utf-8").count("<img") == 3


@pytest.mark.parametrize(("problem", "keys"), [("stefan", ["0.5", "0.6"]), ("pme", ["1", "3", "6"])])
def test_the_papers_own_contexts_are_read(golden, tmp_path, problem, keys):
    np.savez(tmp_path / "cases.npz", **golden(f"{problem}_contexts"))
    groups = read_groups(tmp_path / "cases.npz", problem)
    assert [(group.key, len(group.contexts["u"])) for group in groups] == [(key, 50) for key in keys]


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        (stored("pme", (1, 1)), "contexts of pme, not of stefan"),
        (FAMILIES["stefan"].contexts([0.6, 0.6]), "param"),
        (stored() | {"eval_u": stored()["eval_u"].T}, "must be (5 cases, 201 positions)"),
        (stored() | {"eval_x": stored()["eval_x"][::-1]}, "increasing order"),
        (stored() | {"eval_mass": np.ones(5)}, "does not hold contexts of stefan"),
        (stored(parameters=(0.6, 0.6, 0.65)), "only 1 context with `param` = 0.65"),
    ],
)
def test_other_files_are_refused_before_training(cli, tmp_path, arrays, message):
    np.savez(tmp_path / "cases.npz", **arrays)
    result = cli(
        "bench", "stefan", "--quick", "--cache", tmp_path / "kept", "--contexts", tmp_path / "cases.npz"
    )
    assert result.status == 2
    assert message in result.err
    assert not (tmp_path / "kept").exists()
