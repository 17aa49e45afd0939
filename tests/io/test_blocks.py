import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pdeguard.io.gridded import blocks


@given(st.lists(st.integers(1, 5), min_size=1, max_size=4), st.sets(st.integers(0, 3)))
def test_blocks_cover_an_array_once_and_keep_whole_axes(shape, whole):
    whole, seen = [axis for axis in whole if axis < len(shape)], np.zeros(shape)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(blocks, "BLOCK_VALUES", 12)
        for index in blocks.blocks(tuple(shape)):
            seen[index] += 1
            assert seen[index].size <= 12
        block = blocks.block_shape(tuple(shape), whole)
    assert (seen == 1).all()
    assert all(block[axis] == shape[axis] for axis in whole)
    assert np.prod(block) <= max(12, np.prod([shape[axis] for axis in whole]))
