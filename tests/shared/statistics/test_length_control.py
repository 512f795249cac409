import numpy as np
import pytest
from scipy import special

from modelyard.statistics.length_control import length_controlled

EXTRA = np.random.default_rng(1).normal(200, 250, 2000)


def test_a_lead_that_comes_from_length_is_mostly_removed_and_another_stays():
    by_length = special.expit(EXTRA / 200)
    assert by_length.mean() > 0.67
    assert 0.5 < length_controlled(by_length, EXTRA) < 0.55
    assert length_controlled(1 - by_length, -EXTRA) == pytest.approx(1 - length_controlled(by_length, EXTRA))
    assert length_controlled(np.full(2000, 0.7), EXTRA) == pytest.approx(0.7)


@pytest.mark.parametrize(
    ("shares", "extra", "rate"),
    [
        ([1, 0, 1, 1], [0, 0, 0, 0], 0.75),
        ([1, 0, 1, 1], [9, 9, 9, 9], 0.75),
        ([1, 1], [5, -5], 1),
        ([0, 0], [5, 9], 0),
        ([1, 0, np.nan], [5, np.nan, 5], 1),
        ([1], [np.nan], None),
    ],
)
def test_where_length_explains_nothing_the_rate_is_the_plain_one(shares, extra, rate):
    assert length_controlled(np.array(shares, float), np.array(extra, float)) == pytest.approx(rate)
