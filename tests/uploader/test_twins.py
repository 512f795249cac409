"""A twin as the uploader makes it, and the fidelity that real engines then give."""

import asyncio
import json
import os
import signal
import sys

import pytest

from modelyard import Client
from modelyard.domain.submissions import events as ev
from modelyard.domain.submissions.submission import GenerationParams
from modelyard.runtimes import commands
from modelyard_evaluator.fidelity.twins import source_of, twin_of
from modelyard_gateway.datasets.lookup import BUNDLED_FILE
from tests.support import faulty_engine
from tests.support.adapters import peft_model, save_adapter
from tests.support.fidelity import as_served, exact_fidelity
from tests.support.installation import KEY
from tests.support.models import load_weights, save_weights, tiny_llama

pytestmark = pytest.mark.slow
PARAMS = GenerationParams(max_input_tokens=127, max_output_tokens=1, best_of=1)


@pytest.fixture
async def uploader(driver, tmp_path):
    async with driver.running(local_roots=[tmp_path]):
        yield driver


async def twin_outcome(uploader, name):
    await uploader.broker.events.append(f"twin-{name}", twin_of(await uploader.broker.events.state(name), PARAMS))
    return await uploader.outcome(f"twin-{name}")


async def test_a_twin_has_the_very_files_of_its_original_or_says_why_not(uploader, llama, tmp_path):
    events, repo = uploader.broker.events, uploader.publish(llama, token="hf_secret")
    original = await uploader.upload(repo, token="hf_secret")
    uploader.publish(tiny_llama(tmp_path / "newer", seed=5), token="hf_secret")
    twin = await twin_outcome(uploader, uploader.last)
    assert (twin.commit, twin.source, twin.quantization) == (original.commit, original.source, "none")

    assert (await uploader.refusal(repo, twin_of=uploader.last, developer_uid="other")).code == "invalid_submission"
    await uploader.upload(await uploader.fetch(original))
    assert (await twin_outcome(uploader, uploader.last)).code == "source_quantized"

    from_folder = await uploader.upload(llama, quantization_mode="w4a16")
    assert from_folder.source == (await uploader.upload(llama)).source
    # An older release did not record the source.
    for name in ("older", "older-too"):
        await events.append(name, ev.Submitted(model_repo=str(llama), quantization_mode="w4a16"))
        await uploader.outcome(name)
        await uploader.broker.js.purge_stream("MODELYARD", subject=f"modelyard.uploaded.{name}")
        await events.append(name, from_folder.model_copy(update={"source": None}))
    assert source_of(await events.state("older")) != from_folder.source
    assert (await twin_outcome(uploader, "older")).source == from_folder.source
    tiny_llama(llama.parent / "retrained", seed=6)
    save_weights(llama, load_weights(llama.parent / "retrained"))
    for name in (uploader.last, "older-too"):
        assert (await twin_outcome(uploader, name)).code == "source_changed"


@pytest.fixture
def faults(installation, monkeypatch):
    """Built-in engines take faults from the same folder as scripted ones take orders."""
    with_flags, start = commands._with_flags, [sys.executable, faulty_engine.__file__, str(installation.orders.folder)]
    monkeypatch.setattr(commands, "_with_flags", lambda _, flags: with_flags(start, flags))
    return installation.orders


def damage_a_scale(folder):
    """As a flipped bit on the engine's disk would. The file keeps its size."""
    from safetensors.torch import load_file

    file = folder / "model.safetensors"
    scales = load_file(file)["model.layers.0.mlp.down_proj.weight_scale"].clone()
    intact = scales.view(-1)[:8]
    before, after = (
        bytes(one.clone().untyped_storage()) for one in (intact, intact * intact.new_tensor([256, *[1] * 7]))
    )
    assert file.read_bytes().count(before) == 1
    # The running engine has the old file mapped.
    damaged = file.read_bytes().replace(before, after)
    file.unlink()
    file.write_bytes(damaged)


@pytest.mark.filterwarnings("ignore:You passed `quantization_config`")
async def test_the_figures_match_transformers_and_show_each_planted_fault(uploader, installation, faults, tmp_path):
    from transformers import AutoTokenizer

    # Larger weights than usual, or the model would find all tokens about equally likely.
    base = tiny_llama(tmp_path / "base", initializer_range=0.15)
    adapter = save_adapter(base, tmp_path / "adapter", strength=0.1)
    rows = [json.loads(line) for line in BUNDLED_FILE.read_text().splitlines()[:16]]
    client = Client(f"http://127.0.0.1:{installation.settings.port}", KEY)
    lengths = {"generation_params": {"best_of": 1, "max_input_tokens": 511, "max_output_tokens": 1}}

    def measure(name):
        return asyncio.to_thread(client.fidelity, name, dataset="few")

    services = ("gateway", "deployer", "checker", "evaluator", "reaper")
    async with installation.services(*services, engine="builtin", vllm_command=None, stress_requests=1, lease=60):
        await asyncio.to_thread(client.add_dataset, "few", rows)
        attached, merged = [
            await asyncio.to_thread(client.submit, {"model_repo": str(adapter)} | lengths | recipe)
            for recipe in ({"quantization_mode": "fp8"}, {"quantization_mode": "w4a16", "adapter_mode": "merge"})
        ]
        ours = {name: await measure(name) for name in (attached, merged)}
        uploads = {name: await installation.event(name, ev.Uploaded) for name in ours}
        [twin] = [one for one in await asyncio.to_thread(lambda: list(client.records())) if one["twin_of"]]
        assert (twin["quantization"], twin["served_as"]["mode"], bool(uploads[attached].adapter)) == (
            "none",
            "merge",
            True,
        )

        for fault in ("wrong-kernel", "ignored-adapter"):
            faults.give(attached, fault)
            ours[fault] = await measure(attached)
            faults.lift(attached, fault)
        [copy] = installation.settings.home.glob(f"cache/*/{uploads[attached].artifact.address}-*/files")
        damage_a_scale(copy)
        os.kill(int((faults.folder / f"{attached}.pid").read_text()), signal.SIGKILL)
        await installation.logged(attached, "Starting the engine again")
        ours["damaged-scale"] = await measure(attached)

    def exact(folders):
        from peft import PeftModel

        served = {name: as_served(folder) for name, folder in folders.items()}
        served[attached] = PeftModel.from_pretrained(served[attached], adapter).eval()
        conversations = [row["messages"] for row in rows]
        return exact_fidelity(peft_model(base, adapter), served, AutoTokenizer.from_pretrained(base), conversations)

    truths = await asyncio.to_thread(exact, {name: await uploader.fetch(one) for name, one in uploads.items()})
    for name, truth in truths.items():
        assert (ours[name]["tokens"], ours[name]["kl_mean"]) == (
            truth["tokens"],
            pytest.approx(truth["kl_mean"], rel=0.1),
        )
        assert ours[name]["same_top_token"] == pytest.approx(truth["same_top_token"], abs=0.04)
        assert ours[name]["perplexity_ratio"] == pytest.approx(truth["perplexity_ratio"], rel=0.02)
    for fault in ("wrong-kernel", "ignored-adapter", "damaged-scale"):
        assert ours[fault]["kl_mean"] > 2 * ours[attached]["kl_mean"], fault
