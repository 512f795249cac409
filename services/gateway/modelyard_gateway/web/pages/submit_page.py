"""The form that submits or resubmits a model."""

import uuid
from typing import get_args

from fastapi import APIRouter, Request, Response
from fastapi.responses import RedirectResponse

from modelyard.broker.rpc.inspect import Verdict
from modelyard.domain.chat.formatter import PRESETS
from modelyard.domain.submissions.events import Submitted
from modelyard.domain.submissions.state import State
from modelyard.domain.submissions.submission import QuantizationMode
from modelyard.errors import ModelyardError, with_hint
from modelyard.parsing.submissions import KWARGS, read_fields, validate
from modelyard_gateway.http.bodies import Route
from modelyard_gateway.submissions.inspect import inspect_model
from modelyard_gateway.submissions.resubmit import resubmit_model, resubmit_request
from modelyard_gateway.submissions.submit import submit_model
from modelyard_gateway.web import form
from modelyard_gateway.web.auth import AdminOrDeveloper, Previewer, Visitor
from modelyard_gateway.web.rendering import page_of, render

router = APIRouter(prefix="/ui", route_class=Route)
_AT_FIELD = dict.fromkeys(("scorer_not_found", "not_a_scorer", "scorer_failed"), "reward_model")
# These may be the fault of the sample chat, and so do not say that the model would be refused.
_OF_A_CHAT = ("context_length_exceeded", "template_failed")


@router.get("/submit")
async def show_new(visitor: AdminOrDeveloper, request: Request) -> Response:
    return _form(request, form.DEFAULTS, None)


@router.get("/models/{submission_id}/resubmit")
async def show_again(visitor: AdminOrDeveloper, request: Request, submission_id: str) -> Response:
    state = await visitor.own(submission_id)
    return _form(request, form.values_of(await resubmit_request(visitor, state, {}, same_revision=False)), state)


@router.post("/submit")
async def send_new(visitor: AdminOrDeveloper, request: Request) -> Response:
    return await _act(visitor, request, None)


@router.post("/models/{submission_id}/resubmit")
async def send_again(visitor: AdminOrDeveloper, request: Request, submission_id: str) -> Response:
    return await _act(visitor, request, await visitor.own(submission_id))


@router.post("/preview")
async def preview(visitor: Previewer, request: Request) -> Response:
    return render(request, "preview.html", **_preview(form.DEFAULTS | visitor.form, None))


async def _act(visitor: Visitor, request: Request, replayed: State | None) -> Response:
    values, action = form.DEFAULTS | visitor.form, visitor.form.get("action")
    try:
        if action == "paste" or values["pasted"].strip():
            return _form(request, _with_pasted(values), replayed, notice="The form is filled in. Look it over.")
        if replayed and replayed.get(Submitted):
            changes, same_revision = form.changes_of(values), "same_revision" in values
            if same_revision and replayed.require(Submitted).model_repo == changes["model_repo"]:
                del changes["revision"], changes["base_revision"]
            asked = await resubmit_request(visitor, replayed, changes, same_revision)
            if changes[KWARGS] is not None:
                # The form has all the variables, and a merge would bring back one that was deleted.
                asked = asked.model_copy(update={KWARGS: changes[KWARGS]})
        else:
            asked = form.request_of(values)
        if action == "inspect":
            verdict = await inspect_model(visitor, asked, preview=form.SAMPLE_CHAT)
            if verdict.error and verdict.error.code in _OF_A_CHAT:
                verdict = await inspect_model(visitor, asked)
            if verdict.plan and values["formatter"] == "auto":
                # As a start for whoever wants to change one of them.
                values |= form.template_values(verdict.plan.formatter)
            return _form(request, values, replayed, verdict=verdict)
        if replayed:
            name = await resubmit_model(visitor, replayed, asked, "same_revision" in values, values.get("once"))
        else:
            name = await submit_model(visitor, asked, idempotency_key=values.get("once"))
        return RedirectResponse(page_of(name), 303)
    except form.FormError as error:
        return _form(request, values, replayed, problems=error.problems)
    except ModelyardError as error:
        problems = {_AT_FIELD.get(error.code, ""): with_hint(error.message, error.hint)}
        return _form(request, values, replayed, problems=problems)


def _with_pasted(values: form.Values) -> form.Values:
    try:
        pasted = validate(read_fields(values["pasted"].encode()))
    except ModelyardError as error:
        raise form.FormError({"pasted": error.message}) from None
    return form.values_of(pasted) | {"hf_auth_token": pasted.hf_auth_token or values["hf_auth_token"]}


def _preview(values: form.Values, verdict: Verdict | None) -> dict[str, object]:
    if verdict and (exact := verdict.preview):
        cut = f" {exact.dropped_input_tokens} more did not fit." if exact.dropped_input_tokens else ""
        caption = f"The exact prompt, which has {len(exact.tokens)} tokens.{cut}"
        return {"preview": form.pieces_of(exact.model_input), "caption": caption}
    try:
        formatter = form.formatter_of(values)
    except form.FormError as error:
        return {"preview": None, "caption": " ".join(error.problems.values())}
    source = "This shows the templates alone." if formatter else "The model's own chat template is used, if it has one."
    return {"preview": formatter and form.sketch_of(formatter), "caption": f"{source} Inspect it for the exact prompt."}


def _form(
    request: Request,
    values: form.Values,
    replayed: State | None,
    *,
    problems: form.Values | None = None,
    verdict: Verdict | None = None,
    notice: str = "",
) -> Response:
    return render(
        request,
        "submit.html",
        values=values,
        defaults=form.DEFAULTS,
        left_to_preset={name: form.DEFAULTS[name] for name in form.LEFT_TO_PRESET},
        problems=problems or {},
        verdict=verdict,
        notice=notice,
        replayed=replayed and replayed.submission_id,
        # A second click, or a retry after a lost answer, makes no second submission.
        once=uuid.uuid4().hex,
        quantizations=[(mode, mode) for mode in get_args(QuantizationMode)],
        formatters=[
            ("auto", "The model's own"),
            *((name, name) for name in PRESETS),
            (form.CUSTOM, "My own templates"),
        ],
        presets={name: form.template_values(preset) for name, preset in PRESETS.items()},
        **_preview(values, verdict),
    )
