"""A LoRA adapter alone is merged into its base. The reference runs the adapter beside each layer, as in training."""

import json
import shutil

import pytest
import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

from tests.support.models import edit_json, load_weights, save_tokenizer, tiny_llama, tiny_model

pytestmark = pytest.mark.slow
IDS = torch.tensor([[5, 300, 17, 41, 399]])
Q, UP = "model.layers.0.self_attn.q_proj", "model.layers.1.mlp.up_proj"


@pytest.fixture(scope="module")
def _base(tmp_path_factory):
    # Wide enough for up_proj to be merged in two pieces.
    folder = tmp_path_factory.mktemp("base")
    return tiny_llama(folder, dtype="float32", intermediate_size=8320, shards=2, tie_word_embeddings=True)


@pytest.fixture
def base(_base, hub, tmp_path):
    # The adapters' random factors must not depend on which tests ran before.
    torch.manual_seed(0)
    folder = shutil.copytree(_base, tmp_path / "base")
    hub.add("maker/base", folder)
    return folder


def factors(module, inputs, outputs, rank=4):
    return {
        f"{module}.lora_A.weight": torch.randn(rank, inputs) / 8,
        f"{module}.lora_B.weight": torch.randn(outputs, rank) / 8,
    }


def save_adapter(folder, tensors, pickled=False, **config):
    folder.mkdir(exist_ok=True)
    named = {f"base_model.model.{name}": value for name, value in tensors.items()}
    torch.save(named, folder / "adapter_model.bin") if pickled else save_file(
        named, folder / "adapter_model.safetensors"
    )
    usual = {"peft_type": "LORA", "base_model_name_or_path": "maker/base", "r": 4, "lora_alpha": 8, "revision": None}
    (folder / "adapter_config.json").write_text(json.dumps(usual | config))
    return folder


def attach(model, tensors, module, scale):
    a, b = (tensors[f"{module}.lora_{side}.weight"] for side in "AB")
    model.get_submodule(module).register_forward_hook(lambda _, x, y: y + scale * x[0] @ a.T @ b.T)


async def assert_merged(uploader, adapter, reference, loader=AutoModelForCausalLM):
    artifact = await uploader.artifact(adapter, quantization_mode="none")
    torch.testing.assert_close(loader.from_pretrained(artifact)(IDS).logits, reference(IDS).logits, atol=1e-4, rtol=0)
    return artifact


@pytest.mark.parametrize(
    ("config", "scales"),
    [({"pickled": True}, (2, 4)), ({"use_rslora": True, "alpha_pattern": {"up_proj": 2}}, (4, 2**0.5))],
    ids=["plain, in a .bin", "rsLoRA with an alpha of its own"],
)
async def test_an_adapter_is_merged_with_its_scales(uploader, base, tmp_path, config, scales):
    tensors = factors(Q, 128, 128) | factors(UP, 128, 8320, rank=2)
    reference = AutoModelForCausalLM.from_pretrained(base)
    for module, scale in zip((Q, UP), scales, strict=True):
        attach(reference, tensors, module, scale)
    artifact = await assert_merged(uploader, save_adapter(tmp_path / "lora", tensors, **config), reference)
    assert load_weights(artifact).keys() == load_weights(base).keys()
    assert "maker/base" in await uploader.log()


async def test_the_merged_weights_are_what_is_quantized(uploader, base, tmp_path):
    adapter = save_adapter(tmp_path / "lora", factors(UP, 128, 8320))
    at_once = load_weights(await uploader.artifact(adapter))
    in_turn = load_weights(await uploader.artifact(await uploader.artifact(adapter, quantization_mode="none")))
    assert all(torch.equal(at_once[name].view(torch.uint8), value.view(torch.uint8)) for name, value in in_turn.items())


async def test_dora_sets_the_length_of_each_row(uploader, base, tmp_path):
    tensors = factors(UP, 128, 8320) | {f"{UP}.lora_magnitude_vector": torch.rand(8320)}
    artifact = await uploader.artifact(save_adapter(tmp_path / "d", tensors, use_dora=True), quantization_mode="none")
    merged = load_weights(artifact)[f"{UP}.weight"]
    direction = load_weights(base)[f"{UP}.weight"] + 2 * tensors[f"{UP}.lora_B.weight"] @ tensors[f"{UP}.lora_A.weight"]
    torch.testing.assert_close(merged.norm(dim=1), tensors[f"{UP}.lora_magnitude_vector"])
    torch.testing.assert_close(torch.cosine_similarity(merged, direction), torch.ones(8320))


