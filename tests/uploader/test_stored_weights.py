import shutil

import pytest

from modelyard.domain.submissions import events as ev
from tests.support.models import tiny_llama, tiny_scorer

pytestmark = pytest.mark.slow


@pytest.fixture
async def uploader(driver):
    async with driver.running(admin_reads_any_folder=True):
        yield driver


async def test_a_folders_stored_weights_serve_another_recipe_after_the_folder_is_gone(uploader, llama):
    first, name = await uploader.upload(llama), uploader.last
    shutil.rmtree(llama)
    again = await uploader.upload(llama, artifact_of=name, formatter="chatml", generation_params={"best_of": 2})
    assert (again.artifact, again.reused, again.quantization, again.private) == (first.artifact, True, "fp8", True)
    assert (again.generation_params.best_of, "im_start" in again.formatter.user_template) == (2, True)


async def test_without_the_artifact_the_folder_is_used_only_if_it_has_the_same_weights(uploader, llama, tmp_path):
    first, name = await uploader.upload(llama), uploader.last
    uploader.store.delete(first.artifact)
    kept = shutil.move(llama, tmp_path / "kept")
    assert "cannot be read again" in (await uploader.refusal(llama, artifact_of=name)).message
    tiny_llama(llama, seed=5)
    refusal = await uploader.refusal(llama, artifact_of=name)
    assert (refusal.code, "other weights" in refusal.message) == ("artifact_missing", True)
    shutil.rmtree(llama)
    shutil.move(kept, llama)
    assert (await uploader.upload(llama, artifact_of=name)).artifact == first.artifact


async def test_a_rollback_gets_the_exact_recipe_and_scorer_without_the_hub(uploader, llama, tmp_path):
    repo, judge = uploader.publish(llama), uploader.publish(tiny_scorer(tmp_path / "judge"), "owner/judge")
    first, name = await uploader.upload(repo, reward_repo=judge), uploader.last
    scorer = await uploader.outcome(first.reward_model)
    await uploader.broker.events.append(first.reward_model, ev.TeardownRequested())
    uploader.hub.fail("", 503, times=1000)
    again = await uploader.upload(repo, reward_repo=judge, artifact_of=name, rollback=True)
    assert again == first.model_copy(update={"reused": True, "reward_model": "owner-judge_v2"})
    assert (await uploader.outcome(again.reward_model)).artifact == scorer.artifact
