"""The comparisons that the other tests rely on can fail."""

import pytest
import torch
from reference import assert_close
from torch import inf, nan


@pytest.mark.parametrize(
    ("actual", "exact"),
    [
        ([1.0, 2], [1.0, 2.001]),
        ([7.0, 2], [inf, 1]),
        ([7.0, 1], [inf, 1]),
        ([inf, 2], [inf, 1]),
        ([-inf, 1], [inf, 1]),
        ([nan, 1], [inf, 1]),
        ([inf, 1], [7.0, 1]),
        ([nan, 1], [7.0, 1]),
        ([7.0, 1], [nan, 1]),
        ([nan, 1], [nan, 1]),
        ([1 + 1j], [1 + 2j]),
        ([100_000], [100_001]),
    ],
)
def test_a_wrong_result_is_refused(actual, exact):
    with pytest.raises(AssertionError):
        assert_close(torch.tensor(actual), torch.tensor(exact))


@pytest.mark.parametrize("exact", [[inf, -inf, 1], -inf, [1 + 2j], []])
def test_rounding_is_accepted(exact):
    exact = torch.tensor(exact)
    assert_close(exact * (1 + 1e-6), exact)
