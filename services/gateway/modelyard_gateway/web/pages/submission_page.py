"""A submission's page: its status, measurements, log, versions, a chat, rollback and teardown."""

from datetime import UTC, datetime
from typing import Annotated

from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import RedirectResponse

from modelyard.domain.chat.formatter import Formatter
from modelyard.domain.chat.messages import Chat
from modelyard.domain.evaluations.dataset import BUNDLED
from modelyard.domain.submissions.events import Scored, Submitted
from modelyard.domain.submissions.record import Record
from modelyard_gateway.aliases import moves
from modelyard_gateway.aliases.routes import read_alias_history
from modelyard_gateway.chat import routes as chat_routes
from modelyard_gateway.fidelity import routes as fidelity_routes
from modelyard_gateway.fidelity.lookup import measurement_of
from modelyard_gateway.http.bodies import JsonBody, Route
from modelyard_gateway.http.errors import Refusal
from modelyard_gateway.lifecycle.teardown import request_deactivation, request_teardown
from modelyard_gateway.records.load_records import logs_of, records_of
from modelyard_gateway.records.versions import PAGE, versions_of
from modelyard_gateway.web.auth import Admin, AdminOrDeveloper
from modelyard_gateway.web.charts import Scale, charts_of
from modelyard_gateway.web.form.pasting import record_text
from modelyard_gateway.web.history import timeline_of
from modelyard_gateway.web.rendering import page_of, render

router = APIRouter(prefix="/ui/models/{submission_id}", route_class=Route)


@router.get("")
async def show(
    visitor: AdminOrDeveloper,
    request: Request,
    submission_id: str,
    versions: Annotated[int | None, Query(ge=0, le=10**9)] = None,
) -> Response:
    """`versions` is the offset in the table of versions."""
    context, state = visitor.context, await visitor.readable(submission_id)
    [record] = await records_of(visitor, [state])
    standings, scored = await context.buckets.ratings.standings(), state.get(Scored)
    ratings = [one.rating for one in standings.values() if one.rating is not None]
    return render(
        request,
        "submission.html",
        record=record,
        fields=record.model_dump(mode="json", exclude_none=True),
        record_text=record_text(record),
        engine_facts=_engine_facts(record),
        prompt_facts=_prompt_facts(record),
        is_own=visitor.key.owns(state),
        is_live=state.live,
        may_resubmit=state.get(Submitted) is not None and not state.is_twin,
        may_tear_down=state.status != "torndown" and not (state.ended and record.stage == "stopping"),
        timeline=[] if record.imported else timeline_of(state, datetime.now(UTC)),
        charts=charts_of(record),
        rating_scale=Scale.over([*ratings[:1], *ratings[-1:], *(record.celo_interval or [])], 6, 194),
        place=(sum(rating > (record.celo_rating or 0) for rating in ratings) + 1, len(ratings)),
        flagged=scored.flagged if scored and visitor.key.owns(state) else [],
        measurement=await measurement_of(context, state.submission_id) if visitor.key.owns(state) else None,
        versions=await versions_of(visitor, state, versions),
        versions_page=PAGE,
        histories={name: await read_alias_history(visitor, name) for name in record.aliases or []},
    )


def _engine_facts(record: Record) -> list[tuple[str, object]]:
    names = {"engine_id", "engine_state", "dedicated", "engine_seconds", "gpu_seconds"}
    facts = record.model_dump(include=names, exclude_none=True)
    if (start := record.cold_start) and start.total is not None:
        facts["cold_start"] = f"{start.total:.1f} s" + (f" ({start.parts})" if start.parts else "")
    return [(name, round(value, 1) if isinstance(value, float) else value) for name, value in facts.items()]


def _prompt_facts(record: Record) -> list[tuple[str, object]]:
    facts = record.model_dump(include={"prompt_format", "chat_template_kwargs"}, exclude_none=True)
    if record.supports:
        facts["supports"] = ", ".join(record.supports)
    # With the model's own template, the five templates are only an approximation.
    if record.prompt_format != "chat_template":
        formatter = record.formatter
        facts |= formatter.model_dump() if isinstance(formatter, Formatter) else {"formatter": formatter}
    return list(facts.items())


@router.get("/log")
async def show_log(
    visitor: AdminOrDeveloper, request: Request, submission_id: str, after: Annotated[int, Query(ge=0, lt=2**62)] = 0
) -> Response:
    """Apart from the page, which need not wait for a thousand lines."""
    state = await visitor.own(submission_id)
    return render(request, "log.html", name=state.submission_id, lines=await logs_of(visitor.context, state, after))


@router.post("/chat")
async def chat(
    visitor: AdminOrDeveloper, request: Request, submission_id: str, conversation: JsonBody[Chat]
) -> Response:
    return await chat_routes.chat(visitor, submission_id, request, conversation)


@router.post("/fidelity")
async def measure_fidelity(visitor: AdminOrDeveloper, submission_id: str) -> Response:
    asked = fidelity_routes.NewMeasurement(dataset=visitor.form.get("dataset", "").strip()[:256] or BUNDLED)
    started = await fidelity_routes.measure_fidelity(visitor, submission_id, asked)
    return RedirectResponse(page_of(started.submission_id), 303)


@router.get("/fidelity/cancel")
async def confirm_cancelling_fidelity(visitor: AdminOrDeveloper, request: Request, submission_id: str) -> Response:
    return render(request, "cancel_fidelity.html", name=(await visitor.own(submission_id)).submission_id)


@router.post("/fidelity/cancel")
async def cancel_fidelity(visitor: AdminOrDeveloper, submission_id: str) -> Response:
    ended = await fidelity_routes.cancel_fidelity(visitor, submission_id)
    return RedirectResponse(page_of(ended.submission_id), 303)


@router.get("/deactivate")
@router.get("/teardown")
async def confirm_ending(visitor: AdminOrDeveloper, request: Request, submission_id: str) -> Response:
    [record] = await records_of(visitor, [await visitor.own(submission_id)])
    return render(request, "end_submission.html", record=record, ending=request.url.path.rpartition("/")[2])


@router.post("/deactivate")
async def deactivate(visitor: AdminOrDeveloper, submission_id: str) -> Response:
    name = await request_deactivation(visitor, submission_id, visitor.form.get("reason", ""), "force" in visitor.form)
    return RedirectResponse(page_of(name), 303)


@router.post("/teardown")
async def tear_down(visitor: AdminOrDeveloper, submission_id: str) -> Response:
    name = await request_teardown(visitor, submission_id, visitor.form.get("reason", ""), "force" in visitor.form)
    return RedirectResponse(page_of(name), 303)


@router.get("/rollback")
async def confirm_rollback(visitor: Admin, request: Request, submission_id: str) -> Response:
    """The path names the alias."""
    return render(request, "rollback.html", name=submission_id, alias=await moves.alias_named(visitor, submission_id))


@router.post("/rollback")
async def roll_back(visitor: Admin, submission_id: str) -> Response:
    if (await moves.alias_named(visitor, submission_id)).previous != visitor.form.get("previous"):
        raise Refusal("alias_taken", f"{submission_id} has moved since this page was loaded.", "Load the page again.")
    return RedirectResponse(page_of((await moves.roll_back(visitor, submission_id))[1]), 303)
