"""Serves a submission from the artifact of an earlier one, without reading that one's repo or folder again."""

from dataclasses import replace

from modelyard.broker.buckets.bucket import SINGLE_ROW
from modelyard.domain.submissions.events import ArtifactRef, Submitted, Uploaded
from modelyard.domain.submissions.state import State
from modelyard.domain.submissions.submission import AdapterMode
from modelyard.errors import SubmissionError
from modelyard.workers.stage import Job
from modelyard_uploader.attaching import require_able_to_attach, stored_at
from modelyard_uploader.building.uploads import is_whole
from modelyard_uploader.examiner import Examiner
from modelyard_uploader.findings import MERGE_VERSION, Description, OwnChat
from modelyard_uploader.inspector import Inspection, Inspector
from modelyard_uploader.planning.plan import make_plan, require_quota
from modelyard_uploader.resources import Resources
from modelyard_uploader.sources.template_files import TemplateSource
from modelyard_uploader.stored_artifacts import TOKENIZER, read_description, read_legacy_style


async def from_stored_weights(
    resources: Resources, examiner: Examiner, job: Job, earlier_state: State
) -> Uploaded | None:
    """None if the artifact, or that of its attached adapter, is no longer stored."""
    submitted, earlier, store = job.state.require(Submitted), earlier_state.require(Uploaded), resources.store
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
    if (description := await resources.in_thread(read_description, store, ref)) is None:
        return None
    if (used := earlier.calibrated_on) and not submitted.rollback and submitted.calibration != used.dataset:
        message = f"The weights of {submitted.artifact_of} were stored with another calibration."
        raise SubmissionError("invalid_submission", message, "Keep its `calibration`, or omit artifact_of.")
    places = {"artifact": ref, "artifact_uri": store.uri(ref), "adapter": adapter}
    stored = earlier.model_copy(update=places | {"reused": True, "context_limit": description.context_limit})
    if submitted.rollback:
        return stored
    require_quota(description, submitted.max_parameters)
    # On other hardware `auto` could choose another scheme than the stored one.
    is_ours = not description.quantized
    fixed = submitted.model_copy(update={"quantization_mode": earlier.quantization}) if is_ours else submitted
    chat = await _chat_of(resources, examiner, submitted, earlier_state, stored, description)
    hardware = await resources.buckets.hardware.get(SINGLE_ROW)
    plan = make_plan(description, chat, fixed, hardware, resources.settings, adapter)
    for note in plan.notes:
        job.log.info(note)
    return stored.model_copy(update=plan.recipe._asdict())


async def needs_new_merge(
    resources: Resources, inspector: Inspector, submitted: Submitted, token: str | None, earlier: Uploaded
) -> bool:
    """Merge version 1 may have been wrong, which only the adapter's files can tell. A rollback restores it anyway."""
    if submitted.rollback or earlier.adapter:
        return False
    description = await resources.in_thread(read_description, resources.store, earlier.artifact)
    if description is None or description.merge_version >= MERGE_VERSION:
        return False
    return await inspector.can_merge_again(submitted, token, earlier.artifact.address)


def mode_of(earlier: Uploaded) -> AdapterMode:
    """The one that gives the same weights again. Without `served_as`, any adapter beside full weights was ignored."""
    return earlier.served_as.mode if earlier.served_as else "attach" if earlier.adapter else "ignore"


async def _chat_of(
    resources: Resources, examiner: Examiner, submitted: Submitted, earlier: State, stored: Uploaded, model: Description
) -> OwnChat:
    """The earlier submission's template, with the variables of this one."""
    if (template := stored.chat_template) is None:
        style = await resources.in_thread(read_legacy_style, resources.store, stored.artifacts[-1])
        return OwnChat(style=style, unusable_because=f"none was kept for {earlier.submission_id}")
    chosen = earlier.require(Submitted).chat_template_kwargs or {}
    own = {role: str(token) for role, token in template.variables.items() if role not in chosen}
    names = model.token_names.model_copy(update={"special": model.token_names.special | own})

    async def tokenizer() -> bytes:
        if body := await resources.in_thread(resources.store.get, stored.artifact, TOKENIZER):
            return body
        raise resources.store.missing(stored.artifact, TOKENIZER)

    source = TemplateSource(template.source, template.tool_source)
    return await examiner.chat(source, model.model_copy(update={"token_names": names}), submitted, tokenizer)


def as_before(found: Inspection, earlier: Uploaded, submitted: Submitted) -> Inspection:
    """For weights that have to be read again. Their address does not vouch for the chat template."""
    recipe = found.plan.recipe
    old, new = earlier.chat_template, recipe.chat_template
    if submitted.rollback:
        # A legacy artifact held the template's end token, which now comes with the template.
        recipe = earlier.recipe._replace(chat_template=old or new)
    elif old and (new is None or (new.source, new.tool_source) != (old.source, old.tool_source)):
        raise weights_gone(submitted, f"{submitted.model_repo} now has another chat template.")
    return replace(found, plan=replace(found.plan, recipe=recipe), served_as=earlier.served_as or found.served_as)


async def _join(resources: Resources, job: Job, address: str) -> ArtifactRef | None:
    # Join first: from then on, the reaper does not delete this generation.
    entry = await resources.buckets.artifacts.join(address, job.submission_id)
    ref = ArtifactRef(address=address, generation=entry.generation)
    return ref if entry.state == "ready" and await resources.in_store(is_whole, resources.store, ref) else None


def _require_same_adapter(submitted: Submitted, earlier: Uploaded) -> None:
    modes = ("auto", mode_of(earlier), *["merge"] * (earlier.adapter is None))
    if submitted.adapter_mode not in modes or submitted.base_repo not in (None, earlier.base_repo):
        message = f"The weights of {submitted.artifact_of} were stored with another adapter_mode or base_repo."
        raise SubmissionError("invalid_submission", message, "Omit these fields, or omit artifact_of.")


def weights_gone(submitted: Submitted, cause: str) -> SubmissionError:
    message = f"The weights of {submitted.artifact_of} are no longer stored, and {cause}"
    return SubmissionError("artifact_missing", message, "Put the original files back, and try again.")
