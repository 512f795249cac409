"""What a request asks of a reply besides sampling, and the JSON schemas that enforce it. Pure."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from modelyard.inference.replies.marks import ToolMarks

Schema = dict[str, Any]
MAX_ENFORCED_CALLS = 16


class Options(NamedTuple):
    seed: int | None = None
    logit_bias: dict[int, float] | None = None
    top_logprobs: int | None = None
    """Asks for the log-probabilities of the answer's tokens, even at 0."""
    json_schema: Schema | None = None
    """Of the answer."""
    must_call: Sequence[str] = ()
    """The reply has to be calls to these tools."""
    parallel_calls: bool = True


def calls_schema(tools: Sequence[Schema], options: Options, marks: ToolMarks) -> Schema | None:
    """A list of calls, or one call. None if the model may write its calls as it likes."""
    functions = [tool["function"] for tool in tools]
    if options.must_call:
        functions = [function for function in functions if function["name"] in options.must_call]
    elif not any(function.get("strict") for function in functions):
        return None
    definitions, choices = {}, []
    for number, function in enumerate(functions):
        place = f"#/$defs/tool{number}"
        parameters = _closed(function.get("parameters") or {"properties": {}})
        if (moved := _moved(parameters, place)) != parameters:
            definitions[f"tool{number}"], parameters = moved, {"$ref": place}
        fields = {"name": {"const": function["name"]}, marks.arguments_key: parameters}
        choices.append(_closed({"properties": fields, "required": list(fields)}))
    call = {"anyOf": choices}
    if not (options.parallel_calls and marks.is_parallel):
        return call | {"$defs": definitions}
    return {"type": "array", "items": call, "minItems": 1, "maxItems": MAX_ENFORCED_CALLS, "$defs": definitions}


def _closed(schema: Schema) -> Schema:
    """A function that lists its parameters takes no others, unless it says so."""
    is_listed = "properties" in schema and not schema.keys() & {"allOf", "anyOf", "oneOf", "$ref"}
    own = {key: value for key, value in schema.items() if key not in ("$id", "$schema")}
    return ({"additionalProperties": False} if is_listed else {}) | own | {"type": "object"}


def _moved(schema: Any, place: str) -> Any:
    """References to a schema's own parts have to follow it to its place inside another."""
    if isinstance(schema, list):
        return [_moved(item, place) for item in schema]
    if not isinstance(schema, dict):
        return schema
    moved = {key: _moved(value, place) for key, value in schema.items()}
    if isinstance(target := schema.get("$ref"), str) and (target == "#" or target.startswith("#/")):
        moved["$ref"] = place + target[1:]
    return moved
