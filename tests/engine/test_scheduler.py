"""The scheduler, turn by turn, over the real decoder."""

import pytest
import torch

from modelyard_engine.api import CompletionRequest
from modelyard_engine.decoding.decoders import Size
from modelyard_engine.generation.replies import Reply
from modelyard_engine.generation.scheduler import Scheduler
from modelyard_engine.startup import load_decoder
from tests.engine.checkpoints import PROMPT, text_of

SIZE = Size(len(PROMPT), candidates=4, max_tokens=5)


class Watched:
    """Records what the decoder is asked, and spoils a step on demand."""

    def __init__(self, decoder):
        self.decoder = decoder
        self.footprint = decoder.footprint
        self.calls = []
        self.spoil = lambda steps: steps

    def prefill(self, prompt, size):
        self.calls.append("prefill")
        return self.decoder.prefill(prompt, size)

    def step(self, feeds):
        self.calls.append([len(feed.tokens) for feed in feeds])
        return self.spoil(self.decoder.step(feeds))


@pytest.fixture
def decoder(words):
    return Watched(load_decoder(words, torch.device("cpu"), 100)[1])


def submit(scheduler, n=SIZE.candidates):
    request = CompletionRequest(prompt=PROMPT, n=n, max_tokens=SIZE.max_tokens, seed=3)
    return scheduler.submit(request, PROMPT, [Reply(index, request, frozenset(), text_of, []) for index in range(n)])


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
    scheduler = Scheduler(decoder, 2**30)
    submit(scheduler)
    run(scheduler, 3)
    submit(scheduler, n=2)
    run(scheduler)
    assert decoder.calls == ["prefill", [4], [4], "prefill", [4, 2], [4, 2], [2], [2]]


def test_a_request_waits_until_the_kv_cache_has_room(decoder):
    scheduler = Scheduler(decoder, 2 * decoder.footprint(SIZE))
    requests = [submit(scheduler) for _ in range(3)]
    run(scheduler)
    assert decoder.calls == ["prefill", "prefill", *[[4, 4]] * 4, "prefill", *[[4]] * 4]
    assert texts(requests[0]) == texts(requests[2])


@pytest.mark.parametrize(("room_for", "groups"), [(3, [3, 1]), (0, [1, 1, 1, 1])])
def test_candidates_that_do_not_fit_together_take_turns_and_come_out_the_same(decoder, room_for, groups):
    roomy, tight = Scheduler(decoder, 2**30), Scheduler(decoder, decoder.footprint(SIZE._replace(candidates=room_for)))
    whole, parts = submit(roomy), submit(tight)
    run(tight)
    assert [call for call in decoder.calls if call != "prefill"] == [[group] for group in groups for _ in range(4)]
    run(roomy)
    assert texts(parts) == texts(whole)


def test_an_abandoned_job_gets_no_further_token_and_frees_its_room(decoder):
    scheduler = Scheduler(decoder, decoder.footprint(SIZE))
    [running], [waiting], last = submit(scheduler), submit(scheduler), submit(scheduler, n=1)
    run(scheduler, 2)
    running.done.cancel()
    waiting.done.cancel()
    run(scheduler)
    assert decoder.calls == ["prefill", [4], "prefill", *[[1]] * 4]
    assert len(texts(last)) == 1


def test_nan_fails_only_the_request_that_has_it(decoder):
    scheduler = Scheduler(decoder, 2**30)
    [spoilt], sound = submit(scheduler), submit(scheduler)
    decoder.spoil = lambda steps: (
        [steps[0].index_fill(1, torch.tensor([9]), torch.nan), steps[1]] if steps[1:] else steps
    )
    run(scheduler)
    assert isinstance(spoilt.done.exception(timeout=0), FloatingPointError)
    assert len(texts(sound)) == 4


def test_a_step_that_raises_fails_its_jobs_and_later_ones_still_run(decoder):
    scheduler = Scheduler(decoder, 2**30)
    [failing] = submit(scheduler)
    decoder.spoil = lambda steps: 1 / 0
    run(scheduler)
    assert isinstance(failing.done.exception(timeout=0), ZeroDivisionError)
    decoder.spoil = lambda steps: steps
    later = submit(scheduler)
    run(scheduler)
    assert len(texts(later)) == 4
