import runpy
from importlib.util import find_spec

import pytest
from numba.core import caching


@pytest.mark.parametrize("name", ["burgers", "smoke.solver", "smoke.policy"])
def test_a_simulator_loads_where_no_cache_can_be_written(monkeypatch, name):
    source, asked = find_spec(f"pdeguard.problems.{name}").origin, []

    def refuse(locator):
        asked.append(locator)
        raise PermissionError("read-only")

    monkeypatch.setattr(caching._CacheLocator, "ensure_cache_path", refuse)
    runpy.run_path(source)
    assert asked
