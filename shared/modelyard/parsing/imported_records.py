"""Turning a record from Chaiverse into a `submitted` event that counts as history."""

from typing import Any, NamedTuple

from pydantic import ValidationError

from modelyard.domain.submissions.events import Past, Submitted
from modelyard.domain.submissions.ids import ID_PATTERN, is_valid_id
from modelyard.domain.submissions.record import Record
from modelyard.domain.submissions.submission import Submission
from modelyard.domain.validation_messages import validation_message
from modelyard.errors import SubmissionError

_HINT = "A record needs its submission_id and model_repo; docs/reference/submissions.md describes importing."
# They would act on today's installation when the record is resubmitted.
_NOT_HISTORY = {"alias", "replace", "hardware", "engine_image", "engine_args"}
_NO_RATING = 9999


class Imported(NamedTuple):
    submission_id: str
    event: Submitted
    ignored: list[str]
    """Keys that mean nothing here."""


def imported_from(fields: dict[str, Any]) -> Imported:
    submission_id = fields.get("submission_id")
    if not (isinstance(submission_id, str) and is_valid_id(submission_id)):
        raise SubmissionError("invalid_submission", f"submission_id should be given, and match {ID_PATTERN}.", _HINT)
    given = {key: value for key, value in fields.items() if value is not None}
    kept = {*Submission.model_fields, "developer_uid"} - _NOT_HISTORY
    asked = {key: value for key, value in given.items() if key in kept}
    if asked.get("model_name") == submission_id:
        # That was its default, and would be a wrong name for the next version.
        del asked["model_name"]
    if asked.get("reward_repo") or not is_valid_id(str(asked.get("reward_model", ""))):
        asked.pop("reward_model", None)
    try:
        past = Past.model_validate({key: value for key, value in given.items() if key in Past.model_fields})
        event = Submitted(**asked, imported=True, past=_without_placeholders(past))
        # As the log will read it: JSON has no NaN, and an id that is spoilt stays so.
        Submitted.model_validate_json(event.encode())
    except ValidationError as error:
        raise SubmissionError("invalid_submission", validation_message(error, Submitted), _HINT) from None
    return Imported(submission_id, event, sorted(given.keys() - kept - Record.model_fields.keys()))


def _without_placeholders(past: Past) -> Past:
    """The old system showed 9999 and 0.0 where it had no figure."""
    figures = past.model_dump(exclude_none=True)
    if past.celo_rating == _NO_RATING:
        del figures["celo_rating"]
    if not past.family_friendly_score:
        figures.pop("family_friendly_score", None)
        figures.pop("family_friendly_standard_error", None)
    return Past(**figures)
