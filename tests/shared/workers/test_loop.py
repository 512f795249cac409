"""The worker loop against a real NATS server, with stages that do what each test needs."""

import asyncio
from contextlib import asynccontextmanager

import pytest

from modelyard.broker.buckets.claims import Claim, Claims
from modelyard.broker.streams import topology
from modelyard.domain.submissions import events as ev
from modelyard.errors import OperatorError, SubmissionError, TransientError
from modelyard.workers.service import running
from modelyard.workers.slots import leave_slot
from modelyard.workers.stage import Stage
from tests.support.buckets import Buckets
from tests.support.samples import submitted, uploaded
from tests.support.waiting import eventually


@asynccontextmanager
async def worker(settings, run, slots=1, probe=None, **changes):
    async def setup(service):
        service.health.probes += [probe] if probe else []
        await service.add_stage(Stage("upload", run, slots))

    async with running("uploader", setup, settings.model_copy(update=changes)) as service:
        yield service


async def event_of(broker, submission_id, kind):
    async def found():
        return (await broker.events.state(submission_id)).get(kind)

    return await eventually(found, what=f"{kind.event_name} of {submission_id}")


async def settled(broker):
    async def nothing_pending():
        info = await broker.js.consumer_info(topology.EVENTS, "upload")
        return info.num_pending == info.num_ack_pending == 0

    await eventually(nothing_pending)


class Script:
    """A stage that raises the given errors in turn and then succeeds."""

    def __init__(self, *errors):
        self.errors = list(errors)
        self.calls = []

    async def __call__(self, job):
        self.calls.append(job.submission_id)
        if self.errors:
            raise self.errors.pop(0)
        job.log.info(f"done with {job.submission_id}")
        return uploaded()


class Endless:
    def __init__(self):
        self.started, self.cancelled = asyncio.Event(), asyncio.Event()

    async def __call__(self, job):
        self.started.set()
        try:
            await asyncio.Event().wait()
        finally:
            self.cancelled.set()


async def test_a_stage_runs_once_and_its_log_belongs_to_its_submission(settings, broker):
    stage = Script()
    await broker.events.append("a", submitted())
    async with worker(settings, stage, slots=2):
        await broker.events.append("b", submitted())
        await event_of(broker, "a", ev.Uploaded)
        await event_of(broker, "b", ev.Uploaded)
        await settled(broker)
    assert sorted(stage.calls) == ["a", "b"]
    assert [line.entry for line in await broker.journal.lines("a")] == ["done with a"]
    assert await Buckets(broker).claims.get("upload", "a") is None


async def test_a_submissions_error_fails_at_once(settings, broker):
    stage = Script(SubmissionError("no_weights", "No weights.", "Add some."))
    async with worker(settings, stage):
        await broker.events.append("a", submitted())
        failed = await event_of(broker, "a", ev.Failed)
        await settled(broker)
    assert failed == ev.Failed(stage="upload", code="no_weights", message="No weights.", hint="Add some.")
    assert len(stage.calls) == 1


async def test_transient_and_unexpected_errors_are_retried(settings, broker):
    stage = Script(TransientError("hub_busy", "429"), KeyError("oops"))
    async with worker(settings, stage):
        await broker.events.append("a", submitted())
        await event_of(broker, "a", ev.Uploaded)
    assert len(stage.calls) == 3


async def test_retries_end_with_the_last_cause(settings, broker):
    stage = Script(*(TransientError("hub_busy", f"cause {n}") for n in range(1, 9)))
    async with worker(settings, stage, max_attempts=3):
        await broker.events.append("a", submitted())
        failed = await event_of(broker, "a", ev.Failed)
    assert (failed.code, failed.message) == ("hub_busy", "Gave up after 3 attempts. cause 3")


