"""Text that is pasted into the form, and a record as such text."""

import json
import re
from typing import Self

from pydantic import ValidationError, model_validator

from modelyard.domain.submissions.record import Record
from modelyard.domain.validation_messages import validation_message
from modelyard.errors import SubmissionError
from modelyard.parsing.submissions import SubmitRequest, merged, read_fields, read_value
from modelyard_gateway.web.form.defaults import as_custom, templates_of
from modelyard_gateway.web.form.values import (
    MAPPINGS,
    PARAMS,
    FormError,
    Values,
    inputs_for,
    template_values,
    value_in,
)

_WORDS = re.compile(r"[\w/][\w./:@+ ,-]*")


class _Part(SubmitRequest):
    """Some fields of a submission. Whether they go together is decided with the rest of the form."""

    model_repo: str = ""

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        return self


def with_pasted(values: Values) -> Values:
    """Only what the text names changes. As in a resubmit, mappings merge key by key, and null restores a default."""
    try:
        named = read_fields(values["pasted"].encode())
        earlier = {name: value_in(values, name) for name in MAPPINGS if isinstance(named.get(name), dict)}
        part = _Part.model_validate(merged(earlier, named))
    except SubmissionError as error:
        raise FormError({"pasted": error.message}) from None
    except ValidationError as error:
        raise FormError({"pasted": validation_message(error, SubmitRequest)}) from None
    if not named:
        raise FormError({"pasted": "The text names no field of a submission."})
    fields = dict.fromkeys(named) | part.model_dump(mode="json", exclude_unset=True)
    params = named.get("generation_params", {})
    fields |= dict.fromkeys(PARAMS if params is None else params) | (fields.pop("generation_params", None) or {})
    if isinstance(part.formatter, str):
        values = values | inputs_for(fields)
        return values | templates_of(values["formatter"], values) | {"pasted": ""}
    del fields["formatter"]
    templates = {name: text for name, text in template_values(part.formatter).items() if name in named["formatter"]}
    return as_custom(values | inputs_for(fields)) | templates | {"pasted": ""}


def record_text(record: Record) -> str:
    """One `key: value` a line, which the form and `modelyard submit` can read."""
    fields = record.model_dump(mode="json", exclude_none=True, exclude={"logs", "events"})
    if record.model_name == record.submission_id:
        # That is its default, and would be a wrong name for a copy.
        del fields["model_name"]
    return "\n".join(f"{name}: {_as_value(value)}" for name, value in fields.items())


def _as_value(value: object) -> str:
    is_plain = isinstance(value, str) and _WORDS.fullmatch(value) and read_value(value) == value
    return str(value) if is_plain else json.dumps(value, ensure_ascii=False)
