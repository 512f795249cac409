import numpy as np
import pytest
from scipy import stats

from modelyard.statistics.bounded_mean import Sums, interval, p_value


@pytest.mark.parametrize(("wins", "total"), [(0, 16), (1, 30), (22, 30), (30, 30), (40, 805)])
def test_wins_and_losses_give_nearly_the_exact_binomial_interval(wins, total):
    exact = stats.binomtest(wins, total).proportion_ci()
    assert interval(1.0 * (np.arange(total) < wins)) == pytest.approx(exact, abs=0.012)


@pytest.mark.parametrize(("share", "total"), [(0.55, 16), (0.55, 48), (0.6, 16), (0.75, 8)])
def test_equal_values_are_as_doubtful_as_an_unseen_loss_makes_them(share, total):
    chance_of_no_loss = (0.5 / share) ** total
    assert p_value(Sums.of(np.full(total, share)), 0.5, 0) == pytest.approx(chance_of_no_loss, rel=0.2)


@pytest.mark.parametrize(("shape", "total"), [((0.05, 0.95), 16), ((0.5, 0.5), 30), ((0.2, 2), 128), ((9, 1), 5)])
def test_intervals_cover_the_mean_of_skewed_shares(shape, total):
    low, high = interval(np.random.default_rng(1).beta(*shape, (1000, total)))
    mean = shape[0] / sum(shape)
    assert max(np.mean(low > mean), np.mean(high < mean)) <= 0.025


def test_many_values_give_the_usual_interval():
    shares = np.random.default_rng(1).random(5000)
    assert np.ptp(interval(shares)) == pytest.approx(2 * 1.96 * stats.sem(shares), rel=0.02)