@pytest.mark.parametrize("first_sign", [OperatorError("store_denied", "denied"), TransientError("store_busy", "cut")])
async def test_an_operators_fault_stops_the_worker_and_costs_no_attempt(settings, broker, first_sign):
    broken, probes_while_broken, calls = False, [], []

    async def probe():
        if broken:
            probes_while_broken.append(1)
            raise OperatorError("store_denied", "denied")

    async def run(job):
        nonlocal broken
        calls.append(job.submission_id)
        if len(calls) == 1:
            broken = True
            raise first_sign
        return uploaded()

    async def announced():
        return [
            row
            for row in (await Buckets(broker).workers.items()).values()
            if row.problem and row.problem.code != "starting"
        ]

    async with worker(settings, run, probe=probe, max_attempts=1):
        await broker.events.append("a", submitted())
        assert (await eventually(announced))[0].problem.code == "store_denied"
        await broker.events.append("b", submitted())
        await eventually(lambda: len(probes_while_broken) >= 2)
        assert calls == ["a"]
        assert "denied" in (await broker.journal.progress("a")).detail
        broken = False
        await event_of(broker, "a", ev.Uploaded)
        await event_of(broker, "b", ev.Uploaded)


@pytest.mark.parametrize("ending", [ev.Deactivated(), ev.TeardownRequested(), ev.Failed()])
async def test_work_is_cancelled_when_it_stops_being_wanted(settings, broker, ending):
    stage = Endless()
    async with worker(settings, stage, lease=600):
        await broker.events.append("a", submitted())
        await eventually(stage.started.is_set)
        await broker.events.append("a", ending)
        await eventually(stage.cancelled.is_set)
        await settled(broker)
    assert not (await broker.events.state("a")).get(ev.Uploaded)


async def test_jobs_longer_than_the_lease_run_once_and_no_more_at_a_time_than_there_are_slots(settings, broker, clock):
    calls, at_once, most, lease, claims = [], 0, 0, 1, Buckets(broker).claims

    async def slow(job):
        nonlocal at_once, most
        calls.append(job.submission_id)
        at_once += 1
        most = max(most, at_once)
        end = clock() + 1.5 * lease
        await eventually(lambda: clock() >= end)
        at_once -= 1
        return uploaded()

    async def all_are_done():
        """Time passes only as fast as the workers renew their claims."""
        if all(claim.until >= clock() + lease for claim in (await claims.all()).values()):
            clock.advance(lease / 3)
        return all([(await broker.events.state(name)).get(ev.Uploaded) for name in names])

    names = [f"s{n}" for n in range(6)]
    clock.stop()
    async with worker(settings, slow, slots=2, lease=lease), worker(settings, slow, slots=2, lease=lease):
        for name in names:
            await broker.events.append(name, submitted())
            await broker.events.wake("upload", name)
        await eventually(all_are_done)
    assert sorted(calls) == names
    assert most <= 4


async def test_a_worker_that_loses_its_claim_stops_without_event_or_ack(settings, broker):
    stage = Endless()
    async with worker(settings, stage, lease=2):
        await broker.events.append("a", submitted())
        await eventually(stage.started.is_set)
        theirs = Claim(holder="another", until=2**40, attempts=2)
        await Buckets(broker).claims._bucket.put("upload/a", theirs)
        await eventually(stage.cancelled.is_set)
    assert (await broker.js.consumer_info(topology.EVENTS, "upload")).num_ack_pending == 1
    assert (await broker.events.state("a")).due == "upload"
    assert await Buckets(broker).claims.get("upload", "a") == theirs


async def test_a_job_that_keeps_killing_its_worker_fails(settings, broker):
    stage = Script()
    await Buckets(broker).claims._bucket.put("upload/a", Claim(holder="dead", until=0, attempts=settings.max_attempts))
    async with worker(settings, stage):
        await broker.events.append("a", submitted())
        assert (await event_of(broker, "a", ev.Failed)).code == "worker_died"
    assert stage.calls == []


async def test_a_stopping_worker_hands_its_job_back_at_no_cost(settings, broker):
    stage = Endless()
    async with worker(settings, stage, lease=600, max_attempts=1):
        await broker.events.append("a", submitted())
        await eventually(stage.started.is_set)
    async with worker(settings, Script(), lease=600, max_attempts=1):
        await event_of(broker, "a", ev.Uploaded)


async def test_a_stopping_worker_finishes_a_short_job(settings, broker):
    started = asyncio.Event()

    async def short(job):
        started.set()
        await asyncio.sleep(0.3)  # The work itself.
        return uploaded()

    async with worker(settings, short, drain_timeout=60):
        await broker.events.append("a", submitted())
        await started.wait()
    assert (await broker.events.state("a")).get(ev.Uploaded)


