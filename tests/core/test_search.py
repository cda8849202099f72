"""The search that pages and chosen blocks use, against NumPy's."""

import numpy as np
import pytest

from jaxmask._src.core.search import first_above
from tests.support import data


@pytest.mark.parametrize(("size", "count"), [(1, 3), (1024, 8), (1500, 9000), (40_000, 40)])
def test_it_is_searchsorted_in_one_step_or_several(size, count):
    ordered = np.sort(data.integers(size, size)).astype(np.int32)
    values = np.int32([-1, size, *data.integers(size, count, seed=1)])
    expected = np.searchsorted(ordered, values, "right")
    np.testing.assert_array_equal(first_above(ordered, values, probes=1 << 18), expected)
