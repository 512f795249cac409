"""The usual path, and `inspect` beside it."""

import asyncio
import json
import subprocess
import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from modelyard.broker.buckets.bucket import SINGLE_ROW
from modelyard.broker.rpc.inspect import INSPECT_SUBJECT, Verdict
from modelyard.domain.chat.formatter import PRESETS
from modelyard.domain.engines.sizing import GIB, Device, Hardware
from modelyard.domain.submissions import events as ev
from modelyard.runtimes.kubernetes.nodes import cluster_hardware
from modelyard.settings.cluster import HardwareEntry
from tests.support.buckets import Buckets
from tests.support.models import load_weights
from tests.support.samples import HARDWARE
from tests.support.waiting import eventually


async def test_a_repo_becomes_an_fp8_artifact_that_holds_nothing_else(uploader, llama):
    commit = uploader.hub.add("owner/model", llama)
    uploaded = await uploader.upload("owner/model")
    folder = await uploader.fetch(uploaded)

    assert (uploaded.commit, uploaded.quantization, uploaded.reused) == (commit, "fp8", False)
    assert (uploaded.architecture, uploaded.kind) == ("LlamaForCausalLM", "chat")
    assert (uploaded.formatter, uploaded.preamble) == (PRESETS["chatml"], "")
    assert uploaded.generation_params.stopping_words == []
    source, stored = load_weights(llama), load_weights(folder)
    assert uploaded.size.parameters == sum(tensor.numel() for tensor in source.values())
    assert uploaded.size.weight_bytes == sum(tensor.nbytes for tensor in stored.values())
    assert uploaded.size.kv_bytes_per_token == 2 * 2 * 128 * 2
    assert stored["model.layers.0.mlp.gate_proj.weight"].dtype == torch.float8_e4m3fn
    assert json.loads((folder / "generation_config.json").read_text())["eos_token_id"] == [2]
    assert set(uploader.store.files(uploaded.artifact)) == {f.name for f in folder.iterdir()} | {
        "modelyard-manifest.json"
    }
    assert list((uploader.settings.home / "scratch").iterdir()) == []
    assert (await Buckets(uploader.broker).artifacts.get(uploaded.artifact.address)).state == "ready"


async def test_without_quantization_the_model_and_its_tokenizer_are_unchanged(uploader, llama):
    folder = await uploader.artifact(llama, quantization_mode="none")
    text = "<|im_start|>The lighthouse, naïvely"
    ids = AutoTokenizer.from_pretrained(folder)(text, return_tensors="pt").input_ids
    assert ids.tolist() == [AutoTokenizer.from_pretrained(llama)(text).input_ids]
    before, after = (AutoModelForCausalLM.from_pretrained(model)(ids).logits for model in (llama, folder))
    assert torch.equal(before, after)


async def test_inspect_gives_the_plan_that_an_upload_then_follows(uploader, llama):
    repo = uploader.publish(llama)
    assert (await uploader.plan(repo)).gpus is None
    gpu = Device(id="GPU-0", name="L4", memory=20 * GIB, total_memory=24 * GIB, compute_capability=8.9)
    await Buckets(uploader.broker).hardware.put(SINGLE_ROW, Hardware(engine="vllm", devices=[gpu]))
    plan = await uploader.plan(repo)
    assert (plan.gpus, plan.reused, uploader.hub.downloads, uploader.store.sizes()) == (1, False, [], {})
    assert plan.download_bytes == sum(file.stat().st_size for file in llama.glob("*.safetensors"))

    uploaded = await uploader.upload(repo)
    assert (plan.commit, plan.weight_bytes) == (uploaded.commit, uploaded.size.weight_bytes)
    assert (plan.formatter, plan.generation_params) == (uploaded.formatter, uploaded.generation_params)
    assert await uploader.plan(repo) == plan.model_copy(update={"reused": True, "download_bytes": 0})


async def test_inspect_renders_the_objects_for_the_artifact_that_an_upload_then_stores(driver, llama):
    cluster = {"runtime": "kserve", "hardware": [HardwareEntry(**entry) for entry in HARDWARE]}
    async with driver.running(**cluster):
        await Buckets(driver.broker).hardware.put(
            SINGLE_ROW, cluster_hardware(driver.settings.model_copy(update=cluster))
        )
        repo = driver.publish(llama)
        asked = json.dumps({"submission": {"model_repo": repo}, "manifest_for": "a"}).encode()
        verdict = Verdict.model_validate_json((await driver.broker.client.request(INSPECT_SUBJECT, asked, 60)).data)
        [engine] = verdict.manifest[0]["spec"]["predictor"]["containers"]
        assert (verdict.plan.hardware, verdict.plan.gpus) == ("L4", 1)
        assert engine["command"][2] == (await driver.upload(repo)).artifact_uri
        refusal = Verdict.model_validate_json((await driver.ask(repo, hardware="A100")).data)
        assert refusal.error.code == "unknown_hardware"


async def test_inspect_answers_while_every_slot_is_busy_and_progress_counts_bytes(driver, llama):
    async with driver.running(upload_slots=1, upload_shards=3):
        driver.hub.hold_weights("00003-of")
        submission_id = await driver.submit(driver.publish(llama))

        async def two_are_stored():
            progress = await driver.broker.journal.progress(submission_id)
            return progress and "2 of 3" in progress.detail and progress

        progress = await eventually(two_are_stored)
        sizes = [file.stat().st_size for file in sorted(llama.glob("*.safetensors"))]
        assert (progress.activity, progress.done, progress.total) == ("uploading", sum(sizes[:2]), sum(sizes))
        assert (await driver.plan("owner/model", quantization_mode="w4a16")).quantization == "w4a16"


async def test_inspect_tells_a_refusal_from_a_fault(uploader):
    refusal = await uploader.ask("owner/absent")
    assert (Verdict.model_validate_json(refusal.data).error.code, refusal.headers) == ("repo_not_found", None)
    garbled = await uploader.broker.client.request(INSPECT_SUBJECT, b'{"submission": {}}')
    assert "model_repo is required" in Verdict.model_validate_json(garbled.data).error.message

    uploader.hub.fail("/api/", 503)
    fault = await uploader.ask("owner/absent")
    assert (Verdict.model_validate_json(fault.data).error.code, fault.headers) == ("hub_busy", {"Modelyard-Fault": "1"})


def test_the_service_itself_loads_no_heavy_library():
    heavy = "{'torch', 'transformers', 'llmcompressor'}"
    script = f"import sys, modelyard_uploader.service; print({heavy} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "set()\n"


async def test_a_reward_repo_is_submitted_once_and_again_only_when_that_one_has_ended(uploader, llama):
    repo = uploader.publish(llama)
    uploader.publish(llama, "owner/judge", token="hf_secret")
    asked = {"reward_repo": "https://huggingface.co/owner/judge", "token": "hf_secret"}
    together = await asyncio.gather(*(uploader.upload(repo, **asked) for _ in range(2)))
    assert [one.reward_model for one in together] == ["owner-judge_v1"] * 2
    assert isinstance(await uploader.outcome("owner-judge_v1"), ev.Uploaded)
    assert (await uploader.upload(repo, developer_uid="guest", **asked)).reward_model == "owner-judge_v2"
    await uploader.broker.events.append("owner-judge_v1", ev.TeardownRequested())
    assert (await uploader.upload(repo, **asked)).reward_model == "owner-judge_v3"
