"""The form that submits or resubmits a model."""

import json
import uuid
from typing import get_args

from fastapi import APIRouter, Request, Response
from fastapi.responses import RedirectResponse

from modelyard.broker.rpc.inspect import Verdict
from modelyard.domain.chat.formatter import PRESETS
from modelyard.domain.submissions.events import Submitted, Uploaded
from modelyard.domain.submissions.state import State
from modelyard.domain.submissions.submission import QuantizationMode
from modelyard.errors import ModelyardError, with_hint
from modelyard.parsing.submissions import SubmitRequest
from modelyard_gateway.http.bodies import Route
from modelyard_gateway.submissions.inspect import inspect_submission
from modelyard_gateway.submissions.resubmit import artifact_to_serve, resubmit_model, resubmit_request
from modelyard_gateway.submissions.submit import submit_model
from modelyard_gateway.web.auth import AdminOrDeveloper, Previewer, Visitor
from modelyard_gateway.web.form import defaults
from modelyard_gateway.web.form.pasting import with_pasted
from modelyard_gateway.web.form.sample import SAMPLE_CHAT, preview_of
from modelyard_gateway.web.form.values import (
    CUSTOM,
    DEFAULTS,
    MAPPINGS,
    FormError,
    Values,
    changes_of,
    request_of,
    values_of,
)
from modelyard_gateway.web.rendering import page_of, render

router = APIRouter(prefix="/ui", route_class=Route)
_AT_FIELD = dict.fromkeys(("scorer_not_found", "not_a_scorer", "scorer_failed"), "reward_model")
# These may be the fault of the sample chat, and so do not say that the model would be refused.
_OF_A_CHAT = ("context_length_exceeded", "template_failed")


@router.get("/submit")
async def show_new(visitor: AdminOrDeveloper, request: Request) -> Response:
    return _form(request, DEFAULTS, None)


@router.get("/models/{submission_id}/resubmit")
async def show_again(visitor: AdminOrDeveloper, request: Request, submission_id: str) -> Response:
    state = await visitor.own(submission_id)
    asked = await resubmit_request(visitor, state, {}, same_revision=False)
    values = values_of(asked)
    if uploaded := state.get(Uploaded):
        values = defaults.with_own(values, asked, uploaded.formatter, uploaded.generation_params)
    return _form(request, values, state)


@router.post("/submit")
async def send_new(visitor: AdminOrDeveloper, request: Request) -> Response:
    return await _act(visitor, request, None)


@router.post("/models/{submission_id}/resubmit")
async def send_again(visitor: AdminOrDeveloper, request: Request, submission_id: str) -> Response:
    return await _act(visitor, request, await visitor.own(submission_id))


@router.post("/preview")
async def preview(visitor: Previewer, request: Request) -> Response:
    return render(request, "preview.html", **preview_of(DEFAULTS | visitor.form, None))


async def _act(visitor: Visitor, request: Request, replayed: State | None) -> Response:
    values, action = defaults.settled(DEFAULTS | visitor.form), visitor.form.get("action")
    same_revision = "same_revision" in values
    try:
        if action == "paste" or values["pasted"].strip():
            return _form(request, with_pasted(values), replayed, notice="The form is filled in. Look it over.")
        asked = request_of(values)
        if replayed:
            asked = await _as_resubmit(visitor, replayed, asked, same_revision)
        if action == "inspect":
            verdict = await _inspect(visitor, asked, replayed, same_revision)
            if plan := verdict.plan:
                values = defaults.with_own(values, asked, plan.formatter, plan.generation_params)
            return _form(request, values, replayed, verdict=verdict)
        # A second click, or a retry after a lost answer, makes no second submission. An edited form does.
        once = json.dumps([values["once"], asked.as_given(), same_revision]) if "once" in values else None
        if replayed:
            name = await resubmit_model(visitor, replayed, asked, same_revision, once)
        else:
            name = await submit_model(visitor, asked, idempotency_key=once)
        return RedirectResponse(page_of(name), 303)
    except FormError as error:
        return _form(request, values, replayed, problems=error.problems)
    except ModelyardError as error:
        problems = {_AT_FIELD.get(error.code, ""): with_hint(error.message, error.hint)}
        return _form(request, values, replayed, problems=problems)


async def _as_resubmit(visitor: Visitor, replayed: State, typed: SubmitRequest, same_revision: bool) -> SubmitRequest:
    """What is in the form, with the earlier submission's token and, if they are asked for, its commits."""
    changes, submitted, uploaded = changes_of(typed), replayed.get(Submitted), replayed.get(Uploaded)
    if same_revision and submitted and uploaded:
        _require_same_source(typed, submitted, uploaded)
        del changes["revision"], changes["base_revision"]
    asked = await resubmit_request(visitor, replayed, changes, same_revision)
    # The form has these whole, and a merge would bring back a key that was deleted.
    return asked.model_copy(update={name: getattr(typed, name) for name in MAPPINGS if changes[name] is not None})


def _require_same_source(typed: SubmitRequest, submitted: Submitted, uploaded: Uploaded) -> None:
    same: dict[str, list[str | None]] = {
        "model_repo": [submitted.model_repo],
        "revision": [submitted.revision, uploaded.commit],
        "base_repo": [submitted.base_repo, uploaded.base_repo],
        "base_revision": [submitted.base_revision, uploaded.base_commit],
    }
    problem = "This was changed, but the very commit that it used is ticked too. Untick that, or change this back."
    if changed := [name for name, choices in same.items() if getattr(typed, name) not in choices]:
        raise FormError(dict.fromkeys(changed, problem))


async def _inspect(visitor: Visitor, asked: SubmitRequest, replayed: State | None, same_revision: bool) -> Verdict:
    stored = artifact_to_serve(replayed, same_revision) if replayed else None
    verdict = await inspect_submission(visitor, asked, replayed, preview=SAMPLE_CHAT, artifact_of=stored)
    if verdict.error and verdict.error.code in _OF_A_CHAT:
        return await inspect_submission(visitor, asked, replayed, artifact_of=stored)
    return verdict


def _form(
    request: Request,
    values: Values,
    replayed: State | None,
    *,
    problems: Values | None = None,
    verdict: Verdict | None = None,
    notice: str = "",
) -> Response:
    return render(
        request,
        "submit.html",
        values=values,
        defaults=DEFAULTS,
        hints=defaults.hints_for(values),
        hints_by_preset=defaults.HINTS,
        problems=problems or {},
        verdict=verdict,
        notice=notice,
        replayed=replayed and replayed.submission_id,
        once=uuid.uuid4().hex,
        quantizations=[(mode, mode) for mode in get_args(QuantizationMode)],
        formatters=[("auto", "The model's own"), *((name, name) for name in PRESETS), (CUSTOM, "My own templates")],
        templates_of={name: defaults.templates_of(name, values) for name in ("auto", *PRESETS)},
        **preview_of(values, verdict.preview if verdict else None),
    )
