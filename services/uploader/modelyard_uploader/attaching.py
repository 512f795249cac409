"""Finds out whether the installation and an adapter's files allow attaching it. An obstacle is raised as an error."""

from dataclasses import dataclass

from modelyard.broker.buckets.bucket import SINGLE_ROW
from modelyard.domain.submissions.events import ADAPTER_VERSION, Adapter, ArtifactRef
from modelyard.runtimes.kubernetes.nodes import cluster_hardware
from modelyard_uploader.examiner import Examiner
from modelyard_uploader.findings import TokenNames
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
from modelyard_uploader.sources.template_files import TemplateSource
from modelyard_uploader.stored_artifacts import address_to_use
from modelyard_uploader.upgrades import require_version


@dataclass(frozen=True)
class Attachment:
    layout: AdapterLayout
    adapter: Adapter
    """With the first generation of its address, until the registry has been asked."""
    token_names: TokenNames | None
    """None if the adapter's small files are those of its base."""
    addresses: tuple[str, str]
    """The legacy one and the current one."""


async def require_able_to_attach(resources: Resources) -> None:
    await require_version(resources, ADAPTER_VERSION, "The adapter cannot be attached")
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
    saved = [file for name, file in checkpoint.saved_documents.items() if name != ADAPTER_CONFIG]
    # One child hashes all the files of a folder that are needed below.
    await examiner.fingerprint([weights, *saved, *documents.values(), *base.documents.values()])
    pairs = await examiner.pairs(checkpoint.adapter, documents.pop(ADAPTER_CONFIG))
    if isinstance(pairs, str):
        raise not_attachable(pairs)
    layers = await examiner.layers(base.documents[CONFIG])
    layout = lay_out(weights, pairs, layers)

    names, own_files = None, list(documents.values())
    if not tokenizer_files(base.documents):
        raise not_attachable("its base has no tokenizer")
    if await examiner.fingerprint(own_files) != await examiner.fingerprint(list(base.documents.values())):
        tokens, template = await examiner.tokens(documents), checkpoint.template
        source = "".join(filter(None, template)) if isinstance(template, TemplateSource) else ""
        require_same_tokens(tokens, await examiner.tokens(base.documents), source)
        names = tokens.names

    legacy, current = [layout.address(await examiner.fingerprint([weights, *files])) for files in (saved, own_files)]
    ref = ArtifactRef(address=await address_to_use(resources, legacy, current), generation=1)
    adapter = Adapter(
        artifact=ref,
        uri=resources.store.uri(ref),
        rank=layout.rank,
        parameters=layout.parameters,
        parameters_per_rank=parameters_per_rank(layers),
    )
    return Attachment(layout, adapter, names, (legacy, current))


def stored_at(resources: Resources, adapter: Adapter, ref: ArtifactRef) -> Adapter:
    return adapter.model_copy(update={"artifact": ref, "uri": resources.store.uri(ref)})
