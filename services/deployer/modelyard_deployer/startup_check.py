"""Waits until a new engine answers a real request. A health check can pass on an engine that a request crashes."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable

import aiohttp

from modelyard.domain.submissions.events import Uploaded
from modelyard.domain.submissions.recipe import ModelKind
from modelyard.domain.submissions.submission import GenerationParams
from modelyard.errors import ModelyardError, OperatorError, SubmissionError
from modelyard.inference.engine_client import EngineClient, EngineError
from modelyard.runtimes.crash_output import with_output
from modelyard.runtimes.runtime import EngineStatus, Runtime
from modelyard.runtimes.spec import EngineSpec
from modelyard.workers.stage import Job

_ANY_TOKEN = [1]
_RETRY = 0.2
_QUIET = 5
_REFUSALS = 10


class NoCapacity(Exception):
    """The submission has to wait. The message says for what."""


class Blocked(Exception):
    """The engine was started, but will not become ready."""

    def __init__(self, cause: ModelyardError) -> None:
        self.cause = cause


async def smallest_request(engine: EngineClient, kind: ModelKind, timeout: float) -> None:
    if kind == "scorer":
        await engine.classify(_ANY_TOKEN, timeout=timeout)
    else:
        await engine.complete(_ANY_TOKEN, GenerationParams(best_of=1, max_output_tokens=1), timeout=timeout)


async def first_request(engine: EngineClient, uploaded: Uploaded, timeout: float) -> None:
    """A short one with the submission's own sampling."""
    if uploaded.kind == "scorer":
        return await smallest_request(engine, uploaded.kind, timeout)
    own = uploaded.generation_params
    short = own.model_copy(update={"max_output_tokens": min(2, own.max_output_tokens)})
    await engine.complete(_ANY_TOKEN, short, timeout=timeout)
    return None


class StartupCheck:
    def __init__(
        self,
        runtime: Runtime,
        session: aiohttp.ClientSession,
        job: Job,
        spec: EngineSpec,
        answered: Iterable[str],
        on_answer: Callable[[str], Awaitable[None]],
    ) -> None:
        """`answered` are the replicas that serve already. They may be busy, and are not asked again."""
        self._runtime = runtime
        self._session = session
        self._job = job
        self._spec = spec
        self._answered = set(answered)
        self._on_answer = on_answer
        self._seen = EngineStatus(intact=True)
        self._last_error: EngineError | None = None

    async def wait(self, timeout: float) -> None:
        """A restore does not wait for pods that are not ready yet; the reconciler continues it."""
        refusals = 0
        try:
            async with asyncio.timeout(timeout):
                while refusals < _REFUSALS:
                    if urls := await self._urls():
                        try:
                            await self._ask(urls, timeout)
                            return
                        except EngineError as error:
                            self._last_error = error
                            # An engine that is up but keeps refusing has failed, so do not wait for the deadline.
                            refusals += error.code in ("engine_failed", "engine_refused")
                        await asyncio.sleep(_RETRY)
                    elif self._job.stage == "restore":
                        return
                    else:
                        await self._runtime.changed(_QUIET)
        except TimeoutError:
            raise Blocked(await self._timeout_error(timeout)) from None
        cause = f"The engine started but cannot answer. {self._last_error}".removesuffix(".")
        hint = "If the engine's output reports a problem with the weights, resubmit with another quantization_mode."
        raise Blocked(SubmissionError("engine_not_ready", await self._with_output(cause), hint))

    async def _urls(self) -> tuple[str, ...]:
        seen = self._seen = await self._runtime.observe(self._spec.engine_id, len(self._spec.replicas))
        if not (seen.intact and seen.urls):
            if seen.blocker:
                raise Blocked(seen.blocker)
            if not seen.intact:
                raise EngineError("engine_killed", "The engine was stopped while it was starting.")
            if seen.waiting:
                raise NoCapacity(seen.waiting)
        self._job.report("deploying", seen.doing)
        return seen.urls

    async def _ask(self, urls: tuple[str, ...], timeout: float) -> None:
        """Each replica serves as soon as it has answered, whatever becomes of the others."""
        uploaded, errors = self._job.state.require(Uploaded), []
        for url in (url for url in urls if url not in self._answered):
            engine = EngineClient(self._session, url, self._spec.engine_id)
            try:
                await first_request(engine, uploaded, timeout)
            except EngineError as error:
                errors.append(error)
            else:
                self._answered.add(url)
                await self._on_answer(url)
        if errors:
            raise errors[0]

    async def _timeout_error(self, timeout: float) -> ModelyardError:
        if not self._seen.launched:
            cause = f"No engine was started in {timeout:.0f} s; the cluster was still {self._seen.doing}"
            hint = "Check the pod's events, and that the cluster's controllers (and KServe's, if used) are running."
            return OperatorError("pod_stuck", await self._with_output(cause), hint)
        if self._spec.node and self._seen.up and self._last_error and self._last_error.code == "engine_unreachable":
            message = f"The pod is ready, but the deployer cannot reach it. {self._last_error}"
            return OperatorError("pod_stuck", message, "Check the network policies of the engines' namespace.")
        hint = "A large model may need a higher MODELYARD_START_TIMEOUT."
        cause = f"The engine gave no answer in {timeout:.0f} s"
        return SubmissionError("engine_not_ready", await self._with_output(cause), hint)

    async def _with_output(self, cause: str) -> str:
        return with_output(cause, await self._runtime.last_output(self._spec.engine_id))
