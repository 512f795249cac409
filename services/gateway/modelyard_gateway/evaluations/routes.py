"""Routes that start, read, cancel and delete evaluations, and that act on a verdict."""

from typing import Annotated

from fastapi import APIRouter, Query
from pydantic import BaseModel, Field

from modelyard.broker.rpc.retire import Retirement
from modelyard.domain.evaluations.evaluation import MAX_CANDIDATES, Evaluation, EvaluationStatus, NewEvaluation
from modelyard.domain.submissions.submission import Count
from modelyard_gateway.auth.roles import AdminOrDeveloper
from modelyard_gateway.evaluations.create import create_evaluation
from modelyard_gateway.evaluations.keep import keep_best
from modelyard_gateway.evaluations.lookup import own_evaluation, own_evaluations
from modelyard_gateway.http.bodies import JsonBody, Route
from modelyard_gateway.http.errors import Refusal

router = APIRouter(prefix="/evaluations", tags=["Evaluations"], route_class=Route)


class Keep(BaseModel, extra="forbid"):
    top: Count = Field(ge=1, le=MAX_CANDIDATES)
    dry_run: bool = False


class DeletedEvaluation(BaseModel):
    evaluation_id: str


@router.post("")
async def evaluate(caller: AdminOrDeveloper, asked: JsonBody[NewEvaluation]) -> Evaluation:
    """Start comparing models on a dataset. It waits for those that are still pending."""
    created = await create_evaluation(caller, asked)
    return await own_evaluation(caller, created.evaluation_id)


@router.get("")
async def list_evaluations(
    caller: AdminOrDeveloper, status: EvaluationStatus | None = None, limit: Annotated[int, Query(ge=1, le=1000)] = 100
) -> list[Evaluation]:
    """Evaluations, newest first. A developer gets their own."""
    return [one for one in await own_evaluations(caller) if status in (None, one.status)][:limit]


@router.get("/{evaluation_id}")
async def read_evaluation(caller: AdminOrDeveloper, evaluation_id: str) -> Evaluation:
    """What was asked, its progress, and its result so far."""
    return await own_evaluation(caller, evaluation_id)


@router.post("/{evaluation_id}/cancel")
async def cancel_evaluation(caller: AdminOrDeveloper, evaluation_id: str) -> Evaluation:
    """Stop it. The replies and verdicts that it has stored stay, and one that has ended is not changed."""
    await own_evaluation(caller, evaluation_id)
    await caller.context.buckets.evaluations.cancel(evaluation_id)
    return await own_evaluation(caller, evaluation_id)


@router.delete("/{evaluation_id}")
async def delete_evaluation(caller: AdminOrDeveloper, evaluation_id: str) -> DeletedEvaluation:
    """Forget one that has ended. Its replies and verdicts belong to its dataset, and stay."""
    if (await own_evaluation(caller, evaluation_id)).is_open:
        raise Refusal("evaluation_unfinished", f"{evaluation_id} has not ended.", "Cancel it first.")
    await caller.context.buckets.evaluations.delete(evaluation_id)
    return DeletedEvaluation(evaluation_id=evaluation_id)


@router.post("/{evaluation_id}/keep")
async def keep(caller: AdminOrDeveloper, evaluation_id: str, asked: JsonBody[Keep]) -> list[Retirement]:
    """Deactivate the caller's candidates that are clearly behind at least `top` live models."""
    return await keep_best(caller, await own_evaluation(caller, evaluation_id), asked.top, asked.dry_run)
