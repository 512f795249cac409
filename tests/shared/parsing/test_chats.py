import json

import pytest

from modelyard.errors import SubmissionError
from modelyard.parsing.chats import read_chat
from tests.shared.parsing.test_submissions import SAVINGS

MESSAGES = [{"role": "system", "content": " Café\r\nrules "}, {"role": "user", "content": "Hi"}]


@pytest.mark.parametrize("save", SAVINGS.values(), ids=SAVINGS)
def test_a_chat_is_the_same_however_it_was_saved(save):
    assert read_chat(save(json.dumps(MESSAGES, indent=2, ensure_ascii=False))) == ({"messages": MESSAGES}, [])


def test_of_a_saved_request_only_what_decides_the_prompt_is_kept_and_the_rest_is_named():
    kept = {"messages": MESSAGES, "chat_template_kwargs": {"enable_thinking": False}}
    request = {"model": "a", "tools": None, "tool": [{}]} | kept
    assert read_chat(json.dumps(request).encode()) == (kept, ["model", "tool"])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('[\n{"role": "user",}]', "not JSON.* at line 2"),
        ('{"chat_history": []}', "no messages"),
        ("[]", "no messages"),
        ('[{"content": "a", "content": "b"}]', "'content' is given twice"),
        ('[{"content": "\\ud800"}]', "surrogate"),
        ('{"messages": [NaN]}', "not JSON compliant"),
        pytest.param("[" * 100_000, "nested too deeply", id="deep"),
    ],
)
def test_a_mistake_is_named(text, cause):
    with pytest.raises(SubmissionError, match=cause):
        read_chat(text.encode())
