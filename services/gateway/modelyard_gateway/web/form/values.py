"""A submission as the text of a form's inputs, and back. An empty input chooses nothing, and so gets the default."""

import json
import re
from typing import Any

from pydantic import ValidationError

from modelyard.domain.chat.formatter import PLACEHOLDERS, PRESETS, Formatter
from modelyard.domain.submissions.submission import GenerationParams, Submission
from modelyard.domain.submissions.tags import read_tags, tag_texts
from modelyard.domain.validation_messages import validation_messages_by_field
from modelyard.parsing.submissions import KWARGS, SubmitRequest, read_value
from modelyard_gateway.web.form.texts import escaped, lines_in, read_words, unescaped, words_text

Values = dict[str, str]
CUSTOM = "custom"
LISTED = "listed"
"""As the value of `stopping`: the list of stopping words is chosen, even if it is empty."""
PARAMS = tuple(GenerationParams.model_fields)
FIELDS = tuple(name for name in SubmitRequest.model_fields if name != "generation_params")
MAPPINGS = ("tags", "reward_formatter", "evaluate", KWARGS)
_SELECTED = ("quantization_mode", "adapter_mode", "formatter", "fidelity", "replace", "dedicated")


class FormError(Exception):
    def __init__(self, problems: Values) -> None:
        self.problems = problems
        """By input; under the empty name, of the whole form."""

    @classmethod
    def of(cls, error: ValidationError) -> "FormError":
        problems: Values = {}
        for path, message in validation_messages_by_field(error, SubmitRequest):
            # A complaint about several fields starts with one of them.
            candidates = (*reversed(path), *re.findall(r"\w+", message)[:1])
            name = next((name for name in candidates if name in DEFAULTS), "")
            problems.setdefault(name, message.removeprefix("generation_params.").removeprefix("formatter."))
        return cls(problems)


def text_of(name: str, value: Any) -> str:
    if value is None:
        return ""
    if name == "stopping_words":
        return words_text(value)
    if name == "tags":
        return "\n".join(tag_texts(value))
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def template_values(formatter: Formatter) -> Values:
    values = {name: escaped(getattr(formatter, name)) for name in PLACEHOLDERS}
    return values | {"truncate_by_message": json.dumps(formatter.truncate_by_message)}


DEFAULTS: Values = (
    dict.fromkeys((*FIELDS, *PARAMS, "stopping", "pasted", "own"), "")
    | {name: text_of(name, Submission.model_fields[name].default) for name in _SELECTED}
    | template_values(Formatter())
    | {"shown": "auto"}
)


def inputs_for(fields: dict[str, Any]) -> Values:
    """Only the inputs of these valid fields, of which the generation parameters are at the top."""
    values = {name: text_of(name, value) or DEFAULTS[name] for name, value in fields.items()}
    if "stopping_words" in fields:
        values["stopping"] = "" if fields["stopping_words"] is None else LISTED
    if isinstance(formatter := fields.get("formatter"), dict):
        values |= template_values(Formatter(**formatter)) | {"formatter": CUSTOM}
    elif formatter in PRESETS:
        values |= template_values(PRESETS[formatter])
    return values


def values_of(submission: Submission) -> Values:
    given = submission.as_given()
    params = given.pop("generation_params", {})
    return DEFAULTS | inputs_for(given | params)


def value_in(values: Values, name: str) -> Any:
    """None if the input chooses nothing."""
    text = values[name].strip()
    try:
        if name == "stopping_words":
            words = read_words(values[name])
            return words if words or values["stopping"] == LISTED else None
        if name == "tags":
            return read_tags(filter(str.strip, lines_in(text))) or None
    except ValueError as error:
        raise FormError({name: f"{name} {error}."}) from None
    if name == "formatter" and text == CUSTOM:
        return templates_in(values)
    if name in (*MAPPINGS, "engine_args") and text.startswith(("[", "{")):
        try:
            return read_value(text, name == KWARGS)
        except ValueError as error:
            raise FormError({name: f"Cannot read it: {error}."}) from None
    return text if text and text != DEFAULTS[name] else None


def templates_in(values: Values) -> Values:
    templates = {name: unescaped(values[name]) for name in PLACEHOLDERS}
    return templates | {"truncate_by_message": values["truncate_by_message"]}


def request_of(values: Values) -> SubmitRequest:
    fields = {name: value for name in (*FIELDS, *PARAMS) if (value := value_in(values, name)) is not None}
    params = {name: fields.pop(name) for name in PARAMS if name in fields}
    try:
        return SubmitRequest.model_validate(fields | ({"generation_params": params} if params else {}))
    except ValidationError as error:
        raise FormError.of(error) from None


def changes_of(request: SubmitRequest) -> dict[str, Any]:
    """What turns any submission into this one as a resubmit merges it, but for keys that `MAPPINGS` have lost."""
    fields = request.model_dump(mode="json", exclude_unset=True)
    params = dict.fromkeys(PARAMS) | fields.get("generation_params", {})
    return dict.fromkeys(Submission.model_fields) | fields | {"generation_params": params}
