"""Routes that make a submission or change its course."""

from fastapi import APIRouter, Request
from pydantic import BaseModel

from modelyard.broker.rows import Steering
from modelyard.domain import ids, reading
from modelyard.domain.events import ADMIN, Deactivated, Submitted, TeardownRequested, Uploaded
from modelyard.domain.rewards import users_of
from modelyard.domain.state import State
from modelyard.domain.submission import Replicas
from modelyard.domain.verdict import INSPECT_SUBJECT, InspectRequest, Verdict
from modelyard.errors import ModelyardError
from modelyard_gateway import intake
from modelyard_gateway.context import Admitted, Context, read_bytes, read_json
from modelyard_gateway.errors import Refusal

router = APIRouter(prefix="/models")
_INSPECT_TIMEOUT = 120
_MAX_REASON = 1000


class Scale(BaseModel, extra="forbid"):
    replicas: Replicas


class Pin(BaseModel, extra="forbid"):
    pinned: bool = True


async def _fields(request: Request) -> dict[str, object]:
    return reading.read_fields(await read_bytes(request, reading.MAX_BYTES))


async def _status(context: Context, submission_id: str) -> dict[str, str]:
    return {"submission_id": submission_id, "status": (await context.state(submission_id)).status}


@router.post("/submit")
async def submit(context: Admitted, request: Request) -> dict[str, str]:
    return {"submission_id": await intake.submit(context, reading.validate(await _fields(request)))}


@router.post("/inspect")
async def inspect(context: Admitted, request: Request, manifest: bool = False) -> Verdict:
    asked = reading.validate(await _fields(request))
    version = await intake.next_version(context, asked.model_repo) if manifest else None
    question = InspectRequest(
        submission=Submitted(**asked.as_given()),
        hf_auth_token=asked.hf_auth_token,
        manifest_for=ids.submission_id(asked.model_repo, version) if version else None,
    )
    answer = await context.ask("uploader", INSPECT_SUBJECT, question, _INSPECT_TIMEOUT)
    verdict = Verdict.model_validate_json(answer.data)
    if verdict.error and "Modelyard-Fault" in (answer.headers or {}):
        raise ModelyardError(verdict.error.code, verdict.error.message, verdict.error.hint)
    return verdict


@router.post("/{submission_id}/resubmit")
async def resubmit(
    context: Admitted, submission_id: str, request: Request, same_revision: bool = False, dry_run: bool = False
) -> dict[str, str | None]:
    state = await context.state(submission_id)
    replay = await intake.replay_of(context, state, await _fields(request), same_revision)
    return {"submission_id": None if dry_run else await intake.submit(context, replay, replay_of=state.submission_id)}


@router.post("/{submission_id}/scale")
async def scale(context: Admitted, submission_id: str, request: Request) -> dict[str, object]:
    return await _steer(context, submission_id, await read_json(request, Scale))


@router.post("/{submission_id}/pin")
async def pin(context: Admitted, submission_id: str, request: Request) -> dict[str, object]:
    return await _steer(context, submission_id, await read_json(request, Pin))


async def _steer(context: Context, name: str, change: Scale | Pin) -> dict[str, object]:
    state, fields = await context.state(name), change.model_dump()
    submission_id = state.submission_id
    if not state.live:
        raise Refusal("not_serving", f"{submission_id} is {state.status}, so it has no engines.", "Resubmit it.")
    await context.broker.steering.change(submission_id, lambda old: (old or Steering()).model_copy(update=fields))
    context.broker.journal.write(submission_id, "info", ", ".join(f"Set {key} to {fields[key]}" for key in fields))
    return {"submission_id": submission_id, **fields}


@router.post("/{submission_id}/deactivate")
@router.get("/{submission_id}/deactivate", include_in_schema=False)
async def deactivate(context: Admitted, submission_id: str, reason: str = "", force: bool = False) -> dict[str, str]:
    state = await _to_be_ended(context, submission_id, force)
    if state.live:
        await context.broker.events.append(state.submission_id, Deactivated(reason=reason[:_MAX_REASON]))
    return await _status(context, state.submission_id)


@router.post("/{submission_id}/teardown")
@router.get("/{submission_id}/teardown", include_in_schema=False)
async def teardown(context: Admitted, submission_id: str, reason: str = "", force: bool = False) -> dict[str, str]:
    state = await _to_be_ended(context, submission_id, force)
    if state.status != "torndown":
        await context.broker.events.append(
            state.submission_id, TeardownRequested(by=ADMIN, reason=reason[:_MAX_REASON])
        )
    return await _status(context, state.submission_id)


async def _to_be_ended(context: Context, name: str, force: bool) -> State:
    state = await context.state(name)
    uploaded = state.get(Uploaded)
    if state.live and not force and (uploaded is None or uploaded.kind == "scorer"):
        await context.projection.catch_up()
        aliases = await context.broker.aliases.targets()
        if users := users_of(state, context.projection.live(), aliases, context.settings.operators_scorers):
            more = f" and {len(users) - 5} more" if len(users) > 5 else ""
            message = f"{state.submission_id} is the scorer of {', '.join(users[:5])}{more}."
            raise Refusal("scorer_in_use", message, "End those first, or use force, and they do without it.")
    return state
