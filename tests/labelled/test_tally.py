"""What one reading of a stored field shows, against NumPy on the whole of it."""

import dask
import numpy as np
import pytest
import xarray as xr

from pdeguard.io.gridded import blocks
from pdeguard.labelled.lazy.block import FIELD, WEIGHTS
from pdeguard.labelled.lazy.chunks import Chunks
from pdeguard.labelled.lazy.tally import measure
from pdeguard.workflows.cluster import runner_at


@pytest.mark.parametrize("weighted", [("y",), ("y", "x"), ("time", "y", "x")])
def test_sums_and_gaps_do_not_depend_on_the_blocks(monkeypatch, weighted):
    random = np.random.default_rng(0)
    u = xr.Variable(("time", "y", "x"), random.normal(size=(4, 5, 7)))
    w = xr.Variable(weighted, 1 + random.random([u.sizes[dim] for dim in weighted]))
    u[1:3, 2, 3] = u[3, 3, 2] = np.nan
    with runner_at(None) as runner:
        whole = measure(Chunks.stored({FIELD: u, WEIGHTS: w}, ("y", "x"), None), runner, "u", "")
        monkeypatch.setattr(blocks, "BLOCK_VALUES", 6)
        with dask.config.set({"array.chunk-size": 48}):
            pieces = Chunks.stored({FIELD: u, WEIGHTS: w}, ("y", "x"), (1, 2, 3))
        assert pieces.field.numblocks == (4, 3, 3)
        cut = measure(pieces, runner, "u", "")
    for tally in (whole, cut):
        for found, terms in ((tally.total, u * w), (tally.magnitude, abs(u * w)), (tally.extent, 0 * u + w)):
            np.testing.assert_allclose(found, terms.sum(("y", "x")), atol=1e-12)
        assert (tally.gaps.tolist(), tally.missing) == ([0, 1, 1, 1], 3)
        assert tally.pattern[1] == tally.pattern[2] != tally.pattern[3]
    np.testing.assert_allclose(cut.pattern, whole.pattern, rtol=1e-12)
