"""A checkpointed SQLite copy of the log, for lists. It can be deleted at any time, and is rebuilt."""

import asyncio
import json
import sqlite3
import zlib
from datetime import datetime
from pathlib import Path

import nats.errors
import structlog
from nats.js import JetStreamContext
from nats.js.api import RawStreamMsg
from nats.js.errors import NotFoundError

from modelyard.broker.projection.filters import SubmissionFilter
from modelyard.broker.projection.schema import FORMAT, SCHEMA, summary_of
from modelyard.broker.projection.snapshot import Snapshot
from modelyard.broker.streams import topology
from modelyard.broker.streams.event_log import as_stored, is_subject_token
from modelyard.domain.arena.history import Results
from modelyard.domain.submissions.events import Submitted
from modelyard.domain.submissions.names import repo_key
from modelyard.domain.submissions.state import State, Stored, fold

_BATCH = 200
SNAPSHOT_EVERY = 5000
"""Events. Reading this many takes about as long as loading a large snapshot."""
_SNAPSHOT_TIMEOUT = 60
_FIGURES = {name: name for name in ("throughput", "family_friendly", "parameters")}
_FIGURES |= {"battles": "past_battles", "win_ratio": "past_win_ratio"}
# Not by position alone: imported history is older than its place in the log.
_NEWEST = "submitted_at DESC, sequence DESC"


