"""Encrypts Hub tokens and the keys of external judges, with a key that is never stored in NATS."""

import base64
import hashlib
from typing import TypeVar

from cryptography.fernet import Fernet, InvalidToken, MultiFernet
from pydantic import SecretStr

from modelyard.broker.buckets.rows import StoredToken
from modelyard.errors import OutageError

Row = TypeVar("Row", bound=StoredToken)


class TokenCipher:
    """`keys` is MODELYARD_TOKEN_KEY. Its first key encrypts, and any of them decrypts."""

    def __init__(self, keys: SecretStr | None) -> None:
        digests = (
            [hashlib.sha256(key.strip().encode()).digest() for key in keys.get_secret_value().split(",")]
            if keys
            else []
        )
        self._keys = [Fernet(base64.urlsafe_b64encode(digest)) for digest in digests]

    def encrypted(self, row: Row) -> Row:
        """The row under the first key. It is unchanged if there is no key, or if none of the keys opens it."""
        if not self._keys or (row.is_encrypted and _opened(row, self._keys[:1]) is not None):
            return row
        if (token := _opened(row, self._keys)) is None:
            return row
        return row.model_copy(update={"token": self._keys[0].encrypt(token.encode()).decode(), "is_encrypted": True})

    def opens(self, row: StoredToken) -> bool:
        return _opened(row, self._keys) is not None

    def token_of(self, row: StoredToken, what: str = "A stored Hub token") -> str:
        if (token := _opened(row, self._keys)) is None:
            hint = "Set MODELYARD_TOKEN_KEY to the key that encrypted it, or send or store the token again."
            raise OutageError("token_unreadable", f"{what} cannot be decrypted with this key.", hint)
        return token


def _opened(row: StoredToken, keys: list[Fernet]) -> str | None:
    if not row.is_encrypted:
        return row.token
    try:
        return MultiFernet(keys).decrypt(row.token).decode() if keys else None
    except InvalidToken:
        return None
