"""A submission as the text of a form's inputs, and back. Pure."""

import json
import re
from typing import Any

from pydantic import ValidationError

from modelyard.domain.chat.conversation import Conversation, Role
from modelyard.domain.chat.formatter import PLACEHOLDERS, PRESETS, Formatter, parse_template
from modelyard.domain.submissions.submission import GenerationParams, Submission
from modelyard.domain.validation_messages import validation_messages_by_field
from modelyard.parsing.submissions import KWARGS, SubmitRequest, read_value

Values = dict[str, str]
CUSTOM = "custom"
_PARAMS = tuple(GenerationParams.model_fields)
_PLAIN = tuple(name for name in SubmitRequest.model_fields if name not in ("formatter", "generation_params"))
_STRUCTURED = ("stopping_words", "reward_formatter", "engine_args", "evaluate", KWARGS)
_ESCAPES = {"\\": "\\\\", "\n": "\\n", "\r": "\\r", "\t": "\\t"}
_SAMPLE = (
    ("memory_template", "A cheerful guide to Lisbon."),
    ("prompt_template", "They meet at the station."),
    ("user_template", "Where should I start?"),
    ("bot_template", "Up at the castle."),
    ("user_template", "Is it far?"),
    ("response_template", ""),
)
_ROLES: dict[str, Role] = {"memory_template": "system", "user_template": "user", "bot_template": "assistant"}
SAMPLE_CHAT = Conversation([{"role": _ROLES[name], "content": text} for name, text in _SAMPLE if name in _ROLES])
LEFT_TO_PRESET = ("best_of", "max_input_tokens", "max_output_tokens")
"""With a preset these start empty, because the usual defaults would not be the ones in effect."""


class FormError(Exception):
    def __init__(self, problems: Values) -> None:
        self.problems = problems
        """By input; under the empty name, of the whole form."""


def _text(value: object) -> str:
    if value is None or isinstance(value, str):
        return value or ""
    return json.dumps(value, ensure_ascii=False)


def template_values(formatter: Formatter) -> Values:
    """On one line each, where a closing newline can be seen."""
    values = {name: getattr(formatter, name).translate(str.maketrans(_ESCAPES)) for name in PLACEHOLDERS}
    return values | {"truncate_by_message": _text(formatter.truncate_by_message)}


DEFAULTS: Values = (
    {name: _text(Submission.model_fields[name].default) for name in Submission.model_fields if name in _PLAIN[1:]}
    | {name: _text(field.default) for name, field in GenerationParams.model_fields.items()}
    | template_values(Formatter())
    # The default stopping words depend on the formatter.
    | {"model_repo": "", "hf_auth_token": "", "formatter": "auto", "stopping_words": "", "chosen": "", "pasted": ""}
)


def _defaults(preset: str | None) -> Values:
    return DEFAULTS | dict.fromkeys(LEFT_TO_PRESET if preset else (), "")


def values_of(submission: Submission) -> Values:
    given = submission.as_given()
    given |= given.pop("generation_params", {})
    values = _defaults(submission.preset) | {name: _text(value) for name, value in given.items()}
    values["chosen"] = " ".join(given)
    if isinstance(submission.formatter, Formatter):
        return values | template_values(submission.formatter) | {"formatter": CUSTOM}
    return values | template_values(PRESETS.get(submission.formatter, Formatter()))


def fields_of(values: Values) -> dict[str, Any]:
    """A default that was only left standing is no choice, and may still be fitted to the model."""
    chosen, defaults, fields = values["chosen"].split(), _defaults(values["preset"]), {}
    for name in (*_PLAIN, *_PARAMS, "formatter"):
        if (text := values[name].strip()) and (text != defaults[name] or name in chosen):
            try:
                fields[name] = read_value(text, name == KWARGS) if name in _STRUCTURED and text[0] in "[{" else text
            except ValueError as error:
                raise FormError({name: f"Cannot read it: {error}."}) from None
    if isinstance(words := fields.get("stopping_words"), str):
        fields["stopping_words"] = [_unescaped(words)]
    if fields.get("formatter") == CUSTOM:
        fields["formatter"] = _templates(values)
    params = {name: fields.pop(name) for name in _PARAMS if name in fields}
    return fields | ({"generation_params": params} if params else {})


def request_of(values: Values) -> SubmitRequest:
    try:
        return SubmitRequest.model_validate(fields_of(values))
    except ValidationError as error:
        raise _form_error(error) from None


def changes_of(values: Values) -> dict[str, Any]:
    """What turns any submission into this one, as a resubmit merges it."""
    fields = request_of(values).model_dump(mode="json", exclude_unset=True)
    params = dict.fromkeys(_PARAMS) | fields.get("generation_params", {})
    return dict.fromkeys(Submission.model_fields) | fields | {"generation_params": params}


def formatter_of(values: Values) -> Formatter | None:
    """None for the model's own."""
    try:
        return Formatter(**_templates(values)) if values["formatter"] == CUSTOM else PRESETS.get(values["formatter"])
    except ValidationError as error:
        raise _form_error(error) from None


def pieces_of(prompt: str) -> list[tuple[str, bool]]:
    """The prompt of the sample chat in pieces, each with whether it is the chat's own text."""
    texts = [turn["content"] for turn in SAMPLE_CHAT.messages]
    return [(piece, piece in texts) for piece in re.split(f"({'|'.join(map(re.escape, texts))})", prompt) if piece]


def sketch_of(formatter: Formatter) -> list[tuple[str, bool]]:
    """The same from the five templates alone, which is quick enough to follow someone's typing."""
    names = {"bot_name": "Bot", "user_name": "User"}
    return [
        (names.get(part.text, text) if part.is_placeholder else part.text, part.is_placeholder)
        for template, text in _SAMPLE
        for part in parse_template(getattr(formatter, template))
    ]


def _templates(values: Values) -> dict[str, Any]:
    templates = {name: _unescaped(values[name]) for name in PLACEHOLDERS}
    return templates | {"truncate_by_message": values["truncate_by_message"]}


def _unescaped(text: str) -> str:
    meanings = {escape: character for character, escape in _ESCAPES.items()}
    return re.sub(r"\\[\\nrt]", lambda match: meanings[match[0]], text)


def _form_error(error: ValidationError) -> FormError:
    problems: Values = {}
    for path, message in validation_messages_by_field(error, SubmitRequest):
        # A complaint about several fields starts with one of them.
        candidates = (*reversed(path), *re.findall(r"\w+", message)[:1])
        problems.setdefault(next((name for name in candidates if name in DEFAULTS), ""), message)
    return FormError(problems)
