"""Waits for an engine that is restarting, so that a stage does not spend its requests on an unavailable engine."""

import asyncio
from contextlib import suppress

from modelyard.domain.submissions.state import State
from modelyard.inference.engine_client import EngineClient, EngineError
from modelyard.inference.models import ServedModels
from modelyard.workers.stage import Job


async def live_engine(models: ServedModels, state: State, job: Job, timeout: float) -> EngineClient:
    """A client for one of the engines of `state`, once it answers. `state` is the job's submission, or a scorer."""
    whose = "the engine" if state.submission_id == job.submission_id else f"the engine of {state.submission_id}"
    with suppress(TimeoutError):
        async with asyncio.timeout(timeout) as limit:
            # A request to NATS can swallow the cancellation; see `cancel_until_done`.
            while not limit.expired():
                with suppress(EngineError):
                    engine = await models.engine(state)
                    await engine.version(timeout=10)
                    return engine
                job.report("waiting", f"Waiting for {whose} to restart.")
                await asyncio.sleep(0.2)
    raise EngineError("engine_unreachable", f"There is no answer from {whose}.", "Check that a deployer is running.")
