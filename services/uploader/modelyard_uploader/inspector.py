"""Inspects a submission and gives its plan, or refuses it. An upload and `modelyard inspect` both start here."""

from contextlib import suppress
from dataclasses import dataclass, replace

from cachetools import LRUCache
from pydantic import ValidationError

from modelyard.broker.buckets.bucket import SINGLE_ROW
from modelyard.domain.submissions.events import ArtifactRef, Submitted, Uploaded
from modelyard.domain.submissions.submission import QuantizationMode
from modelyard.errors import SubmissionError
from modelyard_uploader.building.uploads import is_whole
from modelyard_uploader.findings import ChatStyle, ChatTemplate, Contents, Description
from modelyard_uploader.planning.layout import DESCRIPTION_NAME
from modelyard_uploader.planning.plan import Plan, address_of, make_plan, possible_schemes, require_quota, require_size
from modelyard_uploader.resources import Resources
from modelyard_uploader.sources.access import Access
from modelyard_uploader.sources.checkpoint import Checkpoint, locate
from modelyard_uploader.sources.files import File
from modelyard_uploader.sources.folder import LocalFile, Stamp
from modelyard_uploader.subprocesses import tasks
from modelyard_uploader.subprocesses.fork_client import OutOfTime

_REMEMBERED_DIGESTS = 100_000


@dataclass(frozen=True)
class Inspection:
    commit: str | None
    """The submitted repo's commit, even when a quantized copy is used instead."""
    checkpoint: Checkpoint
    description: Description
    contents: Contents | None
    """None if the description came from a stored artifact."""
    plan: Plan
    private: bool
    quantized_copy: str | None = None
    remarks: tuple[str, ...] = ()

    @property
    def notes(self) -> list[str]:
        return [*self.remarks, *self.checkpoint.notes, *self.plan.notes]

    def as_event(self, artifact: ArtifactRef, uri: str, reused: bool) -> Uploaded:
        return Uploaded(
            commit=self.commit,
            artifact=artifact,
            artifact_uri=uri,
            reused=reused,
            private=self.private,
            quantized_copy=self.quantized_copy,
            quantization=self.plan.quantization,
            architecture=self.description.architecture,
            kind=self.description.kind,
            size=self.plan.size,
            formatter=self.plan.formatter,
            preamble=self.plan.preamble,
            generation_params=self.plan.generation_params,
        )


