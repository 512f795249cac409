"""The lengths that the checker asks for. Pure.

A recipe's lengths are usually those of its chats. In a shared context they are only limits, which few chats come near.
"""

from dataclasses import replace

from modelyard.domain.submissions.events import Uploaded
from modelyard.domain.submissions.state import State
from modelyard.domain.submissions.submission import GenerationParams

# Those of the default recipe, so that the figures of both can be compared.
_USUAL = GenerationParams()
_SCORED_ANSWER = 256
_SCORED_REASONING = 2048


def for_profile(uploaded: Uploaded) -> GenerationParams:
    """Its input and its output fit in the context together."""
    params = _capped(uploaded.generation_params, _USUAL.max_input_tokens, _USUAL.max_output_tokens)
    return params.model_copy(update={"max_output_tokens": params.output_limit(params.max_input_tokens)})


def for_stress(uploaded: Uploaded, shortest_prompt: int) -> GenerationParams:
    """A template's own text cannot be truncated, so it gets room. The check need not wait for the end of reasoning."""
    params = _capped(uploaded.generation_params, shortest_prompt + _USUAL.max_input_tokens, _USUAL.max_output_tokens)
    short = {"max_output_tokens": min(params.max_output_tokens, _USUAL.max_output_tokens)}
    return params.model_copy(update=short) if _may_reason(uploaded) else params


def for_score(uploaded: Uploaded) -> GenerationParams:
    """Its chats are short."""
    own = uploaded.generation_params
    return _capped(own, own.max_input_tokens, _SCORED_REASONING if _may_reason(uploaded) else _SCORED_ANSWER)


def with_params(state: State, params: GenerationParams) -> State:
    """The submission as if it had these parameters, to be sent down the path that its chats take."""
    uploaded = state.require(Uploaded).model_copy(update={"generation_params": params})
    return replace(state, events={**state.events, Uploaded.event_name: uploaded})


def _capped(own: GenerationParams, prompt: int, output: int) -> GenerationParams:
    """A chat of the checker's that is too long says nothing about the model, so it is truncated and never refused."""
    params = own.model_copy(update={"overflow": None})
    if own.context_length == own.max_input_tokens + own.max_output_tokens:
        return params
    params = params.model_copy(update={"max_output_tokens": min(own.max_output_tokens, output)})
    return params.model_copy(update={"max_input_tokens": min(params.input_limit, prompt)})


def _may_reason(uploaded: Uploaded) -> bool:
    template = uploaded.recipe.template_in_use
    return bool(template and template.reasoning_format)
