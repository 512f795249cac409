"""Routes for API keys."""

from fastapi import APIRouter
from pydantic import BaseModel

from modelyard.domain.keys import Key, NewKey, Quota
from modelyard_gateway.auth import sessions
from modelyard_gateway.auth.roles import Admin, Anyone
from modelyard_gateway.http.bodies import JsonBody, Route
from modelyard_gateway.http.errors import Refusal

router = APIRouter(prefix="/keys", tags=["Keys"], route_class=Route)


class CreatedKey(Key, frozen=True):
    key: str


class SignInLink(BaseModel):
    path: str


@router.post("")
async def create_key(caller: Admin, wanted: JsonBody[NewKey]) -> CreatedKey:
    """Make a key. Its secret, `key`, is given only this once."""
    key, secret = await caller.context.buckets.keys.create(wanted)
    return CreatedKey(**dict(key), key=secret)


@router.get("")
async def list_keys(caller: Admin) -> list[Key]:
    """All keys but the one in the settings, revoked ones too."""
    return await caller.context.buckets.keys.all()


@router.get("/me")
async def read_own_key(caller: Anyone) -> Key:
    """The role and the quota of the key that asks."""
    return caller.key


@router.post("/me/link")
async def create_link(caller: Anyone) -> SignInLink:
    """A path on this gateway that signs a browser in with the key that asks. It works once, within a day."""
    return SignInLink(path=f"/ui/sign-in?link={await sessions.start(caller.context, caller.key, is_link=True)}")


@router.put("/{key_id}/quota")
async def set_quota(caller: Admin, key_id: str, quota: JsonBody[Quota] = Quota()) -> Key:
    """Replace a key's quota. What is live already stays."""
    return _found(await caller.context.buckets.keys.limit(key_id, quota), key_id)


@router.delete("/{key_id}")
async def revoke_key(caller: Admin, key_id: str) -> Key:
    """End a key, from the next request on. Its submissions stay."""
    return _found(await caller.context.buckets.keys.revoke(key_id), key_id)


def _found(key: Key | None, key_id: str) -> Key:
    if key is None:
        # No more than an id has, in case a secret was given by mistake.
        raise Refusal("not_found", f"There is no key with the id {key_id[:12]!r}.", "See `modelyard keys list`.")
    return key
