"""The uploader service: on `submitted`, inspect the model, reuse or build its artifact, and publish `uploaded`."""

from functools import partial

from modelyard.broker.streams.event_log import EventLog
from modelyard.domain.submissions.events import Adapter, ArtifactRef, Submitted, Uploaded, version_for
from modelyard.domain.submissions.recipe import Recipe
from modelyard.errors import OutageError, SubmissionError, TransientError
from modelyard.workers.service import Service
from modelyard.workers.slots import leave_slot
from modelyard.workers.stage import Job, Stage
from modelyard_uploader.attaching import stored_at
from modelyard_uploader.buckets import Buckets
from modelyard_uploader.building.adapter_builder import build_adapter
from modelyard_uploader.building.build_or_reuse import obtain
from modelyard_uploader.building.builder import Build
from modelyard_uploader.calibration.builder import CalibratedBuild
from modelyard_uploader.calibration.turns import Turns
from modelyard_uploader.inspect_handler import InspectHandler
from modelyard_uploader.inspector import Inspection, Inspector
from modelyard_uploader.resources import Resources, store_connections
from modelyard_uploader.reward_repo import scorer_for
from modelyard_uploader.sources.hub import is_hub_down
from modelyard_uploader.stored_weights import as_before, from_stored_weights, mode_of, needs_new_merge, weights_gone
from modelyard_uploader.subprocesses.fork_client import ForkServer
from modelyard_uploader.twins import original_of, require_source_of
from modelyard_uploader.upgrades import require_version

_SCRATCH_SWEEP = 60


async def setup(service: Service, fork_server: ForkServer | None = None) -> None:
    """`fork_server` is for a caller that keeps one running across several services."""
    settings = service.settings
    if fork_server is None:
        fork_server = ForkServer()
        service.cleanups.callback(fork_server.close)
    store = service.open_store(write=True, multipart=True, connections=store_connections(settings))
    resources = Resources(settings, Buckets(service), store, fork_server)
    service.cleanups.callback(resources.close)
    service.every(_SCRATCH_SWEEP, resources.clear_scratch, when_ready=False)

    inspector = Inspector(resources)
    inspect_handler = InspectHandler(service.broker.client, resources, inspector)
    await inspect_handler.start()
    service.cleanups.push_async_callback(inspect_handler.stop)
    run = partial(upload, service.broker.events, resources, inspector, Turns())
    await service.add_stage(Stage("upload", run, slots=settings.upload_slots))


async def upload(events: EventLog, resources: Resources, inspector: Inspector, turns: Turns, job: Job) -> Uploaded:
    turns.require_worth_trying(job)
    try:
        return await _upload(events, resources, inspector, turns, job)
    except TransientError as error:
        patience = resources.settings.hub_outage_timeout
        if patience and error.code in ("hub_unreachable", "hub_busy") and await resources.in_thread(is_hub_down):
            outage = OutageError(error.code, f"The Hub is unavailable. {error.message}", error.hint)
            outage.patience, outage.retry_after = patience, error.retry_after
            raise outage from None
        raise


async def _upload(events: EventLog, resources: Resources, inspector: Inspector, turns: Turns, job: Job) -> Uploaded:
    submitted = job.state.require(Submitted)
    job.report("inspecting", submitted.model_repo)
    original = await original_of(events, submitted)
    request_id = (original.require(Submitted) if original else submitted).request_id
    own = await resources.buckets.tokens.get(request_id) if request_id else None
    scorer_of = partial(scorer_for, events, resources.buckets.tokens, job, own)
    past = await events.state(submitted.artifact_of) if submitted.artifact_of else None
    earlier = past.get(Uploaded) if past else None
    if submitted.artifact_of and not earlier:
        raise SubmissionError("invalid_submission", "artifact_of names no submission that was uploaded.", "Omit it.")
    token = resources.cipher.token_of(own) if own else None
    merges_again = earlier is not None and await needs_new_merge(resources, inspector, submitted, token, earlier)
    if past and not merges_again and (stored := await from_stored_weights(resources, inspector.examiner, job, past)):
        await _require_able_to_serve(resources, stored.recipe)
        return stored.model_copy(update={"reward_model": await scorer_of(stored.kind, earlier)})

    try:
        found = await inspector.inspect(submitted, token, mode_of(earlier) if earlier else None)
    except SubmissionError as error:
        if earlier is None or merges_again:
            raise
        raise weights_gone(submitted, f"they cannot be read again. {error.message}") from None
    if earlier:
        found = as_before(found, earlier, submitted)
    if original:
        await require_source_of(original, inspector, found, token)
    await _require_able_to_serve(resources, found.plan.recipe)
    _announce(job, found)
    # Submit the scorer before building, so that both are prepared in parallel.
    scorer = await scorer_of(found.description.kind, earlier)

    if submitted.is_folder:
        job.report("inspecting", "hashing the folder's files")
    address = await inspector.address(found)
    if earlier and not await inspector.gives_artifacts_of(found, earlier):
        or_data = ", or the dataset or the library of its calibration has changed" * bool(found.calibration)
        raise weights_gone(submitted, f"{submitted.model_repo} now gives other weights{or_data}.")
    source = await inspector.source(found)
    # The adapter comes first, so that a broken one is refused before its base is downloaded.
    adapter = await _obtain_adapter(resources, job, found)
    if found.calibration:
        # It may take hours, and so may waiting for another submission that calibrates the same.
        leave_slot()
    ref, reused = await obtain(resources, job, address, partial(_build, resources, inspector, turns, job, found))
    if reused:
        job.log.info(
            "The base is stored already" if adapter else "The same files are stored already, so no weights move"
        )
    uploaded = found.as_event(ref, resources.store.uri(ref), reused, adapter)
    return uploaded.model_copy(update={"reward_model": scorer, "source": source})


async def _require_able_to_serve(resources: Resources, recipe: Recipe) -> None:
    """A process from before version 2 does not leave a newer event alone, but would serve it with its formatter."""
    hint = "Finish the upgrade, or choose a formatter."
    await require_version(resources, version_for(recipe), "The model cannot be served as it is planned", hint)


async def _obtain_adapter(resources: Resources, job: Job, found: Inspection) -> Adapter | None:
    if (attachment := found.attachment) is None:
        return None
    build = partial(build_adapter, resources, job, attachment.layout)
    ref, reused = await obtain(resources, job, attachment.adapter.artifact.address, build)
    if reused:
        job.log.info("The adapter is stored already")
    return stored_at(resources, attachment.adapter, ref)


async def _build(
    resources: Resources, inspector: Inspector, turns: Turns, job: Job, found: Inspection, ref: ArtifactRef
) -> None:
    contents = found.contents or (await inspector.examiner.examine(found.checkpoint)).contents
    adapter = found.checkpoint.adapter.weights if found.checkpoint.adapter else None
    parts = resources, job, ref, found.plan.scheme, found.description, contents, adapter
    if found.calibration is None:
        return await Build(*parts).run()
    with turns.take(job):
        return await CalibratedBuild(*parts, prepared=found.calibration).run()


def _announce(job: Job, found: Inspection) -> None:
    model, at = found.description, f" at commit {found.commit}" if found.commit else ""
    job.log.info(
        f"Accepted {model.architecture}{at}, with {model.parameters:,} parameters; "
        f"quantization is {found.plan.quantization}"
    )
    if found.served_as:
        how = "attached to" if found.served_as.mode == "attach" else "merged into"
        at = f" at {found.base_commit}" if found.base_commit else ""
        job.log.info(f"The adapter is {how} {found.base_repo}{at}. {found.served_as.reason}")
    for note in found.notes:
        job.log.info(note)
