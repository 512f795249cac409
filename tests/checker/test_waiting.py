import asyncio
from contextlib import suppress
from types import SimpleNamespace

import pytest

from modelyard.inference.engine_client import EngineError
from modelyard_checker.engine_wait import live_engine


async def test_the_wait_ends_although_its_cancellation_was_swallowed():
    looks = []

    async def engine(state):
        looks.append(state)
        assert len(looks) == 1, "it looked again after its time was up"
        with suppress(asyncio.CancelledError):
            await asyncio.Event().wait()
        raise EngineError("engine_unreachable", "No endpoint.")

    job = SimpleNamespace(submission_id="a", report=lambda *_: None)
    with pytest.raises(EngineError, match="no answer from the engine"):
        await live_engine(SimpleNamespace(engine=engine), SimpleNamespace(submission_id="a"), job, timeout=0.01)
