"""However a tokenizer was saved, the artifact's tokenizer.json alone gives the ids that the model was trained on."""

import base64
import io
import json

import pytest
import sentencepiece
import tiktoken
from tokenizers import Tokenizer, processors
from transformers import AutoTokenizer

from tests.support.models import PROSE, edit_json

pytestmark = pytest.mark.slow
TEXT = "The keeper thinks about the weather"


def tokenizer_in(folder):
    return Tokenizer.from_file(str(folder / "tokenizer.json"))


def ids_from(artifact, text=TEXT):
    """The gateway's way and the engines' way have to agree."""
    ids = tokenizer_in(artifact).encode(text).ids
    assert AutoTokenizer.from_pretrained(artifact)(text).input_ids == ids
    return ids


@pytest.mark.parametrize(
    "saved",
    [
        {"tokenizer_class": "TokenizersBackend", "backend": "tokenizers", "extra_special_tokens": ["<|im_start|>"]},
        {"tokenizer_class": "LlamaTokenizerFast", "eos_token": {"__type": "AddedToken", "content": "<|im_end|>"}},
        {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": ["own.Own", None]}, "tokenizer_file": "/absent"},
    ],
    ids=["by transformers 5", "by transformers 4", "by code of its own"],
)
async def test_tokenizer_json_is_taken_as_it_is_whoever_saved_it(uploader, llama, saved):
    edit_json(llama / "tokenizer_config.json", **saved)
    assert ids_from(await uploader.artifact(llama)) == tokenizer_in(llama).encode(TEXT).ids


async def test_vocab_and_merges_are_enough(uploader, llama):
    original = tokenizer_in(llama)
    original.model.save(str(llama))
    (llama / "tokenizer.json").unlink()
    edited = (llama / "merges.txt").read_text().replace("\n", " \n") + "\n"
    (llama / "merges.txt").write_text(edited, encoding="utf-8-sig", newline="\r\n")
    edit_json(llama / "tokenizer_config.json", tokenizer_class="GPT2Tokenizer")
    text = f"{TEXT}<|im_end|> naïve"
    assert ids_from(await uploader.artifact(llama), text) == original.encode(text).ids


async def test_a_sentencepiece_file_is_enough(uploader, llama):
    model = io.BytesIO()
    like_llama = {"model_type": "bpe", "byte_fallback": True, "normalization_rule_name": "identity"}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(PROSE.split(". ")), model_writer=model, vocab_size=380, minloglevel=2, **like_llama
    )
    (llama / "tokenizer.json").unlink()
    (llama / "tokenizer.model").write_bytes(model.getvalue())
    (llama / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer", "add_bos_token": true}')
    reference = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    text = f"{TEXT}, naïvely"
    assert ids_from(await uploader.artifact(llama), text) == reference.encode(text, add_bos=True)


async def test_a_tekken_file_is_enough(uploader, llama):
    pieces = [bytes([byte]) for byte in range(256)] + [b"th", b" th", b" the", b"er", b"ee", b"\xc3\xaf", b"ea"]
    pattern = r" ?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+|\s+"
    # As in Mistral's files, the control tokens come first, and the vocabulary lists more than the model has.
    sizes = {"default_vocab_size": 100 + len(pieces) - 1, "default_num_special_tokens": 100}
    vocabulary = [{"rank": rank, "token_bytes": base64.b64encode(one).decode()} for rank, one in enumerate(pieces)]
    tekken = {"config": {"pattern": pattern, "version": "v3", **sizes}, "vocab": vocabulary}
    ranks = {piece: rank for rank, piece in enumerate(pieces[:-1])}
    reference = tiktoken.Encoding("tekken", pat_str=pattern, mergeable_ranks=ranks, special_tokens={})
    text = f"{TEXT}, naïvely"
    wanted = [100 + rank for rank in reference.encode(text)]
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (llama / name).unlink()

    (llama / "tekken.json").write_text(json.dumps(tekken))
    assert ids_from(await uploader.artifact(llama), f"[INST]{text}</s>") == [1, 3, *wanted, 2]
    edit_json(llama / "tekken.json", config=tekken["config"] | {"version": "v13"})
    assert "tekken.json cannot be loaded" in (await uploader.refusal(uploader.publish(llama))).message
    controls = [{"rank": rank, "token_str": one} for rank, one in enumerate(["<unk>", "<s>", "</s>", "[THINK]"])]
    edit_json(llama / "tekken.json", special_tokens=controls)
    assert ids_from(await uploader.artifact(llama), f"[THINK]{text}") == [1, 3, *wanted]

    for file in [llama / "config.json", *llama.glob("model*")]:
        file.unlink()
    (llama / "consolidated.safetensors").write_bytes(b"weights")
    assert (
        "own format (consolidated.safetensors, tekken.json)"
        in (await uploader.refusal(uploader.publish(llama))).message
    )


@pytest.mark.parametrize(("stated", "opening"), [({}, [1]), ({"add_bos_token": False}, [])])
async def test_what_training_left_in_the_tokenizer_is_taken_out(uploader, llama, stated, opening):
    trained = tokenizer_in(llama)
    plain = trained.encode(TEXT).ids
    special = [("<|im_start|>", 1), ("<|im_end|>", 2)]
    trained.post_processor = processors.TemplateProcessing("<|im_start|> $A <|im_end|>", special_tokens=special)
    trained.enable_truncation(4)
    trained.enable_padding(length=64)
    trained.save(str(llama / "tokenizer.json"))
    edit_json(llama / "tokenizer_config.json", **stated)
    assert ids_from(await uploader.artifact(llama)) == opening + plain


async def test_a_padding_token_without_an_embedding_is_left_out(uploader, llama):
    tokenizer = tokenizer_in(llama)
    tokenizer.add_tokens([f"<new{number}>" for number in range(512 - tokenizer.get_vocab_size())])
    tokenizer.save(str(llama / "tokenizer.json"))
    edit_json(llama / "tokenizer_config.json", pad_token="[PAD]")
    assert max(ids_from(await uploader.artifact(llama), "[PAD]<new0>")) < 512
    assert "[PAD]" in await uploader.log()


async def test_the_token_that_ends_a_turn_stays_with_the_template_and_sampling_defaults_are_dropped(uploader, llama):
    template = "{% for m in messages %}{{ m.role }}:{{ m.content }}<|endoftext|>{% endfor %}"
    (llama / "chat_template.jinja").write_text(template + "{% if add_generation_prompt %}assistant:{% endif %}")
    edit_json(llama / "generation_config.json", eos_token_id=[7, 9000], max_new_tokens=5)
    uploaded = await uploader.upload(uploader.publish(llama))
    stored = json.loads(((await uploader.fetch(uploaded)) / "generation_config.json").read_text())
    assert stored == {"bos_token_id": 1, "pad_token_id": 0, "eos_token_id": [7, 2]}
    assert uploaded.chat_template.end_tokens == [0]
