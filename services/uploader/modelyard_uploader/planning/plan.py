"""Plans the artifact from the model's description, the submission and the hardware, or refuses the submission."""

import hashlib
from dataclasses import dataclass

from modelyard.domain.engines.sizing import (
    EngineName,
    Fit,
    Hardware,
    adapter_memory,
    choices,
    fit_of,
    format_bytes,
    kv_cache_for,
    lacks_kernels,
)
from modelyard.domain.submissions.events import Adapter
from modelyard.domain.submissions.model_size import ModelSize
from modelyard.domain.submissions.recipe import Recipe
from modelyard.domain.submissions.submission import CALIBRATED_MODES, GenerationParams, QuantizationMode, Submission
from modelyard.errors import SubmissionError
from modelyard.settings import Settings
from modelyard_uploader.findings import Description, OwnChat
from modelyard_uploader.planning import engine_support
from modelyard_uploader.planning.attachment import not_attachable
from modelyard_uploader.planning.recipe import recipe_for
from modelyard_uploader.planning.schemes import METHOD, Scheme, SchemeName, variants

RECIPE_VERSION = 2
"""Raise it with any change to what is stored for the same files and scheme, the description included."""
LEGACY_VERSION = 1
"""Its addresses depend on the chat template too. Its artifacts are still reused, but no more are built."""


@dataclass(frozen=True)
class Plan:
    scheme: Scheme | None
    """None leaves the weights as they are."""
    quantization: str
    size: ModelSize
    recipe: Recipe
    kv_cache_bytes: int
    adapter_bytes: int | None
    reserved_bytes: int | None
    gpus: int | None
    hardware: str | None
    notes: list[str]


def address_of(fingerprint: str, scheme: Scheme | None, version: int = RECIPE_VERSION) -> str:
    recipe = f"{scheme.name}/{scheme.group}" if scheme else "none"
    recipe += f"/{scheme.calibration}" if scheme and scheme.is_calibrated else ""
    return hashlib.sha256(f"{version} {recipe} {fingerprint}".encode()).hexdigest()[:40]


def corrected_address_of(fingerprint: str, scheme: Scheme | None) -> str:
    """For an adapter whose description has a `correction`."""
    return address_of(f"{fingerprint} corrected", scheme)


def possible_schemes(mode: QuantizationMode) -> list[Scheme | None]:
    """Every scheme that a plan for this mode could choose."""
    return [None] if mode == "none" else [*variants("fp8" if mode == "auto" else mode), None]


def require_size(weight_bytes: int, settings: Settings) -> None:
    if settings.max_model_size is not None and weight_bytes > settings.max_model_size:
        limit = format_bytes(settings.max_model_size)
        raise _over_limit(f"The weights take {format_bytes(weight_bytes)}, and MODELYARD_MAX_MODEL_SIZE is {limit}.")


def require_quota(model: Description, max_parameters: int | None) -> None:
    if max_parameters is not None and model.parameters > max_parameters:
        message = f"The model has {model.parameters:,} parameters, and the key's quota is {max_parameters:,}."
        raise SubmissionError("quota_exceeded", message, "Submit a smaller model, or ask an admin to raise the quota.")


def make_plan(
    model: Description,
    chat: OwnChat,
    submission: Submission,
    hardware: Hardware | None,
    settings: Settings,
    adapter: Adapter | None = None,
) -> Plan:
    """An attached adapter has no say in the scheme, so that its base is stored as it would be alone."""
    engine = hardware.engine if hardware else None if settings.engine == "auto" else settings.engine
    engine_support.require_architecture(model, engine, settings.extra_architectures)
    engine_support.require_own_head(model, engine)
    if settings.max_parameters is not None and model.parameters > settings.max_parameters:
        limit = f"MODELYARD_MAX_PARAMETERS is {settings.max_parameters:,}"
        raise _over_limit(f"The model has {model.parameters:,} parameters, and {limit}.")
    notes = list(model.notes)
    recipe = recipe_for(model, chat, submission, notes)
    params = recipe.generation_params

    scheme = _scheme(model, submission, params, engine, hardware, notes)
    size = _size(model, scheme)
    fit = fit_of(size, params, _label(model, scheme), hardware, submission.hardware) if hardware else None
    if hardware and adapter:
        fit = _fit_with_slots(model, scheme, params, hardware, submission.hardware, adapter)
    return Plan(
        scheme=scheme,
        quantization=_label(model, scheme),
        size=size,
        recipe=recipe,
        kv_cache_bytes=fit.need.kv_cache * fit.need.devices if fit else kv_cache_for(size, params, 1),
        adapter_bytes=adapter_memory(size, adapter, fit.hardware) * fit.need.devices if fit and adapter else None,
        reserved_bytes=fit.need.memory * fit.need.devices if fit else None,
        gpus=(fit.need.devices if fit.hardware.has_gpus else 0) if fit else None,
        hardware=fit.hardware.name if fit else None,
        notes=notes,
    )


