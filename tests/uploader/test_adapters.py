"""Adapters that are merged into their base, against what PEFT computes with the same files."""

import json
import shutil

import pytest
import torch
from tokenizers import Tokenizer
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

from tests.support.adapters import peft_model, save_adapter
from tests.support.models import edit_json, load_weights, save_tokenizer, tiny_llama, tiny_model

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning:peft")]
IDS = torch.tensor([[5, 300, 17, 41, 399]])


@pytest.fixture(scope="module")
def _base(tmp_path_factory):
    # Wide enough for up_proj to be merged in two pieces.
    folder = tmp_path_factory.mktemp("base")
    return tiny_llama(folder, dtype="float32", intermediate_size=8320, shards=2, tie_word_embeddings=True)


@pytest.fixture
def base(_base, hub, tmp_path):
    folder = shutil.copytree(_base, tmp_path / "base")
    hub.add("maker/base", folder)
    return folder


def lora(base, **options):
    usual = {"base_name": "maker/base", "target_modules": ["q_proj", "up_proj"]}
    return save_adapter(base, base.parent / "lora", **usual | options)


async def assert_merged(uploader, base, adapter, because, loader=AutoModelForCausalLM, rows=None, **fields):
    uploaded = await uploader.upload(uploader.publish(adapter), quantization_mode="none", **fields)
    assert (uploaded.served_as.mode, uploaded.adapter) == ("merge", None)
    assert because in uploaded.served_as.reason
    artifact, reference = await uploader.fetch(uploaded), peft_model(base, adapter, rows)
    torch.testing.assert_close(loader.from_pretrained(artifact)(IDS).logits, reference(IDS).logits, atol=1e-4, rtol=0)
    return artifact


@pytest.mark.parametrize(
    "config",
    [{"pickled": True}, {"use_rslora": True, "alpha_pattern": {"up_proj": 2}, "rank_pattern": {"up_proj": 2}}],
    ids=["plain, in a .bin", "rsLoRA with a rank and an alpha of its own"],
)
async def test_an_adapter_is_merged_with_its_scales(uploader, base, config):
    artifact = await assert_merged(uploader, base, lora(base, **config), "asks", adapter_mode="merge")
    assert load_weights(artifact).keys() == load_weights(base).keys()
    assert "merged into maker/base" in await uploader.log()


async def test_the_merged_weights_are_what_is_quantized(uploader, base):
    adapter = lora(base)
    at_once = load_weights(await uploader.artifact(adapter, adapter_mode="merge"))
    merged = await uploader.artifact(adapter, adapter_mode="merge", quantization_mode="none")
    in_turn = load_weights(await uploader.artifact(merged))
    assert all(torch.equal(at_once[name].view(torch.uint8), value.view(torch.uint8)) for name, value in in_turn.items())


async def test_dora_is_merged_and_cannot_be_attached(uploader, base):
    await assert_merged(uploader, base, lora(base, use_dora=True), "DoRA")
    refusal = await uploader.refusal("owner/model", adapter_mode="attach")
    assert (refusal.code, "DoRA" in refusal.message) == ("adapter_not_attachable", True)


async def test_changes_to_a_tied_embedding_and_head_untie_them(uploader, base):
    artifact = await assert_merged(uploader, base, lora(base, target_modules=["embed_tokens", "lm_head"]), "embedding")
    assert json.loads((artifact / "config.json").read_text())["tie_word_embeddings"] is False


async def test_an_adapter_may_bring_new_tokens_and_their_rows(uploader, base):
    adapter = lora(base, rows=640)
    save_tokenizer(adapter)
    tokenizer = Tokenizer.from_file(str(adapter / "tokenizer.json"))
    tokenizer.add_tokens([f"<new{number}>" for number in range(200)])
    tokenizer.save(str(adapter / "tokenizer.json"))
    artifact = await assert_merged(uploader, base, adapter, "whole tensors", rows=640)
    assert Tokenizer.from_file(str(artifact / "tokenizer.json")).token_to_id("<new199>") > 512


async def test_an_adapter_with_a_head_makes_a_scorer(uploader, base):
    await assert_merged(uploader, base, lora(base, task_type="SEQ_CLS"), "scorer", AutoModelForSequenceClassification)
    assert (await uploader.plan("owner/model")).kind == "scorer"


async def test_an_adapter_is_merged_into_conv1d_layers_the_other_way_round(uploader, tmp_path):
    sizes = {"vocab_size": 512, "n_embd": 32, "n_layer": 1, "n_head": 4, "bos_token_id": 0, "eos_token_id": 0}
    base = tiny_model(tmp_path / "gpt2", "GPT2LMHeadModel", dtype="float32", **sizes)
    uploader.publish(base, "maker/base")
    await assert_merged(uploader, base, lora(base, target_modules=["c_attn"], fan_in_fan_out=True), "GPT2LMHeadModel")


async def test_an_adapter_that_cannot_be_served_is_refused_before_weights_move(uploader, base, tmp_path):
    for name, sizes in (("narrow", {"hidden_size": 64}), ("deep", {"num_hidden_layers": 3})):
        adapter = lora(tiny_llama(tmp_path / name, **sizes), target_modules=["q_proj"])
        assert (await uploader.refusal(uploader.publish(adapter))).code == "adapter_mismatch"
    config = lora(base) / "adapter_config.json"
    saved = config.read_text()
    for changes, code, way_out in [
        ({"peft_type": "IA3"}, "unsupported_adapter", "merge_and_unload"),
        ({"layer_replication": [[0, 2]]}, "unsupported_adapter", "merge_and_unload"),
        ({"lora_alpha": float("nan")}, "unsupported_adapter", "merge_and_unload"),
        ({"base_model_name_or_path": "./runs/base"}, "adapter_base_unknown", "base_repo"),
        ({"base_model_name_or_path": "maker/absent"}, "repo_not_found", "base_repo"),
        ({"base_model_name_or_path": str(base)}, "folder_not_allowed", "base_repo"),
    ]:
        edit_json(config, **changes)
        failed = await uploader.refusal(uploader.publish(config.parent))
        assert (failed.code, way_out in failed.hint) == (code, True), failed
        config.write_text(saved)
    edit_json(base / "config.json", quantization_config={"load_in_4bit": True})
    uploader.publish(base, "maker/base")
    for mode in ("auto", "attach", "merge"):
        failed = await uploader.refusal(uploader.publish(config.parent), adapter_mode=mode)
        assert ("bitsandbytes" in failed.message, "base_repo" in failed.hint) == (True, True), failed
    assert uploader.hub.downloads == []
