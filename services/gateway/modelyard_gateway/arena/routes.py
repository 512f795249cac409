"""Battles, votes, the leaderboard and retirement."""

import asyncio
import uuid
from typing import Annotated

from fastapi import APIRouter, Body, Depends, Path, Query, Request, Response
from fastapi.security import APIKeyHeader
from pydantic import BaseModel, TypeAdapter

from modelyard.broker.buckets.rows import VOTING_TIME, OpenBattle
from modelyard.broker.rpc.retire import RETIRE_SUBJECT, Retirement, RetireRequest
from modelyard.domain.arena.battles import MAX_NAME, Battle, Winner
from modelyard.domain.chat.messages import Chat
from modelyard.domain.submissions.record import Record
from modelyard.domain.submissions.state import State
from modelyard.errors import ModelyardError, with_hint
from modelyard.inference.waking import in_battle
from modelyard_gateway.arena import leaderboard
from modelyard_gateway.arena.import_battles import MAX_BYTES, BattlesReport, Results, store_battles
from modelyard_gateway.arena.pairing import Pairing, pairing_of
from modelyard_gateway.arena.rotation import rotation_of
from modelyard_gateway.auth.roles import Admin, AdminOrApp, Caller, RequireRole
from modelyard_gateway.chat.guards import while_connected
from modelyard_gateway.context import Context
from modelyard_gateway.http.bodies import JsonBody, Route, also_takes, raw_body
from modelyard_gateway.http.errors import Refusal
from modelyard_gateway.records.tag_filters import TagFilters

router = APIRouter(tags=["Arena"], route_class=Route)
_RETIRE_TIMEOUT = 300
BattleId = Annotated[str, Path(max_length=MAX_NAME)]
# The old system's client sends its key to the leaderboard in a header of its own.
_OLD_HEADER = APIKeyHeader(name="developer_key", scheme_name="developer_key", auto_error=False)
Reader = Annotated[Caller, Depends(RequireRole("admin", "developer", "app", header=_OLD_HEADER.model.name))]


class BlindReplies(BaseModel):
    battle_id: str
    left: str
    right: str


class Vote(BaseModel, extra="forbid"):
    winner: Winner


class Outcome(BaseModel):
    battle_id: str
    left: str
    right: str
    winner: Winner
    counted: bool


def require_voter(caller: Caller) -> None:
    if not caller.context.settings.developers_vote:
        caller.require("admin", "app", to="battle or vote here")


class _RequireVoter(RequireRole):
    async def __call__(self, request: Request) -> Caller:
        require_voter(caller := await super().__call__(request))
        return caller


Voter = Annotated[Caller, Depends(_RequireVoter("admin", "developer", "app"))]


@router.post("/arena/chat")
async def start_battle(caller: Voter, request: Request, chat: JsonBody[Chat] = Chat()) -> BlindReplies:
    """Two models answer the chat, without their names and in random order."""
    context, pairing = caller.context, pairing_of(request)
    left, right = await pairing.pair()
    # All battles together have the share of one model.
    with context.chats.take(caller.key.key_id, "(battles)") as slot:
        replies = await while_connected(request, slot.run(_both_reply(context, pairing, (left, right), chat)))
    battle_id = uuid.uuid4().hex
    await context.buckets.open_battles.put(battle_id, OpenBattle(left=left.submission_id, right=right.submission_id))
    return BlindReplies(battle_id=battle_id, left=replies[0], right=replies[1])


async def _both_reply(context: Context, pairing: Pairing, pair: tuple[State, State], chat: Chat) -> list[str]:
    async def reply(state: State) -> str:
        try:
            with in_battle():
                return (await context.models.reply(state, chat, context.settings.chat_timeout)).model_output
        except ModelyardError as error:
            if error.code == "context_length_exceeded":
                # The model refuses it as its recipe asks, and can go on with other battles.
                message = "The chat is too long for one of the two models, so the battle is not counted."
                raise Refusal(error.code, message, "Send less, or start over.") from None
            pairing.exclude(state)
            cause = with_hint(error.message, error.hint)
            context.broker.journal.write(state.submission_id, "WARNING", f"It gave no reply in a battle. {cause}")
            # Not the cause, which may name the model.
            message = f"One of the two models gave no reply ({error.code}), so the battle is not counted."
            raise ModelyardError("battle_failed", message, "Ask again.") from None

    try:
        async with asyncio.TaskGroup() as group:
            replies = [group.create_task(reply(state)) for state in pair]
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
    return [task.result() for task in replies]


@router.post("/arena/battles/{battle_id}/vote")
async def vote(caller: Voter, request: Request, battle_id: BattleId, cast: JsonBody[Vote]) -> Outcome:
    """Decide a battle, and learn who fought it. The same vote again is answered, and not counted."""
    broker, winner = caller.context.broker, cast.winner
    fought = await caller.context.buckets.open_battles.get(battle_id)
    if fought is None:
        hint = f"A battle from /arena/chat is open for {VOTING_TIME // 3600} h."
        raise Refusal("not_found", f"There is no open battle {battle_id!r}.", hint)
    battle = Battle(fought.left, fought.right, winner)
    counted = await broker.battles.append(battle_id, battle)
    if not counted and (earlier := await broker.battles.get(battle_id)) != battle:
        message = f"This battle already has a vote{f', which was {earlier.winner}' if earlier else ''}."
        raise Refusal("already_voted", message, "Start another battle.")
    rotation_of(request).note_vote()
    return Outcome(battle_id=battle_id, **battle._asdict(), counted=counted)


class _LargeRoute(Route):
    limit = MAX_BYTES


async def import_battles(
    caller: AdminOrApp, body: Annotated[bytes, raw_body(Results, MAX_BYTES), Body()]
) -> BattlesReport:
    """Store results from your own app, each once. Rows that are wrong are named, and the others are stored."""
    return await store_battles(caller.context, body)


_AS_TEXT = also_takes("application/jsonl", "text/csv")
router.add_api_route(
    "/arena/battles", import_battles, methods=["POST"], openapi_extra=_AS_TEXT, route_class_override=_LargeRoute
)


@router.post("/arena/retire")
async def retire(caller: Admin, asked: JsonBody[RetireRequest] = RetireRequest()) -> list[Retirement]:
    """Apply the rules of retirement now, or say what they would do."""
    answer = await caller.context.ask("arena", RETIRE_SUBJECT, asked, _RETIRE_TIMEOUT)
    return TypeAdapter(list[Retirement]).validate_json(answer.data)


@router.get("/leaderboard", dependencies=[Depends(_OLD_HEADER)])
async def read_leaderboard(
    caller: Reader,
    request: Request,
    response: Response,
    tags: TagFilters,
    live: Annotated[bool, Query(description="Only models that are deployed now.")] = False,
    limit: Annotated[int, Query(ge=1, le=1000)] = 1000,
    offset: Annotated[int, Query(ge=0, le=10**9)] = 0,
) -> dict[str, Record]:
    """Records without logs: the rated, best first, and then the others, newest first."""
    names = (await leaderboard.ranked(caller, leaderboard.View(live, tags=tags), offset + limit + 1))[offset:]
    if len(names) > limit:
        response.headers["Link"] = f'<{request.url.include_query_params(offset=offset + limit)}>; rel="next"'
    return {record.submission_id: record for record in await leaderboard.entries(caller, names[:limit])}
