"""Replies and verdicts are stored under a hash of all that made them."""

import hashlib
import json

from pydantic_core import to_jsonable_python


def address_of(*parts: object) -> str:
    return hashlib.sha256(json.dumps(to_jsonable_python(parts), sort_keys=True).encode()).hexdigest()[:32]
