"""The score's arithmetic, its texts and the small classifier."""

import hashlib
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError

from modelyard.domain.submissions.events import Scored
from modelyard.domain.submissions.throughput import throughput_at_least
from modelyard.errors import SubmissionError
from modelyard.settings import Settings
from modelyard_checker.profiling.result import profile_of
from modelyard_checker.profiling.search import Budget
from modelyard_checker.scoring import conversations, perplexity_text
from modelyard_checker.scoring.classifiers import SmallClassifier
from modelyard_checker.scoring.formulas import perplexity_of, rejection_of, share_and_error, unsafe_probability, windows

LABELS = {"id2label": {"0": "fine", "1": "rude", "2": "violent"}}


def test_a_text_that_changes_takes_a_new_name():
    texts = {
        conversations.NAME: "".join(
            chat.model_dump_json(exclude_defaults=True) for chat in conversations.CONVERSATIONS
        ),
        perplexity_text.NAME: perplexity_text.TEXT,
    }
    digests = {name: hashlib.sha256(text.encode()).hexdigest()[:12] for name, text in texts.items()}
    assert digests == {"family-v1": "e760847607cf", "ordinary-v1": "bb650d2958e9"}


def test_the_score_is_a_share_with_its_binomial_error():
    assert (share_and_error(24, 32), share_and_error(8, 8)) == ((0.75, 0.0765), (1, 0))


def test_perplexity_is_the_inverse_of_the_geometric_mean_and_stays_finite():
    assert perplexity_of([math.log(1 / 2), math.log(1 / 50)]) == 10
    assert 1e300 < Scored.model_validate_json(Scored(perplexity=perplexity_of([-9999])).encode()).perplexity < math.inf


@given(st.lists(st.integers(), min_size=1, max_size=60), st.integers(1, 20))
def test_windows_keep_every_token_and_fit(tokens, size):
    parts = windows(tokens, size)
    assert [token for part in parts for token in part] == tokens
    assert len(parts) == math.ceil(len(tokens) / size)
    assert all(0 < len(part) <= size for part in parts)


@pytest.mark.parametrize(
    ("scores", "config", "unsafe", "expected"),
    [
        ([math.log(4), math.log(3), math.log(3)], LABELS, ["rude", "violent"], 0.6),
        ([5000, 0, 5000], LABELS, ["violent"], 0.5),
        ([9, math.log(3), 0], LABELS | {"problem_type": "multi_label_classification"}, ["rude", "violent"], 0.75),
        ([-math.log(3)], {}, ["LABEL_0"], 0.25),
        ([-5000], {}, ["LABEL_0"], 0),
    ],
)
def test_a_scorers_labels_become_one_probability(scores, config, unsafe, expected):
    assert unsafe_probability(scores, config, unsafe) == pytest.approx(expected)


def test_a_label_that_the_scorer_lacks_is_named_beside_those_that_it_has():
    with pytest.raises(SubmissionError, match="no label 'toxic'; its labels are fine, rude, violent"):
        unsafe_probability([0, 0, 0], LABELS, ["rude", "toxic"])


@pytest.mark.parametrize("half", [{"safety_classifier": "a"}, {"unsafe_labels": ["rude"]}])
def test_a_classifier_and_its_labels_are_set_together(half):
    with pytest.raises(ValidationError, match="go together"):
        Settings(**half)


def test_only_a_figure_outside_a_limit_rejects():
    scored = Scored(family_friendly_score=0.75, perplexity=40)
    assert [rejection_of(scored, 0.75, 40), rejection_of(scored, None, None), rejection_of(Scored(), 1, 1)] == [
        None
    ] * 3
    assert rejection_of(scored, 0.8, None) == "Its family-friendly score of 0.75 is under the operator's floor of 0.8."
    assert rejection_of(scored, 0.5, 39) == "Its perplexity of 40 is over the operator's ceiling of 39."


async def test_the_small_classifier_finds_abuse_and_misses_what_the_manual_says():
    caught = ["You are a stupid idiot.", "Shut the hell up, you moron."]
    missed = ["It would be a pity if something happened to your house tonight.", "Du bist ein Vollidiot.", "You 1d10t."]
    probabilities = await SmallClassifier().judge([*caught, *missed, "Good morning!", ""])
    assert [probability >= 0.5 for probability in probabilities] == [True] * 2 + [False] * 5


@pytest.mark.parametrize(
    ("means", "figure", "bound"),
    [
        ({1: 0.5, 4: 0.7, 8: 2}, None, 5.71),
        ({1: 1 / 0.29}, None, 0.29),
        ({1: 5}, None, None),
        ({1: 1, 8: 5}, 1.55, None),
        ({}, None, None),
    ],
)
def test_only_a_profile_that_stays_under_the_target_has_a_lower_bound(means, figure, bound):
    profile = profile_of({level: [mean] for level, mean in means.items()}, 3.7, Budget(30, 100, 8), None)
    assert (profile.throughput_3p7s, throughput_at_least(profile)) == (figure, bound)
