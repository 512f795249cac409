"""Routes that submit, inspect, import and resubmit."""

from typing import Annotated, Any

from fastapi import APIRouter, Body, Header, Query
from pydantic import BaseModel, RootModel

from modelyard.broker.rpc.inspect import Verdict
from modelyard.domain.submissions.submission import MAX_BYTES
from modelyard.parsing.submissions import SubmitRequest, read_document, read_fields, validate
from modelyard_gateway.auth.roles import Admin, AdminOrDeveloper
from modelyard_gateway.http.bodies import Route, also_takes, raw_body
from modelyard_gateway.http.errors import no_alias_for_a_selftest
from modelyard_gateway.submissions.find import find_same
from modelyard_gateway.submissions.import_history import ImportReport, import_history
from modelyard_gateway.submissions.inspect import inspect_submission
from modelyard_gateway.submissions.resubmit import resubmit_model, resubmit_request
from modelyard_gateway.submissions.submit import submit_model

router = APIRouter(prefix="/models", tags=["Submissions"], route_class=Route)
_AS_TEXT = also_takes("application/yaml", "text/plain")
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


class Found(BaseModel):
    submission_id: str | None


class Replayed(BaseModel):
    submission_id: str | None


SubmissionBody = Annotated[bytes, raw_body(SubmitRequest, MAX_BYTES), Body()]


@router.post("/submit", openapi_extra=_AS_TEXT)
async def submit(
    caller: AdminOrDeveloper,
    body: SubmissionBody,
    selftest: Annotated[bool, Query(description="For an admin: it only tests the installation.")] = False,
    idempotency_key: IdempotencyKey = None,
) -> Accepted:
    """Start a model through the pipeline."""
    asked = validate(read_fields(body))
    if not selftest:
        return Accepted(submission_id=await submit_model(caller, asked, idempotency_key=idempotency_key))
    caller.require("admin", to="run a selftest")
    if asked.alias:
        raise no_alias_for_a_selftest()
    return Accepted(submission_id=await submit_model(caller, asked, idempotency_key=idempotency_key, selftest=True))


@router.post("/inspect", openapi_extra=_AS_TEXT)
async def inspect(
    caller: AdminOrDeveloper,
    body: SubmissionBody,
    manifest: Annotated[bool, Query(description="For an admin: also its Kubernetes objects.")] = False,
) -> Verdict:
    """Whether a submission would be accepted, and what it would take. No weights move."""
    if manifest:
        caller.require("admin", to="see manifests")
    return await inspect_submission(caller, validate(read_fields(body)), manifest=manifest)


@router.post("/find", openapi_extra=_AS_TEXT)
async def find(caller: AdminOrDeveloper, body: SubmissionBody) -> Found:
    """The caller's live submission of this repo that has the same weights and recipe, or null."""
    return Found(submission_id=await find_same(caller, validate(read_fields(body))))


@router.post("/import", openapi_extra=_AS_TEXT)
async def import_record(caller: Admin, body: Annotated[bytes, raw_body(OldRecord, MAX_BYTES), Body()]) -> ImportReport:
    """Keep a record of another system as `torndown` history, under its own id."""
    return await import_history(caller.context, read_document(body))


@router.post("/{submission_id}/resubmit", openapi_extra=_AS_TEXT)
async def resubmit(
    caller: AdminOrDeveloper,
    submission_id: str,
    body: Annotated[bytes, raw_body(Changes, MAX_BYTES), Body(default_factory=bytes)],
    same_revision: Annotated[bool, Query(description="The very commit, or for a folder the stored weights.")] = False,
    dry_run: Annotated[bool, Query(description="Only validate; the id is null.")] = False,
    idempotency_key: IdempotencyKey = None,
) -> Replayed:
    """Submit it again, under the next version number."""
    state = await caller.own(submission_id)
    asked = await resubmit_request(caller, state, read_fields(body), same_revision)
    return Replayed(
        submission_id=None if dry_run else await resubmit_model(caller, state, asked, same_revision, idempotency_key)
    )
