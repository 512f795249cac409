"""What the inputs show where nothing is chosen. static/submit.js makes the same changes while someone types.

Two hidden inputs serve this. `own` has, as JSON, the inputs that stand for the model's own chat template, once that is
known. `shown` is the formatter whose templates the inputs were last given, by which an edit can be told.
"""

import json

from pydantic import TypeAdapter, ValidationError

from modelyard.domain.chat.formatter import PRESETS, Formatter
from modelyard.domain.submissions.submission import GenerationParams, Submission
from modelyard_gateway.submissions.resubmit import defaults_of_own_template
from modelyard_gateway.web.form.values import CUSTOM, LISTED, PARAMS, Values, template_values, text_of

_LENGTHS = ("max_input_tokens", "max_output_tokens")
_USUAL = {name: text_of(name, field.default) or "none" for name, field in GenerationParams.model_fields.items()}
HINTS = {
    "": _USUAL,
    "api": _USUAL
    | dict.fromkeys(_LENGTHS, "the context")
    | {"best_of": "1", "stopping_words": "", "max_context_tokens": "up to 8192"},
}
"""By preset, the defaults of the generation parameters."""
_PLAIN = template_values(Formatter())


def with_own(values: Values, asked: Submission, formatter: Formatter, in_effect: GenerationParams) -> Values:
    """Takes note of what an uploader made of a submission, if that leaves the prompt to the model's own template."""
    if asked.formatter != "auto":
        return values
    defaults = {name: text_of(name, value) for name, value in defaults_of_own_template(asked, in_effect).items()}
    return values | template_values(formatter) | {"own": json.dumps(template_values(formatter) | defaults)}


def hints_for(values: Values) -> Values:
    if values["preset"] in HINTS and values["preset"]:
        return HINTS[values["preset"]]
    return _USUAL | (_own(values) if values["formatter"] == "auto" else {})


def templates_of(choice: str, values: Values) -> Values:
    if choice in PRESETS:
        return template_values(PRESETS[choice])
    source = values if choice == CUSTOM else _PLAIN | _own(values)
    return {name: source[name] for name in _PLAIN}


def settled(values: Values) -> Values:
    """Editing a template chooses templates of one's own, and choosing a formatter shows its templates."""
    was, now, typed = values["shown"], values["formatter"], templates_of(CUSTOM, values)
    if now == CUSTOM or typed not in (templates_of(was, values), templates_of(now, values)):
        return as_custom(values | {"formatter": was})
    return values | templates_of(now, values)


def as_custom(values: Values) -> Values:
    """The defaults that came with the model's own template become choices, so that only the templates change."""
    own = _own(values) if values["formatter"] == "auto" and not values["preset"] else {}
    kept = {name: own[name] for name in PARAMS if name in own and not values[name].strip()}
    if values["stopping"]:
        kept.pop("stopping_words", None)
    return values | kept | {"formatter": CUSTOM} | ({"stopping": LISTED} if "stopping_words" in kept else {})


def _own(values: Values) -> Values:
    try:
        return TypeAdapter(Values).validate_json(values["own"])
    except ValidationError:
        return {}
