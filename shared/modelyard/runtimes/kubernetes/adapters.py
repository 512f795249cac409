"""Asks the container beside an engine to fetch an adapter. The other side is `artifacts/adapter_server.py`."""

import aiohttp

from modelyard.artifacts.adapter_server import ERRORS, ROUTE
from modelyard.domain.problem import Problem
from modelyard.domain.submissions.events import ArtifactRef
from modelyard.errors import OperatorError, OutageError
from modelyard.runtimes.kubernetes.diagnosis import STORE_HINT
from modelyard.runtimes.kubernetes.pod import ADAPTER_PORT, FETCH_ADAPTERS

# A copy goes on after the deployer has stopped waiting, so a later call finds it.
_TIMEOUT = aiohttp.ClientTimeout(total=300, sock_connect=5)


async def fetch_adapter(url: str, adapter: ArtifactRef) -> str:
    """`url` is that of the container, and the result is a folder in its pod."""
    try:
        async with aiohttp.request("POST", url + ROUTE, json=adapter.model_dump(), timeout=_TIMEOUT) as answer:
            if answer.status not in ERRORS:
                answer.raise_for_status()
                return str((await answer.json())["folder"])
            kind, problem = ERRORS[answer.status], Problem.model_validate(await answer.json())
    except (aiohttp.ClientError, OSError, ValueError, KeyError) as error:
        message = f"The container {FETCH_ADAPTERS} at {url} does not answer: {str(error) or type(error).__name__}"
        hint = (
            f"If this continues, read that container's log, and check that the deployer may reach port {ADAPTER_PORT}."
        )
        raise OutageError("adapter_fetcher_down", message, hint) from error
    if kind is OperatorError:
        # The pod has its own keys and its own disk, so the hints for the services' would mislead.
        raise OperatorError("engine_store_failed", f"The pod at {url} cannot fetch. {problem.message}", STORE_HINT)
    raise kind(problem.code, problem.message, problem.hint)
