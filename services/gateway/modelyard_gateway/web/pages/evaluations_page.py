"""The list of evaluations, and the form that starts one."""

from typing import Annotated

from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import RedirectResponse
from pydantic import ValidationError

from modelyard.broker.projection.filters import SubmissionFilter
from modelyard.domain.evaluations.dataset import BUNDLED
from modelyard.domain.evaluations.evaluation import NewEvaluation
from modelyard.domain.submissions.events import Uploaded
from modelyard.domain.validation_messages import validation_message
from modelyard.errors import ModelyardError
from modelyard_gateway.evaluations.create import create_evaluation
from modelyard_gateway.evaluations.lookup import own_evaluations
from modelyard_gateway.http.bodies import Route
from modelyard_gateway.http.errors import Refusal
from modelyard_gateway.web.auth import AdminOrDeveloper, Visitor
from modelyard_gateway.web.labels import caption_of
from modelyard_gateway.web.rendering import evaluation_page_of, render

router = APIRouter(prefix="/ui", route_class=Route)
_PAGE = 50
_OFFERED = 200
_CHOSEN = "model:"


@router.get("/evaluations")
async def show(
    visitor: AdminOrDeveloper, request: Request, offset: Annotated[int, Query(ge=0, le=10**9)] = 0
) -> Response:
    evaluations = (await own_evaluations(visitor))[offset:]
    return render(
        request,
        "evaluations.html",
        evaluations=evaluations[:_PAGE],
        earlier=max(offset - _PAGE, 0) if offset else None,
        later=offset + _PAGE if len(evaluations) > _PAGE else None,
    )


@router.get("/evaluate")
async def show_form(visitor: AdminOrDeveloper, request: Request, dataset: str = BUNDLED) -> Response:
    return await _form(visitor, request, {"dataset": dataset})


@router.post("/evaluate")
async def start(visitor: AdminOrDeveloper, request: Request) -> Response:
    try:
        evaluation = await create_evaluation(visitor, _asked(visitor.form))
    except ModelyardError as error:
        return await _form(visitor, request, visitor.form, error)
    return RedirectResponse(evaluation_page_of(evaluation.evaluation_id), 303)


def _asked(form: dict[str, str]) -> NewEvaluation:
    models = [name.removeprefix(_CHOSEN) for name in form if name.startswith(_CHOSEN)]
    if not models:
        raise Refusal("invalid_request", "No model is chosen.", "Choose the models to compare.")
    given = {
        name: text for name in ("dataset", "baseline", "judge", "criteria") if (text := form.get(name, "").strip())
    }
    try:
        return NewEvaluation.model_validate(given | {"models": models, "all": "all" in form})
    except ValidationError as error:
        raise Refusal("invalid_request", validation_message(error, NewEvaluation)) from None


async def _form(
    visitor: Visitor, request: Request, values: dict[str, str], error: ModelyardError | None = None
) -> Response:
    context, is_admin = visitor.context, visitor.key.role == "admin"
    await context.projection.catch_up()
    deployed = context.projection.select(SubmissionFilter("deployed", viewer=visitor.viewer), _OFFERED)
    chatting = [state for state in deployed if (uploaded := state.get(Uploaded)) and uploaded.kind == "chat"]
    datasets = await context.buckets.datasets.of(visitor.key.developer_uid)
    external = list(await context.buckets.judges.items()) if is_admin else []
    return render(
        request,
        "evaluate.html",
        values=values,
        error=error,
        models={state.submission_id: caption_of(state) for state in chatting},
        datasets=sorted({BUNDLED, *(dataset.name for dataset in datasets)}),
        judges=[*external, *(state.submission_id for state in deployed)],
    )
