"""Stored API keys. Each request reads its key's row, so a revocation holds from the next one on every gateway."""

import hashlib
import hmac
import re
import secrets
from collections.abc import Awaitable, Callable
from datetime import UTC, datetime

from pydantic import BaseModel

from modelyard.broker.buckets.bucket import Bucket
from modelyard.domain.keys import Key, NewKey, Quota
from modelyard.domain.submissions.events import ADMIN

_ID = "[0-9a-f]{12}"
_SECRET = re.compile(rf"my_({_ID})_[\w-]{{43}}", re.ASCII)


class StoredKey(BaseModel, frozen=True):
    key: Key
    sha256: str
    """The secret is 256 random bits, so a slow or salted hash would add nothing."""


def digest_of(secret: str) -> str:
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()


class Keys:
    def __init__(self, bucket: Bucket[StoredKey]) -> None:
        self._bucket = bucket
        self.row, self.rows, self.version = bucket.get, bucket.items, bucket.version

    async def create(self, wanted: NewKey) -> tuple[Key, str]:
        """The key and its secret, which is not kept."""
        key_id, name = secrets.token_hex(6), wanted.name.strip()
        secret, developer = f"my_{key_id}_{secrets.token_urlsafe(32)}", ADMIN if wanted.role == "admin" else name
        now = datetime.now(UTC)
        key = Key(key_id=key_id, name=name, role=wanted.role, developer_uid=developer, quota=wanted.quota, created=now)
        await self._bucket.put(key_id, StoredKey(key=key, sha256=digest_of(secret)))
        return key, secret

    async def of_secret(
        self, secret: str, read: Callable[[str], Awaitable[StoredKey | None]] | None = None
    ) -> Key | None:
        """`read` replaces the plain read of the key's row."""
        row = await (read or self.row)(match[1]) if (match := _SECRET.fullmatch(secret)) else None
        return row.key if row and hmac.compare_digest(row.sha256, digest_of(secret)) else None

    async def get(self, key_id: str) -> Key | None:
        row = await self._bucket.get(key_id)
        return row.key if row else None

    async def all(self) -> list[Key]:
        return sorted((row.key for row in (await self._bucket.items()).values()), key=lambda key: str(key.created))

    async def revoke(self, key_id: str) -> Key | None:
        """Its row stays, to say whose it was."""
        key = await self.get(key_id) if re.fullmatch(_ID, key_id) else None
        return key if key is None or key.revoked else await self._update(key_id, revoked=datetime.now(UTC))

    async def limit(self, key_id: str, quota: Quota) -> Key | None:
        return await self._update(key_id, quota=quota) if re.fullmatch(_ID, key_id) else None

    async def _update(self, key_id: str, **fields: object) -> Key | None:
        row = await self._bucket.change(
            key_id, lambda old: old and StoredKey(key=old.key.model_copy(update=fields), sha256=old.sha256)
        )
        return row.key if row else None
