"""Who uses each engine. One row per engine, so that joining and stopping cannot both win.

The last user to leave condemns the engine, and whoever comes after that starts another one under its own id.
"""

import time
from collections.abc import Callable

from modelyard.broker.buckets.bucket import Bucket
from modelyard.domain.engines.engine import Engine

# Crashes are dated by the clock of the machine that they happen on.
_CLOCK_SKEW = 5


def turn_on(engine_id: str) -> str:
    """The lock by which the users of an engine take turns at the stress check and the profile."""
    return f"turn/{engine_id}"


class EngineRegistry:
    def __init__(self, bucket: Bucket[Engine]) -> None:
        self._bucket = bucket

    async def get(self, engine_id: str) -> Engine | None:
        return await self._bucket.get(engine_id)

    async def all(self) -> list[Engine]:
        return list((await self._bucket.items()).values())

    async def create(self, engine: Engine) -> Engine:
        """An engine that has this id already stands."""
        return await self._bucket.change(engine.engine_id, lambda old: old or engine) or engine

    async def update(self, engine_id: str, decide: Callable[[Engine], Engine]) -> Engine | None:
        return await self._bucket.change(engine_id, lambda old: old and decide(old))

    async def leave(self, engine_id: str, submission_id: str, *, was_checked: bool) -> Engine | None:
        def leave(old: Engine) -> Engine:
            others = [user for user in old.users if user.submission_id != submission_id]
            if len(others) == len(old.users) or old.phase == "condemned":
                return old
            if not others:
                return old.with_(phase="condemned", since=time.time())
            return old.with_(
                users=others, excused_until=old.excused_until if was_checked else time.time() + _CLOCK_SKEW
            )

        return await self.update(engine_id, leave)

    async def forget(self, engine_id: str) -> None:
        """Drop the row of a condemned engine, once nothing else of it remains."""
        await self._bucket.change(engine_id, lambda old: None if old and old.phase == "condemned" else old)
