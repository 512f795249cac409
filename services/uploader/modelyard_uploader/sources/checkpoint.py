"""Finds the files of one model by listing its source. Every call blocks."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from pydantic import ValidationError

from modelyard.domain.submissions.submission import Submission
from modelyard.errors import SubmissionError
from modelyard_uploader.sources import selection, template_files
from modelyard_uploader.sources.access import Access, Source
from modelyard_uploader.sources.documents import MAX_DOCUMENT, read_json
from modelyard_uploader.sources.files import File, MemoryFile, read_range
from modelyard_uploader.sources.selection import ADAPTER_CONFIG, CONFIG, TOKENIZER_CONFIG, Listing
from modelyard_uploader.sources.template_files import FoundTemplate

NAME_THE_BASE = "Set base_repo to the Hub repo or the folder of the unquantized model that the adapter was trained on."


@dataclass(frozen=True)
class Adapter:
    config: dict[str, Any]
    weights: File
    base: "Checkpoint"
    """The base as it would be found if it were submitted alone."""
    base_revision: str
    is_beside_base: bool = False
    """The base is the full weights in the adapter's own folder."""


@dataclass(frozen=True)
class Checkpoint:
    label: str
    commit: str | None
    documents: dict[str, File]
    """Without the chat template, so that nothing that is made from them depends on it."""
    weights: list[File]
    weight_map: dict[str, str]
    """From tensor to file, where there is an index."""
    adapter: Adapter | None = None
    notes: tuple[str, ...] = ()
    private: bool = False
    template: FoundTemplate = None
    saved_documents: dict[str, File] = field(default_factory=dict)
    """The documents as the source has them, from which the legacy address is made."""

    @property
    def all_weights(self) -> list[File]:
        return [*self.weights, self.adapter.weights] if self.adapter else self.weights

    @property
    def files(self) -> list[File]:
        return [*self.documents.values(), *self.all_weights]

    @property
    def saved_files(self) -> list[File]:
        return [*self.saved_documents.values(), *self.all_weights]

    @property
    def download_bytes(self) -> int:
        return sum(file.size for file in self.all_weights)


def fingerprint_of(files: Sequence[File], digests: Sequence[str]) -> str:
    """A hash of the files' names and digests. The repo's name and commit are not part of it."""
    named = sorted(zip((file.name for file in files), digests, strict=True))
    return hashlib.sha256(json.dumps(named).encode()).hexdigest()


def locate(
    access: Access, name: str, revision: str = "main", base_repo: str | None = None, base_revision: str | None = None
) -> Checkpoint:
    """An adapter beside full weights is given with those as its base, unless `base_repo` names another."""
    source = access.open(name, revision)
    listing = source.listing()
    weights = next((listing.files[name] for name in selection.ADAPTER_WEIGHTS if name in listing.files), None)
    if weights is None or ADAPTER_CONFIG not in listing.files:
        checkpoint = _whole_model(source, listing)
    else:
        config = read_json(listing.files[ADAPTER_CONFIG])
        is_own = base_repo in (None, name) and base_revision in (None, revision, source.commit)
        if is_own and selection.weight_entry(listing.files):
            rest = listing._replace(files={name: file for name, file in listing.files.items() if file is not weights})
            adapter = Adapter(config, weights, _whole_model(source, rest), revision, is_beside_base=True)
        else:
            adapter = Adapter(config, weights, *_base_of(access, source.label, config, base_repo, base_revision))
        checkpoint = _with_base(source, listing, adapter)
    if not selection.tokenizer_files(checkpoint.documents):
        raise SubmissionError(
            "no_tokenizer",
            f"{name} has no tokenizer.json, vocab.json with merges.txt, vocab.txt, tekken.json or SentencePiece model.",
            "Add the files that `tokenizer.save_pretrained` writes.",
        )
    return replace(checkpoint, private=checkpoint.private or source.private)


