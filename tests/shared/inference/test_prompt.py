import re
from types import SimpleNamespace
from unittest.mock import patch

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from modelyard.domain.chat.formatter import PLACEHOLDERS, PRESETS, Formatter
from modelyard.domain.chat.messages import Chat, Message
from modelyard.inference.clipping import clipped
from modelyard.inference.engine_client import Candidate
from modelyard.inference.engine_router import EngineRouter
from modelyard.inference.prompt import PromptBuilder
from modelyard.inference.reranking import by_logprob
from modelyard.inference.vocabulary import Piece, Vocabulary
from tests.support.samples import state_of, uploaded

SPECIAL = ["<s>", "</s>", "<|im_start|>", "<|im_end|>"]
BOS, EOS, START, END = range(4)


def trained():
    """With merges, some of them across line ends, and a BOS."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=330,
        special_tokens=SPECIAL,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(["the user and the assistant talk\n\n\n one two three four system"] * 9, trainer)
    tokenizer.post_processor = processors.TemplateProcessing(
        "<s> $A </s>", special_tokens=[("<s>", BOS), ("</s>", EOS)]
    )
    return tokenizer


TOKENIZER = trained()
VOCABULARY = Vocabulary(TOKENIZER.to_str())
texts = st.lists(
    st.sampled_from(["the ", "one", "\n", "{memory}", "é", "🙂", "<|im_", "end|>", *SPECIAL]), max_size=12
).map("".join)
chats = st.builds(
    Chat,
    memory=texts,
    prompt=texts,
    chat_history=st.lists(st.builds(Message, sender=st.sampled_from(["user", "bot"]), message=texts), max_size=6),
    user_name=texts.map(lambda text: text[:20]),
)


def chat_of(*messages, **fields):
    senders = ["user", "bot"] * len(messages)
    return Chat(chat_history=[Message(sender=s, message=m) for s, m in zip(senders, messages, strict=False)], **fields)


def build(chat, formatter=PRESETS["plain"], budget=10_000, **options):
    return PromptBuilder(VOCABULARY, formatter, budget, **options).build(chat)


def test_sections_come_in_order_and_are_encoded_as_one_text():
    prompt = build(chat_of("hi", "hello", memory="M", prompt="P", bot_name="B", user_name="U"))
    assert prompt.text == "B's Persona: M\n####\nP\n<START>\nU: hi\nB: hello\nB:"
    assert prompt.tokens == TOKENIZER.encode(prompt.text).ids[:-1]


def test_a_models_own_template_has_its_preamble_and_no_empty_turns():
    own = {"formatter": PRESETS["chatml"], "preamble": "DEFAULT\n"}
    tail = "<|im_start|>user\nhi<|im_end|>\n<|im_start|>assistant\n"
    assert build(chat_of("hi"), **own).text == "DEFAULT\n" + tail
    assert build(chat_of("hi", memory="M"), **own).text == "<|im_start|>system\nM<|im_end|>\n" + tail


@given(chats, st.sampled_from(list(PRESETS.values())), st.integers(1, 200))
def test_a_prompt_never_exceeds_its_budget(chat, formatter, budget):
    assert 1 <= len(build(chat, formatter, budget).tokens) <= budget


@given(chats)
def test_a_users_text_stays_text(chat):
    prompt = build(chat, PRESETS["chatml"])
    turns = 2 + len(chat.chat_history)
    assert [token for token in prompt.tokens if token < 4] == [BOS, *[START, END] * turns, START]
    assert VOCABULARY.decode(prompt.tokens[1:]) == prompt.text
    assert all(message.message in prompt.text for message in chat.chat_history)


def test_a_special_token_cannot_be_spelt_across_two_fields():
    formatter = Formatter(user_template="{user_name}{message}")
    assert END not in build(chat_of("end|>", user_name="<|im_"), formatter).tokens


def test_a_unigram_model_does_not_find_its_special_tokens_in_text():
    tokenizer = Tokenizer(models.Unigram([("</s>", 0.0), *((letter, -5.0) for letter in "</s>a")]))
    tokenizer.add_special_tokens(["</s>"])
    tokens = Vocabulary(tokenizer.to_str()).encode([Piece("a</s>a", False), Piece("</s>", True)])
    assert (tokens.count(0), tokens[-1]) == (1, 0)


def test_there_is_one_bos_when_the_template_has_one_too():
    assert build(chat_of("hi"), Formatter(memory_template="<s>{memory}")).tokens.count(BOS) == 1


@given(chats.filter(lambda chat: chat.chat_history), st.sampled_from(list(PRESETS.values())), st.integers(20, 200))
def test_the_response_template_and_a_newest_message_that_fits_are_kept_whole(chat, formatter, budget):
    bare = formatter.model_copy(update={"memory_template": "", "prompt_template": ""})
    end = build(chat.model_copy(update={"chat_history": chat.chat_history[-1:]}), bare)
    prompt = build(chat, formatter, budget)
    assert prompt.tokens.count(BOS) == 1
    assert prompt.text.endswith(end.text) or len(end.tokens) > budget


@given(chats, st.integers(120, 300))
def test_what_is_kept_of_the_history_is_its_newest_whole_messages_and_no_more_would_fit(chat, budget):
    chat = chat.model_copy(update={"memory": "", "prompt": ""})
    history, chatml = chat.chat_history, PRESETS["chatml"]
    tails = [build(chat.model_copy(update={"chat_history": history[n:]}), chatml) for n in range(len(history))]
    if fitting := [tail for tail in tails if len(tail.tokens) <= budget]:
        whole = len(build(chat, chatml).tokens)
        assert build(chat, chatml, budget) == fitting[0]._replace(dropped=whole - len(fitting[0].tokens))


@given(st.text("abc_.[0]!:r ", max_size=8).filter(lambda name: name != "message"))
def test_any_other_placeholder_is_refused_by_name(name):
    with pytest.raises(ValueError, match=re.escape(f"placeholder {{{name}}}")):
        Formatter(user_template=f"{{user_name}}: {{{name}}}")


@given(chats)
def test_empty_templates_give_a_prompt_all_the_same(chat):
    assert build(chat, Formatter(**dict.fromkeys(PLACEHOLDERS, ""))).tokens == [BOS]


def test_a_scorers_input_is_closed_and_opens_no_turn():
    assert build(chat_of("hi", "hello"), closed=True).text.endswith("Bot: hello\n")
    assert build(chat_of("one " * 100), budget=40, closed=True).tokens[-1] == EOS


@pytest.mark.parametrize(("by_message", "is_cut"), [(True, False), (False, True)])
def test_the_oldest_history_goes_first(by_message, is_cut):
    formatter = Formatter(memory_template="", prompt_template="", truncate_by_message=by_message)
    prompt = build(chat_of("OLDEST", "A" + "x" * 200 + "Z", "NEWEST"), formatter, budget=60)
    assert prompt.text.endswith("User: NEWEST\nBot:")
    assert ("OLDEST" in prompt.text, "Ax" in prompt.text, "xZ" in prompt.text) == (False, False, is_cut)


def test_memory_and_prompt_share_half_and_the_newest_message_keeps_its_end():
    prompt = build(chat_of("A" + "x" * 500 + "Z", memory="M" * 500, prompt="P" * 500), budget=120)
    head, _, history = prompt.text.partition("User: ")
    assert len(TOKENIZER.encode(head).ids[:-1]) <= 60
    assert "MMM" in head
    assert "PPP" in head
    assert history.endswith("xxZ\nBot:")
    assert len(prompt.tokens) == 120


def test_the_end_of_a_turn_and_special_stopping_words_stop_by_id():
    builder = PromptBuilder(VOCABULARY, PRESETS["chatml"], 100)
    assert builder.stop_tokens(["</s>", "\n"]) == [EOS, END]


def test_the_best_candidate_is_the_likeliest_that_says_something():
    candidates = [Candidate("a", [-3.0], "stop"), Candidate(" ", [-0.1], "stop"), Candidate("b", [-2.0, -2.0], "stop")]
    assert [one.text for one, _ in by_logprob(candidates).candidates] == ["b", "a", " "]


long_texts = st.builds(lambda text, times: text * times, texts, st.sampled_from([1, 1, 30, 400]))


@given(
    st.builds(
        Chat,
        memory=long_texts,
        prompt=long_texts,
        chat_history=st.lists(st.builds(Message, sender=st.just("user"), message=long_texts), max_size=4),
    ),
    st.sampled_from([PRESETS["plain"], PRESETS["chatml"]]),
    st.integers(40, 90),
)
def test_clipping_a_long_chat_does_not_change_its_prompt(chat, formatter, budget):
    with patch("modelyard.inference.prompt.clipped", lambda chat, *_: chat):
        unclipped = build(chat, formatter, budget)
    prompt = build(chat, formatter, budget)
    assert (prompt[:2], bool(prompt.dropped)) == (unclipped[:2], bool(unclipped.dropped))


@pytest.mark.parametrize(
    "chat",
    [chat_of("one two " * 125_000), chat_of(*["one two " * 12] * 10_000), chat_of("hi", memory="é" * 500_000)],
    ids=["one message", "many messages", "memory"],
)
def test_little_more_than_can_fit_is_tokenized(chat):
    assert clipped(chat, VOCABULARY, 1024).size < 20_000


async def test_artifacts_with_the_same_tokenizer_share_one_parsed_copy():
    router = EngineRouter(None, SimpleNamespace(read=lambda *_: TOKENIZER.to_str().encode()))
    states = [state_of(uploaded(artifact={"address": digit * 32, "generation": 1})) for digit in "12"]
    assert await router.vocabulary(states[0]) is await router.vocabulary(states[1])
