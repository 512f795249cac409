"""Chooses the generation parameters that the submitter left open, and fits their lengths to the model. Pure."""

from typing import Any

from modelyard.domain.submissions.submission import MAX_CONTEXT_TOKENS, MAX_OUTPUT_TOKENS, GenerationParams
from modelyard.errors import SubmissionError

API_CONTEXT = 8192
REASONING_OUTPUT = 2048
LONG_TEMPLATE = 768
"""A template with more tokens of its own leaves less than a quarter of the usual input for the chat."""
_LENGTHS = ("max_input_tokens", "max_output_tokens", "max_context_tokens")


def with_defaults(params: GenerationParams, **defaults: Any) -> GenerationParams:
    """The result still knows which values were chosen."""
    chosen = params.model_fields_set
    values = dict(params) | {name: value for name, value in defaults.items() if name not in chosen}
    return GenerationParams.model_construct(set(chosen), **values)


def for_api(params: GenerationParams, limit: int | None, notes: list[str]) -> GenerationParams:
    """Input and output share one context, which is made longer if a chosen length needs that."""
    chosen = {name: getattr(params, name) for name in _LENGTHS if name in params.model_fields_set}
    if limit and (too_long := [f"{name} is {value}" for name, value in chosen.items() if value > limit]):
        raise _too_short(" and ".join(too_long), limit)
    context = params.max_context_tokens or max(API_CONTEXT, params.context_length)
    if limit and context > limit:
        context = limit
        notes.append(f"max_context_tokens is lowered to {limit}, which is the model's context.")
    return with_defaults(
        params,
        best_of=1,
        overflow="refuse",
        stopping_words=[],
        max_context_tokens=min(context, MAX_CONTEXT_TOKENS),
        max_input_tokens=min(context, MAX_CONTEXT_TOKENS),
        max_output_tokens=min(context, MAX_OUTPUT_TOKENS),
    )


def with_room_for_template(params: GenerationParams, own_tokens: int, notes: list[str]) -> GenerationParams:
    if own_tokens <= LONG_TEMPLATE or "max_input_tokens" in params.model_fields_set:
        return params
    notes.append(f"The chat template has {own_tokens} tokens of its own, which are added to max_input_tokens.")
    return with_defaults(params, max_input_tokens=params.max_input_tokens + own_tokens)


def require_room_for_template(params: GenerationParams, own_tokens: int) -> None:
    if own_tokens > params.input_limit:
        message = f"The chat template takes {own_tokens} tokens for the shortest chat, and {params.input_limit} fit."
        raise SubmissionError("context_too_short", message, "Raise max_input_tokens, or choose a formatter.")


def fit_context(params: GenerationParams, limit: int | None, notes: list[str]) -> GenerationParams:
    """Lower default lengths to fit the model's context. A length that the submitter chose is never changed."""
    if limit is None or params.context_length <= limit:
        return params
    lengths = {"max_input_tokens": params.max_input_tokens, "max_output_tokens": params.max_output_tokens}
    free = lengths.keys() - params.model_fields_set
    if "max_output_tokens" in free:
        room = limit // 2 if "max_input_tokens" in free else limit - params.max_input_tokens
        lengths["max_output_tokens"] = min(params.max_output_tokens, room)
    if "max_input_tokens" in free:
        lengths["max_input_tokens"] = limit - lengths["max_output_tokens"]
    if min(lengths.values()) < 1 or sum(lengths.values()) > limit:
        asked = f"max_input_tokens ({params.max_input_tokens}) and max_output_tokens ({params.max_output_tokens})"
        raise _too_short(f"{asked} come to {params.context_length}", limit)
    lowered = {name: value for name, value in lengths.items() if value != getattr(params, name)}
    notes += [f"{name} is lowered to {value}, to fit a context of {limit}." for name, value in lowered.items()]
    return params.model_copy(update=lowered)


def _too_short(asked: str, limit: int) -> SubmissionError:
    message = f"{asked}, but the model's context holds {limit} tokens."
    return SubmissionError("context_too_short", message, "Lower them, or leave them out to have them fitted.")
