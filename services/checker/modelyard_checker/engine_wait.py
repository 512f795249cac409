"""Waits for an engine that is restarting or busy, so that a stage does not spend its requests on it."""

import asyncio
from contextlib import suppress

from modelyard.domain.submissions.state import State
from modelyard.inference.engine_client import EngineClient, EngineError
from modelyard.inference.models import ServedModels
from modelyard.workers.stage import Job

_POLL = 0.2


async def until_idle(engine: EngineClient, quiet: float, timeout: float) -> None:
    """Until the engine has had no request for `quiet` seconds, or for `timeout` at most."""
    clock = asyncio.get_running_loop().time
    started = busy_at = clock()
    while clock() < min(busy_at + quiet, started + timeout):
        await asyncio.sleep(min(quiet, _POLL))
        if (await engine.load(timeout=10)).requests:
            busy_at = clock()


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
                await asyncio.sleep(_POLL)
    raise EngineError("engine_unreachable", f"There is no answer from {whose}.", "Check that a deployer is running.")
