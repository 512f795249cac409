import pytest

from modelyard.broker.projection import database, snapshot
from modelyard.broker.projection.database import Projection
from modelyard.broker.projection.filters import SubmissionFilter
from modelyard.broker.streams import topology
from tests.support import samples


@pytest.fixture
async def saved(broker, tmp_path, monkeypatch):
    """A snapshot of 30 submissions, and two more in the log."""
    monkeypatch.setattr(database, "SNAPSHOT_EVERY", 10)
    writer = Projection(broker.js, tmp_path / "writer.sqlite")
    for number in range(32):
        await broker.events.append(f"m{number}", samples.submitted())
        if number == 29:
            await writer.catch_up()
            await writer.save_snapshot()
    writer.close()


async def read_anew(broker, tmp_path, monkeypatch):
    """The submissions that a new projection lists, and how many events it got from the log."""
    get, asked = broker.js.get_msg, []

    def counted(stream, **options):
        asked.append(stream)
        return get(stream, **options)

    monkeypatch.setattr(broker.js, "get_msg", counted)
    reader = Projection(broker.js, tmp_path / "reader.sqlite")
    await reader.catch_up()
    names = [state.submission_id for state in reader.select(SubmissionFilter(), 100)]
    reader.close()
    return names, asked.count(topology.EVENTS)


async def test_a_new_projection_reads_only_what_came_after_the_snapshot(saved, broker, tmp_path, monkeypatch):
    assert await read_anew(broker, tmp_path, monkeypatch) == ([f"m{n}" for n in range(31, -1, -1)], 3)


async def test_a_damaged_snapshot_costs_only_time(saved, broker, tmp_path, monkeypatch):
    objects = await broker.js.object_store(snapshot.BUCKET)
    [info] = await objects.list()
    await objects.put(info.name, b"not gzip", snapshot.ObjectMeta(description=info.description))
    names, reads = await read_anew(broker, tmp_path, monkeypatch)
    assert (len(names), reads) == (32, 32)


async def test_the_snapshot_of_another_log_is_not_believed(saved, broker, tmp_path, monkeypatch):
    await broker.js.delete_stream(topology.EVENTS)
    await broker.declare()
    for number in range(40):
        await broker.events.append(f"other{number}", samples.submitted())
    assert (await read_anew(broker, tmp_path, monkeypatch))[0] == [f"other{n}" for n in range(39, -1, -1)]
