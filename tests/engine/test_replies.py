import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer

from modelyard_engine.api import CompletionRequest
from modelyard_engine.generation.replies import Reply
from modelyard_engine.generation.sampling import sample
from tests.support.models import save_tokenizer

TEXT = st.text("the ship é漢🙂\n", min_size=1, max_size=30)


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    """Byte-level: most of the characters above take several tokens."""
    save_tokenizer(folder := tmp_path_factory.mktemp("tokenizer"))
    return Tokenizer.from_file(str(folder / "tokenizer.json"))


def written(tokenizer, prompt, text, stop=()):
    tokens = tokenizer.encode(text).ids
    request = CompletionRequest(prompt=prompt, max_tokens=len(tokens), stop=list(stop))
    reply = Reply(0, request, frozenset(), tokenizer.decode, tokenizer.encode(prompt).ids)
    while reply.finish_reason is None:
        reply.add(tokens[len(reply.tokens)], 0, {})
    return reply


@given(prompt=TEXT, text=TEXT)
def test_text_that_comes_token_by_token_is_the_whole_text(tokenizer, prompt, text):
    assert written(tokenizer, prompt, text).text == text


@given(before=TEXT, word=TEXT, after=TEXT)
def test_a_reply_is_cut_where_its_stopping_word_first_appears(tokenizer, before, word, after):
    text = before + word + after
    reply = written(tokenizer, word, text, [word])
    assert (reply.text, reply.finish_reason) == (text[: text.index(word)], "stop")


def test_a_special_token_that_stops_nothing_is_left_out(tokenizer):
    assert written(tokenizer, "the", " ship<|im_start|> the").text == " ship the"


def test_top_p_reaches_as_far_into_a_flat_vocabulary_as_it_has_to():
    logits = -torch.arange(5000.0)[None].expand(2, -1) * 1e-6
    first, last = sample(logits, CompletionRequest(prompt="", top_p=0.8), [0, 1 - 1e-12]).tolist()
    assert (first, last) == (0, pytest.approx(4000, abs=5))
