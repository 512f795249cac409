"""An evaluation's page: its progress, its result and its replies, with the export and the blind votes."""

import asyncio
from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.responses import RedirectResponse
from pydantic import ValidationError

from modelyard.domain.evaluations.evaluation import Evaluation
from modelyard.domain.submissions.differences import among_few
from modelyard.domain.validation_messages import validation_message
from modelyard.errors import ModelyardError
from modelyard_gateway.evaluations import routes as evaluation_routes
from modelyard_gateway.evaluations.agreement import agreement_of
from modelyard_gateway.evaluations.export import Format, export_pairs
from modelyard_gateway.evaluations.lookup import own_evaluation
from modelyard_gateway.evaluations.paging import Order, StillSorting, page_of_pairs
from modelyard_gateway.evaluations.pair_routes import Candidate, Offset, own_pairs
from modelyard_gateway.evaluations.pairs import StoredPairs
from modelyard_gateway.evaluations.votes import BallotVote, cast_vote, next_ballot, stored_votes
from modelyard_gateway.http.bodies import Route
from modelyard_gateway.http.errors import Refusal
from modelyard_gateway.records.build_record import record_of
from modelyard_gateway.web.auth import AdminOrDeveloper, Visitor
from modelyard_gateway.web.charts import Scale
from modelyard_gateway.web.rendering import HEADERS, evaluation_page_of, render

router = APIRouter(prefix="/ui/evaluations/{evaluation_id}", route_class=Route)
_PAGE = 10
_NOT_IN_REPLIES = ("replicas", "dedicated")
_PATIENCE = 1
"""Seconds after which the page comes without its replies. It asks again by itself."""


@router.get("")
async def show(
    visitor: AdminOrDeveloper,
    request: Request,
    evaluation_id: str,
    model: Candidate = None,
    order: Order = "worst",
    offset: Offset = 0,
) -> Response:
    evaluation = await own_evaluation(visitor, evaluation_id)
    states = await asyncio.gather(*map(visitor.context.broker.events.state, evaluation.models))
    records = [record_of(state, None) for state in states if state.exists and visitor.key.sees(state)]
    return render(
        request,
        "evaluation.html",
        evaluation=evaluation,
        scale=Scale([0, 1], 6, 194),
        differences=among_few([record.model_dump(mode="json") for record in records], _NOT_IN_REPLIES),
        records={record.submission_id: record for record in records},
        order=order,
        offset=offset,
        size=_PAGE,
        **await _replies(visitor, evaluation, model, order, offset),
    )


async def _replies(
    visitor: Visitor, evaluation: Evaluation, model: str | None, order: Order, offset: int
) -> dict[str, Any]:
    """The result is still shown if its replies cannot be. While it runs, the pairs would move under the reader."""
    values: dict[str, Any] = {"page": None, "problem": None, "is_sorting": False}
    if evaluation.is_open or evaluation.result is None:
        return values
    try:
        stored = await StoredPairs.open(visitor.context, evaluation)
        page = await page_of_pairs(stored, model, order, offset, _PAGE, _PATIENCE)
        agreement = agreement_of(await stored_votes(stored))
    except StillSorting:
        return values | {"is_sorting": True}
    except ModelyardError as error:
        return values | {"problem": error}
    return values | {"page": page, "candidates": list(stored.counts), "agreement": agreement}


@router.get("/cancel")
async def confirm_cancelling(visitor: AdminOrDeveloper, request: Request, evaluation_id: str) -> Response:
    evaluation = await own_evaluation(visitor, evaluation_id)
    if not evaluation.is_open:
        return RedirectResponse(evaluation_page_of(evaluation_id), 303)
    return render(request, "cancel_evaluation.html", evaluation=evaluation)


@router.post("/cancel")
async def cancel(visitor: AdminOrDeveloper, evaluation_id: str) -> Response:
    await evaluation_routes.cancel_evaluation(visitor, evaluation_id)
    return RedirectResponse(evaluation_page_of(evaluation_id), 303)


@router.get("/export")
async def export(visitor: AdminOrDeveloper, evaluation_id: str, format: Format = "csv", all: bool = False) -> Response:
    response = await export_pairs(await own_pairs(visitor, evaluation_id), None, format, all)
    response.headers.update(HEADERS)
    return response


@router.get("/vote")
async def show_ballot(visitor: AdminOrDeveloper, request: Request, evaluation_id: str) -> Response:
    stored = await own_pairs(visitor, evaluation_id)
    return await _voting_page(request, stored, ballot=await next_ballot(visitor, stored), counted=None)


@router.post("/vote")
async def vote(visitor: AdminOrDeveloper, request: Request, evaluation_id: str) -> Response:
    stored = await own_pairs(visitor, evaluation_id)
    try:
        cast = BallotVote.model_validate({name: visitor.form.get(name) for name in BallotVote.model_fields})
    except ValidationError as error:
        raise Refusal("invalid_request", validation_message(error, BallotVote), "Ask for the next pair.") from None
    return await _voting_page(request, stored, ballot=None, counted=await cast_vote(visitor, stored, cast))


async def _voting_page(request: Request, stored: StoredPairs, **values: object) -> Response:
    evaluation, agreement = stored.evaluation, agreement_of(await stored_votes(stored))
    about = {"evaluation_id": evaluation.evaluation_id, "criteria": evaluation.criteria}
    return render(request, "vote.html", agreement=agreement, **about, **values)
