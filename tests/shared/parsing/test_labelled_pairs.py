import json

import pytest

from modelyard.domain.evaluations.labelled_pairs import report_on
from modelyard.domain.evaluations.records import PairVerdict
from modelyard.errors import SubmissionError
from modelyard.parsing.labelled_pairs import read_labelled_pairs

ASKED = [{"role": "user", "content": "Why?"}]
ROW = {"prompt": "Why?", "left": "So, é.", "right": "", "winner": "left"}


@pytest.mark.parametrize(
    "data",
    [
        json.dumps(ROW | {"answer": "unread"}).encode(),
        json.dumps([{"messages": ASKED, "response_a": "So, é.", "response_b": "", "winner": "model_a"}]).encode(),
        json.dumps({"input": "Why?", "output_1": "So, é.", "output_2": "", "label": 1}).encode(),
        json.dumps({"prompt": "Why?", "chosen": "So, é.", "rejected": ""}).encode(),
        "Our pairs\r\nWinner;Prompt;Left;Right\r\n LEFT ;Why?;So, é.;\r\n;;;\r\n".encode("utf-16"),
    ],
)
def test_the_usual_shapes_give_the_same_pair(data):
    [pair] = read_labelled_pairs(data)
    assert (pair.fields, pair.winner) == ({"messages": ASKED, "left": "So, é.", "right": ""}, "left")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"winner": 1}, "winner is '1'"),
        ({"winner": None}, "winner is missing"),
        ({"right": None}, "it needs the two replies"),
        ({"left": ["a"]}, "left should be text"),
        ({"left": "\ud800"}, "it holds half of a surrogate pair"),
        ({"left": "x" * 200_000}, "it has more than 120,000 bytes"),
        ({"prompt": None}, "it needs a prompt"),
        ({"messages": [*ASKED, {"role": "assistant", "content": "So."}]}, "its messages should end before"),
    ],
)
def test_a_wrong_row_is_named_by_its_line(change, cause):
    with pytest.raises(SubmissionError, match=f"line 2: {cause}") as caught:
        read_labelled_pairs(f"{json.dumps(ROW)}\n{json.dumps(ROW | change)}\n".encode())
    assert caught.value.code == "unreadable_pairs"


def test_the_report_leaves_identical_and_unreadable_pairs_out_of_the_first_position_rate():
    verdicts = [
        PairVerdict(as_first=0.9, as_second=0.3),
        PairVerdict(as_first=0.6, as_second=0.4),
        PairVerdict(as_first=0.5, as_second=0.5, is_identical=True),
        PairVerdict(as_first=1, as_second=None),
        PairVerdict(as_first=None, as_second=None, is_too_long=True),
    ]
    assert report_on(["left", "tie", "tie", "left", "right"], verdicts)._asdict() == {
        "pairs": 5,
        "right_as_given": 4,
        "right_swapped": 2,
        "right_in_both": 2,
        "right_on_average": 3,
        "orders_agree": 1,
        "unreadable_verdicts": 3,
        "too_long": 1,
        "first_position_rate": pytest.approx(0.7),
    }
