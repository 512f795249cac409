"""Checkpoints as people really save them are accepted, and give the model that was meant."""

import json
import os
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

from modelyard_uploader.inspection import architecture
from tests.support.models import TINY, edit_json, load_weights, save_weights, tiny_llama, tiny_model, tiny_scorer

pytestmark = pytest.mark.slow
IDS = torch.tensor([[5, 300, 17, 41, 399]])


def logits(folder, loader=AutoModelForCausalLM):
    return loader.from_pretrained(folder)(IDS).logits


def same_weights(folder, weights):
    stored = load_weights(folder)
    return stored.keys() == weights.keys() and all(torch.equal(stored[name], weights[name]) for name in weights)


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


async def test_duplicates_beside_the_shards_are_not_downloaded(uploader, llama):
    extras = ["consolidated.safetensors", "pytorch_model.bin", "optimizer.pt", "original/consolidated.00.pth"]
    extras += ["onnx/model.onnx", "checkpoint-9/model.safetensors", *(f"run-{n}.log" for n in range(60))]
    for name in extras:
        (llama / name).parent.mkdir(exist_ok=True)
        (llama / name).write_bytes(b"unwanted")
    await uploader.artifact(llama)
    assert not [request.path for request in uploader.hub.requests if request.path.endswith(tuple(extras))]
    assert sorted(uploader.hub.downloads) == sorted(file.name for file in llama.glob("model-*"))
    assert "consolidated.safetensors" in await uploader.log()


async def test_shards_are_found_without_an_index_or_in_a_subfolder(uploader, llama):
    weights, index = load_weights(llama), json.loads((llama / "model.safetensors.index.json").read_text())
    (llama / "model.safetensors.index.json").unlink()
    assert same_weights(await uploader.artifact(llama, quantization_mode="none"), weights)

    (llama / "parts").mkdir()
    for shard in llama.glob("model-*"):
        shard.rename(llama / "parts" / shard.name)
    index["weight_map"] = {tensor: f"parts/{file}" for tensor, file in index["weight_map"].items()}
    (llama / "model.safetensors.index.json").write_text(json.dumps(index))
    assert same_weights(await uploader.artifact(llama, quantization_mode="none"), weights)


