"""Inspects a submission and gives its plan, or refuses it. An upload and `modelyard inspect` both start here."""

from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

from pydantic import ValidationError

from modelyard.broker.buckets.bucket import SINGLE_ROW
from modelyard.domain.submissions.events import Adapter, ArtifactRef, ServedAs, Submitted, Uploaded
from modelyard.domain.submissions.submission import CALIBRATED_MODES, AdapterMode, QuantizationMode
from modelyard.errors import SubmissionError
from modelyard_uploader.adapter_choice import choose
from modelyard_uploader.attaching import Attachment, attachment_of, require_able_to_attach
from modelyard_uploader.calibration.preparation import Prepared, prepare
from modelyard_uploader.examiner import Examiner
from modelyard_uploader.findings import MERGE_VERSION, Contents, Correction, Description
from modelyard_uploader.planning.attachment import not_attachable
from modelyard_uploader.planning.engine_support import LORA_METHODS
from modelyard_uploader.planning.plan import (
    LEGACY_VERSION,
    RECIPE_VERSION,
    Plan,
    address_of,
    corrected_address_of,
    make_plan,
    possible_schemes,
    require_quota,
    require_size,
)
from modelyard_uploader.planning.schemes import Scheme
from modelyard_uploader.resources import Resources
from modelyard_uploader.sources.access import Access
from modelyard_uploader.sources.checkpoint import NAME_THE_BASE, Checkpoint, locate
from modelyard_uploader.sources.hub_errors import AccountError
from modelyard_uploader.stored_artifacts import TOKENIZER, address_to_use, is_stored, read_description, ready_ref
from modelyard_uploader.upgrades import UpgradeUnfinished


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
    described_by: ArtifactRef | None = None
    """The stored artifact that the description came from."""
    quantized_copy: str | None = None
    remarks: tuple[str, ...] = ()
    served_as: ServedAs | None = None
    base_repo: str | None = None
    base_commit: str | None = None
    attachment: Attachment | None = None
    calibration: Prepared | None = None
    source: Checkpoint | None = None
    """The files as they were submitted, also where an attached adapter's base or a quantized copy is stored."""

    @property
    def notes(self) -> list[str]:
        on_calibration = self.calibration.notes if self.calibration else []
        return [*self.remarks, *self.checkpoint.notes, *self.plan.notes, *on_calibration]

    def as_event(self, artifact: ArtifactRef, uri: str, reused: bool, adapter: Adapter | None) -> Uploaded:
        return Uploaded(
            commit=self.commit,
            artifact=artifact,
            artifact_uri=uri,
            reused=reused,
            private=self.private,
            quantized_copy=self.quantized_copy,
            quantization=self.plan.quantization,
            calibrated_on=self.calibration.summary if self.calibration else None,
            architecture=self.description.architecture,
            **self.plan.recipe._asdict(),
            size=self.plan.size,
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
        found = await self._inspect_weights(submitted, token, mode)
        if not ((scheme := found.plan.scheme) and scheme.is_calibrated):
            return found
        assert found.contents is not None
        ready = await prepare(self._resources, self.examiner, submitted, found.description, found.contents, found.plan)
        plan = replace(found.plan, scheme=scheme._replace(calibration=ready.identity))
        return replace(found, plan=plan, calibration=ready, private=found.private or bool(submitted.calibration))

    async def _inspect_weights(self, submitted: Submitted, token: str | None, mode: AdapterMode | None) -> Inspection:
        # Do this even if a quantized copy will be used: only someone who can read the original may use the copy.
        access, located = await self._locate(submitted, token)
        mode = mode or submitted.adapter_mode
        checkpoint, remarks = await choose(self._resources, self.examiner, access, located, submitted, mode)
        if checkpoint.adapter is None:
            remarks += _remarks_on_whole_model(submitted, has_adapter=located.adapter is not None)
            found = await self._inspect_copy_or_original(access, checkpoint, submitted)
        else:
            found = await self._inspect_adapter(access, checkpoint, submitted, "merge" if mode == "ignore" else mode)
            found = replace(found, base_repo=checkpoint.adapter.base.label, base_commit=checkpoint.adapter.base.commit)
        return replace(found, source=checkpoint, remarks=(*found.remarks, *remarks))

    async def can_merge_again(self, submitted: Submitted, token: str | None, address: str) -> bool:
        """Whether the source is an adapter, and still has the files of which version 1 made this artifact."""
        try:
            _, checkpoint = await self._locate(submitted, token)
            if checkpoint.adapter is None:
                return False
            await self.examiner.fingerprint([*checkpoint.saved_files, *checkpoint.files])
        except SubmissionError:
            return False
        return address in self._known_addresses(checkpoint, possible_schemes(submitted.quantization_mode))

    async def _locate(self, submitted: Submitted, token: str | None) -> tuple[Access, Checkpoint]:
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
        return access, await resources.in_thread(
            locate, access, submitted.model_repo, submitted.revision, submitted.base_repo, submitted.base_revision
        )

    async def source(self, inspection: Inspection) -> str:
        return await self.examiner.fingerprint((inspection.source or inspection.checkpoint).files)

    async def addresses(self, inspection: Inspection) -> tuple[str, str, str]:
        """The legacy address of the artifact, the current one, and that of a corrected merge."""
        checkpoint, scheme = inspection.checkpoint, inspection.plan.scheme
        legacy = address_of(await self.examiner.fingerprint(checkpoint.saved_files), scheme, LEGACY_VERSION)
        fingerprint = await self.examiner.fingerprint(checkpoint.files)
        return legacy, address_of(fingerprint, scheme), corrected_address_of(fingerprint, scheme)

    async def gives_artifacts_of(self, inspection: Inspection, uploaded: Uploaded) -> bool:
        of_adapter = inspection.attachment.addresses if inspection.attachment else ()
        return {*await self.addresses(inspection), *of_adapter}.issuperset(ref.address for ref in uploaded.artifacts)

    async def address(self, inspection: Inspection) -> str:
        legacy, current, corrected = await self.addresses(inspection)
        address = await address_to_use(self._resources, legacy, current)
        if (correction := inspection.description.correction) is None:
            return address
        if correction.unless_equal and await is_stored(self._resources, address):
            return (
                address if await self.examiner.are_equal(inspection.checkpoint, *correction.unless_equal) else corrected
            )
        return corrected

    async def is_stored(self, inspection: Inspection) -> bool:
        """False for a folder that has not been hashed yet."""
        known = self._known_addresses(
            inspection.checkpoint, [inspection.plan.scheme], inspection.description.correction
        )
        return any([await is_stored(self._resources, address) for address in known])

    async def bytes_to_move(self, inspection: Inspection) -> int:
        resources, checkpoint, attachment = self._resources, inspection.checkpoint, inspection.attachment
        count = 0 if await self.is_stored(inspection) else checkpoint.download_bytes
        if attachment and not await is_stored(resources, attachment.adapter.artifact.address):
            count += attachment.layout.source.size
        return count

    async def tokenizer(self, inspection: Inspection) -> bytes:
        """The tokenizer.json of the artifact, whether that is stored yet or not."""
        return await self._tokenizer(inspection.checkpoint, inspection.contents, inspection.described_by)

    async def _tokenizer(self, checkpoint: Checkpoint, contents: Contents | None, ref: ArtifactRef | None) -> bytes:
        if ref and (body := await self._resources.in_thread(self._resources.store.get, ref, TOKENIZER)):
            return body
        return (contents or (await self.examiner.examine(checkpoint)).contents).documents[TOKENIZER]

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
        # A quantized copy of a repo that has both may have been made with the adapter or without it.
        own = base.label if checkpoint.adapter.is_beside_base else None
        as_base = submitted.model_copy(update=alone | {"base_repo": own, "base_revision": None})
        try:
            found = await self._inspect_copy_or_original(access, replace(base, template=checkpoint.template), as_base)
        except SubmissionError as error:
            if error.code == "unsupported_quantization":
                raise not_attachable(f"its base's {error.message.removesuffix('.')}", NAME_THE_BASE) from None
            raise
        if (quantized := found.description.quantized) and quantized.method not in LORA_METHODS:
            raise not_attachable(f"its base is quantized with {quantized.method}", NAME_THE_BASE)
        if found.quantized_copy:
            attachment = await attachment_of(resources, self.examiner, checkpoint, found.checkpoint)
        names = attachment.token_names or found.description.token_names
        adapted = found.description.model_copy(update={"token_names": names})
        chat = await self.examiner.chat(found.checkpoint.template, adapted, submitted, partial(self.tokenizer, found))
        hardware = await resources.buckets.hardware.get(SINGLE_ROW)
        plan = make_plan(found.description, chat, submitted, hardware, resources.settings, attachment.adapter)
        return replace(found, commit=checkpoint.commit, private=checkpoint.private, plan=plan, attachment=attachment)

    async def _inspect_copy_or_original(
        self, access: Access, checkpoint: Checkpoint, submitted: Submitted
    ) -> Inspection:
        copy = copy_name(self._resources.settings.quantized_copy_pattern, submitted)
        if copy is None or (checkpoint.adapter and checkpoint.adapter.is_beside_base):
            return await self._inspect_checkpoint(checkpoint, submitted)
        try:
            located = await self._resources.in_thread(locate, access, copy)
            if located.adapter and located.adapter.is_beside_base:
                located = located.adapter.base
            # A copy may be older than the last change of the template.
            located = replace(located, template=checkpoint.template or located.template)
            found = await self._inspect_checkpoint(located, submitted)
        except (SubmissionError, AccountError) as error:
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
        contents, ref = None, None
        if stored := await self._stored_description(checkpoint, submitted.quantization_mode):
            description, ref = stored
        else:
            description, contents = await self.examiner.examine(checkpoint)
        require_quota(description, submitted.max_parameters)
        tokenizer = partial(self._tokenizer, checkpoint, contents, ref)
        chat = await self.examiner.chat(checkpoint.template, description, submitted, tokenizer)
        hardware = await self._resources.buckets.hardware.get(SINGLE_ROW)
        plan = make_plan(description, chat, submitted, hardware, self._resources.settings)
        return Inspection(checkpoint.commit, checkpoint, description, contents, plan, checkpoint.private, ref)

    async def _stored_description(
        self, checkpoint: Checkpoint, mode: QuantizationMode
    ) -> tuple[Description, ArtifactRef] | None:
        """The description that was stored with the same files, if any. With it, they need not be examined again."""
        resources = self._resources
        # Estimating a calibration takes every matrix, which a description does not list.
        if mode in CALIBRATED_MODES:
            return None
        for address in self._known_addresses(checkpoint, possible_schemes(mode)):
            with suppress(ValidationError):
                ref = await ready_ref(resources, address)
                if ref and (description := await resources.in_thread(read_description, resources.store, ref)):
                    is_outdated = checkpoint.adapter is not None and description.merge_version < MERGE_VERSION
                    if not (is_outdated or description.lacks_recurrent_state):
                        return description, ref
        return None

    def _known_addresses(
        self, checkpoint: Checkpoint, schemes: list[Scheme | None], correction: Correction | None = None
    ) -> list[str]:
        """Those that can be told without hashing a folder."""
        known = self.examiner.known_fingerprint(checkpoint.files) if checkpoint.adapter else None
        corrected = [corrected_address_of(known, scheme) for scheme in schemes] if known else []
        if correction:
            return corrected
        versions = ((LEGACY_VERSION, checkpoint.saved_files), (RECIPE_VERSION, checkpoint.files))
        return corrected + [
            address_of(fingerprint, scheme, version)
            for version, files in versions
            if (fingerprint := self.examiner.known_fingerprint(files))
            for scheme in schemes
        ]


def _remarks_on_whole_model(submitted: Submitted, *, has_adapter: bool) -> list[str]:
    """Refuses the fields that only an adapter can follow."""
    given = [name for name in ("base_repo", "base_revision") if getattr(submitted, name)]
    if given := given + ["adapter_mode"] * (submitted.adapter_mode == "attach"):
        raise SubmissionError(
            "not_an_adapter",
            f"{submitted.model_repo} has the weights of a whole model, so {' and '.join(given)} cannot apply.",
            "Leave that out, or submit a repo that has only adapter_config.json and the adapter's weights.",
        )
    is_idle = submitted.adapter_mode != "auto" and not has_adapter
    return ["adapter_mode has no effect, because this is a whole model."] * is_idle


def copy_name(pattern: str | None, submitted: Submitted) -> str | None:
    """A copy is taken to be of the main branch; whoever asks for another revision, or for `none`, gets the original."""
    if not pattern or submitted.is_folder or submitted.revision != "main" or submitted.quantization_mode == "none":
        return None
    # A copy of an adapter was merged into a base that we do not know.
    if submitted.base_repo or submitted.base_revision:
        return None
    owner, _, name = submitted.model_repo.rpartition("/")
    return pattern.replace("{owner}", owner).replace("{name}", name)