class Inspector:
    def __init__(self, resources: Resources) -> None:
        self._resources = resources
        self._digests: LRUCache[tuple[str, Stamp], str] = LRUCache(_REMEMBERED_DIGESTS)

    async def inspect(self, submitted: Submitted, token: str | None) -> Inspection:
        resources, settings = self._resources, self._resources.settings
        credentials = await resources.buckets.credentials.items()
        access = Access(
            submitted.developer_uid,
            token,
            credentials,
            settings.local_roots,
            settings.admin_reads_any_folder,
            resources.cipher,
        )
        # Do this even if a quantized copy will be used: only someone who can read the original may use the copy.
        checkpoint = await resources.in_thread(locate, access, submitted.model_repo, submitted.revision)
        copy = copy_name(settings.quantized_copy_pattern, submitted)
        if copy is None:
            return await self._inspect_checkpoint(checkpoint, submitted)
        try:
            found = await self._inspect_checkpoint(await resources.in_thread(locate, access, copy), submitted)
        except SubmissionError as error:
            why_not = error.message
        else:
            if found.description.quantized:
                remark = f"The operator's quantized copy {copy} at {found.commit} is used."
                original = replace(found, commit=checkpoint.commit, private=checkpoint.private)
                return replace(original, quantized_copy=copy, remarks=(remark,))
            why_not = f"{copy} is not quantized."
        return replace(
            await self._inspect_checkpoint(checkpoint, submitted), remarks=(f"No quantized copy is used: {why_not}",)
        )

    async def examine(self, checkpoint: Checkpoint) -> tuple[Description, Contents]:
        try:
            async with self._resources.scratch() as scratch:
                description, contents, template = await self._resources.fork_server.run(
                    tasks.examine, checkpoint, scratch
                )
        except OutOfTime:
            raise SubmissionError(
                "inspection_too_slow",
                f"Reading config.json, the tokenizer and the headers took over {tasks.EXAMINE_SECONDS} s of CPU time.",
                "Look for a size in config.json that is far too large.",
            ) from None
        if template:
            style = await self._style_of(template)
            description = description.model_copy(
                update={"no_chat_because" if isinstance(style, str) else "chat": style}
            )
        return description, contents

    async def address(self, inspection: Inspection) -> str:
        """A folder states no hashes, so its files are read here, once for as long as they stay unchanged."""
        files = inspection.checkpoint.files
        digests = dict(zip(files, map(self._digest, files), strict=True))
        if unknown := [file for file in files if isinstance(file, LocalFile) and not digests[file]]:
            found = await self._resources.fork_server.run(tasks.hash_files, unknown, self._resources.shards)
            for file, digest in zip(unknown, found, strict=True):
                digests[file] = self._digests[file.name, file.stamp] = digest
        fingerprint = inspection.checkpoint.fingerprint([str(digests[file]) for file in files])
        return address_of(fingerprint, inspection.plan.scheme)

    async def is_stored(self, inspection: Inspection) -> bool:
        """False too for a folder that has not been hashed yet."""
        fingerprint = self._fingerprint(inspection.checkpoint)
        ref = await self._ready(address_of(fingerprint, inspection.plan.scheme)) if fingerprint else None
        return ref is not None and await self._resources.in_thread(is_whole, self._resources.store, ref)

    async def _inspect_checkpoint(self, checkpoint: Checkpoint, submitted: Submitted) -> Inspection:
        require_size(checkpoint.download_bytes, self._resources.settings)
        contents = None
        if (description := await self._stored_description(checkpoint, submitted.quantization_mode)) is None:
            description, contents = await self.examine(checkpoint)
        require_quota(description, submitted.max_parameters)
        plan = make_plan(
            description, submitted, await self._resources.buckets.hardware.get(SINGLE_ROW), self._resources.settings
        )
        return Inspection(checkpoint.commit, checkpoint, description, contents, plan, checkpoint.private)

    async def _stored_description(self, checkpoint: Checkpoint, mode: QuantizationMode) -> Description | None:
        """The description that was stored with the same files, if any. With it, reuse needs no child process."""
        fingerprint = self._fingerprint(checkpoint)
        for scheme in possible_schemes(mode):
            ref = await self._ready(address_of(fingerprint, scheme)) if fingerprint else None
            if ref and (body := await self._resources.in_thread(self._resources.store.get, ref, DESCRIPTION_NAME)):
                with suppress(ValidationError):
                    return Description.model_validate_json(body)
        return None

    async def _style_of(self, template: ChatTemplate) -> ChatStyle | str:
        try:
            return await self._resources.fork_server.run(tasks.read_chat_template, template)
        except OutOfTime:
            return f"rendering it takes more than {tasks.TEMPLATE_SECONDS} s"

    async def _ready(self, address: str) -> ArtifactRef | None:
        entry = await self._resources.buckets.artifacts.get(address)
        return ArtifactRef(address=address, generation=entry.generation) if entry and entry.state == "ready" else None

    def _fingerprint(self, checkpoint: Checkpoint) -> str | None:
        digests = [digest for file in checkpoint.files if (digest := self._digest(file))]
        return checkpoint.fingerprint(digests) if len(digests) == len(checkpoint.files) else None

    def _digest(self, file: File) -> str | None:
        if isinstance(file, LocalFile):
            # A link to a file that someone else submitted must not get its cached hash without reading it.
            return None if file.escapes else self._digests.get((file.name, file.stamp))
        return file.digest


def copy_name(pattern: str | None, submitted: Submitted) -> str | None:
    """A copy is taken to be of the main branch; whoever asks for another revision, or for `none`, gets the original."""
    if not pattern or submitted.is_folder or submitted.revision != "main" or submitted.quantization_mode == "none":
        return None
    owner, _, name = submitted.model_repo.rpartition("/")
    return pattern.replace("{owner}", owner).replace("{name}", name)
