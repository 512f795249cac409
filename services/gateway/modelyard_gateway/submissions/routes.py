"""Routes that make a submission, or say what one would come to."""

from typing import Annotated, Any

from fastapi import APIRouter, Header, Query, Request
from pydantic import BaseModel, RootModel

from modelyard.broker.rpc.inspect import Verdict
from modelyard.domain.submissions.submission import MAX_BYTES
from modelyard.parsing.submissions import SubmitRequest, read_document, read_fields, validate
from modelyard_gateway.auth.roles import Admin, AdminOrDeveloper
from modelyard_gateway.http.bodies import read_bytes
from modelyard_gateway.openapi import takes
from modelyard_gateway.submissions.import_history import ImportReport, import_history
from modelyard_gateway.submissions.inspect import inspect_model
from modelyard_gateway.submissions.resubmit import resubmit_request
from modelyard_gateway.submissions.submit import submit_model

router = APIRouter(prefix="/models", tags=["Submissions"])
_AS_TEXT = ("application/yaml", "text/plain")
IdempotencyKey = Annotated[
    str | None,
    Header(min_length=1, max_length=255, description="The same request with it again gives the same submission."),
]


class Changes(RootModel[dict[str, Any]]):
    """Fields of a submission, merged key by key. Null restores a default."""


class OldRecord(BaseModel, extra="allow"):
    """With any other fields of a record."""

    submission_id: str
    model_repo: str


class Accepted(BaseModel):
    submission_id: str


class Replayed(BaseModel):
    submission_id: str | None


async def _fields(request: Request) -> dict[str, object]:
    return read_fields(await read_bytes(request, MAX_BYTES))


@router.post("/submit", openapi_extra=takes(SubmitRequest, *_AS_TEXT))
async def submit(caller: AdminOrDeveloper, request: Request, idempotency_key: IdempotencyKey = None) -> Accepted:
    """Start a model through the pipeline."""
    asked = validate(await _fields(request))
    return Accepted(submission_id=await submit_model(caller, asked, idempotency_key=idempotency_key))


@router.post("/inspect", openapi_extra=takes(SubmitRequest, *_AS_TEXT))
async def inspect(
    caller: AdminOrDeveloper,
    request: Request,
    manifest: Annotated[bool, Query(description="For an admin: also its Kubernetes objects.")] = False,
) -> Verdict:
    """Whether a model would be accepted, and what it would take. No weights move."""
    if manifest:
        caller.require("admin", to="see manifests")
    return await inspect_model(caller, validate(await _fields(request)), manifest)


@router.post("/import", openapi_extra=takes(OldRecord, *_AS_TEXT))
async def import_record(caller: Admin, request: Request) -> ImportReport:
    """Keep a record of another system as `torndown` history, under its own id."""
    fields = read_document(await read_bytes(request, MAX_BYTES))
    return await import_history(caller.context, fields)


@router.post("/{submission_id}/resubmit", openapi_extra=takes(Changes, *_AS_TEXT))
async def resubmit(
    caller: AdminOrDeveloper,
    submission_id: str,
    request: Request,
    same_revision: Annotated[bool, Query(description="The very commit that it used.")] = False,
    dry_run: Annotated[bool, Query(description="Only validate; the id is null.")] = False,
    idempotency_key: IdempotencyKey = None,
) -> Replayed:
    """Submit it again, under the next version number."""
    state = await caller.own(submission_id)
    asked = await resubmit_request(caller, state, await _fields(request), same_revision)
    return Replayed(submission_id=None if dry_run else await submit_model(caller, asked, state, idempotency_key))
