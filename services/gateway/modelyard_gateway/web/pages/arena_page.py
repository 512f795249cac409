"""The blind side-by-side chat."""

from fastapi import APIRouter, Request, Response

from modelyard_gateway.arena import routes as arena_routes
from modelyard_gateway.arena.pairing import pairing_of
from modelyard_gateway.web.auth import Anyone
from modelyard_gateway.web.rendering import render

router = APIRouter(prefix="/ui/arena")


@router.get("")
async def show(visitor: Anyone, request: Request) -> Response:
    arena_routes.require_voter(visitor)
    return render(request, "arena.html", contenders=len(await pairing_of(request).contenders()))


@router.post("/chat")
async def start_battle(visitor: Anyone, request: Request) -> arena_routes.BlindReplies:
    return await arena_routes.start_battle(visitor, request)


@router.post("/battles/{battle_id}/vote")
async def vote(visitor: Anyone, request: Request, battle_id: arena_routes.BattleId) -> arena_routes.Outcome:
    return await arena_routes.vote(visitor, battle_id, request)
