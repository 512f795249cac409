"""Serves a submission from the artifact of an earlier one, without reading that one's repo or folder again."""

from modelyard.broker.buckets.bucket import SINGLE_ROW
from modelyard.domain.submissions.events import ArtifactRef, Submitted, Uploaded
from modelyard.errors import SubmissionError
from modelyard.workers.stage import Job
from modelyard_uploader.attaching import require_able_to_attach, stored_at
from modelyard_uploader.building.uploads import is_whole
from modelyard_uploader.findings import Description, OwnChat
from modelyard_uploader.planning.layout import DESCRIPTION_NAME
from modelyard_uploader.planning.plan import make_plan, require_quota
from modelyard_uploader.resources import Resources


async def from_stored_weights(resources: Resources, job: Job, earlier: Uploaded) -> Uploaded | None:
    """None if the artifact, or that of its attached adapter, is no longer stored."""
    submitted, store = job.state.require(Submitted), resources.store
    if not submitted.rollback:
        _require_same_adapter(submitted, earlier)
    if earlier.adapter:
        await require_able_to_attach(resources)
    joined = [await _join(resources, job, old.address) for old in earlier.artifacts]
    refs = [ref for ref in joined if ref]
    if refs != joined:
        return None
    job.log.info(f"Using the stored weights of {submitted.artifact_of}")
    ref, adapter = refs[0], earlier.adapter and stored_at(resources, earlier.adapter, refs[1])
    body = await resources.in_thread(store.get, ref, DESCRIPTION_NAME)
    description = Description.model_validate_json(body or b"")
    places = {"artifact": ref, "artifact_uri": store.uri(ref), "adapter": adapter}
    stored = earlier.model_copy(update=places | {"reused": True, "context_limit": description.context_limit})
    if submitted.rollback:
        return stored
    if adapter:
        body = await resources.in_thread(store.get, adapter.artifact, DESCRIPTION_NAME)
        description = description.with_chat(OwnChat.model_validate_json(body or b""))
    require_quota(description, submitted.max_parameters)
    # On other hardware `auto` could choose another scheme than the stored one.
    is_ours = not description.quantized
    fixed = submitted.model_copy(update={"quantization_mode": earlier.quantization}) if is_ours else submitted
    plan = make_plan(description, fixed, await resources.buckets.hardware.get(SINGLE_ROW), resources.settings, adapter)
    recipe = {"formatter": plan.formatter, "preamble": plan.preamble, "generation_params": plan.generation_params}
    return stored.model_copy(update=recipe)


async def _join(resources: Resources, job: Job, address: str) -> ArtifactRef | None:
    # Join first: from then on, the reaper does not delete this generation.
    entry = await resources.buckets.artifacts.join(address, job.submission_id)
    ref = ArtifactRef(address=address, generation=entry.generation)
    return ref if entry.state == "ready" and await resources.in_store(is_whole, resources.store, ref) else None


def _require_same_adapter(submitted: Submitted, earlier: Uploaded) -> None:
    modes = ("auto", "attach" if earlier.adapter else "merge")
    if submitted.adapter_mode not in modes or submitted.base_repo not in (None, earlier.base_repo):
        message = f"The weights of {submitted.artifact_of} were stored with another adapter_mode or base_repo."
        raise SubmissionError("invalid_submission", message, "Omit these fields, or omit artifact_of.")


def weights_gone(submitted: Submitted, cause: str) -> SubmissionError:
    message = f"The weights of {submitted.artifact_of} are no longer stored, and {cause}"
    return SubmissionError("artifact_missing", message, "Put the original files back, and try again.")
