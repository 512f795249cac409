"""Makes sure that a twin is the unquantized source of the model that will be compared with it."""

from modelyard.broker.streams.event_log import EventLog
from modelyard.domain.submissions.events import Submitted, Uploaded
from modelyard.domain.submissions.state import State
from modelyard.errors import SubmissionError
from modelyard_uploader.inspector import Inspection, Inspector
from modelyard_uploader.stored_weights import mode_of


async def original_of(events: EventLog, twin: Submitted) -> State | None:
    """None if this is no twin. A twin reads the repo with its original's token, so both must be of one owner."""
    if twin.twin_of is None:
        return None
    original = await events.state(twin.twin_of)
    if not original.get(Uploaded) or original.require(Submitted).developer_uid != twin.developer_uid:
        message = "twin_of names no uploaded submission of the same developer."
        raise SubmissionError("invalid_submission", message, "Omit it.")
    return original


async def require_source_of(original: State, inspector: Inspector, found: Inspection, token: str | None) -> None:
    submitted, uploaded = original.require(Submitted), original.require(Uploaded)
    if found.description.quantized:
        what = f"The base of {submitted.model_repo}" if found.served_as else submitted.model_repo
        message = f"{what} is quantized already, so there is no unquantized source to compare with."
        raise SubmissionError("source_quantized", message, "Submit the weights that it was quantized from.")
    if uploaded.source:
        is_same = uploaded.source == await inspector.source(found)
    elif uploaded.has_commits:
        is_same = True
    else:
        # An older release recorded only the artifacts, so they must come out of the folder again.
        again = await inspector.inspect(submitted, token, mode_of(uploaded))
        is_same = await inspector.gives_artifacts_of(again, uploaded)
    if not is_same:
        message = (
            f"The files of {submitted.model_repo} are no longer those that {original.submission_id} was made from."
        )
        raise SubmissionError("source_changed", message, "Put the original files back, or submit the model again.")
