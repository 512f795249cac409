"""Routes that read and export an evaluation's pairs of replies, and that take blind votes on them."""

from typing import Annotated

from fastapi import APIRouter, Query
from fastapi.responses import StreamingResponse

from modelyard.domain.evaluations.dataset import MAX_ROWS
from modelyard_gateway.auth.roles import AdminOrDeveloper, Caller
from modelyard_gateway.evaluations.agreement import Agreement, agreement_of
from modelyard_gateway.evaluations.export import MEDIA_TYPES, ExportedPair, Format, export_pairs
from modelyard_gateway.evaluations.lookup import own_evaluation
from modelyard_gateway.evaluations.paging import MAX_PAGE, Order, PairPage, page_of_pairs
from modelyard_gateway.evaluations.pairs import StoredPairs
from modelyard_gateway.evaluations.votes import (
    BallotVote,
    CountedVote,
    NextBallot,
    cast_vote,
    next_ballot,
    stored_votes,
)
from modelyard_gateway.http.bodies import JsonBody, Route

router = APIRouter(prefix="/evaluations/{evaluation_id}", tags=["Evaluations"], route_class=Route)
Candidate = Annotated[str | None, Query(max_length=256, description="A candidate's id.")]
Offset = Annotated[int, Query(ge=0, le=MAX_ROWS)]


async def own_pairs(caller: Caller, evaluation_id: str) -> StoredPairs:
    return await StoredPairs.open(caller.context, await own_evaluation(caller, evaluation_id))


@router.get("/pairs")
async def read_pairs(
    caller: AdminOrDeveloper,
    evaluation_id: str,
    model: Candidate = None,
    order: Order = "worst",
    offset: Offset = 0,
    limit: Annotated[int, Query(ge=1, le=MAX_PAGE)] = 20,
) -> PairPage:
    """A candidate's replies beside the baseline's, with the worst regressions first. By default the best one's."""
    return await page_of_pairs(await own_pairs(caller, evaluation_id), model, order, offset, limit)


@router.get(
    "/export",
    response_class=StreamingResponse,
    responses={200: {"model": ExportedPair, "content": {media_type: {} for media_type in MEDIA_TYPES.values()}}},
)
async def export_evaluation(
    caller: AdminOrDeveloper,
    evaluation_id: str,
    format: Format = "jsonl",
    model: Candidate = None,
    all: Annotated[bool, Query(description="Also the pairs that have no verdict.")] = False,
) -> StreamingResponse:
    """Each pair that has a verdict, as a line of JSON or a row of CSV. By default those of all candidates."""
    return await export_pairs(await own_pairs(caller, evaluation_id), model, format, all)


@router.get("/ballot")
async def read_ballot(caller: AdminOrDeveloper, evaluation_id: str) -> NextBallot:
    """A random pair on which this key has not voted, without the models' names."""
    return NextBallot(ballot=await next_ballot(caller, await own_pairs(caller, evaluation_id)))


@router.post("/votes")
async def vote_on_pair(caller: AdminOrDeveloper, evaluation_id: str, cast: JsonBody[BallotVote]) -> CountedVote:
    """Vote on a ballot, and learn the models and the judge's verdict. It changes no rating."""
    return await cast_vote(caller, await own_pairs(caller, evaluation_id), cast)


@router.get("/agreement")
async def read_agreement(caller: AdminOrDeveloper, evaluation_id: str) -> Agreement:
    """How often the judge chose the reply that the voters chose."""
    return agreement_of(await stored_votes(await own_pairs(caller, evaluation_id)))