def _fit_with_slots(
    model: Description,
    scheme: Scheme | None,
    params: GenerationParams,
    hardware: Hardware,
    wanted: str | None,
    adapter: Adapter,
) -> Fit:
    try:
        fit = fit_of(_size(model, scheme), params, _label(model, scheme), hardware, wanted, adapter)
    except SubmissionError as error:
        if error.code == "adapter_not_attachable":
            raise
        raise not_attachable("the model fits the hardware only without the engine's slots for adapters") from None
    if scheme and (misfit := scheme.misfit(model.matrices, fit.need.devices, model.kv_heads)):
        raise not_attachable(f"the engine's slots for adapters need more GPUs, and then {misfit}")
    return fit


def _scheme(
    model: Description,
    submission: Submission,
    params: GenerationParams,
    engine: EngineName | None,
    hardware: Hardware | None,
    notes: list[str],
) -> Scheme | None:
    mode = submission.quantization_mode
    if submission.calibration and not submission.calibration_dataset:
        notes.append(f"calibration has no effect, because only {' and '.join(CALIBRATED_MODES)} use data.")
    if model.quantized:
        engine_support.require_method(model, model.quantized, engine)
        if mode not in ("auto", "none", model.quantized.scheme):
            raise _unsuited(mode, f"the checkpoint is quantized already, as {_label(model, None)}")
        notes.append(f"The checkpoint is quantized already ({_label(model, None)}), and is stored as it is.")
        return None
    if mode == "none" or (mode == "auto" and model.kind == "scorer"):
        return None
    name: SchemeName = "fp8" if mode == "auto" else mode
    nodes = choices(hardware, submission.hardware) if hardware else []
    lacking = [lacks_kernels(_size(model, None), name, node) for node in nodes] or [None]
    obstacle = model.unquantizable or (lacking[0] if all(lacking) else None)
    for scheme in () if obstacle else variants(name):
        ranks = (
            fit_of(_size(model, scheme), params, name, hardware, submission.hardware).need.devices if hardware else 1
        )
        if (obstacle := scheme.misfit(model.matrices, ranks, model.kv_heads)) is None:
            return scheme
    if mode != "auto":
        raise _unsuited(mode, str(obstacle))
    notes.append(f"The model is not quantized: {obstacle}.")
    return None


def _size(model: Description, scheme: Scheme | None) -> ModelSize:
    halved = [kind.model_copy(update={"dtype": "BF16"}) for kind in model.matrices]
    cast_bytes = 2 * model.parameters - (scheme.bytes_saved(halved) if scheme else 0)
    return ModelSize(
        parameters=model.parameters,
        weight_bytes=model.weight_bytes - (scheme.bytes_saved(model.matrices) if scheme else 0),
        kv_bytes_per_token=model.kv_bytes_per_token,
        attention_heads=model.attention_heads,
        kv_heads=model.kv_heads,
        cast_bytes=cast_bytes if model.weight_bytes > 2 * model.parameters else None,
        avoids_float16=engine_support.avoids_float16(model.architecture),
        recurrent_state=model.recurrent_state,
    )


def _label(model: Description, scheme: Scheme | None) -> str:
    if model.quantized is None:
        return scheme.name if scheme else "none"
    return (model.quantized.scheme or METHOD) if model.quantized.method == METHOD else model.quantized.method


def _unsuited(mode: str, cause: str) -> SubmissionError:
    message = f"quantization_mode {mode} cannot be used: {cause}."
    return SubmissionError("unsupported_scheme", message, "Choose another mode, or omit it to use `auto`.")


def _over_limit(message: str) -> SubmissionError:
    return SubmissionError("model_too_big", message, "Submit a smaller model, or ask the operator to raise the limit.")
