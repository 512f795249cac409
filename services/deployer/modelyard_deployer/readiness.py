"""Ready means that a real request was answered: a health check can pass on an engine that its first request kills."""

import asyncio

import aiohttp

from modelyard.domain.events import Uploaded
from modelyard.errors import SubmissionError
from modelyard.runtimes.runtime import Runtime
from modelyard.serving.engine_client import EngineClient, EngineError

_ANY_TOKEN = [1]
_POLL = 0.2
_REFUSALS = 10


async def wait_until_ready(
    runtime: Runtime,
    session: aiohttp.ClientSession,
    submission_id: str,
    uploaded: Uploaded,
    replicas: int,
    timeout: float,
) -> tuple[list[str], str]:
    """Every replica's URL, and the engine's version."""
    params = uploaded.generation_params.model_copy(
        update={"max_output_tokens": min(2, uploaded.generation_params.max_output_tokens)}
    )
    last_error, refusals = "no request was sent", 0
    try:
        async with asyncio.timeout(timeout):
            while refusals < _REFUSALS:
                urls = await _urls(runtime, submission_id, replicas)
                engines = [EngineClient(session, url, submission_id) for url in urls]
                try:
                    for engine in engines:
                        if uploaded.kind == "scorer":
                            await engine.classify(_ANY_TOKEN, timeout=timeout)
                        else:
                            await engine.complete(_ANY_TOKEN, params, timeout=timeout)
                    return urls, await engines[0].version(timeout=timeout)
                except EngineError as error:
                    last_error = error.message
                    # An engine that is up and keeps saying no has failed; there is no deadline to sit out.
                    refusals += error.code in ("engine_failed", "engine_refused")
                await asyncio.sleep(_POLL)
        cause = f"The engine started but cannot answer. {last_error}"
        hint = "If the output blames the weights, resubmit with another quantization_mode."
    except TimeoutError:
        cause = f"The engine gave no answer in {timeout:.0f} s."
        hint = "A large model may need a higher MODELYARD_START_TIMEOUT."
    output = await runtime.last_output(submission_id)
    raise SubmissionError("engine_not_ready", f"{cause} Its last output:\n{output}", hint)


async def _urls(runtime: Runtime, submission_id: str, replicas: int) -> list[str]:
    found = await runtime.observe(submission_id, replicas)
    for replica in found:
        if replica.url is None:
            raise replica.crash or EngineError("engine_killed", "The engine was stopped while it was starting.")
    return [replica.url for replica in found if replica.url]
