"""The calibrated schemes, from a real uploader and with the real llmcompressor."""

import asyncio
import json
import socket

import aiohttp
import psutil
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from modelyard.broker.buckets.bucket import SINGLE_ROW
from modelyard.domain.engines.ledger import Ledger, Reservation
from modelyard.domain.engines.sizing import GIB, Device, Hardware, Need
from modelyard.domain.submissions import events as ev
from modelyard_uploader.building.quantize import through_llmcompressor
from modelyard_uploader.calibration.conversations import bundled
from modelyard_uploader.machine import Machine
from modelyard_uploader.planning.calibration import TUNINGS
from modelyard_uploader.planning.schemes import Scheme
from tests.engine.running import NAME, Engine, engine_spec
from tests.support.adapters import peft_model, save_adapter
from tests.support.buckets import Buckets
from tests.support.evaluations import REFERENCE, Evaluating
from tests.support.models import CHATML, TINY, edit_json, load_weights, tiny_llama, tiny_model
from tests.support.vllm import vllm_command
from tests.support.waiting import eventually

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning:peft")]
GPTQ = {"quantization_mode": "w4a16_gptq", "calibration": "chats"}
AUTOROUND = GPTQ | {"quantization_mode": "w4a16_autoround"}
GPU = Device(id="GPU-aaa", name="Card", memory=20 * GIB, total_memory=24 * GIB, compute_capability=8.9)


@pytest.fixture
async def chats(broker, store):
    return await Evaluating(broker, store).dataset(20)


def prompt(folder, row):
    messages = [{"role": "user", "content": f"Private question {row}?"}, {"role": "assistant", "content": REFERENCE}]
    tokenizer = AutoTokenizer.from_pretrained(folder)
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)


def errors(source, artifact, ids):
    """How far the artifact's logits are from the source's, and how far those of plain rounding are."""
    from compressed_tensors.compressors.pack_quantized.helpers import unpack_from_int32

    ids, source = torch.tensor([ids]), source.float()
    with torch.no_grad():
        expected, calibrated = source(ids).logits, AutoModelForCausalLM.from_pretrained(artifact)(ids).logits
        for name, weight in source.named_parameters():
            if name.endswith(("_proj", "_proj.weight")):
                rows = weight.view(-1, weight.shape[-1])
                values, scales = through_llmcompressor(Scheme("w4a16", 128))(rows)
                rows.copy_(unpack_from_int32(values, 4, rows.shape) * scales.repeat_interleave(128, 1))
        return [(logits - expected).square().mean().item() for logits in (calibrated, source(ids).logits)]


async def assert_vllm_serves(artifact, source, log):
    """vLLM's CPU build loads four bits on any CPU, but computes with them only in bfloat16."""
    computes, ids = torch.cpu._is_avx512_bf16_supported(), prompt(source, 77)
    command = vllm_command().replace("float32", "bfloat16") if computes else vllm_command()
    with Engine(engine_spec(engine="vllm", quantization="w4a16_gptq"), artifact, log, command) as vllm:
        await asyncio.to_thread(vllm.ready)
        if not computes:
            return
        body = {"model": NAME, "prompt": ids, "max_tokens": 1, "prompt_logprobs": 0}
        async with aiohttp.ClientSession() as session, session.post(f"{vllm.url}/v1/completions", json=body) as answer:
            read = (await answer.json())["choices"][0]["prompt_logprobs"][1:]
    served = torch.tensor([found[str(token)]["logprob"] for found, token in zip(read, ids[1:], strict=True)])
    logits = AutoModelForCausalLM.from_pretrained(artifact)(torch.tensor([ids])).logits[0].float()
    assert (served - logits.log_softmax(-1)[range(len(served)), ids[1:]]).abs().mean() < 0.005


async def progress_with(driver, name, text):
    async def reported():
        progress = await driver.broker.journal.progress(name)
        return progress and text in progress.detail and progress

    return await eventually(reported, what=f"{text!r} in the progress of {name}")


async def reservations(driver):
    return (await Buckets(driver.broker).ledger.get(SINGLE_ROW) or Ledger()).reservations


