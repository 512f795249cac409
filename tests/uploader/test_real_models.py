"""Models from the real Hub, against what transformers makes of the originals."""

import asyncio
import json

import pytest
import torch
from huggingface_hub import snapshot_download
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from modelyard.domain.chat.formatter import PRESETS
from modelyard.domain.chat.messages import Chat, Message
from modelyard.inference.prompt import PromptBuilder
from modelyard.inference.vocabulary import Vocabulary
from tests.uploader.driver import Driver

pytestmark = pytest.mark.slow

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = "The capital of France is Paris, and the capital of Italy is"


@pytest.fixture
async def uploader(settings, broker, store, fork_server, tmp_path):
    async with Driver(settings, broker, store, None, fork_server, tmp_path).running() as driver:
        yield driver


async def original(repo):
    """Its config and tokenizer."""
    return await asyncio.to_thread(snapshot_download, repo, allow_patterns=["*.json", "*.txt"], ignore_patterns="*/*")


async def test_smollm2_in_fp8_is_prompted_as_its_template_says_and_answers(uploader):
    uploaded = await uploader.upload(SMOL)
    artifact = await uploader.fetch(uploaded)
    assert (uploaded.quantization, uploaded.size.parameters) == ("fp8", 134_515_008)
    assert json.loads((artifact / "generation_config.json").read_text())["eos_token_id"] == [2]

    reference = AutoTokenizer.from_pretrained(await original(SMOL))
    vocabulary = Vocabulary((artifact / "tokenizer.json").read_text())
    builder = PromptBuilder(vocabulary, uploaded.formatter, 1024, uploaded.preamble)
    turns = [("user", "Hi"), ("assistant", "Hello!"), ("user", "What is the capital of France?")]
    for memory in ("You are a sailor.", ""):
        prompt = builder.build(Chat(memory=memory, chat_history=[Message(sender=a, message=b) for a, b in turns]))
        messages = [{"role": role, "content": text} for role, text in [("system", memory), *turns] if text]
        assert prompt.tokens == reference.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    model = await asyncio.to_thread(AutoModelForCausalLM.from_pretrained, artifact)
    reply = await asyncio.to_thread(model.generate, torch.tensor([prompt.tokens]), max_new_tokens=7, do_sample=False)
    assert "Paris" in reference.decode(reply[0])

    assert "576" in (await uploader.refusal(SMOL, quantization_mode="fp8_block")).message
    assert (await uploader.upload(SMOL)).reused


@pytest.mark.parametrize("repo", ["distilbert/distilgpt2", "openai-community/gpt2"])
async def test_gpt2_is_stored_unquantized_with_its_context_fitted(uploader, repo):
    uploaded = await uploader.upload(repo)
    assert (uploaded.quantization, uploaded.formatter) == ("none", PRESETS["plain"])
    assert uploaded.generation_params.context_length == 1024
    artifact = await uploader.fetch(uploaded)
    ids = AutoTokenizer.from_pretrained(artifact)(TEXT).input_ids
    assert ids == AutoTokenizer.from_pretrained(await original(repo))(TEXT).input_ids
    model, report = AutoModelForCausalLM.from_pretrained(artifact, output_loading_info=True)
    assert not report["missing_keys"]
    # A model with its weights in the wrong places would be near log(50257), which is 10.8.
    assert model(torch.tensor([ids]), labels=torch.tensor([ids])).loss < 4.5


@pytest.mark.parametrize(
    "repo", ["cross-encoder/ms-marco-MiniLM-L6-v2", "distilbert/distilbert-base-uncased-finetuned-sst-2-english"]
)
async def test_a_scorer_gives_the_scores_of_its_original(uploader, repo):
    uploaded = await uploader.upload(repo)
    assert (uploaded.kind, uploaded.size.kv_bytes_per_token) == ("scorer", 0)
    assert uploaded.generation_params.context_length == 512

    def score(model):
        inputs = AutoTokenizer.from_pretrained(model)("Where is Paris?", TEXT, return_tensors="pt")
        return AutoModelForSequenceClassification.from_pretrained(model)(**inputs).logits

    ours, theirs = [await asyncio.to_thread(score, model) for model in (await uploader.fetch(uploaded), repo)]
    torch.testing.assert_close(ours, theirs)
