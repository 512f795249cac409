"""From the bytes of a file to the examples that are stored."""

import csv
import gzip
import io
import json

import pytest

from modelyard.artifacts.evaluation_store import EXAMPLES
from modelyard.domain.chat.conversation import Conversation
from modelyard.domain.chat.messages import Chat, Message
from modelyard.domain.evaluations.dataset import MAX_ROWS
from modelyard_gateway.datasets.convert import Outcome, convert
from modelyard_gateway.datasets.lookup import BUNDLED_FILE

PAIRS = [("Où est le café, s'il vous plaît?", 'Say "là".\nThen point.'), ("Two; three?", "5"), ("Hi", "Hello")]


def user(text):
    return {"role": "user", "content": text}


def bot(text):
    return {"role": "assistant", "content": text}


def lines(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def table(header, delimiter=","):
    file = io.StringIO()
    csv.writer(file, delimiter=delimiter).writerows([header, *PAIRS])
    return file.getvalue()


def read(data, filename=""):
    """The outcome, and the examples in the file's order."""
    target = io.BytesIO()
    convert(io.BytesIO(data.encode() if isinstance(data, str) else data), target, filename)
    head, *blocks = target.getvalue().splitlines()
    examples = [example for block in blocks for example in EXAMPLES.block.validate_json(block)]
    return Outcome.model_validate_json(head), sorted(examples, key=lambda one: one.row)


OPENAI = [{"messages": [user(prompt), bot(reply)]} for prompt, reply in PAIRS]
SAVED = {
    "lines": lines(OPENAI),
    "list": json.dumps(OPENAI),
    "indented": json.dumps(OPENAI, indent=2, sort_keys=True),
    "a row on each line of a list": "[" + ",\n".join(map(json.dumps, OPENAI)) + "]",
    "wrapped": json.dumps({"data": OPENAI}, indent=1),
    "joined": "".join(json.dumps(row, indent=2) + "\n" for row in OPENAI),
    "fenced": f"```json\n{lines(OPENAI)}```\n",
    "windows": ("\n" + lines(OPENAI)).replace("\n", "\r\n\r\n").encode("utf-16"),
    "bare messages": lines(row["messages"] for row in OPENAI),
    "lists of messages": json.dumps([row["messages"] for row in OPENAI], indent=1),
    "parts": lines({"messages": [user([{"type": "text", "text": a}]), bot(b)], "tools": None} for a, b in PAIRS),
    "sharegpt": lines(
        {"conversations": [{"from": "human", "value": a}, {"from": "gpt", "value": b}]} for a, b in PAIRS
    ),
    "alpaca": lines({"output": b, "instruction": a, "input": ""} for a, b in PAIRS),
    "mt-bench": lines({"turns": [a, "And then?"], "reference": [b, "Later."]} for a, b in PAIRS),
    "completions": lines({"prompt": [user(a)], "completion": [bot(b)]} for a, b in PAIRS),
    "csv": table(["prompt", "reference"]),
    "spreadsheet": ("Our prompts\n\n" + table(["Question", " Answer"], ";") + ";\n").encode("cp1252"),
    "tabs": table(["input", "output"], "\t"),
}


@pytest.mark.parametrize("form", SAVED)
def test_the_same_conversations_have_the_same_digest_however_they_were_saved(form):
    outcome, examples = read(SAVED[form])
    assert [(one.chat, one.reference) for one in examples] == [(Conversation([user(a)]), b) for a, b in PAIRS]
    assert (outcome.digest, outcome.rows, outcome.references) == (read(SAVED["lines"])[0].digest, 3, 3)
    assert outcome.reading.first_turn_only == (3 if form == "mt-bench" else 0)


def test_another_reference_gives_another_digest():
    assert read(SAVED["lines"])[0].digest != read(SAVED["lines"].replace("Hello", "Hullo"))[0].digest


def test_a_row_keeps_its_system_message_history_and_input():
    row = {"system": "Be brief.", "history": [["a", "b"]], "instruction": "Add.", "input": "2, 3", "output": 5}
    [example] = read(json.dumps(row))[1]
    system = {"role": "system", "content": "Be brief."}
    assert (example.chat.messages, example.reference) == ([system, user("a"), bot("b"), user("Add.\n\n2, 3")], "5")
    [example] = read(json.dumps([user("a"), bot("b"), user("c")], indent=1))[1]
    assert (example.chat.messages, example.reference) == ([user("a"), bot("b"), user("c")], None)


def test_both_kinds_of_chat_are_stored_whole():
    tool = {"type": "function", "function": {"name": "f", "parameters": {"z": 10**30, "a": [0.5, None]}}}
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": {"z": 1, "a": {"b": "é"}}}}
    turns = [
        user("Go") | {"name": "ann"},
        bot("") | {"reasoning_content": "Hm", "tool_calls": [call]},
        {"role": "tool", "content": "42", "tool_call_id": "1"},
    ]
    own = {"memory": "m", "prompt": "p", "bot_name": "Ada", "user_name": "Bo"}
    history = [{"sender": "Bo", "message": "Hi"}, {"sender": "Ada", "message": "Hello"}]
    rows = [
        {"messages": [*turns, bot("It is 42.")], "tools": [tool], "chat_template_kwargs": {"thinking": False}},
        {"messages": turns[:2], "tools": json.dumps([tool])},
        own | {"chat_history": history},
    ]
    with_tools, ends_in_a_call, ours = read(lines(rows))[1]
    assert (with_tools.chat, with_tools.reference) == (Conversation(turns, [tool], {"thinking": False}), "It is 42.")
    # Templates print these with their keys in order.
    assert json.dumps([with_tools.chat.tools, with_tools.chat.messages[1]["tool_calls"]]) == json.dumps(
        [[tool], [call]]
    )
    assert (ends_in_a_call.chat, ends_in_a_call.reference) == (Conversation(turns[:1], [tool]), None)
    assert (ours.chat, ours.reference) == (Chat(**own, chat_history=[Message(**history[0])]), "Hello")


def test_a_prompt_counts_once_and_the_order_is_shuffled():
    rows = [{"prompt": f"Question {number}"} for number in range(40)]
    repeats = [{"prompt": " Question 3\n", "answer": "Another"}, {"chat_history": [{"sender": "user", "message": "é"}]}]
    target = io.BytesIO()
    convert(io.BytesIO(lines([*rows, "e\u0301", *repeats]).encode()), target, "")
    head, *blocks = target.getvalue().splitlines()
    outcome, blocks = Outcome.model_validate_json(head), [[one["row"] for one in json.loads(one)] for one in blocks]
    assert (outcome.rows, outcome.references, outcome.reading.duplicates) == (41, 0, 2)
    assert [len(block) for block in blocks] == [16, 16, 9]
    assert sorted(row for block in blocks for row in block) == list(range(1, 42))
    assert min(blocks[0]) < 10 < 30 < max(blocks[0])


@pytest.mark.parametrize(
    ("text", "filename", "prompts"),
    [
        (
            "Hi, you\n\n {name}, what is [1]? \nQuestion, please",
            "a.txt",
            ["Hi, you", "{name}, what is [1]?", "Question, please"],
        ),
        ("[Draft] Fix this\ntext\na\u2028b", "", ["[Draft] Fix this", "text", "a\u2028b"]),
        ('prompt\n"a, b"\nprompt\nc', "a.csv", ["a, b", "c"]),
        ("id\tprompt\n1\tWhy?", "a.txt", ["Why?"]),
        ('id,messages\n1,"[{""role"": ""user"", ""content"": ""Why?""}]"', "", ["Why?"]),
    ],
)
def test_text_and_tables_are_told_apart(text, filename, prompts):
    assert [one.chat.messages for one in read(text, filename)[1]] == [[user(prompt)] for prompt in prompts]


@pytest.mark.parametrize(
    ("row", "named"),
    [
        ('{"prompt": "a"', "not JSON"),
        ('{"prompt": "a", "prompt": "b"}', "given twice"),
        ('{"promt": "a"}', "only 'promt'"),
        ('{"prompt": " "}', "is empty"),
        ('{"prompt": {"a": 1}}', "prompt should be text"),
        ('{"prompt": "\\ud83d"}', "surrogate"),
        ('{"\\ud83d": 1}', "it has no messages"),
        ("7", "JSON object"),
        ("[" * 5000, "nested too deeply"),
        ('{"prompt": "a", "tools": [{"function": {"name": "f", "x": NaN}}]}', "NaN"),
        ('{"prompt": "a", "history": ["b"]}', "pairs"),
        ('{"chat_history": [{"sender": "user"}]}', "message is required"),
        ('{"chat_history": [{"sender": "Bot", "message": "a"}]}', "no message to answer"),
        (json.dumps(user("a")), "one message"),
        (json.dumps([bot("a")]), "no message from the user"),
        (json.dumps([user("a"), bot("b"), bot("c")]), "two replies"),
        (json.dumps([{"role": "usr", "content": "a"}]), "nearest valid choice is 'user'"),
        (json.dumps([user([{"type": "image_url"}])]), "image_url"),
        (json.dumps({"prompt": "a" * 2**20}), "1 MiB"),
    ],
    ids=lambda value: value[:30],
)
def test_a_bad_row_is_named_by_its_line_and_the_others_are_read(row, named):
    outcome, _ = read(f'{{"prompt": "first"}}\n\n{row}\n{{"prompt": "last"}}')
    [bad] = outcome.reading.bad_lines
    assert (outcome.rows, bad.line) == (2, 3)
    assert named in bad.message


@pytest.mark.parametrize(
    ("text", "line"),
    [
        ('{"prompt": "a\n{"prompt": "b"}\n{"prompt": "c"}', 1),
        (json.dumps([{"prompt": "a"}, {"promt": "b"}, {"prompt": "c"}], indent=1), 5),
        ('prompt,answer\n"a\nb",c\n,d\ne,f', 4),
        ("prompt,answer\na,b\nHello, you,c\nd,e", 3),
    ],
)
def test_lines_are_those_of_the_file_in_every_format(text, line):
    outcome, _ = read(text)
    assert (outcome.rows, [bad.line for bad in outcome.reading.bad_lines]) == (2, [line])


@pytest.mark.parametrize(
    ("data", "filename", "named"),
    [
        ('[\n{"prompt": "a"},\n{"prompt": "b}\n]', "", "line 3"),
        ('[\n{"prompt": "a"}\n{"prompt": "b"}\n]', "", "missing at line 3"),
        ('[\n{"prompt": "a"},\n', "", "line 3"),
        ("Hello", "a.jsonl", "not JSON"),
        ('prompt\na\n"b\nc', "", "line 3 has a quote"),
        ("id,utterance\n1,Hi", "", "column named prompt"),
        ("Hi\nWhy?", "a.csv", "column named prompt"),
        ("prompt,Prompt\na,b", "", "twice"),
        (gzip.compress(b"Hi", mtime=0), "", "compressed"),
        (b"PAR1\x15", "", "Parquet"),
        (b"Hello\0\x81", "", "not text"),
    ],
)
def test_a_file_that_cannot_be_read_says_why(data, filename, named):
    problem = read(data, filename)[0].problem
    assert (problem.code, named in problem.message) == ("unreadable_dataset", True), problem


def test_bad_rows_count_towards_the_limit_and_only_the_first_are_named():
    outcome, _ = read("[" + "0," * (MAX_ROWS - 1) + '"Hi"]', "a.json")
    assert (outcome.rows, outcome.reading.bad_rows, len(outcome.reading.bad_lines)) == (1, MAX_ROWS - 1, 100)
    assert read("[" + "0," * MAX_ROWS + '"Hi"]', "a.json")[0].problem.code == "too_large"


def test_the_bundled_dataset_is_whole_and_varied():
    outcome, examples = read(BUNDLED_FILE.read_bytes())
    assert (outcome.rows, outcome.references, outcome.reading.duplicates, outcome.reading.bad_rows) == (128, 128, 0, 0)
    roles = [{turn["role"] for turn in one.chat.messages} for one in examples]
    assert min(sum(role in one for one in roles) for role in ("system", "assistant")) >= 16


def test_real_files_give_what_a_plain_reading_of_them_gives(outside_data):
    folder = outside_data / "conversations"
    with (folder / "prompts.csv").open(newline="") as file:
        prompts = [[row["prompt"].strip().replace("\r\n", "\n")] for row in csv.DictReader(file)]
    expected = {
        "prompts.csv": prompts,
        "mt-bench.jsonl": [
            json.loads(line)["turns"][:1] for line in (folder / "mt-bench.jsonl").read_bytes().splitlines()
        ],
        "alpaca.json": [
            ["\n\n".join(filter(None, (row["instruction"], row["input"])))]
            for row in json.loads((folder / "alpaca.json").read_bytes())
        ],
        "sharegpt.json": [
            [turn["value"] for turn in row["conversations"][:-1]]
            for row in json.loads((folder / "sharegpt.json").read_bytes())
        ],
    }
    for name, chats in expected.items():
        outcome, examples = read((folder / name).read_bytes(), name)
        distinct = list(dict.fromkeys(map(tuple, chats)))
        assert [tuple(turn["content"] for turn in one.chat.messages) for one in examples] == distinct, name
        assert (outcome.reading.duplicates, outcome.reading.bad_rows) == (len(chats) - len(distinct), 0)