async def test_gptq_beats_rounding_is_reused_by_adapters_and_loads_in_vllm(driver, llama, chats, tmp_path):
    async with driver.running(fetch_image="modelyard:slim"):
        plan = await driver.plan(driver.publish(llama, "maker/base"), **GPTQ)
        assert plan.calibrated_on.tokens == sum(len(prompt(llama, row)) for row in range(20))
        assert (plan.calibration_cost.device, plan.calibration_cost.gpu_bytes, driver.hub.weight_bytes < 2**16) == (
            "cpu",
            0,
            True,
        )
        uploaded = await driver.upload("maker/base", **GPTQ)
        assert (uploaded.quantization, uploaded.private) == ("w4a16_gptq", True)
        assert (uploaded.calibrated_on, uploaded.calibrated_on.digest) == (plan.calibrated_on, chats.digest)
        log = await driver.log()
        assert ("Calibrated 2 layers" in log, "did not reach" in log, "Private question" in log) == (True, False, False)

        adapter = driver.publish(save_adapter(llama, tmp_path / "lora", base_name="maker/base"), "owner/lora")
        on_top = await driver.upload(adapter, **GPTQ, generation_params={"max_input_tokens": 9})
        assert (on_top.served_as.mode, on_top.artifact, on_top.reused) == ("attach", uploaded.artifact, True)
        assert (await driver.plan("maker/base", **GPTQ)).calibration_cost is None
        for other in ({"formatter": "plain"}, {"calibration": None}, {"quantization_mode": "w4a16_autoround"}):
            assert not (await driver.plan("maker/base", **GPTQ | other)).reused

        # Stored weights can be served again, as by a rollback, after their dataset has gone.
        await Evaluating(driver.broker, driver.store).datasets.remove(chats)
        again = await driver.upload("maker/base", **GPTQ, artifact_of="model_v1")
        assert (again.artifact, again.calibrated_on) == (uploaded.artifact, uploaded.calibrated_on)
        assert (await driver.refusal("maker/base", **GPTQ)).code == "dataset_missing"

    artifact = await driver.fetch(uploaded)
    calibrated, rounded = errors(AutoModelForCausalLM.from_pretrained(llama), artifact, prompt(llama, 77))
    assert calibrated < 0.5 * rounded
    config = json.loads((artifact / "config.json").read_text())["quantization_config"]
    assert config == Scheme("w4a16", 128).config(["lm_head"])
    assert load_weights(artifact)["lm_head.weight"].equal(load_weights(llama)["lm_head.weight"])
    await assert_vllm_serves(artifact, llama, tmp_path / "log")


async def test_autoround_tunes_a_model_with_its_adapter_merged_in(uploader, llama, chats, tmp_path, monkeypatch):
    monkeypatch.setitem(TUNINGS["w4a16_autoround"].options, "iters", 20)
    adapter = save_adapter(llama, tmp_path / "lora", base_name=uploader.publish(llama, "maker/base"))
    artifact = await uploader.artifact(adapter, **AUTOROUND, adapter_mode="merge")
    assert "did not reach" not in await uploader.log()
    calibrated, rounded = errors(peft_model(llama, adapter).merge_and_unload(), artifact, prompt(llama, 77))
    assert calibrated < 0.5 * rounded


async def test_experts_are_calibrated_under_the_names_of_their_checkpoint(uploader, chats, tmp_path):
    folder = tiny_model(tmp_path / "moe", "MixtralForCausalLM", **TINY | {"num_hidden_layers": 1}, num_local_experts=2)
    artifact = await uploader.artifact(folder, **GPTQ)
    assert "did not reach" not in await uploader.log()
    assert "model.layers.0.block_sparse_moe.experts.1.w3.weight_packed" in load_weights(artifact)
    calibrated, rounded = errors(AutoModelForCausalLM.from_pretrained(folder), artifact, prompt(folder, 77))
    assert calibrated < 0.5 * rounded


