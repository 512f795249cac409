"""The scheduler, turn by turn, over the real decoder."""

import shutil

import pytest
import torch

from modelyard_engine.adapters.slots import Slots
from modelyard_engine.api import CompletionRequest
from modelyard_engine.decoding.decoders import Size
from modelyard_engine.generation.replies import Reply
from modelyard_engine.generation.scheduler import Scheduler
from modelyard_engine.startup import load_decoder
from tests.engine.checkpoints import PROMPT, text_of
from tests.support.adapters import save_adapter

SIZE = Size(len(PROMPT), candidates=4, max_tokens=5)


class Watched:
    """Records what the decoder is asked, and spoils a step on demand."""

    def __init__(self, model, decoder):
        self.decoder = decoder
        self.slots = Slots(model, decoder, 2, 8)
        self.mixes_requests = decoder.mixes_requests
        self.footprint = decoder.footprint
        self.calls = []
        self.spoil = lambda steps: steps

    def scheduler(self, kv_cache):
        return Scheduler(self, kv_cache, self.slots)

    def prefill(self, prompt, size):
        self.calls.append("prefill")
        return self.decoder.prefill(prompt, size)

    def step(self, feeds):
        self.calls.append([len(feed.tokens) for feed in feeds])
        return self.spoil(self.decoder.step(feeds))


@pytest.fixture
def decoder(words):
    return Watched(*load_decoder(words, torch.device("cpu"), 100))


@pytest.fixture(scope="module")
def folders(tmp_path_factory, words):
    return [save_adapter(words, tmp_path_factory.mktemp("adapter"), seed=seed) for seed in range(3)]


@pytest.fixture
def adapters(decoder, folders, tmp_path):
    """One more than there are slots."""
    return [decoder.slots.open(shutil.copytree(one, tmp_path / str(number))) for number, one in enumerate(folders)]


def submit(scheduler, n=SIZE.candidates, adapter=None):
    request = CompletionRequest(prompt=PROMPT, n=n, max_tokens=SIZE.max_tokens, seed=3)
    replies = [Reply(index, request, frozenset(), text_of, []) for index in range(n)]
    return scheduler.submit(request, PROMPT, replies, adapter)


def run(scheduler, turns=30):
    for _ in range(turns):
        scheduler.turn()


def texts(jobs):
    assert all(job.done.result(timeout=0) is None for job in jobs)
    return [reply.text for job in jobs for reply in job.replies]


def test_the_footprint_is_what_the_cache_takes_with_the_prompt_counted_once(decoder):
    with torch.inference_mode():
        cache, _ = decoder.prefill(PROMPT, SIZE)
    # Two layers, keys and values, two heads of 32 float32 values.
    expected = 2 * 2 * 2 * 32 * 4 * (len(PROMPT) + 4 * 4)
    assert decoder.footprint(SIZE) == sum(buffer.nbytes for layer in cache.layers for buffer in layer) == expected


def test_a_prompt_is_read_once_and_a_later_request_joins_the_running_batch(decoder):
    scheduler = decoder.scheduler(2**30)
    submit(scheduler)
    run(scheduler, 3)
    submit(scheduler, n=2)
    run(scheduler)
    assert decoder.calls == ["prefill", [4], [4], "prefill", [4, 2], [4, 2], [2], [2]]


def test_a_request_waits_until_the_kv_cache_has_room(decoder):
    scheduler = decoder.scheduler(2 * decoder.footprint(SIZE))
    requests = [submit(scheduler) for _ in range(3)]
    run(scheduler)
    assert decoder.calls == ["prefill", "prefill", *[[4, 4]] * 4, "prefill", *[[4]] * 4]
    assert texts(requests[0]) == texts(requests[2])


@pytest.mark.parametrize(("room_for", "groups"), [(3, [3, 1]), (0, [1, 1, 1, 1])])
def test_candidates_that_do_not_fit_together_take_turns_and_come_out_the_same(decoder, room_for, groups):
    roomy, tight = decoder.scheduler(2**30), decoder.scheduler(decoder.footprint(SIZE._replace(candidates=room_for)))
    whole, parts = submit(roomy), submit(tight)
    run(tight)
    assert [call for call in decoder.calls if call != "prefill"] == [[group] for group in groups for _ in range(4)]
    run(roomy)
    assert texts(parts) == texts(whole)


