"""Adapters that are stored alone, beside the artifact of their base."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

from modelyard.broker.buckets.bucket import SINGLE_ROW
from modelyard.broker.buckets.rows import Presence
from modelyard.broker.rpc.inspect import INSPECT_SUBJECT, InspectRequest, Verdict
from modelyard.domain.engines.sizing import GIB, MIB, Device, Hardware
from modelyard.domain.submissions import events as ev
from tests.support.adapters import peft_model, save_adapter
from tests.support.buckets import Buckets
from tests.support.models import CHATML, edit_json, tiny_llama
from tests.support.waiting import eventually

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning:peft")]
IDS = torch.tensor([[5, 300, 17, 41, 399]])
OWN_TEMPLATE = CHATML.replace("{{ message['role'] }}", "{{ message['role'] }} says")


@pytest.fixture
async def uploader(driver):
    async with driver.running(fetch_image="modelyard:slim"):
        yield driver


@pytest.fixture
def base(llama, hub):
    hub.add("maker/base", llama)
    return llama


def lora(base, name="lora", **options):
    return save_adapter(base, base.parent / name, **{"base_name": "maker/base"} | options)


def with_tokenizer(base, adapter, template=None, **special_tokens):
    """As a trainer leaves it."""
    tokenizer = AutoTokenizer.from_pretrained(base)
    tokenizer.add_special_tokens(special_tokens)
    tokenizer.chat_template = template or tokenizer.chat_template
    tokenizer(["a", "b c"], padding="max_length", truncation=True, max_length=8)
    tokenizer.save_pretrained(adapter)
    return adapter


def machine(memory, attaches=True):
    device = Device(id="cpu", name="CPU", memory=memory, total_memory=memory)
    return Hardware(engine="builtin", devices=[device], attaches_adapters=attaches)


async def test_the_stored_base_and_the_stored_adapter_compute_what_the_originals_do(uploader, base):
    alone = await uploader.upload("maker/base", quantization_mode="none")
    stored_base, names = await uploader.fetch(alone), set()
    uneven = {"use_rslora": True, "alpha_pattern": {"up_proj": 3}, "rank_pattern": {"q_proj": 40}}
    for name, options, rank in (("plain", {}, 4), ("pickled", {"pickled": True, "seed": 1}, 4), ("uneven", uneven, 40)):
        adapter = lora(base, name, **options)
        uploaded = await uploader.upload(uploader.publish(adapter), quantization_mode="none")
        assert (uploaded.artifact, uploaded.reused, uploaded.schema_version) == (alone.artifact, True, 2)
        assert (uploaded.served_as.mode, uploaded.base_repo, uploaded.base_commit) == (
            "attach",
            "maker/base",
            alone.commit,
        )
        assert (uploaded.adapter.rank, uploaded.adapter.parameters_per_rank) == (rank, 2 * (4 * 256 + 3 * 384))
        assert uploaded.commit != alone.commit
        stored = await uploader.fetch(uploaded.adapter)
        assert (stored / "adapter_model.safetensors").exists()
        assert not any(word in (stored / "adapter_config.json").read_text() for word in ("maker", "pattern"))
        original = peft_model(base, adapter)
        torch.testing.assert_close(peft_model(stored_base, stored)(IDS).logits, original(IDS).logits)
        assert uploaded.adapter.parameters == sum(p.numel() for n, p in original.named_parameters() if "lora_" in n)
        names.add(uploaded.adapter.name)
    assert len(names) == 3
    assert (alone.context_limit, uploaded.context_limit) == (2048, 2048)
    assert json.loads(alone.encode()).keys().isdisjoint({"adapter", "served_as", "base_repo", "base_commit"})
    for ref in uploaded.artifacts:
        assert uploader.last in (await Buckets(uploader.broker).artifacts.get(ref.address)).users


async def test_a_further_adapter_moves_only_itself_and_a_further_recipe_needs_no_child(uploader, base, monkeypatch):
    first = await uploader.upload(uploader.publish(with_tokenizer(base, lora(base))))
    assert (first.quantization, first.reused) == ("fp8", False)
    further = uploader.publish(with_tokenizer(base, lora(base, "further", seed=1)), "owner/further")
    tasks = uploader.watch_tasks(monkeypatch)
    second = await uploader.upload(further)
    assert tasks == ["read_pairs", "convert_adapter"]
    assert (await uploader.upload(further, formatter="llama3")).adapter == second.adapter != first.adapter
    assert (await uploader.upload("maker/base")).artifact == first.artifact
    assert len(tasks) == 2


async def test_the_adapters_own_template_is_used_but_other_tokens_need_a_merge(uploader, base):
    adapter = with_tokenizer(base, lora(base), OWN_TEMPLATE, pad_token="<pad>")
    plan = await uploader.plan(uploader.publish(adapter))
    assert (plan.served_as.mode, "user says" in plan.formatter.user_template) == ("attach", True)

    uploads = [await uploader.upload("owner/model")]
    (adapter / "chat_template.jinja").write_text(OWN_TEMPLATE.replace("<|im_end|>", "<|endoftext|>"))
    uploads.append(await uploader.upload(uploader.publish(adapter)))
    (adapter / "chat_template.jinja").unlink()
    uploads.append(await uploader.upload(uploader.publish(adapter)))
    merged = await uploader.upload("owner/model", adapter_mode="merge")
    assert [one.artifacts for one in uploads] == [uploads[0].artifacts] * 3
    assert [one.chat_template.end_tokens for one in uploads] == [[2], [0], [2]]
    assert [one.chat_template.source for one in (*uploads[::2], merged)] == [OWN_TEMPLATE, CHATML, CHATML]

    async def reason():
        served_as = (await uploader.plan(uploader.publish(adapter))).served_as
        assert served_as.mode == "merge"
        return served_as.reason

    (adapter / "generation_config.json").write_text('{"eos_token_id": [2, 7]}')
    assert "end tokens are [2, 7]" in await reason()
    (adapter / "generation_config.json").unlink()
    edit_json(adapter / "tokenizer.json", normalizer={"type": "Lowercase"})
    assert "gives other tokens" in await reason()
    with_tokenizer(base, adapter, extra_special_tokens=["<think>"])
    assert "<think>" in await reason()


async def test_base_repo_names_the_base_under_the_rules_of_model_repo(driver, base, tmp_path):
    adapter = lora(base, base_name="/scratch/trainer/base")
    repo, roots = driver.publish(adapter), [base]
    driver.hub.add("maker/base", tiny_llama(tmp_path / "older", seed=3), branch="older")
    driver.hub.add("maker/closed", base, token="secret")
    async with driver.running(local_roots=roots):
        public = await driver.upload(repo, base_repo="maker/base")
        older = await driver.upload(repo, base_repo="https://huggingface.co/maker/base/tree/older")
        assert (older.base_repo, older.private) == ("maker/base", False)
        assert (older.base_commit, older.artifact) != (public.base_commit, public.artifact)
        assert (
            await driver.upload(repo, base_repo="maker/base", base_revision=older.base_commit)
        ).artifact == older.artifact

        assert (await driver.refusal(repo, base_repo="maker/closed")).code == "repo_not_found"
        assert (await driver.refusal(repo, base_repo=str(tmp_path / "older"))).code == "folder_not_allowed"
        for fields in ({"base_repo": "maker/closed", "token": "secret"}, {"base_repo": str(base)}):
            private = await driver.upload(repo, **fields)
            assert (private.private, private.artifacts) == (True, public.artifacts)

        for fields in ({"base_repo": "maker/base"}, {"adapter_mode": "attach"}):
            assert (await driver.refusal("maker/base", **fields)).code == "not_an_adapter"
        assert "no effect" in " ".join((await driver.plan("maker/base", adapter_mode="merge")).notes)


async def test_a_quantized_base_takes_an_adapter_whose_shapes_fit(driver, base, tmp_path):
    repo = driver.publish(lora(base))
    async with driver.running(quantized_copy_pattern="copies/{name}-FP8"):
        driver.publish(await driver.fetch(await driver.upload("maker/base")), "copies/base-FP8")
        named, copied = await driver.upload(repo, base_repo="copies/base-FP8"), await driver.upload(repo)
        assert (copied.quantized_copy, copied.base_repo) == ("copies/base-FP8", "maker/base")
        assert named.artifact == copied.artifact == (await driver.upload("maker/base")).artifact
        assert (named.served_as.mode, copied.served_as.mode, named.quantization) == ("attach", "attach", "fp8")
        narrow = driver.publish(lora(tiny_llama(tmp_path / "narrow", hidden_size=64), "other"), "owner/narrow")
        refusal = await driver.refusal(narrow, base_repo="copies/base-FP8", adapter_mode="attach")
        assert refusal.code == "adapter_mismatch"


async def test_an_adapter_with_nan_is_refused_before_its_base_is_downloaded(uploader, base):
    file = lora(base) / "adapter_model.safetensors"
    tensors = load_file(file)
    tensors[max(tensors)][3, 1] = float("nan")
    save_file(tensors, file)
    refusal = await uploader.refusal(uploader.publish(file.parent))
    assert (refusal.code, max(tensors) in refusal.message) == ("weights_not_finite", True)
    assert (len(uploader.hub.downloads), uploader.store.open_uploads()) == (1, [])


async def test_the_installation_may_stand_in_the_way(uploader, base):
    repo, buckets = uploader.publish(lora(base)), Buckets(uploader.broker)
    await buckets.hardware.put(SINGLE_ROW, machine(8 * GIB))
    attached, alone = await uploader.plan(repo), await uploader.plan("maker/base")
    assert attached.reserved_bytes - alone.reserved_bytes == attached.adapter_bytes > 0
    assert alone.reserved_bytes > alone.weight_bytes + alone.kv_cache_bytes + 512 * MIB
    assert attached.download_bytes > alone.download_bytes
    request = InspectRequest(submission=ev.Submitted(model_repo=repo), manifest_for="a")
    answer = await uploader.broker.client.request(
        INSPECT_SUBJECT, request.model_dump_json(exclude_unset=True).encode(), 60
    )
    assert "--enable-lora" in json.dumps(Verdict.model_validate_json(answer.data).manifest)

    for hardware, cause in ((machine(alone.reserved_bytes), "slots"), (machine(8 * GIB, attaches=False), "deployer")):
        await buckets.hardware.put(SINGLE_ROW, hardware)
        served_as = (await uploader.plan(repo)).served_as
        assert (served_as.mode, cause in served_as.reason) == ("merge", True)
        assert (await uploader.refusal(repo, adapter_mode="attach")).message == served_as.reason


async def test_beside_an_older_worker_auto_merges_and_attach_waits(uploader, base):
    repo, workers = uploader.publish(lora(base)), Buckets(uploader.broker).workers
    await workers.put("old", Presence(service="deployer", host="here", pid=1))
    waiting = await uploader.submit(repo, adapter_mode="attach")

    async def says_why():
        return "older release: deployer" in await uploader.log(waiting)

    await eventually(says_why)
    await workers.put("old", Presence(service="deployer", host="here", pid=1))
    merged = await uploader.upload(repo, formatter="chatml")
    assert (merged.adapter, merged.schema_version, "older release" in merged.served_as.reason) == (None, 1, True)
    await workers.delete("old")
    assert (await uploader.outcome(waiting)).adapter


async def test_stored_weights_are_both_artifacts(driver, base, tmp_path):
    adapter = with_tokenizer(base, lora(base), OWN_TEMPLATE)
    async with driver.running(admin_reads_any_folder=True):
        first, name = await driver.upload(adapter, formatter="plain"), driver.last
        kept = shutil.move(adapter, tmp_path / "kept")
        assert await driver.upload(adapter, artifact_of=name, rollback=True) == first.model_copy(
            update={"reused": True}
        )
        again = await driver.upload(adapter, artifact_of=name)
        assert (again.artifacts, again.schema_version) == (first.artifacts, 2)
        assert "user says" in again.formatter.user_template
        assert driver.last in (await Buckets(driver.broker).artifacts.get(first.adapter.artifact.address)).users
        assert (await driver.refusal(adapter, artifact_of=name, adapter_mode="merge")).code == "invalid_submission"

        driver.store.delete(first.adapter.artifact)
        with_tokenizer(base, lora(base, seed=1), OWN_TEMPLATE)
        assert "other weights" in (await driver.refusal(adapter, artifact_of=name)).message
        shutil.rmtree(adapter)
        shutil.move(kept, adapter)
        assert (await driver.upload(adapter, artifact_of=name)).artifacts == first.artifacts
        assert driver.store.manifest(first.adapter.artifact)


async def test_merged_weights_that_are_gone_are_merged_again(uploader, base):
    repo = uploader.publish(lora(base))
    first, name = await uploader.upload(repo, adapter_mode="merge"), uploader.last
    uploader.store.delete(first.artifact)
    assert await uploader.upload(repo, artifact_of=name, rollback=True) == first
