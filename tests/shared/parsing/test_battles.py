import json

import pytest

from modelyard.errors import SubmissionError
from modelyard.parsing.battles import read_battles

EXPECTED = [("1", ("Ünï, 7B", "b", "left")), ("x.2", ("b", "c", "tie"))]
OBJECTS = [
    {"battle_id": 1, "left": "Ünï, 7B", "right": "b", "winner": "left", "voter": {"id": 1}},
    {"battle_id": "x.2", "left": "b", "right": "c", "winner": "tie"},
]
CSV = 'battle_id,left,right,winner\n1,"Ünï, 7B",b,left\nx.2,b,c,tie\n'


@pytest.mark.parametrize(
    "data",
    [
        json.dumps(OBJECTS, indent=2).encode(),
        json.dumps({"battles": OBJECTS}).encode("utf-16"),
        "\r\n\r\n".join(map(json.dumps, OBJECTS)).encode("utf-8-sig"),
        CSV.encode(),
        pytest.param(
            f"[Export]\n{CSV}".replace("winner", "winner,chat").replace("tie", "tie," + "x" * 200_000).encode(),
            id="long",
        ),
        CSV.replace("Ü", "U\u0308").replace(" ", "\u00a0").encode(),
        CSV.replace("\n", "\r").encode("cp1252"),
        (CSV + "battle_id,left,right,winner\n").encode("utf-8-sig"),
        "sep=;\nBattle ID;Left;Right;Winner;\n1;Ünï, 7B;b;LEFT;\n;;;;\nx.2;b;c;Draw;\n".encode(),
        "March, week 1\n\nwinner\tright\tleft\tnote\tbattle-id\nÜnï, 7B\tb\tÜnï, 7B\t\t1\ntie\tc\tb\t\tx.2".encode(
            "utf-16"
        ),
        'battle_id, model_a, model_b, winner\n1, "Ünï, 7B", b, model_a\nx.2, b, c, tie (bothbad)\n'.encode(),
    ],
)
def test_a_file_is_read_however_it_was_saved(data):
    assert [(row.battle_id, row.battle) for row in read_battles(data)] == EXPECTED


def test_each_bad_row_is_named_by_its_line_and_the_rest_are_read():
    lines = [
        "battle_id,left,right,winner",
        '1,"two\nlines",b,left',
        "2,a,a,tie",
        "3,a,b,both",
        "4,a,,left",
        "1.23457E+11,a,b,left",
        "6,Model, 7B,b,left",
        "7,a",
        "8,a,b,right",
    ]
    rows = list(read_battles("\n".join(lines).encode()))
    causes = ("one line", "both 'a'", "'both'", "right is missing", "spreadsheet", "5 cells", "right is missing")
    assert [row.number for row in rows] == [2, 4, 5, 6, 7, 8, 9, 10]
    assert all(cause in row.problem for cause, row in zip(causes, rows[:-1], strict=True))
    assert rows[-1].battle == ("a", "b", "right")

    lines = [json.dumps(OBJECTS[1]), "{broken", "7", json.dumps(OBJECTS[1] | {"left": ["a"]})]
    assert [bool(row.problem) for row in read_battles("\n".join(lines).encode())] == [False, True, True, True]


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "names the columns"),
        (b"a,b,left\n", "names the columns"),
        (b"left,right,winner,left\n", "twice"),
        (b"PK\x03\x04", "workbook"),
        (b'[{"left": "a"},\n', "line 2"),
        pytest.param(b"[" * 100_000, "nested too deep", id="deep"),
        (b'left,right,winner,note\na,b,left,"5 inch\nc,d,left,x\n', "line 2 has a quote"),
    ],
)
def test_a_file_that_cannot_be_read_says_why(data, cause):
    with pytest.raises(SubmissionError, match=cause):
        list(read_battles(data))


def test_a_winners_name_is_taken_before_another_arenas_word():
    [row] = read_battles(b"left,right,winner\nmodel_b,model_a,model_a")
    assert row.battle.winner == "right"


@pytest.mark.parametrize(
    "text",
    [
        "left,right,winner,group,left_length,right_length\na,b,0.75,7,1200,200",
        "Left;Right;Winner;Question ID;Left length;Right length\na;b;0,75; 7 ;1.200;200,00",
        'left,right,winner,question_id,group,left_length,right_length\na,b,75%,1,7,"1,200",200.0',
        "left\tright\twinner\tgroup\tleft_length\tright_length\na\tb\t7.50E-01\t7\t1\u00a0200\t200",
        json.dumps(
            {"battle_id": 1, "left": "a", "right": "b", "winner": 0.75}
            | {"questionId": 7, "left_length": 1200.0, "right_length": 200}
        ),
    ],
)
def test_shares_groups_and_lengths_are_read_however_they_were_saved(text):
    [row] = read_battles(text.encode(), with_details=True)
    assert (row.battle, row.details) == (("a", "b", "left"), (0.75, "7", 1000))
    [for_the_arena] = read_battles(text.encode())
    assert "not left, right, tie or one of the two models" in for_the_arena.problem


@pytest.mark.parametrize("winner", [1.5, 2, -0.1, float("nan"), "1e999", "101%", "0.5.1"])
def test_a_number_outside_0_to_1_is_no_share(winner):
    [row] = read_battles(json.dumps({"left": "a", "right": "b", "winner": winner}).encode(), with_details=True)
    assert "a share from 0 to 1" in row.problem


def test_the_optional_columns_never_cost_a_battle_and_a_name_is_taken_before_a_share():
    [row] = read_battles(b"left,right,winner,group,group,left_length,right_length\n0,1,1,,,n/a,5", with_details=True)
    assert (row.battle.winner, row.details) == ("right", (0, None, None))
