"""Answers `inspect` requests, beside whatever uploads are running."""

import asyncio
from contextlib import suppress

import structlog
from nats.aio.msg import Msg
from pydantic import ValidationError

from modelyard.broker.connection import Broker, BrokerError
from modelyard.domain.complaints import complaint
from modelyard.domain.verdict import INSPECT_SUBJECT, InspectRequest, PlanSummary, Problem, Verdict
from modelyard.errors import SubmissionError, TransientError
from modelyard.workers.retry import as_modelyard_error
from modelyard_uploader.inspector import Inspector

FAULT_HEADER = "Modelyard-Fault"
# For each slot, this many requests may wait; more are told at once to come back.
_WAITING = 8


class Responder:
    def __init__(self, broker: Broker, inspector: Inspector, slots: int) -> None:
        self._broker = broker
        self._inspector = inspector
        self._slots = asyncio.Semaphore(slots)
        self._most = slots * (1 + _WAITING)
        self._answering: set[asyncio.Task[None]] = set()

    async def start(self) -> None:
        self._subscription = await self._broker.client.subscribe(INSPECT_SUBJECT, "uploaders", cb=self._accept)

    async def stop(self) -> None:
        with suppress(BrokerError):
            await self._subscription.unsubscribe()
        for task in self._answering:
            task.cancel()
        await asyncio.gather(*self._answering, return_exceptions=True)

    async def _accept(self, message: Msg) -> None:
        if len(self._answering) >= self._most:
            busy = TransientError("uploader_busy", "Too many inspections are waiting.", "Try again in a moment.")
            await self._refuse(message, busy)
        elif message.reply:
            task = asyncio.create_task(self._answer(message))
            self._answering.add(task)
            task.add_done_callback(self._answering.discard)

    async def _answer(self, message: Msg) -> None:
        try:
            async with self._slots:
                plan = await self._summarize(_read(message.data))
        except Exception as failure:
            await self._refuse(message, failure)
        else:
            await self._reply(message, Verdict(accepted=True, plan=plan))

    async def _summarize(self, request: InspectRequest) -> PlanSummary:
        found = await self._inspector.inspect(request.submission, request.hf_auth_token)
        reused = await self._inspector.is_stored(found)
        return PlanSummary(
            commit=found.commit,
            architecture=found.description.architecture,
            kind=found.description.kind,
            parameters=found.description.parameters,
            quantization=found.plan.quantization,
            quantized_copy=found.quantized_copy,
            reused=reused,
            download_bytes=0 if reused else found.checkpoint.download_bytes,
            weight_bytes=found.plan.size.weight_bytes,
            kv_cache_bytes=found.plan.kv_cache_bytes,
            gpus=found.plan.gpus,
            formatter=found.plan.formatter,
            generation_params=found.plan.generation_params,
            notes=found.notes,
        )

    async def _refuse(self, message: Msg, failure: Exception) -> None:
        error = as_modelyard_error(failure)
        if error.code == "internal_error":
            structlog.get_logger().error("Unexpected error in an inspection", exc_info=failure)
        headers = None if isinstance(error, SubmissionError) else {FAULT_HEADER: "1"}
        await self._reply(message, Verdict(accepted=False, error=Problem.of(error)), headers)

    async def _reply(self, message: Msg, verdict: Verdict, headers: dict[str, str] | None = None) -> None:
        with suppress(BrokerError):
            await self._broker.client.publish(message.reply, verdict.model_dump_json().encode(), headers=headers)


def _read(body: bytes) -> InspectRequest:
    try:
        return InspectRequest.model_validate_json(body)
    except ValidationError as error:
        hint = "docs/submissions.md lists the fields."
        raise SubmissionError("invalid_submission", complaint(error, InspectRequest), hint) from None
