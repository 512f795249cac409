"""The blind side-by-side chat."""

from fastapi import APIRouter, Request, Response

from modelyard.domain.chat.messages import Chat
from modelyard_gateway.arena import routes as arena_routes
from modelyard_gateway.arena.pairing import pairing_of
from modelyard_gateway.http.bodies import JsonBody, Route
from modelyard_gateway.web.auth import Anyone
from modelyard_gateway.web.rendering import render

router = APIRouter(prefix="/ui/arena", route_class=Route)


@router.get("")
async def show(visitor: Anyone, request: Request) -> Response:
    arena_routes.require_voter(visitor)
    return render(request, "arena.html", contenders=len(await pairing_of(request).contenders()))


@router.post("/chat")
async def start_battle(visitor: Anyone, request: Request, chat: JsonBody[Chat]) -> arena_routes.BlindReplies:
    arena_routes.require_voter(visitor)
    return await arena_routes.start_battle(visitor, request, chat)


@router.post("/battles/{battle_id}/vote")
async def vote(
    visitor: Anyone, request: Request, battle_id: arena_routes.BattleId, cast: JsonBody[arena_routes.Vote]
) -> arena_routes.Outcome:
    arena_routes.require_voter(visitor)
    return await arena_routes.vote(visitor, request, battle_id, cast)
