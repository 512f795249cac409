"""The usual ways to train an adapter, through a running uploader, against the PeftModel that was trained."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from modelyard.artifacts.manifest import Manifest
from modelyard.domain.submissions import events as ev
from modelyard_uploader.planning.plan import LEGACY_VERSION, address_of
from modelyard_uploader.sources.access import Access
from modelyard_uploader.sources.checkpoint import fingerprint_of, locate
from modelyard_uploader.sources.files import digest_of
from tests.support import samples
from tests.support.adapters import peft_model
from tests.support.buckets import Buckets
from tests.support.models import edit_json, load_weights, save_weights
from tests.uploader.trainings import GROWN, ROWS, SEVEN, Training

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning")]
NEW_TOKENS = list(range(ROWS, GROWN))
ON_EMBEDDING = {"target_modules": ["q_proj", "embed_tokens"]}
USUAL = {
    "new tokens with modules_to_save": Training(rows=GROWN, options={"modules_to_save": ["embed_tokens", "lm_head"]}),
    "a text LoRA on Qwen3.5": Training("qwen3_5 as text"),
    "an embedding LoRA on a grown, tied base": Training(tied=True, rows=GROWN, options=ON_EMBEDDING),
    "the seven projections of Qwen3-MoE": Training("qwen3_moe", options={"target_modules": SEVEN}),
    "trainable tokens, and only their rows saved": Training(
        tied=True, rows=GROWN, options={"trainable_token_indices": NEW_TOKENS}, saves_embeddings=False
    ),
}
PLAIN = {"quantization_mode": "none"}


@pytest.fixture
async def uploader(driver):
    async with driver.running(admin_reads_any_folder=True, fetch_image="modelyard:slim"):
        yield driver


def train(training, folder, name="adapter"):
    base = folder / "base" if (folder / "base").exists() else training.save_base(folder / "base")
    return base, folder / name, training.logits(training.run(base, folder / name))


async def assert_serves(uploader, uploaded, training, wanted):
    torch.testing.assert_close(training.served_logits(await uploader.fetch(uploaded)), wanted, atol=2e-4, rtol=0)


@pytest.mark.parametrize("training", USUAL.values(), ids=USUAL)
async def test_the_artifact_gives_the_logits_of_the_trained_model(uploader, tmp_path, training):
    base, adapter, wanted = train(training, tmp_path)
    uploaded = await uploader.upload(uploader.publish(adapter), base_repo=uploader.publish(base, "maker/base"), **PLAIN)
    assert uploaded.served_as.mode == "merge"
    await assert_serves(uploader, uploaded, training, wanted)


async def test_stacked_experts_are_merged_before_they_are_split_and_quantized(uploader, tmp_path):
    _, adapter, _ = train(Training("stacked experts", options={"target_modules": SEVEN}), tmp_path)
    at_once = load_weights(await uploader.fetch(await uploader.upload(adapter)))
    in_turn = load_weights(await uploader.artifact(await uploader.fetch(await uploader.upload(adapter, **PLAIN))))
    assert at_once["model.layers.1.mlp.experts.3.up_proj.weight"].dtype == torch.float8_e4m3fn
    assert all(torch.equal(at_once[name].view(torch.uint8), value.view(torch.uint8)) for name, value in in_turn.items())


async def test_square_experts_are_read_the_way_that_their_version_of_peft_wrote_them(uploader, tmp_path):
    training = Training("square experts", options={"target_parameters": ["experts.gate_up_proj"]})
    _, adapter, wanted = train(training, tmp_path)
    # PEFT 0.18 adds the transposed product, so the same change has A and B in each other's place.
    tensors = load_file(adapter / "adapter_model.safetensors")
    for name in [name for name in tensors if "experts.lora_A" in name]:
        a, b = tensors[name].view(4, 4, 32), tensors[other := name.replace("_A", "_B")].view(32, 4, 4)
        tensors[name], tensors[other] = b.permute(2, 1, 0).reshape(16, 32), a.permute(2, 1, 0).reshape(32, 16)
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, adapter / "adapter_model.safetensors")
    edit_json(adapter / "adapter_config.json", peft_version="0.18.1")
    await assert_serves(uploader, await uploader.upload(adapter, **PLAIN), training, wanted)
    edit_json(adapter / "adapter_config.json", peft_version="0.18.2.dev0@UNKNOWN")
    assert "peft_version" in (await uploader.refusal(adapter)).message


async def test_an_adapter_from_transformers_4_has_a_layer_for_each_expert(uploader, tmp_path):
    training = Training("qwen3_moe", options={"target_parameters": ["experts.down_proj"]})
    _, adapter, wanted = train(training, tmp_path)
    tensors = load_file(adapter / "adapter_model.safetensors")
    for name in [name for name in tensors if "experts" in name]:
        stacked = tensors.pop(name)
        parts = stacked.view(4, 4, -1).unbind(0) if "lora_A" in name else stacked.view(-1, 4, 4).unbind(2)
        tensors |= {name.replace("experts", f"experts.{n}.down_proj"): part.clone() for n, part in enumerate(parts)}
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, adapter / "adapter_model.safetensors")
    edit_json(adapter / "adapter_config.json", target_parameters=...)
    await assert_serves(uploader, await uploader.upload(adapter, **PLAIN), training, wanted)
    stacked_base = Training("stacked experts").save_base(tmp_path / "stacked")
    assert "another layout" in (await uploader.refusal(adapter, base_repo=str(stacked_base))).message


async def test_a_stored_head_that_differs_is_not_tied_whatever_the_config_says(uploader, tmp_path):
    training = Training(tied=True, stores_head=True, options=ON_EMBEDDING)
    weights = load_weights(base := training.save_base(tmp_path / "base"))
    save_weights(base, weights | {"lm_head.weight": -weights["lm_head.weight"]})
    _, adapter, wanted = train(training, tmp_path)
    await assert_serves(uploader, await uploader.upload(adapter, **PLAIN), training, wanted)


async def test_a_head_of_its_own_is_refused_where_vllm_would_ignore_it(driver, tmp_path):
    _, apart, _ = train(Training("gemma2", True, ON_EMBEDDING), tmp_path)
    _, tied, _ = train(Training("gemma2", True, ON_EMBEDDING | {"ensure_weight_tying": True}), tmp_path, "tied")
    async with driver.running(admin_reads_any_folder=True, engine="vllm"):
        assert "vLLM always ties" in (await driver.refusal(apart)).message
        artifact = await driver.fetch(await driver.upload(tied, **PLAIN))
    assert json.loads((artifact / "config.json").read_text())["tie_word_embeddings"] is True


async def test_a_config_that_does_not_describe_the_tensors_is_refused(uploader, tmp_path):
    training = Training("qwen3_moe", options={"trainable_token_indices": [5, 17], "target_modules": SEVEN})
    _, adapter, _ = train(training, tmp_path)
    saved = (config := adapter / "adapter_config.json").read_text()
    for changes, cause in [
        ({"trainable_token_indices": [5, -1]}, "no token ids"),
        ({"trainable_token_indices": [5]}, "for 1 ids"),
        ({"trainable_token_indices": [5, 10**15]}, "new rows"),
        ({"target_parameters": ["down_proj"]}, "its config names 1"),
        ({"init_lora_weights": "astra"}, "altered base"),
        ({"task_type": "TOKEN_CLS"}, "TOKEN_CLS"),
    ]:
        edit_json(config, **changes)
        assert cause in (await uploader.refusal(adapter)).message
        config.write_text(saved)


async def test_an_adapter_beside_the_files_of_its_base_is_applied(uploader, tmp_path):
    base, both, wanted = train(training := Training(), tmp_path)
    shutil.copytree(base, both, dirs_exist_ok=True)
    attached, alone = await uploader.upload(both, **PLAIN), await uploader.upload(base, **PLAIN)
    assert (attached.artifact, attached.base_repo) == (alone.artifact, str(both))
    served = peft_model(await uploader.fetch(attached), await uploader.fetch(attached.adapter))
    torch.testing.assert_close(training.logits(served), wanted, atol=2e-4, rtol=0)

    edit_json(both / "adapter_config.json", base_model_name_or_path="owner/model")
    plan = await uploader.plan(uploader.publish(both))
    assert (plan.served_as.mode, "Not downloaded" in " ".join(plan.notes)) == ("attach", False)


async def test_an_adapter_beside_other_weights_is_refused_until_a_field_says_what_they_are(uploader, tmp_path):
    base, both, wanted = train(training := Training(), tmp_path)
    assert (await uploader.refusal(both, adapter_mode="ignore")).code == "no_weights"
    shutil.copytree(base, both, dirs_exist_ok=True)
    edit_json(both / "adapter_config.json", base_model_name_or_path="/on/the/trainers/machine")
    assert "cannot be read" in (await uploader.refusal(both)).message
    await assert_serves(uploader, await uploader.upload(both, adapter_mode="merge", **PLAIN), training, wanted)

    edit_json(both / "adapter_config.json", base_model_name_or_path=str(base))
    save_weights(both, peft_model(base, both).merge_and_unload().state_dict(), 2)
    refusal = await uploader.refusal(both)
    assert (refusal.code, "adapter_mode to `ignore`" in refusal.hint) == ("adapter_ambiguous", True)
    assert (await uploader.plan(both, base_repo=str(base))).base_repo == str(base)
    whole, name = await uploader.upload(both, adapter_mode="ignore", **PLAIN), uploader.last
    await assert_serves(uploader, whole, training, wanted)
    # An earlier release dropped the adapter unasked, and its rollback has to give the same weights.
    uploader.store.delete(whole.artifact)
    assert (await uploader.upload(both, artifact_of=name, rollback=True, **PLAIN)).artifact == whole.artifact


async def store_as_release_1(uploader, adapter, name):
    """An artifact at the adapter's old address, with the old description. Its weights are never read."""
    files = locate(Access("admin", None, {}, [], True, None), str(adapter)).saved_files
    address = address_of(fingerprint_of(files, [digest_of(file) for file in files]), None, LEGACY_VERSION)
    new = await uploader.upload(adapter, adapter_mode="merge", **PLAIN)
    folder, ref = await uploader.fetch(new), ev.ArtifactRef(address=address, generation=1)
    edit_json(folder / "modelyard-description.json", merge_version=..., correction=..., adapter_unties=...)
    store, registry = uploader.store, Buckets(uploader.broker).artifacts
    await registry.join(address, name)
    store.put_manifest(ref, Manifest(files=[store.put(ref, one.name, one.read_bytes()) for one in folder.iterdir()]))
    await registry.mark_ready(ref)
    store.delete(new.artifact)
    await uploader.broker.events.append(name, new.model_copy(update={"artifact": ref, "served_as": None}))
    await uploader.broker.events.append(name, samples.submitted(model_repo=str(adapter), **PLAIN))
    return ref


@pytest.mark.parametrize(
    ("training", "was_right"),
    [
        (Training(tied=True, options={"use_dora": True}), True),
        (Training(tied=True, options=ON_EMBEDDING), True),
        (Training(tied=True, options=ON_EMBEDDING, edits_rows=True), False),
        (Training(tied=True, options=ON_EMBEDDING, rows=GROWN), False),
    ],
    ids=["DoRA", "an embedding LoRA", "one on edited rows", "one on a grown base"],
)
async def test_an_earlier_merge_is_reused_only_if_it_was_right(uploader, tmp_path, training, was_right):
    _, adapter, _ = train(training, tmp_path)
    old = await store_as_release_1(uploader, adapter, "old")
    if not was_right:
        assert not (await uploader.plan(adapter, **PLAIN)).reused
    assert ((await uploader.upload(adapter, **PLAIN)).artifact == old) is was_right
    assert ((await uploader.upload(adapter, artifact_of="old", **PLAIN)).artifact == old) is was_right
    assert (await uploader.upload(adapter, artifact_of="old", rollback=True, **PLAIN)).artifact == old
