"""What a request may ask of an engine besides sampling, and the limits that keep it from harming the engine."""

import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from modelyard.domain import vllm_release

MAX_TOP_LOGPROBS = 20
MAX_LOGIT_BIASES = vllm_release.MAX_LOGIT_BIASES
"""vLLM finds out that there are more only in its worker, which then exits."""
MAX_SCHEMA_CHARACTERS = 2**16
"""Of a schema as compact JSON. vLLM has no such limit of its own."""
MAX_COUNTED_ITEMS = 100_000
"""All `minItems` and `maxItems` of a schema together. llguidance 1.7 takes memory for each item, without a limit."""
MAX_NESTING = 64
MAX_REFERENCE_DEPTH = 800
"""llguidance follows a chain of `$ref` by recursion, and some 1,500 levels overflow its stack and end the engine."""

# vLLM prefers xgrammar and turns to llguidance for what that refuses; 0.32 then keeps its first choice for good.
# xgrammar refuses this first line, so every request goes to llguidance, and an engine needs no flag.
_GRAMMAR = "%llguidance {}\nstart: %json "
# Where any white space is allowed, a weak model writes it for ever.
_SPACING = {"x-guidance": {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}}
_TOO_DEEP = f"The JSON schema is nested more than {MAX_NESTING} levels deep."

_Entry = tuple[str | int, Any, int]
"""A key, its value and its depth."""


class Decoding(NamedTuple):
    """An engine is sent only what differs from the defaults."""

    json_schema: dict[str, Any] | None = None
    """The text has to be JSON of this schema, unless a stopping word or the limit on tokens ends it."""
    logit_bias: dict[int, float] | None = None
    top_logprobs: int | None = None
    """At most `MAX_TOP_LOGPROBS`. Asks for the token ids too, even at 0."""
    special_tokens: bool = False
    """Keep special tokens in the text, except the one that ends it."""


def request_fields(decoding: Decoding) -> dict[str, Any]:
    """The fields of /v1/completions. Raises ValueError past a limit."""
    fields: dict[str, Any] = {}
    if decoding.json_schema is not None:
        fields["structured_outputs"] = {"grammar": _grammar(decoding.json_schema)}
    if biases := decoding.logit_bias:
        if len(biases) > MAX_LOGIT_BIASES:
            raise ValueError(f"logit_bias has {len(biases):,} tokens, and the limit is {MAX_LOGIT_BIASES:,}.")
        fields["logit_bias"] = {str(token): bias for token, bias in biases.items()}
    if decoding.top_logprobs is not None:
        fields |= {"logprobs": decoding.top_logprobs, "return_tokens_as_token_ids": True}
    if decoding.special_tokens:
        fields["skip_special_tokens"] = False
    return fields


def _grammar(schema: dict[str, Any]) -> str:
    try:
        text = json.dumps(schema | _SPACING, separators=(",", ":"))
    except RecursionError:
        raise ValueError(_TOO_DEEP) from None
    if len(text) > MAX_SCHEMA_CHARACTERS:
        raise ValueError(f"The JSON schema has {len(text):,} characters, and the limit is {MAX_SCHEMA_CHARACTERS:,}.")
    entries = list(_entries(schema, 1))
    counts = [value for key, value, _ in entries if key in ("minItems", "maxItems") and isinstance(value, int | float)]
    if sum(min(abs(count), MAX_COUNTED_ITEMS + 1) for count in counts) > MAX_COUNTED_ITEMS:
        raise ValueError(f"The JSON schema's minItems and maxItems add up to more than {MAX_COUNTED_ITEMS:,}.")
    if _reference_depth(entries) > MAX_REFERENCE_DEPTH:
        raise ValueError(f"The JSON schema has too many $ref: their depths add up to over {MAX_REFERENCE_DEPTH:,}.")
    return _GRAMMAR + text


def _reference_depth(entries: list[_Entry]) -> int:
    """A chain of references passes each target at most once, so none is deeper than this."""
    references = sorted((depth, value) for key, value, depth in entries if key == "$ref" and isinstance(value, str))
    # Below an id, the same reference has another target.
    if any(key in ("$id", "id") and isinstance(value, str) and depth > 1 for key, value, depth in entries):
        return sum(depth for depth, _ in references)
    return sum({target: depth for depth, target in references}.values())


def _entries(node: dict[str, Any] | list[Any], depth: int) -> Iterator[_Entry]:
    if depth > MAX_NESTING:
        raise ValueError(_TOO_DEEP)
    for key, value in node.items() if isinstance(node, dict) else enumerate(node):
        yield key, value, depth
        if isinstance(value, dict | list):
            yield from _entries(value, depth + 1)
