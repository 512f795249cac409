"""What the worker loop needs to know of a stage, and of the thing that a job is about."""

from collections.abc import Awaitable
from contextlib import AsyncExitStack
from typing import Any, Literal, Protocol, TypeVar

from structlog.typing import FilteringBoundLogger

from modelyard.broker.connection import Broker
from modelyard.domain.submissions.state import StageName
from modelyard.errors import ModelyardError

Outcome = TypeVar("Outcome")
Need = Literal["wanted", "over", "for_a_newer_worker"]


class Target(Protocol[Outcome]):
    """A submission or an evaluation, for one attempt at one stage."""

    log: FilteringBoundLogger
    changes: str
    """The NATS subject on which a message means that the job may no longer be wanted."""

    async def need(self) -> Need:
        """Asked before the claim is taken. It settles whatever needs no claim."""

    async def is_wanted(self) -> bool:
        """Reads the target again."""

    def run(self, held: AsyncExitStack) -> Awaitable[Outcome | None]:
        """Runs the stage on what was read last. `held` is closed after the outcome has been recorded."""

    def given_up(self, error: ModelyardError) -> Outcome: ...

    async def record(self, outcome: Outcome) -> None: ...

    async def announce_wait(self, reason: str) -> None: ...


class AnyStage(Protocol):
    """`Stage` describes these fields."""

    @property
    def name(self) -> StageName: ...

    @property
    def slots(self) -> int: ...

    @property
    def gives_up(self) -> bool: ...

    @property
    def needs_readiness(self) -> bool: ...

    def target(self, broker: Broker, key: str) -> Target[Any]:
        """`key` is the last part of the message's subject."""
