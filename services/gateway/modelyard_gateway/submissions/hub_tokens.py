"""Stores Hub tokens encrypted, and encrypts those that were stored in plain text or with an earlier key."""

from typing import Any

from modelyard.broker.buckets.bucket import Bucket
from modelyard.broker.buckets.hub_tokens import Row
from modelyard_gateway.context import Context

# An older uploader would send the encrypted text to the Hub.
_FIRST_VERSION_THAT_DECRYPTS = 2


async def _may_encrypt(context: Context) -> bool:
    return bool(context.settings.token_key) and not await context.older_services(_FIRST_VERSION_THAT_DECRYPTS)


async def store_token(context: Context, bucket: Bucket[Row], name: str, row: Row) -> None:
    await bucket.put(name, context.cipher.encrypted(row) if await _may_encrypt(context) else row)


async def encrypt_stored_tokens(context: Context) -> None:
    buckets: list[Bucket[Any]] = [context.buckets.tokens, context.buckets.credentials, context.buckets.judges]
    for bucket in buckets if await _may_encrypt(context) else []:
        for name in await bucket.items():
            await bucket.change(name, lambda row: row and context.cipher.encrypted(row))
