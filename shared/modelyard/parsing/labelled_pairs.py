"""Pairs of replies with a known winner, from JSON, JSON Lines or a table."""

import json
from itertools import islice
from typing import Any

from modelyard.domain.evaluations.labelled_pairs import LabelledPair, Side
from modelyard.errors import SubmissionError
from modelyard.parsing.datasets.rows import Row, read_rows
from modelyard.parsing.datasets.shapes import CONVERSATION_KEYS, PROMPT_KEYS, plain_key, shape

MAX_PAIRS = 10_000
MAX_PAIR_BYTES = 120_000
"""As JSON, so that a batch of them fits in one request."""
MAX_BYTES = 64 * 2**20
_HINT = "Give each row a prompt, left, right and winner; docs/how-to/judges.md has the format."
_SHOWN_PROBLEMS = 5
_CHAT_KEYS = (*CONVERSATION_KEYS, *PROMPT_KEYS, "context", "system", "system_prompt", "history", "tools")
_REPLY_KEYS = (("left", "right"), ("response_a", "response_b"), ("output_1", "output_2"), ("chosen", "rejected"))
_COLUMNS = ("winner", "label", *(key for keys in _REPLY_KEYS for key in keys))
_WINNERS: dict[str, Side] = {
    **dict.fromkeys(("left", "a", "model_a", "response_a", "output_1"), "left"),
    **dict.fromkeys(("right", "b", "model_b", "response_b", "output_2"), "right"),
    **dict.fromkeys(("tie", "draw", "tie_bothbad"), "tie"),
}


def read_labelled_pairs(data: bytes, filename: str = "") -> list[LabelledPair]:
    """Raises if any row is wrong, because a figure for the other rows would pass for that of the whole file."""
    if len(data) > MAX_BYTES:
        raise _unreadable(f"the file is larger than {MAX_BYTES // 2**20} MiB")
    try:
        rows = list(islice(read_rows(data, filename, _COLUMNS)[1], MAX_PAIRS + 1))
    except SubmissionError as error:
        raise _unreadable(error.message.partition(": ")[2].rstrip(".")) from None
    if not 0 < len(rows) <= MAX_PAIRS:
        raise _unreadable(f"the file should have 1 to {MAX_PAIRS:,} rows")
    pairs, problems = [], []
    for row in rows:
        try:
            pairs.append(_pair(row))
        except ValueError as error:
            problems.append(f"line {row.line}: {error}")
    if problems:
        more = [f"and {len(problems) - _SHOWN_PROBLEMS:,} more"] if len(problems) > _SHOWN_PROBLEMS else []
        raise _unreadable("; ".join(problems[:_SHOWN_PROBLEMS] + more))
    return pairs


def _pair(row: Row) -> LabelledPair:
    if row.problem or not isinstance(row.value, dict):
        raise ValueError(row.problem or "it has no columns or keys")
    given = {plain_key(key[:100]): value for key, value in row.value.items() if value is not None}
    keys = next((keys for keys in _REPLY_KEYS if given.keys() >= set(keys)), None)
    if keys is None:
        raise ValueError("it needs the two replies, as left and right")
    asked = {key: given[key] for key in _CHAT_KEYS if given.get(key, "") != ""}
    chat = shape(asked).fields if asked else {}
    if not chat.get("messages"):
        raise ValueError("it needs a prompt, or OpenAI's messages")
    if isinstance(last := chat["messages"][-1], dict) and last.get("role") == "assistant":
        raise ValueError("its messages should end before the reply")
    fields = chat | {"left": _reply(given, keys[0]), "right": _reply(given, keys[1])}
    try:
        json.dumps(fields, ensure_ascii=False).encode()
    except UnicodeEncodeError:
        raise ValueError("it holds half of a surrogate pair, which is no character") from None
    if len(json.dumps(fields)) > MAX_PAIR_BYTES:
        raise ValueError(f"it has more than {MAX_PAIR_BYTES:,} bytes as JSON")
    return LabelledPair(row.line, fields, "left" if keys[0] == "chosen" else _winner(given, keys[0] == "output_1"))


def _reply(given: dict[str, Any], key: str) -> str:
    if type(given[key]) not in (str, int, float):
        raise ValueError(f"{key} should be text")
    return str(given[key])


def _winner(given: dict[str, Any], is_numbered: bool) -> Side:
    """Elsewhere than beside `output_1`, a 1 could be either reply."""
    said = str(given.get("winner", given.get("label", ""))).strip()[:40]
    if winner := _WINNERS.get(f"output_{said}" if is_numbered and said.isdigit() else plain_key(said)):
        return winner
    raise ValueError(f"winner is {said!r}, which is not left, right or tie" if said else "winner is missing")


def _unreadable(cause: str) -> SubmissionError:
    return SubmissionError("unreadable_pairs", f"Cannot read the pairs: {cause}.", _HINT)
