"""Inspects a submission and gives its plan, or refuses it. An upload and `modelyard inspect` both start here."""

from contextlib import suppress
from dataclasses import dataclass, replace

from pydantic import ValidationError

from modelyard.broker.buckets.bucket import SINGLE_ROW
from modelyard.domain.submissions.events import ADAPTER_VERSION, Adapter, ArtifactRef, ServedAs, Submitted, Uploaded
from modelyard.domain.submissions.submission import AdapterMode, QuantizationMode
from modelyard.errors import SubmissionError
from modelyard_uploader.attaching import Attachment, UpgradeUnfinished, attachment_of, require_able_to_attach
from modelyard_uploader.building.uploads import is_whole
from modelyard_uploader.examiner import Examiner
from modelyard_uploader.findings import Contents, Description
from modelyard_uploader.planning.attachment import not_attachable
from modelyard_uploader.planning.engine_support import LORA_METHODS
from modelyard_uploader.planning.layout import DESCRIPTION_NAME
from modelyard_uploader.planning.plan import Plan, address_of, make_plan, possible_schemes, require_quota, require_size
from modelyard_uploader.resources import Resources
from modelyard_uploader.sources.access import Access
from modelyard_uploader.sources.checkpoint import NAME_THE_BASE, Checkpoint, locate


@dataclass(frozen=True)
class Inspection:
    commit: str | None
    """The submitted repo's commit, even when a quantized copy is used instead."""
    checkpoint: Checkpoint
    """What the artifact is made from. For an attached adapter, this and the next two fields are the base's."""
    description: Description
    contents: Contents | None
    """None if the description came from a stored artifact."""
    plan: Plan
    private: bool
    quantized_copy: str | None = None
    remarks: tuple[str, ...] = ()
    served_as: ServedAs | None = None
    base_repo: str | None = None
    base_commit: str | None = None
    attachment: Attachment | None = None

    @property
    def notes(self) -> list[str]:
        return [*self.remarks, *self.checkpoint.notes, *self.plan.notes]

    def as_event(self, artifact: ArtifactRef, uri: str, reused: bool, adapter: Adapter | None) -> Uploaded:
        return Uploaded(
            schema_version=ADAPTER_VERSION if adapter else 1,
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
            context_limit=self.description.context_limit,
            adapter=adapter,
            served_as=self.served_as,
            base_repo=self.base_repo,
            base_commit=self.base_commit,
        )


