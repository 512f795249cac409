"""Finds the artifacts that are stored already, and reads what they say of their models."""

import json

from pydantic import BaseModel

from modelyard.artifacts.store import Store
from modelyard.domain.submissions.events import ArtifactRef
from modelyard_uploader.building.uploads import is_whole
from modelyard_uploader.findings import ChatStyle, Description, TokenNames
from modelyard_uploader.planning.layout import DESCRIPTION_NAME
from modelyard_uploader.planning.schemes import recognize
from modelyard_uploader.resources import Resources
from modelyard_uploader.sources.selection import CONFIG, TOKENIZER_CONFIG

TOKENIZER = "tokenizer.json"


class _LegacyDescription(BaseModel):
    chat: ChatStyle | None = None


async def ready_ref(resources: Resources, address: str) -> ArtifactRef | None:
    entry = await resources.buckets.artifacts.get(address)
    return ArtifactRef(address=address, generation=entry.generation) if entry and entry.state == "ready" else None


async def is_stored(resources: Resources, address: str) -> bool:
    ref = await ready_ref(resources, address)
    return ref is not None and await resources.in_thread(is_whole, resources.store, ref)


async def address_to_use(resources: Resources, legacy: str, current: str) -> str:
    """The legacy address wins while its artifact is stored, because engines may be running with it."""
    return legacy if await is_stored(resources, legacy) else current


def read_description(store: Store, ref: ArtifactRef) -> Description | None:
    if not (body := store.get(ref, DESCRIPTION_NAME)):
        return None
    description = Description.model_validate_json(body)
    if description.quantized:
        # The artifact may have been stored for another engine, or another release of vLLM.
        if not (config := store.get(ref, CONFIG)):
            return None
        description = description.model_copy(update={"quantized": recognize(json.loads(config))})
    if "token_names" in description.model_fields_set:
        return description
    # A legacy artifact has the names of its tokens only in the tokenizer's files.
    settings, tokenizer = store.get(ref, TOKENIZER_CONFIG), store.get(ref, TOKENIZER)
    if not (settings and tokenizer):
        return None
    names = TokenNames(
        special={role: token for role, token in json.loads(settings).items() if role.endswith("_token")},
        added={token["content"]: token["id"] for token in json.loads(tokenizer)["added_tokens"]},
    )
    return description.model_copy(update={"token_names": names})


def read_legacy_style(store: Store, ref: ArtifactRef) -> ChatStyle | None:
    """A legacy artifact has the formatter that was derived from its chat template, but not the template."""
    return _LegacyDescription.model_validate_json(store.get(ref, DESCRIPTION_NAME) or b"{}").chat