class Projection:
    """Queries answer as of the last `catch_up`. Several processes may share one file."""

    def __init__(self, js: JetStreamContext, path: Path) -> None:
        self._js = js
        self._catching_up = asyncio.Lock()
        self._snapshot = Snapshot(js, path)
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            self._db = _open(path)
        except sqlite3.OperationalError:
            raise
        except sqlite3.DatabaseError:
            for file in path.parent.glob(f"{path.name}*"):
                file.unlink()
            self._db = _open(path)

    def close(self) -> None:
        self._db.close()

    async def catch_up(self) -> None:
        """By gets rather than a consumer: there is nothing to resume after a reconnect, and a list sees every write."""
        async with self._catching_up:
            position = await self._checkpoint()
            log = (await self._js.stream_info(topology.EVENTS)).state
            if log.last_seq - position >= SNAPSHOT_EVERY:
                position = await self._skip_ahead(position)
            for start in range(max(position + 1, log.first_seq, 1), log.last_seq + 1, _BATCH):
                batch = await asyncio.gather(*map(self._get, range(start, min(start + _BATCH, log.last_seq + 1))))
                self._apply([message for message in batch if message])

    async def save_snapshot(self) -> None:
        """Does nothing unless the log has grown much since the last one."""
        position = await self._checkpoint()
        if position >= SNAPSHOT_EVERY and abs(position - await self._snapshot.position()) >= SNAPSHOT_EVERY:
            await self._snapshot.save(position)

    def select(self, selection: SubmissionFilter, limit: int) -> list[State]:
        """Newest first."""
        return [self.state(name) for name in self.ids(selection, limit)]

    def ids(self, selection: SubmissionFilter, limit: int | None = None) -> list[str]:
        """Newest first."""
        condition, values = selection.as_sql()
        query = f"SELECT id FROM submissions WHERE {condition} ORDER BY {_NEWEST} LIMIT ?"
        return [row[0] for row in self._db.execute(query, [*values, -1 if limit is None else limit])]

    def page(self, selection: SubmissionFilter, limit: int) -> tuple[list[State], int | None]:
        """With the `before` of the next page, if there is one."""
        states = self.select(selection, limit + 1)
        last = states[limit - 1].stored(Submitted) if len(states) > limit else None
        return states[:limit], last.sequence if last else None

    def state(self, submission_id: str) -> State:
        rows = self._db.execute("SELECT name, body, timestamp, sequence FROM events WHERE id = ?", [submission_id])
        return fold(submission_id, (Stored(name, body, datetime.fromisoformat(at), n) for name, body, at, n in rows))

    def with_request_id(self, request_id: str) -> State | None:
        row = self._db.execute("SELECT id FROM submissions WHERE request_id = ?", [request_id]).fetchone()
        return self.state(row[0]) if row else None

    def among(self, names: list[str], only_deployed: bool) -> set[str]:
        """Those that are submissions."""
        query = "SELECT id FROM submissions WHERE id IN (SELECT value FROM json_each(?))"
        query += " AND +status = 'deployed'" if only_deployed else ""
        return {row[0] for row in self._db.execute(query, [json.dumps(names)])}

    def never_served(self, names: list[str]) -> set[str]:
        """Those that ended before they had served any chat."""
        query = "SELECT id FROM submissions WHERE id IN (SELECT value FROM json_each(?))"
        query += " AND NOT contender AND +status != 'pending'"
        return {row[0] for row in self._db.execute(query, [json.dumps(names)])}

    def past_results(self, names: list[str]) -> dict[str, Results]:
        """They are empty for a submission that is not imported history."""
        query = "SELECT id, past_battles, past_win_ratio FROM submissions WHERE id IN (SELECT value FROM json_each(?))"
        return {name: Results(*figures) for name, *figures in self._db.execute(query, [json.dumps(names)])}

    def owners_and_repos(self, names: list[str]) -> dict[str, tuple[str | None, str | None]]:
        query = "SELECT id, developer_uid, model_repo FROM submissions WHERE id IN (SELECT value FROM json_each(?))"
        return {name: (owner, repo) for name, owner, repo in self._db.execute(query, [json.dumps(names)])}

    def contenders(
        self, only_deployed: bool, most: int | None, figure: str | None = None, ascending: bool = False
    ) -> list[str]:
        """Chat models that have passed their check, and imported history; by a figure, and then newest first."""
        condition = "contender AND status = 'deployed'" if only_deployed else "contender"
        order = f"{_FIGURES[figure]} {'ASC' if ascending else 'DESC'} NULLS LAST, " if figure else ""
        query = f"SELECT id FROM submissions WHERE {condition} ORDER BY {order}{_NEWEST} LIMIT ?"
        return [row[0] for row in self._db.execute(query, [-1 if most is None else most])]

    def due(self) -> list[tuple[str, str, float]]:
        """Each submission that waits for a stage or is in one, with the stage and since when; the oldest first."""
        query = "SELECT id, due, due_since FROM submissions WHERE unsettled AND due IS NOT NULL ORDER BY due_since"
        return self._db.execute(query).fetchall()

    def unsettled(self) -> list[str]:
        """Submissions that are live, or still on their way to `torndown`."""
        return [row[0] for row in self._db.execute("SELECT id FROM submissions WHERE unsettled")]

    def live(self) -> list[State]:
        return [state for state in map(self.state, self.unsettled()) if state.live]

    def owner_spelled(self, name: str) -> str:
        """The owner of that name, or else one whose name differs only in case."""
        owners = [row[0] for row in self._db.execute("SELECT DISTINCT developer_uid FROM submissions") if row[0]]
        return name if name in owners else next((one for one in owners if one.casefold() == name.casefold()), name)

    def highest_version(self, model_repo: str) -> int:
        query = "SELECT max(version) FROM submissions WHERE repo_key = ?"
        return int(self._db.execute(query, [repo_key(model_repo)]).fetchone()[0] or 0)

    async def _skip_ahead(self, position: int) -> int:
        try:
            async with asyncio.timeout(_SNAPSHOT_TIMEOUT):
                if await self._snapshot.position() - position >= SNAPSHOT_EVERY:
                    await self._snapshot.load()
        except (nats.errors.Error, OSError, EOFError, zlib.error, sqlite3.Error) as error:
            structlog.get_logger().warning(f"Reading the whole event log, because the snapshot is unusable: {error!r}")
        return await self._checkpoint()

    async def _checkpoint(self) -> int:
        """The last event applied. If the log no longer has that very event it is another log, and we start over."""
        last = self._db.execute("SELECT sequence, timestamp FROM events ORDER BY sequence DESC LIMIT 1").fetchone()
        if last is None:
            return 0
        message = await self._get(last[0])
        if message and as_stored(message).timestamp.isoformat() == last[1]:
            return int(last[0])
        with self._db:
            self._db.execute("DELETE FROM events")
            self._db.execute("DELETE FROM submissions")
        return 0

    async def _get(self, sequence: int) -> RawStreamMsg | None:
        try:
            return await self._js.get_msg(topology.EVENTS, seq=sequence)
        except NotFoundError:
            return None

    def _apply(self, messages: list[RawStreamMsg]) -> None:
        with self._db:
            touched = set()
            for message in messages:
                submission_id, stored = str(message.subject).rpartition(".")[2], as_stored(message)
                row = (stored.sequence, submission_id, stored.name, stored.timestamp.isoformat(), stored.body)
                self._db.execute("INSERT OR IGNORE INTO events VALUES (?, ?, ?, ?, ?)", row)
                touched.add(submission_id)
            for submission_id in filter(is_subject_token, touched):
                self._summarise(self.state(submission_id))

    def _summarise(self, state: State) -> None:
        if state.exists:
            row = summary_of(state)
            query = f"INSERT OR REPLACE INTO submissions ({', '.join(row)}) VALUES ({', '.join('?' * len(row))})"
            self._db.execute(query, list(row.values()))


def _open(path: Path) -> sqlite3.Connection:
    db = sqlite3.connect(path, timeout=30)
    try:
        if db.execute("PRAGMA user_version").fetchone()[0] not in (0, FORMAT):
            raise sqlite3.DatabaseError("another version wrote it")
        db.executescript(f"PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL; PRAGMA user_version = {FORMAT};")
        db.executescript(SCHEMA)
    except sqlite3.DatabaseError:
        db.close()
        raise
    return db
