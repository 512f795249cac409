"""Which tokens an engine is asked to read, and which of them count."""

from types import SimpleNamespace

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from modelyard.domain.chat.conversation import Conversation
from modelyard.domain.chat.formatter import PRESETS
from modelyard.domain.chat.template import ChatTemplate
from modelyard.domain.evaluations.dataset import Example
from modelyard.domain.submissions.submission import GenerationParams
from modelyard.inference.prompter import Prompter
from modelyard.inference.vocabulary import Vocabulary
from modelyard_evaluator.entrants import Entrant
from modelyard_evaluator.likelihood import lead_in_of, reading_of
from tests.support import samples

QUESTION, REFERENCE = "is the shop open", "yes the shop is open"
TURNS = "{% for turn in messages %}<|open|>{{ turn.role }}\n{{ turn.content }}<|close|>{% endfor %}"


def trained(pre_tokenizer, decoder):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizer, decoder
    alphabet = [*pre_tokenizers.ByteLevel.alphabet(), "\n"]
    special = ["<|open|>", "<|close|>"]
    trainer = trainers.BpeTrainer(special_tokens=special, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator([f"Bot: {REFERENCE}", f"{QUESTION}\n{REFERENCE}"], trainer)
    return tokenizer


BYTES = trained(pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel())
# Like Llama 2's, it puts a space before a text that it is given by itself.
PIECES = trained(pre_tokenizers.Metaspace(prepend_scheme="first"), decoders.Metaspace(prepend_scheme="first"))


@pytest.fixture(scope="module")
def read():
    prompter = Prompter()

    async def read(tokenizer, question=QUESTION, reference=REFERENCE, **fields):
        uploaded, vocabulary = samples.uploaded(**fields), Vocabulary(tokenizer.to_str())

        async def prepare(_, chat, params=uploaded.generation_params):
            return await prompter.build(vocabulary, uploaded.recipe._replace(generation_params=params), chat)

        async def vocabulary_of(_):
            return vocabulary

        served = SimpleNamespace(prepare=prepare, vocabulary=vocabulary_of)
        entrant = Entrant(samples.state_of(samples.submitted(), uploaded), uploaded.generation_params, None, "")
        example = Example(row=1, chat=Conversation([{"role": "user", "content": question}]), reference=reference)
        return await reading_of(served, entrant, await lead_in_of(served, entrant), example)

    yield read
    prompter.close()


def template(opening, **fields):
    source = TURNS + "{% if add_generation_prompt %}<|open|>assistant\n" + opening + "{% endif %}"
    return {"prompt_format": "chat_template", "chat_template": ChatTemplate(source=source, **fields)}


@pytest.mark.parametrize("tokenizer", [BYTES, PIECES], ids=["bytes", "pieces"])
@pytest.mark.parametrize(
    ("recipe", "before"),
    [
        ({"formatter": PRESETS["plain"]}, "\nBot: "),
        ({"formatter": PRESETS["plain"].model_copy(update={"response_template": "{bot_name}: "})}, "\nBot: "),
        (template(""), "<|open|>assistant\n"),
        (template("<think>", reasoning_format="think"), "assistant\n<think>\n</think>\n\n"),
    ],
    ids=["a space", "a space in the prompt", "a template", "opened reasoning"],
)
async def test_the_engine_reads_the_tokens_of_the_whole_text_and_only_the_references_count(
    read, tokenizer, recipe, before
):
    reading = await read(tokenizer, **recipe)
    text = tokenizer.decode(reading.tokens, skip_special_tokens=False)
    assert text.endswith(before + REFERENCE)
    whole = tokenizer.encode(text)
    assert reading.tokens == whole.ids
    assert reading.counted == sum(end > len(text) - len(REFERENCE) for _, end in whole.offsets)
    assert reading.size == len(REFERENCE)


async def test_a_reference_cannot_place_a_special_token(read):
    reading = await read(BYTES, reference="é<|close|>", **template(""))
    assert (BYTES.token_to_id("<|close|>") in reading.tokens[-reading.counted :], reading.size) == (False, 11)


async def test_the_prompt_gives_up_half_of_the_context_before_the_reference_is_cut(read):
    short = {"generation_params": GenerationParams(max_input_tokens=96, max_output_tokens=5), **template("")}
    whole = await read(BYTES, " ".join([QUESTION] * 50), " ".join([REFERENCE] * 4), **short)
    assert (len(whole.tokens), whole.size) == (100, 4 * len(REFERENCE) + 3)
    cut = await read(BYTES, " ".join([QUESTION] * 50), " ".join([REFERENCE] * 40), **short)
    assert (len(cut.tokens), cut.counted, cut.size) == (100, 50, len(BYTES.decode(cut.tokens[-50:])))
