"""Decides how a model is prompted and sampled, from its chat template and the submission. Pure."""

from modelyard.domain.chat.formatter import PRESETS, Formatter
from modelyard.domain.submissions.recipe import Recipe
from modelyard.domain.submissions.submission import GenerationParams, Submission
from modelyard.errors import SubmissionError
from modelyard_uploader.findings import Description, OwnChat
from modelyard_uploader.planning.lengths import (
    REASONING_OUTPUT,
    fit_context,
    for_api,
    require_room_for_template,
    with_defaults,
    with_room_for_template,
)


def recipe_for(model: Description, chat: OwnChat, submission: Submission, notes: list[str]) -> Recipe:
    is_auto = submission.formatter == "auto"
    template = chat.template if is_auto else None
    notes += _remarks_on_prompt(chat, submission)
    formatter, preamble = _formatter(chat, submission)

    params = submission.generation_params
    if template or preamble is not None:
        params = with_defaults(params, stopping_words=[])
    is_api, needs_room = submission.preset == "api", is_auto and chat.reasons
    own_tokens = (chat.own_tokens or 0) if template else 0
    if is_api:
        params = for_api(params, model.context_limit, notes)
    else:
        params = with_defaults(params, max_output_tokens=REASONING_OUTPUT) if needs_room else params
        params = fit_context(with_room_for_template(params, own_tokens, notes), model.context_limit, notes)
    require_room_for_template(params, own_tokens)
    if chat.template and chat.template.reasoning_format:
        notes.append(_remark_on_reasoning(chat, params, is_api or needs_room))
    return Recipe(model.kind, "chat_template" if template else "formatter", formatter, preamble, chat.template, params)


def _formatter(chat: OwnChat, submission: Submission) -> tuple[Formatter, str | None]:
    """Where the template is in use, this is only the nearest formatter, for the record."""
    if isinstance(submission.formatter, Formatter):
        return submission.formatter, None
    if submission.formatter != "auto":
        return PRESETS[submission.formatter], None
    return (chat.style.formatter, chat.style.preamble) if chat.style else (PRESETS["plain"], None)


def _remarks_on_prompt(chat: OwnChat, submission: Submission) -> list[str]:
    """Refuses variables for a template that cannot be given them."""
    if submission.formatter != "auto":
        unused = "chat_template_kwargs has no effect, because a formatter was chosen."
        return [unused] if submission.chat_template_kwargs else []
    if chat.template:
        return chat.notes
    if submission.chat_template_kwargs:
        message = f"chat_template_kwargs cannot be applied to the model's chat template: {chat.unusable_because}."
        raise SubmissionError("template_failed", message, "Correct the variables or the template, or leave them out.")
    if chat.style is None:
        return [f"The formatter is `plain`, not the model's chat template: {chat.unusable_because}."]
    notes = [f"The formatter only approximates the model's chat template: {chat.unusable_because}."]
    if not chat.style.has_system_turn:
        notes.append("The chat template has no system turn of its own, so the memory is sent as a user's turn.")
    return notes


def _remark_on_reasoning(chat: OwnChat, params: GenerationParams, has_room: bool) -> str:
    when = "before it answers" if chat.reasons else "if `enable_thinking` is set"
    room = f"max_output_tokens ({params.max_output_tokens}) has to hold its reasoning and its answer"
    return f"The model reasons {when}, so {room}." + ("" if has_room else " The defaults are not raised for that.")
