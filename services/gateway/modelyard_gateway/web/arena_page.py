"""The blind side-by-side chat."""

from fastapi import APIRouter, Request, Response

from modelyard_gateway import arena_routes
from modelyard_gateway.web.rendering import render
from modelyard_gateway.web.visitors import Anyone

router = APIRouter(prefix="/ui/arena")


@router.get("")
async def show(visitor: Anyone, request: Request) -> Response:
    arena_routes.require_voter(visitor)
    return render(request, "arena.html", contenders=len(await visitor.context.pairing.contenders()))


@router.post("/chat")
async def start_battle(visitor: Anyone, request: Request) -> arena_routes.BlindReplies:
    return await arena_routes.start_battle(visitor, request)


@router.post("/battles/{battle_id}/vote")
async def vote(visitor: Anyone, request: Request, battle_id: arena_routes.BattleId) -> arena_routes.Outcome:
    return await arena_routes.vote(visitor, battle_id, request)
