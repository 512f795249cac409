"""From tallies to figures, notes and the conclusion."""

from datetime import UTC, datetime

import pytest

from modelyard.domain.evaluations.dataset import Dataset
from modelyard.domain.evaluations.evaluation import Requirement
from modelyard.domain.evaluations.records import PairVerdict, StoredReply
from modelyard_evaluator.results import decision_of, result_of
from modelyard_evaluator.tally import Tally, is_repetitive, shape_of
from tests.support.evaluations import Evaluating
from tests.support.models import PROSE

WIN, LOSS, TIE = (PairVerdict(as_first=share, as_second=share) for share in (1, 0, 0.5))
UNREADABLE = PairVerdict(as_first=1, as_second=None)


def result(verdicts, replies=None, **fields):
    rows, tallies = len(verdicts), {"old": Tally(), "new": Tally()}
    dataset = Dataset(
        name="d", developer_uid="a", digest="", rows=rows, references=0, size=0, created=datetime.now(UTC)
    )
    evaluation = Evaluating.evaluation("e", dataset, list(tallies), ("chat", "judge"), all=True, **fields)
    usual = [StoredReply(text="Hello.")] * rows
    tallies["old"].shapes.blocks[0] = list(map(shape_of, usual))
    tallies["new"].shapes.blocks[0] = list(map(shape_of, replies or usual))
    tallies["new"].verdicts.blocks[0] = verdicts
    return result_of(evaluation, tallies, decision_of(evaluation, tallies), {})


@pytest.mark.parametrize(
    ("verdicts", "fields", "start", "end"),
    [
        ([WIN] * 32, {}, "new wins after 32 examples: it has a win rate of 100% (", "against the baseline old."),
        ([LOSS] * 32, {}, "The baseline old wins after 32 examples: the best candidate, new,", "against it."),
        ([WIN, LOSS] * 16, {}, "There is no winner: 32 examples did not tell", "apart."),
        ([TIE] * 512, {}, "There is no winner: ", "no model is more than 2 points better in win rate."),
        ([UNREADABLE] * 32, {}, "There is no winner, because no example gave", "that could be read."),
        ([WIN] * 32, {"requirement": Requirement()}, "new wins", "was shown to be better than the baseline."),
        ([TIE] * 4, {"requirement": Requirement(kind="not-worse")}, "There is no", "by more than 5 points."),
    ],
)
def test_the_conclusion_names_the_winner_or_says_why_there_is_none(verdicts, fields, start, end):
    conclusion = result(verdicts, **fields).conclusion
    assert (conclusion[: len(start)], conclusion[-len(end) :]) == (start, end)


def test_flawed_replies_and_unreadable_verdicts_are_counted():
    replies = [
        StoredReply(text=""),
        StoredReply(text="ha " * 30, is_cut_off=True),
        StoredReply(text="Cut o", is_cut_off=True, dropped_input_tokens=3),
        StoredReply(text="Hello."),
        StoredReply(text="", error="Too long."),
    ]
    same = PairVerdict(as_first=0.5, as_second=0.5, is_identical=True)
    found = result([PairVerdict(as_first=1, as_second=0), LOSS, UNREADABLE, same, None], replies)
    new = found.models["new"]
    assert (new.mean_length, new.empty, new.cut_off, new.repetitive) == (25, 0.25, 0.5, 0.25)
    assert (new.examples, new.unanswered, new.unreadable_verdicts) == (3, 1, 1)
    assert (found.judgments, found.first_position_rate) == (6, 0.75)
    assert [("refused" in note, "truncated" in note) for note in found.notes] == [(True, False), (False, True)]


def test_a_loop_is_repetitive_in_any_script_and_prose_or_a_list_is_not():
    assert all(map(is_repetitive, ["I am sorry, I cannot. " * 4, "好的我知道了" * 10, "!" * 40]))
    steps = "\n".join(
        f"- Step {number}: open the {thing}." for number, thing in enumerate(["door", "box", "tin", "map"])
    )
    assert not any(map(is_repetitive, [PROSE[:300], steps, "No, no, no.", ""]))
