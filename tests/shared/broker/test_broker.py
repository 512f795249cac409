"""The event log, the tables, the artifact registry and the projection, on a real NATS server."""

import asyncio
import contextlib
from datetime import UTC, datetime, timedelta

import pytest

from modelyard.broker.buckets.rows import Endpoints
from modelyard.broker.connection import connect
from modelyard.broker.projection.database import Projection
from modelyard.broker.projection.filters import SubmissionFilter
from modelyard.broker.streams import topology
from modelyard.domain.submissions import events as ev
from modelyard.errors import OperatorError
from tests.support.buckets import Buckets
from tests.support.samples import REF, submitted


async def test_of_racing_publishers_exactly_one_wins(broker):
    won = await asyncio.gather(*(broker.events.append("a", ev.Failed(code=str(n))) for n in range(20)))
    assert won.count(True) == 1
    assert (await broker.events.state("a")).require(ev.Failed).code == str(won.index(True))


@pytest.mark.parametrize("pattern", ["*", ">", "a.b", "a b", ""])
async def test_an_id_is_never_a_subject_pattern(broker, pattern):
    await broker.events.append("a", submitted())
    assert not (await broker.events.state(pattern)).exists


async def test_a_log_that_allows_repeats_is_refused_and_left_alone(broker, settings):
    await broker.js.delete_stream(topology.EVENTS)
    await broker.js.add_stream(name=topology.EVENTS, subjects=["modelyard.*.*"])
    with pytest.raises(OperatorError, match="one message per subject"):
        async with connect(settings):
            pass
    assert (await broker.js.stream_info(topology.EVENTS)).config.max_msgs_per_subject == -1


async def test_concurrent_changes_to_a_row_are_all_kept(broker):
    def add(url):
        return lambda old: Endpoints(urls=[*(old.urls if old else []), url])

    await asyncio.gather(*(Buckets(broker).endpoints.change("é $.*", add(str(n))) for n in range(20)))
    assert {key: len(set(row.urls)) for key, row in (await Buckets(broker).endpoints.items()).items()} == {"é $.*": 20}


async def test_a_deleted_row_leaves_nothing_in_its_bucket(broker):
    await Buckets(broker).endpoints.put("a", Endpoints(urls=[]))
    assert (await Buckets(broker).endpoints.delete("a"), await Buckets(broker).endpoints.delete("a")) == (True, False)
    assert (await broker.js.stream_info("KV_modelyard_endpoints")).state.messages == 0


async def test_a_submissions_log_is_capped_and_can_be_read_from_a_point(broker):
    for number in range(topology.LOG_LINES + 5):
        broker.journal.write("a", "INFO", f"line {number} %s {{}}")
    broker.journal.write("b", "INFO", "another's")
    await broker.journal.flush()
    lines = await broker.journal.lines("a")
    assert (len(lines), lines[1].entry) == (1 + topology.LOG_LINES, "line 5 %s {}")
    assert lines[0].entry == "Earlier lines were cut; a log keeps 1,000."
    assert await broker.journal.lines("a", after=lines[-2].sequence) == lines[-1:]


async def test_a_log_says_when_a_line_was_shortened_or_the_stream_has_dropped_its_beginning(broker):
    long_ago = datetime.now(UTC) - timedelta(days=100)
    for entry in ("first", "x" * 9000):
        broker.journal.write("a", "INFO", entry)
    await broker.journal.flush()
    first, long = await broker.journal.lines("a", since=long_ago)
    assert (first.entry, long.entry[7999:]) == ("first", "x [1,000 more characters were cut]")
    for kept in (1, 0):
        await broker.js.purge_stream(topology.LOGS, keep=kept)
        notice, *rest = await broker.journal.lines("a", since=long_ago)
        assert ("may have been cut" in notice.entry, len(rest)) == (True, kept)
        assert await broker.journal.lines("new", since=datetime.now(UTC)) == []


async def test_reuse_and_deletion_of_an_artifact_never_both_win(broker):
    registry, outcomes = Buckets(broker).artifacts, set()

    async def after(turns, step):
        for _ in range(turns):
            await broker.client.flush()
        return await step

    for number in range(30):
        ref = ev.ArtifactRef(address=f"{number:032x}", generation=1)
        await registry.join(ref.address, "old")
        await registry.mark_ready(ref)
        await registry.leave(ref.address, "old")
        joined, reaped = await asyncio.gather(
            after(number % 3, registry.join(ref.address, "new")), after(1, registry.condemn_if_expired(ref.address, 0))
        )
        outcomes.add((joined.generation, joined.state, reaped.condemns(1)))
    assert outcomes == {(1, "ready", False), (2, "building", True)}


async def test_only_one_of_two_waiters_takes_over_a_build(broker):
    for name in ("dead", "b", "c"):
        seen = await Buckets(broker).artifacts.join(REF.address, name)
    took = await asyncio.gather(*(Buckets(broker).artifacts.take_over(REF.address, name, seen) for name in "bc"))
    assert sorted(took) == [False, True]


async def listed(broker, path):
    with contextlib.closing(Projection(broker.js, path)) as projection:
        await projection.catch_up()
        return {state.submission_id: state.status for state in projection.select(SubmissionFilter(), 1000)}


async def test_the_projection_resumes_from_its_checkpoint_and_survives_loss_and_damage(broker, tmp_path):
    path = tmp_path / "p.sqlite"
    for number in range(600):
        await broker.events.append(f"s{number}", submitted())
    assert len(await listed(broker, path)) == 600
    await broker.events.append("s1", ev.Failed())
    asked = broker.client.stats["out_msgs"]
    expected = await listed(broker, path)
    assert broker.client.stats["out_msgs"] - asked < 10
    assert (expected["s1"], next(iter(expected))) == ("failed", "s599")
    path.unlink()
    assert await listed(broker, path) == expected
    path.write_bytes(b"not a database" * 100)
    assert await listed(broker, path) == expected


async def test_the_projection_starts_over_for_another_log(broker, tmp_path):
    await broker.events.append("old", submitted())
    await listed(broker, tmp_path / "p.sqlite")
    await broker.js.delete_stream(topology.EVENTS)
    await broker.declare()
    for name in ("new", "newer"):
        await broker.events.append(name, submitted())
    assert list(await listed(broker, tmp_path / "p.sqlite")) == ["newer", "new"]