async def test_a_worker_outlasts_a_restart_of_nats(settings, broker, nats):
    async with worker(settings, Script()) as service:
        await service.health.wait_until_ready()
        nats.stop()
        await eventually(lambda: not service.broker.client.is_connected)
        nats.start()
        await eventually(lambda: broker.client.is_connected)
        await broker.events.append("a", submitted())
        await event_of(broker, "a", ev.Uploaded)


async def test_an_id_too_long_for_our_own_subjects_is_passed_over(settings, broker):
    stage = Script()
    async with worker(settings, stage):
        await broker.client.publish("modelyard.submitted." + "$" * 4060, b"{}")
        await broker.events.append("a", submitted())
        await event_of(broker, "a", ev.Uploaded)
        await settled(broker)
    assert stage.calls == ["a"]


async def test_a_changed_lease_reaches_an_existing_consumer(settings, broker):
    for lease in (5, 9):
        async with worker(settings, Script(), lease=lease):
            config = (await broker.js.consumer_info(topology.EVENTS, "upload")).config
            assert (config.ack_wait, config.max_deliver, config.max_ack_pending) == (lease, -1, -1)


@pytest.mark.parametrize(
    ("submission_id", "body", "code", "named"),
    [
        ("a", b"not json", "invalid_submission", "not JSON"),
        ("a", b"", "invalid_submission", "not JSON"),
        ("a", b"[1]", "invalid_submission", "mapping"),
        ("a", b"{}", "invalid_submission", "model_repo"),
        ("a", b'{"model_repo": "a/b", "revison": "x"}', "invalid_submission", "'revison'"),
        ("a", b'{"model_repo": "a/b", "schema_version": 0}', "invalid_submission", "schema_version"),
        ("Mod\u00e8le$", b'{"model_repo": "a/b"}', "invalid_id", "[a-z0-9_-]"),
    ],
)
async def test_a_bad_event_from_a_bare_client_fails_by_name(settings, broker, submission_id, body, code, named):
    stage = Script()
    async with worker(settings, stage):
        headers = {"content-type": "application/json"}
        await broker.js.publish(f"modelyard.submitted.{submission_id}", body, headers=headers)
        failed = await event_of(broker, submission_id, ev.Failed)
        await settled(broker)
    assert (failed.code, stage.calls) == (code, [])
    assert named in failed.message


async def test_suspects_run_one_at_a_time_if_a_lease_ends_between_reading_and_taking(
    settings, broker, clock, monkeypatch
):
    get, take, read, under_way, counts = Claims.get, Claims.take, set(), set(), []

    async def get_and_note(claims, stage, name):
        claim = await get(claims, stage, name)
        read.add(name)
        return claim

    async def take_late(claims, *job):
        await eventually(lambda: clock() > until)
        return await take(claims, *job)

    async def run(job):
        under_way.add(job.submission_id)
        counts.append(len(under_way))
        await asyncio.sleep(0.5)
        under_way.remove(job.submission_id)
        return uploaded()

    monkeypatch.setattr(Claims, "get", get_and_note)
    monkeypatch.setattr(Claims, "take", take_late)
    clock.stop()
    async with worker(settings, run, slots=2):
        until = clock() + 1
        for name in "ab":
            await Buckets(broker).claims._bucket.put(
                f"upload/{name}", Claim(holder="dead", until=until, attempts=2, deaths=1)
            )
            await broker.events.append(name, submitted())
        await eventually(lambda: read == {"a", "b"})
        clock.advance(2)
        for name in "ab":
            await event_of(broker, name, ev.Uploaded)
    assert counts == [1, 1]


async def test_a_job_that_leaves_its_slot_lets_others_pass_and_is_still_handed_back(settings, broker):
    started = []

    async def run(job):
        started.append(job.submission_id)
        if job.submission_id == "long":
            leave_slot()
            await asyncio.Event().wait()
        return uploaded()

    async with worker(settings, run):
        for name in ("long", "short", "last"):
            await broker.events.append(name, submitted())
        await event_of(broker, "last", ev.Uploaded)
        assert await Buckets(broker).claims.is_held("upload", "long")
    claim = await Buckets(broker).claims.get("upload", "long")
    assert (started, claim.holder, claim.attempts) == (["long", "short", "last"], None, 0)
