"""Decides whether a submission means a repo's adapter or its full weights, when the repo has both."""

from modelyard.domain.submissions.submission import AdapterMode, Submission
from modelyard.errors import SubmissionError
from modelyard_uploader.examiner import Examiner
from modelyard_uploader.resources import Resources
from modelyard_uploader.sources.access import Access
from modelyard_uploader.sources.checkpoint import Adapter, Checkpoint, named_base


async def choose(
    resources: Resources,
    examiner: Examiner,
    access: Access,
    checkpoint: Checkpoint,
    submitted: Submission,
    mode: AdapterMode,
) -> tuple[Checkpoint, list[str]]:
    """What is to be served, and what to tell the submitter about that choice."""
    adapter = checkpoint.adapter
    if adapter is None or not adapter.is_beside_base:
        if adapter and submitted.adapter_mode == "ignore":
            message = f"{checkpoint.label} has only an adapter, so adapter_mode `ignore` leaves nothing to serve."
            raise SubmissionError("no_weights", message, "Leave adapter_mode out, or submit the base itself.")
        return checkpoint, []
    if mode == "ignore":
        return adapter.base, ["The adapter beside the full weights is ignored."]
    if mode != "auto" or submitted.base_repo:
        return checkpoint, ["The full weights beside the adapter are taken as its base, as the submission asks."]
    if doubt := await _doubt(resources, examiner, access, adapter):
        raise SubmissionError(
            "adapter_ambiguous",
            f"{checkpoint.label} has both full weights and an adapter, which may be merged into them already: {doubt}.",
            "If it is merged already, set adapter_mode to `ignore`. If the weights are its bare base, set adapter_mode "
            "to `merge` or `attach`. If its base is elsewhere, name that with base_repo.",
        )
    return checkpoint, ["The full weights beside the adapter are those of the base that it names."]


async def _doubt(resources: Resources, examiner: Examiner, access: Access, adapter: Adapter) -> str | None:
    """None if the weights are the very files of the base that the adapter names, which may be its own folder."""
    try:
        named = await resources.in_thread(named_base, access, adapter)
    except SubmissionError:
        return "the base that the adapter names cannot be read for a comparison"
    own = adapter.base
    # The sizes often tell, and a folder need not be hashed for them.
    if named.download_bytes == own.download_bytes and (
        await examiner.fingerprint(named.weights) == await examiner.fingerprint(own.weights)
    ):
        return None
    return f"they are not the files of its base {named.label}"