class Inspector:
    def __init__(self, resources: Resources) -> None:
        self._resources = resources
        self.examiner = Examiner(resources)

    async def inspect(self, submitted: Submitted, token: str | None, mode: AdapterMode | None = None) -> Inspection:
        """`mode` takes the place of the submission's own, to rebuild the very weights of an earlier one."""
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
        checkpoint = await resources.in_thread(
            locate, access, submitted.model_repo, submitted.revision, submitted.base_repo, submitted.base_revision
        )
        if checkpoint.adapter is None:
            remarks = _remarks_on_whole_model(submitted)
            found = await self._inspect_copy_or_original(access, checkpoint, submitted)
            return replace(found, remarks=(*found.remarks, *remarks))
        found = await self._inspect_adapter(access, checkpoint, submitted, mode or submitted.adapter_mode)
        return replace(found, base_repo=checkpoint.adapter.base.label, base_commit=checkpoint.adapter.base.commit)

    async def address(self, inspection: Inspection) -> str:
        return address_of(await self.examiner.fingerprint(inspection.checkpoint.files), inspection.plan.scheme)

    async def bytes_to_move(self, inspection: Inspection) -> int:
        """A folder that has not been hashed yet counts in full."""
        checkpoint, attachment = inspection.checkpoint, inspection.attachment
        fingerprint = self.examiner.known_fingerprint(checkpoint.files)
        is_stored = fingerprint and await self._is_stored(address_of(fingerprint, inspection.plan.scheme))
        count = 0 if is_stored else checkpoint.download_bytes
        if attachment and not await self._is_stored(attachment.adapter.artifact.address):
            count += attachment.layout.source.size
        return count

    async def _inspect_adapter(
        self, access: Access, checkpoint: Checkpoint, submitted: Submitted, mode: AdapterMode
    ) -> Inspection:
        require_size(checkpoint.download_bytes, self._resources.settings)
        reason = "The submission asks for it."
        if mode != "merge":
            try:
                found = await self._inspect_attached(access, checkpoint, submitted)
            except (SubmissionError, UpgradeUnfinished) as obstacle:
                if mode == "attach":
                    raise
                reason = obstacle.message
            else:
                reason = reason if mode == "attach" else "Engines can apply the adapter exactly."
                return replace(found, served_as=ServedAs(mode="attach", reason=reason))
        try:
            found = await self._inspect_copy_or_original(access, checkpoint, submitted)
        except SubmissionError as error:
            # With a quantized base, the obstacle to attaching may be the easier one to remove.
            if mode == "auto" and error.code == "unsupported_adapter" and reason != error.message:
                raise SubmissionError(error.code, f"{error.message} {reason}", error.hint) from None
            raise
        return replace(found, served_as=ServedAs(mode="merge", reason=reason))

    async def _inspect_attached(self, access: Access, checkpoint: Checkpoint, submitted: Submitted) -> Inspection:
        assert checkpoint.adapter is not None
        resources, base = self._resources, checkpoint.adapter.base
        await require_able_to_attach(resources)
        # This comes first because its facts are cached, whereas a base that is not stored is examined each time.
        attachment = await attachment_of(resources, self.examiner, checkpoint, base)
        alone = {"model_repo": base.label, "revision": checkpoint.adapter.base_revision}
        as_base = submitted.model_copy(update=alone | dict.fromkeys(("base_repo", "base_revision")))
        try:
            found = await self._inspect_copy_or_original(access, base, as_base)
        except SubmissionError as error:
            if error.code == "unsupported_quantization":
                raise not_attachable(f"its base's {error.message.removesuffix('.')}", NAME_THE_BASE) from None
            raise
        if (quantized := found.description.quantized) and quantized.method not in LORA_METHODS:
            raise not_attachable(f"its base is quantized with {quantized.method}", NAME_THE_BASE)
        if found.quantized_copy:
            attachment = await attachment_of(resources, self.examiner, checkpoint, found.checkpoint)
        description = found.description.with_chat(attachment.chat) if attachment.chat else found.description
        hardware = await resources.buckets.hardware.get(SINGLE_ROW)
        plan = make_plan(description, submitted, hardware, resources.settings, attachment.adapter)
        return replace(found, commit=checkpoint.commit, private=checkpoint.private, plan=plan, attachment=attachment)

    async def _inspect_copy_or_original(
        self, access: Access, checkpoint: Checkpoint, submitted: Submitted
    ) -> Inspection:
        copy = copy_name(self._resources.settings.quantized_copy_pattern, submitted)
        if copy is None:
            return await self._inspect_checkpoint(checkpoint, submitted)
        try:
            found = await self._inspect_checkpoint(await self._resources.in_thread(locate, access, copy), submitted)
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

    async def _inspect_checkpoint(self, checkpoint: Checkpoint, submitted: Submitted) -> Inspection:
        require_size(checkpoint.download_bytes, self._resources.settings)
        contents = None
        if (description := await self._stored_description(checkpoint, submitted.quantization_mode)) is None:
            description, contents = await self.examiner.examine(checkpoint)
        require_quota(description, submitted.max_parameters)
        plan = make_plan(
            description, submitted, await self._resources.buckets.hardware.get(SINGLE_ROW), self._resources.settings
        )
        return Inspection(checkpoint.commit, checkpoint, description, contents, plan, checkpoint.private)

    async def _stored_description(self, checkpoint: Checkpoint, mode: QuantizationMode) -> Description | None:
        """The description that was stored with the same files, if any. With it, reuse needs no child process."""
        fingerprint = self.examiner.known_fingerprint(checkpoint.files)
        for scheme in possible_schemes(mode):
            ref = await self._ready(address_of(fingerprint, scheme)) if fingerprint else None
            if ref and (body := await self._resources.in_thread(self._resources.store.get, ref, DESCRIPTION_NAME)):
                with suppress(ValidationError):
                    return Description.model_validate_json(body)
        return None

    async def _is_stored(self, address: str) -> bool:
        ref = await self._ready(address)
        return ref is not None and await self._resources.in_thread(is_whole, self._resources.store, ref)

    async def _ready(self, address: str) -> ArtifactRef | None:
        entry = await self._resources.buckets.artifacts.get(address)
        return ArtifactRef(address=address, generation=entry.generation) if entry and entry.state == "ready" else None


def _remarks_on_whole_model(submitted: Submitted) -> list[str]:
    """Refuses the fields that only an adapter can follow."""
    given = [name for name in ("base_repo", "base_revision") if getattr(submitted, name)]
    if given := given + ["adapter_mode"] * (submitted.adapter_mode == "attach"):
        raise SubmissionError(
            "not_an_adapter",
            f"{submitted.model_repo} has the weights of a whole model, so {' and '.join(given)} cannot apply.",
            "Leave that out, or submit a repo that has only adapter_config.json and the adapter's weights.",
        )
    return ["adapter_mode has no effect, because this is a whole model."] * (submitted.adapter_mode == "merge")


def copy_name(pattern: str | None, submitted: Submitted) -> str | None:
    """A copy is taken to be of the main branch; whoever asks for another revision, or for `none`, gets the original."""
    if not pattern or submitted.is_folder or submitted.revision != "main" or submitted.quantization_mode == "none":
        return None
    # A copy of an adapter was merged into a base that we do not know.
    if submitted.base_repo or submitted.base_revision:
        return None
    owner, _, name = submitted.model_repo.rpartition("/")
    return pattern.replace("{owner}", owner).replace("{name}", name)
