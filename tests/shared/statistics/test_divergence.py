import numpy as np
import pytest
from scipy.special import log_softmax

from modelyard.domain.evaluations.records import Logprobs
from modelyard.statistics.divergence import Likeliest, divergences
from modelyard_evaluator.fidelity.figures import compare, fidelity_of

TOP = 20


def likeliest(logprobs):
    tokens = np.argsort(-logprobs, axis=1)[:, :TOP]
    return Likeliest(tokens, np.take_along_axis(logprobs, tokens, axis=1))


def models(noise, steepness=1.3, positions=300, vocabulary=1000):
    """A source whose probabilities fall by Zipf's law, and the same with noise on its logits."""
    chance = np.random.default_rng(7)
    logits = -steepness * chance.uniform(0.7, 1.3, (positions, 1)) * np.log(np.arange(1, vocabulary + 1))
    noisy = logits + noise * chance.uniform(0.5, 1.5, (positions, 1)) * chance.normal(size=logits.shape)
    return log_softmax(logits, axis=1), log_softmax(noisy, axis=1)


@pytest.mark.parametrize("steepness", [1, 1.3, 2.5])
@pytest.mark.parametrize("noise", [0.02, 0.2, 1])
def test_the_estimate_is_within_a_tenth_of_the_exact_divergence(noise, steepness):
    p, q = models(noise, steepness)
    exact = (np.exp(p) * (p - q)).sum(axis=1)
    assert divergences(likeliest(p), likeliest(q)).mean() == pytest.approx(exact.mean(), rel=0.1)


def test_equal_models_do_not_diverge_even_with_impossible_tokens():
    p, _ = models(0)
    certain = np.full((1, 50), -9999.0)
    certain[0, 3] = 0
    for logprobs in (p, certain):
        assert divergences(likeliest(logprobs), likeliest(logprobs)).max() < 1e-9


def test_models_that_have_no_likely_token_in_common_diverge_by_a_large_finite_amount():
    p, _ = models(0, steepness=2)
    estimate = divergences(likeliest(p), likeliest(p[:, ::-1]))
    assert np.isfinite(estimate).all()
    assert estimate.min() > 3


def read(logprobs):
    top = likeliest(logprobs)
    return Logprobs(actual=logprobs[:, 1].tolist(), top_tokens=top.tokens.tolist(), top_logprobs=top.logprobs.tolist())


def test_the_figures_are_those_of_all_tokens_and_their_error_is_that_of_the_texts():
    p, q = models(1, positions=10)
    texts = [compare(read(p), read(q)), compare(read(p), read(p))] * 20
    found, divergence = fidelity_of(texts, "chats", "w4a16"), texts[0].divergence.mean()
    assert (found.tokens, found.kl_mean) == (400, pytest.approx(divergence / 2, rel=1e-3))
    assert found.kl_standard_error == pytest.approx(divergence / 2 / np.sqrt(39), rel=1e-3)
    assert found.same_top_token == pytest.approx((1 + (q.argmax(axis=1) == 0).mean()) / 2)
    assert found.perplexity_ratio == pytest.approx(np.exp((p - q)[:, 1].mean() / 2), abs=1e-4)
    assert "within the 0.7 that is usual for 4-bit" in found.summary
    assert "above the 0.01 that is usual for unquantized" in fidelity_of(texts, "chats", "none").summary


def test_a_tie_for_the_likeliest_token_goes_to_the_lowest_id_as_in_a_greedy_reply():
    tied = log_softmax(np.array([[5.0, 5.0, *range(-1, -30, -1)]]), axis=1)
    assert [compare(read(tied), read(tied + np.eye(31)[top] / 100)).has_same_top[0] for top in (0, 1)] == [True, False]