def test_an_abandoned_job_gets_no_further_token_and_frees_its_room(decoder):
    scheduler = decoder.scheduler(decoder.footprint(SIZE))
    [running], [waiting], last = submit(scheduler), submit(scheduler), submit(scheduler, n=1)
    run(scheduler, 2)
    running.done.cancel()
    waiting.done.cancel()
    run(scheduler)
    assert decoder.calls == ["prefill", [4], "prefill", *[[1]] * 4]
    assert len(texts(last)) == 1


def test_nan_fails_only_the_request_that_has_it(decoder):
    scheduler = decoder.scheduler(2**30)
    [spoilt], sound = submit(scheduler), submit(scheduler)
    decoder.spoil = lambda steps: (
        [steps[0].index_fill(1, torch.tensor([9]), torch.nan), steps[1]] if steps[1:] else steps
    )
    run(scheduler)
    assert isinstance(spoilt.done.exception(timeout=0), FloatingPointError)
    assert len(texts(sound)) == 4


def test_a_step_that_raises_fails_its_jobs_and_later_ones_still_run(decoder):
    scheduler = decoder.scheduler(2**30)
    [failing] = submit(scheduler)
    decoder.spoil = lambda steps: 1 / 0
    run(scheduler)
    assert isinstance(failing.done.exception(timeout=0), ZeroDivisionError)
    decoder.spoil = lambda steps: steps
    later = submit(scheduler)
    run(scheduler)
    assert len(texts(later)) == 4


def alone(decoder, adapter, n=SIZE.candidates):
    scheduler = decoder.scheduler(2**30)
    jobs = submit(scheduler, n, adapter)
    run(scheduler)
    return texts(jobs)


def test_adapters_share_a_step_with_the_base_and_none_overtakes_one_that_waits_for_a_slot(decoder, adapters):
    scheduler = decoder.scheduler(2**30)
    asked = list(enumerate([None, *adapters, adapters[0]], start=1))
    requests = [submit(scheduler, n, adapter) for n, adapter in asked]
    run(scheduler)
    steps = [call if call == "prefill" else sorted(call) for call in decoder.calls]
    assert steps == [*["prefill"] * 3, *[[1, 2, 3]] * 4, *["prefill"] * 2, *[[4, 5]] * 4]
    assert [texts(jobs) for jobs in requests] == [alone(decoder, adapter, n) for n, adapter in asked]
    assert len({texts(jobs)[0] for jobs in requests}) == 4


def test_the_adapter_that_went_unused_for_longest_loses_its_slot(decoder, adapters, tmp_path):
    first, second, third = adapters
    expected = [alone(decoder, adapter) for adapter in (first, second, first, third)]
    # Only an adapter that has lost its slot reads its file again.
    for number in "01":
        (tmp_path / number / "adapter_model.safetensors").write_bytes(b"")
    scheduler = decoder.scheduler(2**30)
    kept, [evicted] = submit(scheduler, adapter=first), submit(scheduler, adapter=second)
    run(scheduler)
    assert texts(kept) == expected[0]
    assert "has changed" in str(evicted.done.exception(timeout=0))


def test_jobs_outlast_their_adapters_unloading_and_folder_and_then_its_memory_is_freed(decoder, adapters, tmp_path):
    scheduler = decoder.scheduler(2**30)
    requests = [submit(scheduler, adapter=adapter) for adapter in adapters]
    run(scheduler, 3)
    assert decoder.slots.nbytes > 0
    for number, adapter in enumerate(adapters):
        scheduler.close_adapter(adapter)
        shutil.rmtree(tmp_path / str(number))
    run(scheduler)
    assert decoder.slots.nbytes == 0
    assert [texts(jobs) for jobs in requests] == [alone(decoder, adapter) for adapter in adapters]
