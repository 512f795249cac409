"""The projection's tables, and a submission's row in them. Pure."""

from modelyard.broker.projection.search import tags_of, words_of
from modelyard.domain.arena.history import Results
from modelyard.domain.submissions.events import (
    Checked,
    Failed,
    Past,
    Profiled,
    Scored,
    Submitted,
    TeardownRequested,
    Uploaded,
)
from modelyard.domain.submissions.ids import version_of
from modelyard.domain.submissions.names import repo_key
from modelyard.domain.submissions.state import State
from modelyard.domain.submissions.throughput import throughput_at_least

FORMAT = 8
"""Raise it with any change here or in how events are read; a file of another format is made anew."""
SCHEMA = """
CREATE TABLE IF NOT EXISTS events (
    sequence INTEGER PRIMARY KEY, id TEXT NOT NULL, name TEXT NOT NULL, timestamp TEXT NOT NULL, body BLOB NOT NULL
);
CREATE INDEX IF NOT EXISTS events_by_id ON events (id);
CREATE TABLE IF NOT EXISTS submissions (
    sequence INTEGER PRIMARY KEY, id TEXT UNIQUE NOT NULL, submitted_at REAL NOT NULL, status TEXT NOT NULL,
    unsettled INTEGER NOT NULL, model_repo TEXT, version INTEGER, error_code TEXT, replay_of TEXT,
    developer_uid TEXT, private INTEGER NOT NULL, request_id TEXT, contender INTEGER NOT NULL, words TEXT NOT NULL,
    throughput REAL, family_friendly REAL, parameters REAL, due TEXT, due_since REAL NOT NULL,
    past_battles INTEGER, past_win_ratio REAL,
    repo_key TEXT, base_key TEXT, tags TEXT, twin INTEGER NOT NULL
);
CREATE INDEX IF NOT EXISTS by_status ON submissions (status, submitted_at);
CREATE INDEX IF NOT EXISTS by_time ON submissions (submitted_at);
CREATE INDEX IF NOT EXISTS by_repo ON submissions (repo_key, version);
CREATE INDEX IF NOT EXISTS by_base ON submissions (base_key, submitted_at);
CREATE INDEX IF NOT EXISTS by_replay ON submissions (replay_of);
CREATE INDEX IF NOT EXISTS by_developer ON submissions (developer_uid, submitted_at);
CREATE INDEX IF NOT EXISTS by_request ON submissions (request_id);
CREATE INDEX IF NOT EXISTS by_unsettled ON submissions (unsettled) WHERE unsettled;
"""


def summary_of(state: State) -> dict[str, object]:
    first, submitted, failed = state.stored(Submitted), state.get(Submitted), state.get(Failed)
    uploaded, profiled, scored = state.get(Uploaded), state.get(Profiled), state.get(Scored)
    row: dict[str, object] = {
        "sequence": first and first.sequence,
        "id": state.submission_id,
        "submitted_at": state.submitted_at.timestamp(),
        "status": state.status,
        "unsettled": not (state.status == "torndown" or (failed and not state.get(TeardownRequested))),
        "due": state.due,
        "due_since": state.history[-1].timestamp.timestamp(),
        "error_code": failed and failed.code,
        "private": state.is_private,
        "twin": state.is_twin,
        "words": words_of(state),
        "contender": bool(uploaded and uploaded.kind == "chat" and state.get(Checked) and not state.is_temporary),
        "throughput": profiled and (throughput_at_least(profiled) or profiled.throughput_3p7s),
        "family_friendly": scored and scored.family_friendly_score,
        "parameters": uploaded and uploaded.size.parameters,
    }
    if submitted:
        row |= submitted.model_dump(include={"model_repo", "replay_of", "developer_uid", "request_id"})
        base_repo = (uploaded and uploaded.base_repo) or submitted.base_repo
        row |= {"repo_key": repo_key(submitted.model_repo), "base_key": base_repo and repo_key(base_repo)}
        row["version"] = version_of(state.submission_id, submitted.model_repo, imported=submitted.imported)
        row["tags"] = tags_of(submitted)
    if submitted and submitted.imported:
        past = submitted.past or Past()
        row |= {"contender": True, "throughput": past.throughput_3p7s, "parameters": past.model_num_parameters}
        row["family_friendly"] = past.family_friendly_score
        row["past_battles"], row["past_win_ratio"] = Results.of(past)
    return row
