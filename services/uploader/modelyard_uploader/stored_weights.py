"""Serves a submission from the artifact of an earlier one, without reading that one's repo or folder again."""

from modelyard.broker.buckets.bucket import SINGLE_ROW
from modelyard.domain.submissions.events import ArtifactRef, Submitted, Uploaded
from modelyard.errors import SubmissionError
from modelyard.workers.stage import Job
from modelyard_uploader.building.uploads import is_whole
from modelyard_uploader.findings import Description
from modelyard_uploader.planning.layout import DESCRIPTION_NAME
from modelyard_uploader.planning.plan import make_plan, require_quota
from modelyard_uploader.resources import Resources


async def from_stored_weights(resources: Resources, job: Job, earlier: Uploaded) -> Uploaded | None:
    """None if the artifact is no longer stored."""
    submitted, store = job.state.require(Submitted), resources.store
    # Join first: from then on, the reaper does not delete this generation.
    entry = await resources.buckets.artifacts.join(earlier.artifact.address, job.submission_id)
    ref = ArtifactRef(address=earlier.artifact.address, generation=entry.generation)
    if entry.state != "ready" or not await resources.in_store(is_whole, store, ref):
        return None
    job.log.info(f"Using the stored weights of {submitted.artifact_of}")
    stored = earlier.model_copy(update={"artifact": ref, "artifact_uri": store.uri(ref), "reused": True})
    if submitted.rollback:
        return stored
    body = await resources.in_thread(store.get, ref, DESCRIPTION_NAME)
    description = Description.model_validate_json(body or b"")
    require_quota(description, submitted.max_parameters)
    # On other hardware `auto` could choose another scheme than the stored one.
    is_ours = not description.quantized
    fixed = submitted.model_copy(update={"quantization_mode": earlier.quantization}) if is_ours else submitted
    plan = make_plan(description, fixed, await resources.buckets.hardware.get(SINGLE_ROW), resources.settings)
    recipe = {"formatter": plan.formatter, "preamble": plan.preamble, "generation_params": plan.generation_params}
    return stored.model_copy(update=recipe)


def weights_gone(submitted: Submitted, cause: str) -> SubmissionError:
    message = f"The weights of {submitted.artifact_of} are no longer stored, and {cause}"
    return SubmissionError("artifact_missing", message, "Put the original files back, and try again.")