@pytest.mark.parametrize("zipped", [True, False], ids=["zip", "before torch 1.6"])
async def test_pickled_weights_become_safetensors(uploader, llama, zipped):
    weights = load_weights(llama)
    expected = load_weights(await uploader.artifact(llama))
    for file in llama.glob("model*"):
        file.unlink()
    # Views and parameters, as a state dict may hold them.
    saved = {name: torch.nn.Parameter(value.t().contiguous().t()) for name, value in weights.items()}
    homes = {name: f"pytorch_model-0000{1 + number % 2}-of-00002.bin" for number, name in enumerate(saved)}
    for file in set(homes.values()):
        own = {name: value for name, value in saved.items() if homes[name] == file}
        torch.save(own, llama / file, _use_new_zipfile_serialization=zipped)
    (llama / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": homes}))
    assert same_weights(await uploader.artifact(llama), expected)


async def test_tied_weights_are_stored_once_under_the_embeddings_name(uploader, tmp_path):
    folder = tiny_llama(tmp_path / "tied", tie_word_embeddings=True)
    weights = load_weights(folder)
    embedding = weights["model.embed_tokens.weight"]
    save_weights(folder, {name.replace("model.embed_tokens", "lm_head"): value for name, value in weights.items()})
    assert same_weights(await uploader.artifact(folder, quantization_mode="none"), weights)

    (folder / "model.safetensors").unlink()
    torch.save(weights | {"lm_head.weight": embedding}, folder / "pytorch_model.bin")
    uploaded = await uploader.upload(uploader.publish(folder), quantization_mode="none")
    assert same_weights(await uploader.fetch(uploaded), weights)
    assert uploaded.size.parameters == sum(value.numel() for value in weights.values())


@pytest.mark.parametrize("distinct", [True, False])
async def test_a_tied_flag_stays_only_if_the_head_is_the_embedding(uploader, tmp_path, distinct):
    folder = tiny_llama(tmp_path / "tied", tie_word_embeddings=True)
    weights = load_weights(folder)
    weights["lm_head.weight"] = weights["model.embed_tokens.weight"].clone()
    weights["lm_head.weight"][301, 7] += distinct
    save_weights(folder, weights, 3)
    artifact = await uploader.artifact(folder, quantization_mode="none")
    assert config_of(artifact)["tie_word_embeddings"] is not distinct
    assert same_weights(artifact, weights)


async def test_a_trainers_leftovers_are_left_out(uploader, llama):
    weights = load_weights(llama)
    leftovers = {"v_head.summary.weight": torch.ones(1, 128), "step": torch.tensor(7)}
    save_weights(llama, weights | leftovers)
    assert same_weights(await uploader.artifact(llama, quantization_mode="none"), weights)
    assert "v_head.summary.weight" in await uploader.log()


async def test_tensors_of_odd_sizes_leave_every_tensor_aligned(uploader, tmp_path):
    sizes = {"hidden_size": 18, "intermediate_size": 7, "num_attention_heads": 3, "num_key_value_heads": 3}
    artifact = await uploader.artifact(tiny_llama(tmp_path / "odd", vocab_size=401, **sizes))
    content, stored = (artifact / "model.safetensors").read_bytes(), load_file(artifact / "model.safetensors")
    length = int.from_bytes(content[:8], "little")
    header = json.loads(content[8 : 8 + length])
    assert all((8 + length + header[name]["data_offsets"][0]) % value.itemsize == 0 for name, value in stored.items())
    for name, value in load_weights(tmp_path / "odd").items():
        restored = stored[name].float() * stored.get(f"{name}_scale", torch.tensor(1)).float()
        torch.testing.assert_close(restored, value.float(), rtol=0.07, atol=1e-4)


async def test_no_code_and_no_pointer_to_code_reaches_the_artifact(uploader, llama):
    (llama / "modeling_own.py").write_text("raise SystemExit")
    pointers = {"auto_map": {"AutoModelForCausalLM": "modeling_own.Own"}, "attn_implementation": "owner/kernel"}
    edit_json(llama / "config.json", architectures=["LLaMAForCausalLM"], **pointers)
    artifact = await uploader.artifact(llama)
    assert config_of(artifact).keys().isdisjoint(pointers)
    assert config_of(artifact)["architectures"] == ["LlamaForCausalLM"]
    assert not [file for file in artifact.iterdir() if file.suffix not in (".json", ".safetensors")]
    assert "chat_template" not in (artifact / "tokenizer_config.json").read_text()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
async def test_json_files_may_be_saved_by_any_editor(uploader, llama, encoding):
    plain = await uploader.artifact(llama)
    for file in llama.glob("*.json"):
        file.write_text(file.read_text(), encoding=encoding, newline="\r\n")
    saved = await uploader.artifact(llama)
    assert {f.name: f.read_bytes() for f in saved.iterdir()} == {f.name: f.read_bytes() for f in plain.iterdir()}


async def test_a_quantized_checkpoint_passes_through(uploader, llama):
    quantized = await uploader.artifact(llama, quantization_mode="w4a16")
    uploaded = await uploader.upload(uploader.publish(quantized))
    again = await uploader.fetch(uploaded)
    assert uploaded.quantization == "w4a16"
    assert uploaded.size.parameters == sum(value.numel() for value in load_weights(llama).values())
    assert same_weights(again, load_weights(quantized))
    assert config_of(again) == config_of(quantized)
    assert (await uploader.refusal("owner/model", quantization_mode="fp8")).code == "unsupported_scheme"


async def test_another_method_passes_through_only_for_the_engine_that_loads_it(driver, llama):
    weights = {}
    for name, value in load_weights(llama).items():
        packed = {"qweight": torch.ones(value.shape[-1], 16, dtype=torch.int32), "scales": torch.ones(1, len(value))}
        own = {name.replace("weight", leaf): part for leaf, part in packed.items()}
        weights |= own if "_proj" in name else {name: value}
    save_weights(llama, weights)
    stated = {"quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": True}
    edit_json(llama / "config.json", quantization_config=stated)
    async with driver.running(engine="builtin"):
        assert (await driver.refusal(driver.publish(llama))).code == "unsupported_quantization"
    async with driver.running(engine="vllm"):
        uploaded = await driver.upload("owner/model")
    assert uploaded.quantization == "awq"
    assert same_weights(await driver.fetch(uploaded), weights)


async def test_what_vllm_refuses_is_refused_also_if_it_was_stored_for_the_other_engine(driver, llama, monkeypatch):
    async with driver.running(engine="builtin"):
        quantized = await driver.artifact(llama, quantization_mode="fp8")
        stated = config_of(quantized)["quantization_config"]
        sparse = {"format": "dense", "targets": ["Linear"]}
        edit_json(quantized / "config.json", quantization_config=stated | {"sparsity_config": sparse})
        await driver.upload(driver.publish(quantized, "owner/sparse"))
    async with driver.running(engine="vllm"):
        tasks = driver.watch_tasks(monkeypatch)
        assert "sparsity_config" in (await driver.refusal("owner/sparse")).message
    assert "examine" not in tasks


async def test_a_scorer_is_left_as_it_is_unless_asked_and_keeps_its_head_either_way(uploader, tmp_path):
    folder = tiny_scorer(tmp_path / "scorer")
    uploaded = await uploader.upload(uploader.publish(folder))
    assert (uploaded.kind, uploaded.quantization, uploaded.prompt_format) == ("scorer", "none", "chat_template")
    assert uploaded.size.kv_bytes_per_token > 0
    scores = (logits(model, AutoModelForSequenceClassification) for model in (folder, await uploader.fetch(uploaded)))
    assert torch.equal(*scores)
    stored = load_weights(await uploader.artifact(folder, quantization_mode="fp8"))
    assert stored["score.weight"].dtype == torch.bfloat16
    assert stored["model.layers.0.mlp.up_proj.weight"].dtype == torch.float8_e4m3fn


async def test_an_encoder_has_no_kv_cache_and_its_context_fits_its_positions(uploader, tmp_path):
    sizes = {"vocab_size": 512, "hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    folder = tiny_model(tmp_path / "e", "RobertaForSequenceClassification", max_position_embeddings=130, **sizes)
    uploaded = await uploader.upload(uploader.publish(folder))
    assert (uploaded.size.kv_bytes_per_token, uploaded.generation_params.context_length) == (0, 128)


async def test_gpt2s_conv1d_layers_are_stored_unquantized(uploader, tmp_path):
    sizes = {"vocab_size": 512, "n_embd": 128, "n_layer": 2, "n_head": 4, "bos_token_id": 0, "eos_token_id": 0}
    folder = tiny_model(tmp_path / "gpt2", "GPT2LMHeadModel", dtype="float32", **sizes)
    expected = logits(folder)
    # As in the original upload: no prefix, and the attention mask among the weights.
    weights = {name.removeprefix("transformer."): value for name, value in load_weights(folder).items()}
    masks = {"h.0.attn.bias": torch.ones(1, 1, 8, 8), "h.0.attn.masked_bias": torch.tensor(-torch.inf)}
    save_weights(folder, weights | masks)
    uploaded = await uploader.upload(uploader.publish(folder))
    assert (uploaded.quantization, "Conv1D" in await uploader.log()) == ("none", True)
    assert torch.equal(logits(await uploader.fetch(uploaded)), expected)
    assert (await uploader.refusal("owner/model", quantization_mode="fp8")).code == "unsupported_scheme"


async def test_a_state_space_model_with_infinity_in_its_config_is_stored_unquantized(uploader, tmp_path):
    sizes = {"vocab_size": 512, "hidden_size": 32, "num_hidden_layers": 1, "num_heads": 8, "head_dim": 8}
    folder = tiny_model(tmp_path / "mamba", "Mamba2ForCausalLM", **sizes)
    assert "__float__" in (folder / "config.json").read_text()
    plan = await uploader.plan(uploader.publish(folder))
    assert plan.quantization == "none"
    assert plan.kv_cache_bytes > 0, "Its recurrent state takes the place of a KV cache"


def test_the_kv_cache_is_sized_for_the_widest_layer_where_layers_differ():
    text = {"num_hidden_layers": 6, "num_key_value_heads": 2, "head_dim": 16, "global_head_dim": 32}
    model = architecture.build(architecture.settle({"model_type": "gemma4_text", **text}))
    assert architecture.attention_sizes(model)[2] == 6 * 2 * 2 * 32 * 2


async def test_experts_fused_the_other_way_round_are_not_quantized(uploader, tmp_path):
    folder = tiny_model(tmp_path / "moe", "GptOssForCausalLM", **TINY, num_local_experts=4, head_dim=32)
    assert (await uploader.plan(uploader.publish(folder))).quantization == "none"
    assert "fused" in (await uploader.refusal("owner/model", quantization_mode="fp8")).message


async def test_a_multimodal_model_keeps_its_processor_and_its_vision_tower(uploader, tmp_path):
    widths = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 1, "num_attention_heads": 4}
    text = widths | {"model_type": "llama", "vocab_size": 512}
    vision = widths | {"model_type": "clip_vision_model", "image_size": 28, "patch_size": 14}
    folder = tiny_model(tmp_path / "vl", "LlavaForConditionalGeneration", text_config=text, vision_config=vision)
    processors = {"preprocessor_config.json": {"size": 28}, "processor_config.json": {"patch_size": 14}}
    for name, content in processors.items():
        (folder / name).write_text(json.dumps(content))
    edit_json(folder / "tokenizer_config.json", extra_special_tokens={"image_token": "<image>"})
    artifact = await uploader.artifact(folder)

    assert {name: json.loads((artifact / name).read_text()) for name in processors} == processors
    assert json.loads((artifact / "tokenizer_config.json").read_text())["image_token"] == "<image>"
    quantized = [name for name, value in load_weights(artifact).items() if value.dtype == torch.float8_e4m3fn]
    assert len(quantized) == 7
    assert all("language_model" in name for name in quantized)
    assert any("vision_tower" in name for name in config_of(artifact)["quantization_config"]["ignore"])


async def test_a_folder_of_links_as_in_the_hubs_cache_is_read(driver, llama, tmp_path):
    snapshot = shutil.copytree(llama, tmp_path / "snapshot", copy_function=os.symlink)
    save_file({"x": torch.ones(1)}, snapshot / "value_head.safetensors")
    async with driver.running(admin_reads_any_folder=True):
        uploaded = await driver.upload(snapshot, quantization_mode="none")
    assert uploaded.commit is None
    assert same_weights(await driver.fetch(uploaded), load_weights(llama))
