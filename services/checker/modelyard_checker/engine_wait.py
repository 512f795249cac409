"""Waiting for an engine that is being restarted, which would fail every request within a second."""

import asyncio
from contextlib import suppress

from modelyard.domain.submissions.state import State
from modelyard.inference.engine_client import EngineClient, EngineError
from modelyard.inference.models import ServedModels
from modelyard.workers.stage import Job


async def live_engine(models: ServedModels, state: State, job: Job, timeout: float) -> EngineClient:
    """One of the submission's engines, once it answers. The submission is the job's own, or one that the job needs."""
    whose = "the engine" if state.submission_id == job.submission_id else f"the engine of {state.submission_id}"
    with suppress(TimeoutError):
        async with asyncio.timeout(timeout) as limit:
            # A request to NATS can swallow the cancellation; see `cancel_until_done`.
            while not limit.expired():
                with suppress(EngineError):
                    engine = await models.engine(state)
                    await engine.version(timeout=10)
                    return engine
                job.report("waiting", f"Waiting for {whose} to be started again.")
                await asyncio.sleep(0.2)
    raise EngineError("engine_unreachable", f"There is no answer from {whose}.", "Check that a deployer is running.")