async def test_changes_to_a_tied_embedding_and_head_untie_them(uploader, base, tmp_path):
    a, b = torch.randn(4, 512) / 8, torch.randn(128, 4) / 8
    tensors = factors("lm_head", 128, 512)
    tensors |= {"model.embed_tokens.lora_embedding_A": a, "model.embed_tokens.lora_embedding_B": b}
    reference = AutoModelForCausalLM.from_pretrained(base)
    attach(reference, tensors, "lm_head", 2)
    reference.model.embed_tokens.register_forward_hook(lambda _, x, y: y + 2 * a.T[x[0]] @ b.T)
    artifact = await assert_merged(uploader, save_adapter(tmp_path / "lora", tensors), reference)
    assert json.loads((artifact / "config.json").read_text())["tie_word_embeddings"] is False


async def test_an_adapter_may_bring_new_tokens_and_their_rows(uploader, base, tmp_path):
    reference = AutoModelForCausalLM.from_pretrained(base)
    rows = reference.resize_token_embeddings(640, mean_resizing=False).weight.detach()
    tensors = factors(Q, 128, 128) | {"model.embed_tokens.weight": rows.clone(), "lm_head.weight": rows.clone()}
    attach(reference, tensors, Q, 2)
    adapter = save_adapter(tmp_path / "lora", tensors)
    save_tokenizer(adapter)
    tokenizer = Tokenizer.from_file(str(adapter / "tokenizer.json"))
    tokenizer.add_tokens([f"<new{number}>" for number in range(200)])
    tokenizer.save(str(adapter / "tokenizer.json"))
    artifact = await assert_merged(uploader, adapter, reference)
    assert Tokenizer.from_file(str(artifact / "tokenizer.json")).token_to_id("<new199>") > 512


async def test_an_adapter_with_a_head_makes_a_scorer(uploader, base, tmp_path):
    reference = AutoModelForSequenceClassification.from_pretrained(base, num_labels=1)
    tensors = factors(Q, 128, 128) | {"score.weight": reference.score.weight.detach()}
    attach(reference, tensors, Q, 2)
    adapter = save_adapter(tmp_path / "reward", tensors, task_type="SEQ_CLS")
    await assert_merged(uploader, adapter, reference, AutoModelForSequenceClassification)
    assert (await uploader.plan("owner/model")).kind == "scorer"


async def test_an_adapter_is_merged_into_conv1d_layers_the_other_way_round(uploader, tmp_path):
    sizes = {"vocab_size": 512, "n_embd": 32, "n_layer": 1, "n_head": 4, "bos_token_id": 0, "eos_token_id": 0}
    uploader.publish(tiny_model(tmp_path / "gpt2", "GPT2LMHeadModel", dtype="float32", **sizes), "maker/base")
    tensors = factors("transformer.h.0.attn.c_attn", 32, 96)
    reference = AutoModelForCausalLM.from_pretrained(tmp_path / "gpt2")
    attach(reference, tensors, "transformer.h.0.attn.c_attn", 2)
    await assert_merged(uploader, save_adapter(tmp_path / "lora", tensors, fan_in_fan_out=True), reference)


async def test_an_adapter_that_cannot_be_merged_is_refused_before_weights_move(uploader, base, tmp_path):
    fitting = factors(Q, 128, 128)
    for tensors, config, code in [
        (factors(Q, 64, 64), {}, "adapter_mismatch"),
        (factors("model.layers.7.mlp.up_proj", 128, 8320), {}, "adapter_mismatch"),
        (fitting, {"peft_type": "IA3"}, "unsupported_adapter"),
        (fitting, {"layer_replication": [[0, 2]]}, "unsupported_adapter"),
        (fitting, {"base_model_name_or_path": "./runs/base"}, "adapter_base_unknown"),
        (fitting, {"base_model_name_or_path": "maker/absent"}, "repo_not_found"),
        (fitting, {"base_model_name_or_path": str(base)}, "folder_not_allowed"),
    ]:
        failed = await uploader.refusal(uploader.publish(save_adapter(tmp_path / "lora", tensors, **config)))
        assert failed.code == code, failed
    edit_json(base / "config.json", quantization_config={"load_in_4bit": True})
    uploader.publish(base, "maker/base")
    assert (
        "bitsandbytes" in (await uploader.refusal(uploader.publish(save_adapter(tmp_path / "lora", fitting)))).message
    )
    assert uploader.hub.downloads == []
