"""Tags: a submitter's own notes on a submission, such as `lr=2e-3`. They are text, and no part of the recipe."""

import json
import re
from collections.abc import Iterable, Mapping
from typing import Annotated, NamedTuple

from pydantic import BeforeValidator

MAX_TAGS = 32
MAX_KEY_LENGTH = 64
MAX_VALUE_LENGTH = 256
_KEY = re.compile(rf"[A-Za-z0-9_][A-Za-z0-9_./-]{{0,{MAX_KEY_LENGTH - 1}}}")
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]")


class TagFilter(NamedTuple):
    key: str
    value: str | None
    """None matches any value."""

    def __str__(self) -> str:
        return self.key if self.value is None else f"{self.key}={self.value}"


def checked_tags(given: object) -> dict[str, str]:
    """A number or a switch becomes its text, and null is no tag. A ValueError reads as what follows `tags`."""
    if not isinstance(given, Mapping):
        raise ValueError("should be a mapping, such as {lr: 2e-3}")
    tags = {_checked_key(key): _checked_value(key, value) for key, value in given.items() if value is not None}
    if len(tags) > MAX_TAGS:
        raise ValueError(f"has {len(tags)} keys; the limit is {MAX_TAGS}")
    return tags


Tags = Annotated[dict[str, str], BeforeValidator(checked_tags)]


def read_tags(texts: Iterable[str]) -> dict[str, str]:
    """From `key=value` texts. A key alone is a tag with an empty value. Raises ValueError like `checked_tags`."""
    tags: dict[str, str] = {}
    for text in texts:
        key, _, value = (part.strip() for part in text.partition("="))
        if key in tags:
            raise ValueError(f"has the key {key[:80]!r} twice")
        tags[key] = value
    return checked_tags(tags)


def read_tag_filter(text: str) -> TagFilter:
    """`key=value`, or a key alone for any value. Raises ValueError like `checked_tags`."""
    [(key, value)] = read_tags([text]).items()
    return TagFilter(key, value if "=" in text else None)


def tag_texts(tags: Mapping[str, str] | None) -> list[str]:
    """As `read_tags` takes them."""
    return [f"{key}={value}" if value else key for key, value in (tags or {}).items()]


def _checked_key(key: object) -> str:
    if not (isinstance(key, str) and _KEY.fullmatch(key)):
        rule = f"a key has up to {MAX_KEY_LENGTH} letters, digits and _ . / -, and starts with a letter, a digit or _"
        raise ValueError(f"has the key {str(key)[:80]!r}, but {rule}")
    return key


def _checked_value(key: str, value: object) -> str:
    if not isinstance(value, str | int | float):
        raise ValueError(f"has a value for {key} that is neither text nor a number")
    text = value.strip() if isinstance(value, str) else json.dumps(value)
    if len(text) > MAX_VALUE_LENGTH:
        raise ValueError(f"has a value of {len(text)} characters for {key}; the limit is {MAX_VALUE_LENGTH}")
    if _CONTROL.search(text):
        raise ValueError(f"has a value for {key} that is not one line without control characters")
    return text
