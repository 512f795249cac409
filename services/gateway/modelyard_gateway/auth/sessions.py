"""Browsers' sessions, and the links that start one. Both stand for a key, and end with it."""

import secrets
import time

from modelyard.broker.buckets.keys import digest_of
from modelyard.broker.buckets.rows import SESSION_TIME, Session
from modelyard.domain.keys import ROOT, Key
from modelyard_gateway.context import Context

_LINK_TIME = 86400


async def start(context: Context, key: Key, *, is_link: bool = False) -> str:
    """The token for the cookie or the link. Only its hash is stored."""
    token, until = secrets.token_urlsafe(32), time.time() + (_LINK_TIME if is_link else SESSION_TIME)
    row = Session(key_id=key.key_id, is_link=is_link, until=until, seal=_seal(context, token, key.key_id))
    await context.buckets.sessions.put(digest_of(token), row)
    return token


async def key_of(context: Context, token: str) -> Key | None:
    row = await context.buckets.sessions.get(digest_of(token))
    return await _key(context, token, row) if row and not row.is_link else None


async def redeem(context: Context, token: str) -> Key | None:
    """A link works once."""
    taken: Session | None = None

    def take(old: Session | None) -> Session | None:
        nonlocal taken
        taken = old if old and old.is_link else None
        return None if taken else old

    await context.buckets.sessions.change(digest_of(token), take)
    return await _key(context, token, taken) if taken else None


async def end(context: Context, token: str) -> None:
    await context.buckets.sessions.delete(digest_of(token))


async def _key(context: Context, token: str, row: Session) -> Key | None:
    if row.until < time.time() or row.seal != _seal(context, token, row.key_id):
        return None
    key = ROOT if row.key_id == ROOT.key_id else await context.buckets.keys.get(row.key_id)
    return None if key is None or key.revoked else key


def _seal(context: Context, token: str, key_id: str) -> str:
    """The key in the settings has no row to revoke, so its sessions end when it is changed."""
    return digest_of(f"{token} {context.admin_key}") if key_id == ROOT.key_id else ""