async def test_a_calibration_waits_for_its_memory_holds_up_nobody_and_can_be_cancelled(
    driver, llama, chats, tmp_path, monkeypatch
):
    monkeypatch.setitem(TUNINGS["w4a16_autoround"].options, "iters", 10**9)
    buckets, cpu = Buckets(driver.broker), Device(id="cpu", name="main memory", memory=4 * GIB, total_memory=4 * GIB)
    engine = Reservation(engine_id="busy", need=Need(1, 4 * GIB, 0), replicas=1, since=0, devices=[["cpu"]])
    await buckets.hardware.put(SINGLE_ROW, Hardware(engine="builtin", devices=[cpu], host=socket.gethostname()))
    await buckets.ledger.put(SINGLE_ROW, Ledger(reservations=[engine]))
    async with driver.running(upload_slots=1):
        first = await driver.submit(driver.publish(llama), **AUTOROUND)
        await progress_with(driver, first, "of memory to calibrate in")
        _, entry = await reservations(driver)
        cost = (await driver.plan("owner/model", **AUTOROUND)).calibration_cost
        assert (entry.upload_of, entry.need.memory, entry.devices) == (first, cost.memory_bytes, None)

        await buckets.ledger.put(SINGLE_ROW, Ledger(reservations=[entry.model_copy(update={"devices": [["cpu"]]})]))
        await progress_with(driver, first, "0 of 2 layers")
        [child] = await eventually(psutil.Process(driver.fork_server.pid).children)
        await progress_with(driver, same := await driver.submit("owner/model", **AUTOROUND), "the same files")
        await progress_with(driver, other := await driver.submit("owner/model", **GPTQ), "calibrating another model")
        assert (await driver.upload(driver.publish(tiny_llama(tmp_path / "m", seed=1), "owner/plain"))).quantization

        for name in (other, same, first):
            await driver.broker.events.append(name, ev.TeardownRequested())
        await eventually(lambda: not (child.is_running() or list(driver.settings.home.glob("scratch/*"))))
        assert await reservations(driver) == []


async def test_what_cannot_be_calibrated_is_refused_before_the_download(driver, llama, chats, monkeypatch):
    small = GPU.model_copy(update={"memory": GIB})
    for machine, cause in (
        (Machine("a", GIB, []), "of main memory"),
        (Machine("a", 8 * GIB, [small]), "of GPU memory"),
    ):
        monkeypatch.setattr("modelyard_uploader.resources.detect", lambda _, machine=machine: machine)
        async with driver.running():
            verdict, failed = (
                await driver.verdict(driver.publish(llama), **GPTQ),
                await driver.refusal("owner/model", **GPTQ),
            )
            assert (verdict.error.code, failed.code, cause in failed.message) == ("calibration_too_big",) * 2 + (True,)

    picky = "{% if 'Private' in messages[0]['content'] %}{{ raise_exception(messages[0]['content']) }}{% endif %}"
    edit_json(llama / "tokenizer_config.json", chat_template=picky + CHATML)
    async with driver.running():
        failed = await driver.refusal(driver.publish(llama), **GPTQ)
        assert (failed.code, "Private" in failed.message) == ("calibration_failed", False)
        stranger = await driver.refusal("owner/model", **GPTQ, developer_uid="stranger")
        assert stranger.code == "dataset_missing"
        plan = await driver.plan("owner/model", calibration="unknown")
        assert (plan.calibrated_on, "calibration has no effect" in plan.notes[-1]) == (None, True)
    assert driver.hub.weight_bytes < 2**18


async def test_the_bundled_conversations_are_the_default_and_make_nothing_private(uploader, llama):
    plan = await uploader.plan(uploader.publish(llama), quantization_mode="w4a16_gptq")
    tokenizer = AutoTokenizer.from_pretrained(llama)
    prompts = [
        tokenizer.apply_chat_template(chat.messages, add_generation_prompt=True, return_dict=False)
        for chat in bundled().chats
    ]
    used = plan.calibrated_on
    assert (used.dataset, used.conversations, used.tokens) == (None, 128, sum(map(len, prompts)))


async def test_streaming_reserves_an_idle_gpu_and_leaves_a_serving_one_alone(driver, llama, monkeypatch):
    monkeypatch.setattr("modelyard_uploader.resources.detect", lambda _: Machine("a", 8 * GIB, [GPU]))
    buckets = Buckets(driver.broker)
    await buckets.hardware.put(SINGLE_ROW, Hardware(engine="vllm", devices=[GPU]))
    engine = Reservation(engine_id="busy", need=Need(1, GIB, 0), replicas=1, since=0, devices=[[GPU.id]])
    async with driver.running():
        driver.hub.hold_weights()
        name = await driver.submit(driver.publish(llama))
        await eventually(lambda: driver.hub.held)
        [entry] = await reservations(driver)
        assert (entry.upload_of, entry.need.memory, entry.devices) == (name, 2 * GIB, [[GPU.id]])
        await driver.broker.events.append(name, ev.TeardownRequested())

        async def released():
            return not await reservations(driver)

        await eventually(released)
        await buckets.ledger.put(SINGLE_ROW, Ledger(reservations=[engine]))
        await progress_with(driver, await driver.submit("owner/model"), "quantizing to fp8")
        assert await reservations(driver) == [engine]
