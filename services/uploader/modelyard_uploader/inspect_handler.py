"""Answers `inspect` requests, beside whatever uploads are running."""

import asyncio
from contextlib import suppress

import structlog
from nats.aio.client import Client
from nats.aio.msg import Msg
from pydantic import ValidationError

from modelyard.broker.connection import BrokerError
from modelyard.broker.rpc.inspect import (
    INSPECT_SUBJECT,
    CalibrationCost,
    InspectAnswer,
    InspectRequest,
    PlanSummary,
    Verdict,
)
from modelyard.domain.problem import Problem
from modelyard.domain.submissions.events import ArtifactRef, Submitted
from modelyard.domain.validation_messages import validation_message
from modelyard.errors import SubmissionError, TransientError
from modelyard.runtimes.kubernetes.kinds import Object
from modelyard.runtimes.kubernetes.manifests import preview
from modelyard.runtimes.kubernetes.pod import Site
from modelyard.system.retry import as_modelyard_error
from modelyard_uploader.calibration.room import cost_of
from modelyard_uploader.inspector import Inspection, Inspector
from modelyard_uploader.previews import Previews
from modelyard_uploader.resources import Resources

FAULT_HEADER = "Modelyard-Fault"
# For each slot, this many requests may wait. Further requests get `uploader_busy` at once.
_WAITING = 8


class InspectHandler:
    def __init__(self, client: Client, resources: Resources, inspector: Inspector) -> None:
        slots = resources.settings.inspect_slots
        self._resources = resources
        self._client = client
        self._inspector = inspector
        self._previews = Previews(resources, inspector)
        self._slots = asyncio.Semaphore(slots)
        self._most = slots * (1 + _WAITING)
        self._answering: set[asyncio.Task[None]] = set()

    async def start(self) -> None:
        self._subscription = await self._client.subscribe(INSPECT_SUBJECT, "uploaders", cb=self._accept)

    async def stop(self) -> None:
        with suppress(BrokerError):
            await self._subscription.unsubscribe()
        for task in self._answering:
            task.cancel()
        await asyncio.gather(*self._answering, return_exceptions=True)
        self._previews.close()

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
                verdict = await self._inspect(_read(message.data))
        except Exception as failure:
            await self._refuse(message, failure)
        else:
            await self._reply(message, verdict)

    async def _inspect(self, request: InspectRequest) -> Verdict:
        found = await self._inspector.inspect(request.submission, request.hf_auth_token)
        manifest = await self._render(request.manifest_for, request.submission, found) if request.manifest_for else None
        prompt = await self._previews.build(found, request.preview) if request.preview else None
        fingerprint = await self._fingerprint(found) if request.wants_fingerprint else None
        plan = await self._summarize(found)
        verdict = InspectAnswer(accepted=True, plan=plan, manifest=manifest, preview=prompt, fingerprint=fingerprint)
        if prompt and len(verdict.model_dump_json().encode()) > self._client.max_payload:
            message = f"A prompt of {len(prompt.tokens)} tokens does not fit in one message of the broker."
            raise SubmissionError("too_large", message, "Preview a shorter chat, or submit the model first.")
        return verdict

    async def _fingerprint(self, found: Inspection) -> str:
        ref = ArtifactRef(address=await self._inspector.address(found), generation=1)
        adapter = found.attachment.adapter if found.attachment else None
        return found.as_event(ref, self._resources.store.uri(ref), False, adapter).fingerprint

    async def _render(self, submission_id: str, submitted: Submitted, found: Inspection) -> list[Object]:
        store, settings = self._resources.store, self._resources.settings
        address = await self._inspector.address(found)
        entry = await self._resources.buckets.artifacts.get(address)
        ref = ArtifactRef(address=address, generation=entry.generation + (entry.state == "deleting") if entry else 1)
        adapter = found.attachment.adapter if found.attachment else None
        if adapter and settings.runtime == "process":
            # One machine has no use for this setting, and the preview is only an example.
            settings = settings.model_copy(update={"fetch_image": settings.fetch_image or "modelyard-slim"})
        site = Site(settings, store.installation, store.access, settings.namespace)
        return preview(submission_id, submitted, found.as_event(ref, store.uri(ref), False, adapter), site)

    async def _summarize(self, found: Inspection) -> PlanSummary:
        to_move, recipe = await self._inspector.bytes_to_move(found), found.plan.recipe
        return PlanSummary(
            commit=found.commit,
            architecture=found.description.architecture,
            kind=found.description.kind,
            parameters=found.description.parameters,
            quantization=found.plan.quantization,
            quantized_copy=found.quantized_copy,
            calibrated_on=found.calibration.summary if found.calibration else None,
            calibration_cost=await self._calibration_cost(found),
            reused=not to_move,
            download_bytes=to_move,
            weight_bytes=found.plan.size.weight_bytes,
            kv_cache_bytes=found.plan.kv_cache_bytes,
            adapter_bytes=found.plan.adapter_bytes,
            reserved_bytes=found.plan.reserved_bytes,
            served_as=found.served_as,
            base_repo=found.base_repo,
            base_commit=found.base_commit,
            gpus=found.plan.gpus,
            hardware=found.plan.hardware,
            formatter=recipe.formatter,
            prompt_format=recipe.prompt_format,
            supports=recipe.supports,
            generation_params=recipe.generation_params,
            notes=found.notes,
        )

    async def _calibration_cost(self, found: Inspection) -> CalibrationCost | None:
        if not (found.calibration and found.contents) or await self._inspector.is_stored(found):
            return None
        site = await self._resources.site()
        return await cost_of(self._resources, site, found.plan.quantization, found.contents, found.calibration)

    async def _refuse(self, message: Msg, failure: Exception) -> None:
        error = as_modelyard_error(failure)
        if error.code == "internal_error":
            structlog.get_logger().error("Unexpected error in an inspection", exc_info=failure)
        headers = None if isinstance(error, SubmissionError) else {FAULT_HEADER: "1"}
        await self._reply(message, Verdict(accepted=False, error=Problem.of(error)), headers)

    async def _reply(self, message: Msg, verdict: Verdict, headers: dict[str, str] | None = None) -> None:
        with suppress(BrokerError):
            await self._client.publish(message.reply, verdict.model_dump_json().encode(), headers=headers)


def _read(body: bytes) -> InspectRequest:
    try:
        return InspectRequest.model_validate_json(body)
    except ValidationError as error:
        hint = "docs/reference/submissions.md lists the fields."
        raise SubmissionError("invalid_submission", validation_message(error, InspectRequest), hint) from None
