"""Finds out whether the installation and an adapter's files allow attaching it. An obstacle is raised as an error."""

from dataclasses import dataclass

from modelyard.broker.buckets.bucket import SINGLE_ROW
from modelyard.domain.submissions.events import ADAPTER_VERSION, Adapter, ArtifactRef
from modelyard.errors import OutageError
from modelyard.runtimes.kubernetes.nodes import cluster_hardware
from modelyard_uploader.examiner import Examiner
from modelyard_uploader.findings import OwnChat
from modelyard_uploader.planning.attachment import (
    AdapterLayout,
    lay_out,
    not_attachable,
    parameters_per_rank,
    require_same_tokens,
)
from modelyard_uploader.resources import Resources
from modelyard_uploader.sources.checkpoint import Checkpoint
from modelyard_uploader.sources.selection import ADAPTER_CONFIG, CONFIG, tokenizer_files


@dataclass(frozen=True)
class Attachment:
    layout: AdapterLayout
    adapter: Adapter
    """With the first generation of its address, until the registry has been asked."""
    chat: OwnChat | None
    """None if the adapter's small files are those of its base."""


class UpgradeUnfinished(OutageError):
    """Only this submission waits for the operator. An `OperatorError` would stop all other uploads too."""


async def require_able_to_attach(resources: Resources) -> None:
    workers = (await resources.buckets.workers.items()).values()
    if older := sorted({worker.service for worker in workers if worker.schema_version < ADAPTER_VERSION}):
        message = f"The adapter cannot be attached while some processes run an older release: {', '.join(older)}."
        raise UpgradeUnfinished("upgrade_unfinished", message, "Finish the upgrade.")
    settings, hardware = resources.settings, await resources.buckets.hardware.get(SINGLE_ROW)
    if hardware is None and settings.runtime != "process":
        hardware = cluster_hardware(settings)
    if hardware and not hardware.attaches_adapters:
        hint = "Set adapter_mode to `auto`, or ask the operator to set MODELYARD_FETCH_IMAGE."
        raise not_attachable("the deployer has no way to bring an adapter's files to an engine", hint)


async def attachment_of(
    resources: Resources, examiner: Examiner, checkpoint: Checkpoint, base: Checkpoint
) -> Attachment:
    """`checkpoint` is the adapter with its base, as they would be merged. `base` is what the engine would load."""
    assert checkpoint.adapter is not None
    weights, documents = checkpoint.adapter.weights, dict(checkpoint.documents)
    # One child hashes all the files of a folder that are needed below.
    await examiner.fingerprint([weights, *documents.values(), *base.documents.values()])
    pairs = await examiner.pairs(checkpoint.adapter, documents.pop(ADAPTER_CONFIG))
    if isinstance(pairs, str):
        raise not_attachable(pairs)
    layers = await examiner.layers(base.documents[CONFIG])
    layout = lay_out(weights, pairs, layers)

    chat, own_files = None, list(documents.values())
    if not tokenizer_files(base.documents):
        raise not_attachable("its base has no tokenizer")
    if await examiner.fingerprint(own_files) != await examiner.fingerprint(list(base.documents.values())):
        tokens, chat = await examiner.tokens(documents)
        require_same_tokens(tokens, (await examiner.tokens(base.documents))[0])

    ref = ArtifactRef(address=layout.address(await examiner.fingerprint([weights, *own_files])), generation=1)
    adapter = Adapter(
        artifact=ref,
        uri=resources.store.uri(ref),
        rank=layout.rank,
        parameters=layout.parameters,
        parameters_per_rank=parameters_per_rank(layers),
    )
    return Attachment(layout, adapter, chat)


def stored_at(resources: Resources, adapter: Adapter, ref: ArtifactRef) -> Adapter:
    return adapter.model_copy(update={"artifact": ref, "uri": resources.store.uri(ref)})