def _whole_model(source: Source, listing: Listing) -> Checkpoint:
    files = listing.files
    names = selection.weight_entry(files)
    if not names or CONFIG not in files:
        raise selection.nothing_to_load(source.label, listing, bool(names))
    documents = [CONFIG, "generation_config.json", *selection.PASSED_ON, *selection.tokenizer_files(files)]
    weight_map: dict[str, str] = {}
    if names[0].endswith(".index.json"):
        index = names[0]
        documents.append(index)
        weight_map = selection.weight_map(index, read_json(files[index], MAX_DOCUMENT))
        names = sorted(set(weight_map.values()))
        for folder in {name.rpartition("/")[0] for name in names} & set(listing.folders):
            files = files | source.listing(folder).files
        if absent := [name for name in names if name not in files]:
            message = f"{index} names {selection.some(absent)}, which {source.label} does not have."
            raise SubmissionError("shard_missing", message, "An upload probably stopped early. Upload all shards.")
    else:
        # Anyone can list a gated repo, and reuse needs only the listing. So read one byte to prove access.
        read_range(files[CONFIG], 0, 1)
    saved = {name: files[name] for name in documents if name in files}
    template, settings = _template_apart(source, listing)
    unused = selection.left_behind(listing, [*names, f"{template_files.FOLDER}/"])
    return Checkpoint(
        source.label,
        source.commit,
        _without_template(saved, settings),
        [files[name] for name in names],
        weight_map,
        notes=(f"Not downloaded: {selection.some(unused, 8)}.",) if unused else (),
        private=source.private,
        template=template,
        saved_documents=saved,
    )


def _template_apart(source: Source, listing: Listing) -> tuple[FoundTemplate, File | None]:
    """The chat template, and tokenizer_config.json without it."""
    files = listing.files
    if template_files.FOLDER in listing.folders:
        files = files | source.listing(template_files.FOLDER).files
    if TOKENIZER_CONFIG not in files:
        return template_files.read_template(files, None), None
    settings = read_json(files[TOKENIZER_CONFIG])
    template = template_files.read_template(files, settings.pop("chat_template", None))
    return template, MemoryFile(TOKENIZER_CONFIG, json.dumps(settings).encode())


def _without_template(saved: dict[str, File], settings: File | None) -> dict[str, File]:
    documents = {name: file for name, file in saved.items() if name not in selection.CHAT_TEMPLATES}
    return documents | {TOKENIZER_CONFIG: settings} if settings and TOKENIZER_CONFIG in saved else documents


def _base_named_in(config: dict[str, Any], base_repo: str | None) -> tuple[str, str]:
    """The config's revision is one of the repo that the config names, and says nothing about another."""
    name = config.get("base_model_name_or_path")
    if base_repo and base_repo != name:
        return base_repo, "main"
    try:
        named = Submission.model_validate({"model_repo": name, "revision": config.get("revision")})
    except ValidationError:
        message = f"{ADAPTER_CONFIG}'s base_model_name_or_path is {str(name)[:200]!r}, which names no repo or folder."
        raise SubmissionError("adapter_base_unknown", message, NAME_THE_BASE) from None
    return named.model_repo, named.revision


def named_base(access: Access, adapter: Adapter) -> Checkpoint:
    """The base that the adapter's own config names."""
    return _base_of(access, adapter.base.label, adapter.config, None, None)[0]


def _base_of(
    access: Access, label: str, config: dict[str, Any], base_repo: str | None, base_revision: str | None
) -> tuple[Checkpoint, str]:
    name, revision = (base_repo, base_revision) if base_repo and base_revision else _base_named_in(config, base_repo)
    revision = base_revision or revision
    try:
        base_source = access.open(name, revision)
        return _whole_model(base_source, base_source.listing()), revision
    except SubmissionError as error:
        key = "base_repo" if base_repo else "base_model_name_or_path"
        message = f"{label} is an adapter, and its {key} cannot be used. {error.message}"
        hint = error.hint if base_repo else f"{error.hint} If the base is elsewhere, name it with base_repo."
        raise SubmissionError(error.code, message, hint) from None


def _with_base(source: Source, listing: Listing, adapter: Adapter) -> Checkpoint:
    base, documents = adapter.base, dict(adapter.base.saved_documents)
    tokenizer = selection.tokenizer_files(listing.files)
    # A tekken.json cannot have added tokens, so it has nothing that the base's tokenizer lacks.
    if selection.TEKKEN in tokenizer and selection.tokenizer_files(documents):
        tokenizer = []
    if tokenizer:
        for replaced in selection.tokenizer_files(documents):
            del documents[replaced]
    for own in (ADAPTER_CONFIG, "generation_config.json", *selection.CHAT_TEMPLATES, *tokenizer):
        if own in listing.files:
            documents[own] = listing.files[own]
    template, settings = _template_apart(source, listing)
    return replace(
        base,
        label=source.label,
        commit=source.commit,
        documents=_without_template(documents, settings if tokenizer else base.documents.get(TOKENIZER_CONFIG)),
        template=template or base.template,
        saved_documents=documents,
        adapter=adapter,
    )
