"""What `--grid` makes of its values before it needs a stack."""

import pytest

from modelyard.errors import SubmissionError
from modelyard.parsing.grid import recipes_of
from modelyard_cli.grid import grid_from
from modelyard_cli.sources import changes_from, submission_from


def recipes(*options, sets=()):
    changes = changes_from(list(sets))
    return recipes_of(submission_from("a/b", changes), grid_from(list(options), changes))


def test_each_combination_is_what_the_same_sets_would_give():
    sets, words = ["top_k=3", "formatter=chatml"], r"['\n', 'a,]']"
    found = recipes(
        "temperature=0.7, 1", f"stopping_words=[],{words}", r"formatter.bot_template={message}\n", sets=sets
    )
    assert [tuple(recipe.values.values())[:2] for recipe in found] == [
        (0.7, []),
        (0.7, ["\n", "a,]"]),
        (1, []),
        (1, ["\n", "a,]"]),
    ]
    last = submission_from("a/b", found[-1].on_top_of(changes_from(sets)))
    same = [*sets, "temperature=1", f"stopping_words={words}", r"formatter.bot_template={message}\n"]
    assert last == submission_from("a/b", changes_from(same))
    assert [str(one) for one in recipes("""model_name=it's,"a, b",Bo's""")] == [
        "model_name=it's",
        'model_name="a, b"',
        "model_name=Bo's",
    ]


def test_null_reaches_a_resubmit_so_that_it_restores_the_default():
    assert [one.on_top_of({}) for one in recipes("top_k=null,5")] == [
        {"generation_params": {"top_k": value}} for value in (None, "5")
    ]


@pytest.mark.parametrize(
    ("options", "sets", "named"),
    [
        (["temperature"], [], "empty value"),
        (["temperature=0.7,"], [], "empty value"),
        (["=1,2"], [], "empty key"),
        (["temperature=1,1.0"], [], "temperature=1.0 twice"),
        (["top_k=1", "top_k=2"], [], "given twice"),
        (["top_k=1", "generation_params.top_k=2"], [], "the same field"),
        (["formatter=plain", "formatter.bot_template={message}"], [], "the same field"),
        (["top_k=1,2"], ["generation_params.top_k=3"], "both by --grid and"),
        (["temprature=1,2"], [], "generation_params.temperature"),
        (["top_k=1,2", "temperature=1,7"], [], "With top_k=1 temperature=7"),
        (["top_k=1,2"], ["alias=prod"], "alias names one model"),
        (["alias=x,y"], [], "alias names one model"),
        (["hf_auth_token=x,y"], [], "cannot be in one"),
        (["top_k=1,2,3,4,5", "best_of=" + ",".join(map(str, range(1, 14)))], [], "65 combinations"),
    ],
)
def test_a_mistake_is_named(options, sets, named):
    with pytest.raises(SubmissionError, match=named):
        recipes(*options, sets=sets)
