"""Tokenizing turn by turn gives what tokenizing the whole text gives, for each family of tokenizer."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, pre_tokenizers, trainers

from modelyard.domain.chat.formatter import PRESETS, Formatter
from modelyard.domain.chat.messages import Chat, Message
from modelyard.inference.prompt import PromptBuilder
from modelyard.inference.vocabulary import Vocabulary, pieces_of

WORDS = [
    "the ",
    "one",
    "two ",
    "User",
    ":",
    "\n",
    "\n\n\n",
    " ",
    "    ",
    "1",
    "0000000000",
    "aaaaaaaaaaaaa",
    "'s",
    "é",
    "🙂",
    ".",
]
SPECIAL = ["<s>", "</s>", "<|im_start|>", "<|im_end|>"]
CORPUS = [f"{a}{b}{c}Bot: {a}" for a in WORDS for b in WORDS for c in WORDS[:8]]
LLAMA3 = r"(?i:'s|'t)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"


def trained(model, trainer, splitter=None, normalizer=None, strips=False):
    tokenizer = Tokenizer(model)
    tokenizer.pre_tokenizer, tokenizer.normalizer = splitter, normalizer
    tokenizer.train_from_iterator(CORPUS, trainer(vocab_size=400, special_tokens=["<unk>"], show_progress=False))
    tokenizer.add_special_tokens([AddedToken(text, lstrip=strips, rstrip=strips, special=True) for text in SPECIAL])
    return Vocabulary(tokenizer.to_str())


def bpe(splitter=None, **options):
    return trained(models.BPE(unk_token="<unk>"), trainers.BpeTrainer, splitter, **options)


FAMILIES = {
    "gpt2": lambda: bpe(pre_tokenizers.ByteLevel(add_prefix_space=False)),
    "roberta": lambda: bpe(pre_tokenizers.ByteLevel(add_prefix_space=True), strips=True),
    "llama3": lambda: bpe(pre_tokenizers.Split(Regex(LLAMA3), "isolated")),
    "llama2": lambda: bpe(normalizer=normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])),
    "mistral": lambda: bpe(pre_tokenizers.Metaspace(prepend_scheme="first", split=False)),
    "unigram": lambda: trained(
        models.Unigram(), lambda **o: trainers.UnigramTrainer(unk_token="<unk>", **o), pre_tokenizers.Metaspace()
    ),
    "bert": lambda: trained(
        models.WordPiece(unk_token="<unk>"), trainers.WordPieceTrainer, pre_tokenizers.BertPreTokenizer()
    ),
}
GLUED = Formatter(memory_template="{memory}", user_template="{message}", bot_template="{message}\n\n")
texts = st.lists(st.sampled_from([*WORDS, *WORDS, "<|im_", "end|>"]), max_size=14).map("".join)
chats = st.builds(
    Chat,
    memory=texts,
    chat_history=st.lists(st.builds(Message, sender=st.sampled_from(["user", "bot"]), message=texts), max_size=6),
)


@pytest.fixture(scope="module", params=FAMILIES)
def vocabulary(request):
    return FAMILIES[request.param]()


def sections_of(vocabulary, formatter, chat):
    builder = PromptBuilder(vocabulary, formatter, 10_000)
    return [*builder._head(chat, chat.memory, chat.prompt), *builder._turns(chat)]


@given(chat=chats, formatter=st.sampled_from([PRESETS["plain"], PRESETS["chatml"], PRESETS["mistral"], GLUED]))
def test_the_turns_add_up_to_the_whole(vocabulary, chat, formatter):
    sections = sections_of(vocabulary, formatter, chat)
    whole = vocabulary.encode(pieces_of(sections))
    assert [vocabulary.encode_sections(sections).tokens.tolist() for _ in ("unseen", "seen")] == [whole, whole]


@pytest.mark.parametrize("preset", ["plain", "chatml"])
def test_a_conversation_that_goes_on_tokenizes_only_its_new_turn(vocabulary, preset, monkeypatch):
    history = [Message(sender="user", message=f"{n} the one two the two one the one.") for n in range(9)]
    vocabulary.encode_sections(sections_of(vocabulary, PRESETS[preset], Chat(chat_history=history[:-1])))
    learn, learnt = vocabulary._token_cache._learn, []
    monkeypatch.setattr(vocabulary._token_cache, "_learn", lambda keys: learnt.extend(keys) or learn(keys))
    monkeypatch.setattr(vocabulary, "encode", lambda _: pytest.fail("the whole text was tokenized"))
    vocabulary.encode_sections(sections_of(vocabulary, PRESETS[preset], Chat(chat_history=history)))
    assert len(learnt) == 1
