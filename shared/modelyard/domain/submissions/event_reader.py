"""Reads stored events. A new submission is checked strictly, but one that was accepted is read tolerantly. Pure."""

import json
from contextlib import suppress
from typing import Any

from pydantic import ValidationError

from modelyard.domain.submissions import events as ev
from modelyard.domain.submissions.ids import ID_PATTERN, is_valid_id
from modelyard.domain.submissions.submission import MAX_BYTES
from modelyard.domain.validation_messages import validation_message
from modelyard.errors import SubmissionError

# These events count even with an empty or invalid body, which a plain NATS client may publish.
_ENDINGS = (ev.Failed, ev.Deactivated, ev.TeardownRequested, ev.TornDown)
# A default in place of one of these could show a submission to the wrong people, or promote it unevaluated.
_ESSENTIAL = {"model_repo", "developer_uid", "private", "evaluate"}


def is_newer(kind: type[ev.Event], body: bytes) -> bool:
    """Whether a later release wrote the event, in a schema version that this release does not know."""
    # Nearly every event has version 1 or none, and needs no second parse.
    if kind in _ENDINGS or b'"schema_version"' not in body or body.startswith(b'{"schema_version":1,'):
        return False
    version = _fields_of(body).get("schema_version")
    return type(version) is int and version > ev.SCHEMA_VERSION


def read_event(kind: type[ev.Event], body: bytes) -> ev.Event:
    try:
        return kind.model_validate_json(body, extra="ignore")
    except ValidationError as error:
        if kind in _ENDINGS:
            return kind()
        message = f"The {kind.event_name} event cannot be read: {validation_message(error, kind)}"
        if kind in (ev.Profiled, ev.Scored):
            # An unreadable measurement never fails a submission.
            return kind.model_validate({"reason": message})
        raise SubmissionError("malformed_event", message, "Fix the event's publisher, then resubmit.") from None


def read_submitted(submission_id: str, body: bytes, *, is_accepted: bool) -> ev.Submitted:
    hint = "Publish a corrected body under a new id; docs/reference/submissions.md lists the fields."
    if not is_valid_id(submission_id):
        raise SubmissionError("invalid_id", f"The id should match {ID_PATTERN}.", "Publish again with a valid id.")
    if len(body) > MAX_BYTES:
        raise SubmissionError("invalid_submission", f"The body has {len(body)} bytes; the limit is {MAX_BYTES}.", hint)
    try:
        return ev.Submitted.model_validate_json(body.removeprefix(b"\xef\xbb\xbf"))
    except ValidationError as error:
        fields = _fields_of(body)
        # A gateway gives a `request_id` to what it has accepted, and never leaves a token in the event.
        is_from_gateway = "request_id" in fields and "hf_auth_token" not in fields
        if is_accepted or is_from_gateway:
            with suppress(ValidationError):
                known = _without_invalid(fields, error) if is_accepted else fields
                return ev.Submitted.model_validate_json(json.dumps(known), extra="ignore")
        raise SubmissionError("invalid_submission", validation_message(error, ev.Submitted), hint) from None


def _without_invalid(fields: dict[str, Any], error: ValidationError) -> dict[str, Any]:
    invalid = {one["loc"][0] for one in error.errors() if one["loc"] and one["type"] != "extra_forbidden"}
    return {name: value for name, value in fields.items() if name not in invalid or name in _ESSENTIAL}


def _fields_of(body: bytes) -> dict[str, Any]:
    with suppress(ValueError, RecursionError):
        if isinstance(fields := json.loads(body), dict):
            return fields
    return {}
