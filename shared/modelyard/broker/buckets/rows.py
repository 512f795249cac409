"""The rows of the small key-value buckets."""

from collections.abc import Iterable
from typing import Literal

from pydantic import BaseModel, Field

from modelyard.domain.problem import Problem
from modelyard.domain.submissions.state import State

PRESENCE_TTL = 15
VOTING_TIME = 86400
SESSION_TIME = 14 * 86400


class Installation(BaseModel, frozen=True):
    id: str
    store: str | None = None
    """Where its artifacts are, as an endpoint and a bucket."""


class Presence(BaseModel, frozen=True):
    """A running service process; `problem` is why it takes no work."""

    service: str
    host: str
    pid: int
    problem: Problem | None = None
    schema_version: int = 1
    """The newest version of the events that it can work on."""


def older_services(workers: Iterable[Presence], schema_version: int) -> list[str]:
    """The services of which a process runs a release from before that version."""
    return sorted({worker.service for worker in workers if worker.schema_version < schema_version})


class Endpoints(BaseModel, frozen=True):
    """Where a submission's engines answer now."""

    urls: list[str]
    draining: list[str] = []
    """Replicas that get no new requests, but may finish those that they have."""
    engine_id: str | None = None
    """Without it, the engine is named by the submission's own id."""
    adapter: str | None = None
    """The name of its adapter. Every replica in `urls` has loaded it."""
    sleep: Literal["asleep", "waking"] | None = None
    """While this is set, a chat waits for a replica."""

    def served_name(self, submission_id: str) -> str:
        return self.adapter or self.engine_id or submission_id


class LastUse(BaseModel, frozen=True):
    """When a submission was last asked for a reply."""

    at: float = 0
    in_battle_at: float = 0
    """Battles are kept apart, because they go to whichever models are awake."""
    in_evaluation_at: float = 0
    """Evaluations are kept apart, because they yield to chats and need an engine only while they use it."""

    @property
    def asked_at(self) -> float:
        """The last use that wakes a sleeping engine."""
        return max(self.at, self.in_evaluation_at)


def last_chat(use: LastUse | None, state: State) -> float:
    """0 if it has had none since its last event. The requests before that event may have been the checker's."""
    return use.at if use and state.history and use.at > state.history[-1].timestamp.timestamp() else 0


class Condition(BaseModel, frozen=True):
    """The health of a deployed submission's engines, as the deployer last saw them."""

    ready: int
    alert: Problem | None = None


class StoredToken(BaseModel, frozen=True):
    token: str = Field(repr=False)
    is_encrypted: bool = False


class SubmissionToken(StoredToken, frozen=True):
    """Keyed by `request_id`, which unlike the id is known before the submission is in the log."""

    stored_at: float
    is_lent: bool = False
    """It may not be its owner's, so only an admin's resubmit takes it over."""


class Credential(StoredToken, frozen=True):
    """An operator's Hub token, used for these organizations' repos on behalf of these developers."""

    organizations: list[str]
    developers: list[str]


class OpenBattle(BaseModel, frozen=True):
    """Both have answered, and the vote is awaited."""

    left: str
    right: str


class Session(BaseModel, frozen=True):
    """A browser's sign-in, or a link to one, under the hash of its token."""

    key_id: str
    is_link: bool
    until: float
    seal: str


class Storage(BaseModel, frozen=True):
    """What the reaper last found in the store."""

    artifacts: int
    bytes: int
    unused_bytes: int
