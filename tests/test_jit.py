import runpy

import pytest
from numba.core import caching

SOURCE = "from pdeguard.jit import compiled\n\n@compiled(fastmath=True)\ndef twice(x):\n    return 2 * x\n"


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Imports the loop afresh, as a new process would."""
    monkeypatch.setattr("numba.config.CACHE_DIR", "")
    (tmp_path / "loop.py").write_text(SOURCE)
    return lambda: runpy.run_path(str(tmp_path / "loop.py"), run_name="runpy")["twice"]


@pytest.mark.parametrize("suffix", ["nbi", "nbc"])
@pytest.mark.parametrize("kept", [0, 40])
def test_a_damaged_cache_is_rebuilt(load, tmp_path, suffix, kept):
    assert load()(2) == 4
    (file,) = tmp_path.rglob(f"*.{suffix}")
    file.write_bytes(file.read_bytes()[:kept])
    assert load()(3) == 6
    again = load()
    assert again(4) == 8 and again.stats.cache_hits


@pytest.mark.parametrize(
    ("owner", "step"),
    [(caching._CacheLocator, "ensure_cache_path"), (caching.IndexDataCacheFile, "_open_for_write")],
)
def test_a_loop_runs_where_nothing_can_be_written(load, tmp_path, monkeypatch, owner, step):
    def refuse(*_):
        raise PermissionError("read-only")

    monkeypatch.setattr(owner, step, refuse)
    assert load()(2) == 4
    assert not list(tmp_path.rglob("*.nbi"))
