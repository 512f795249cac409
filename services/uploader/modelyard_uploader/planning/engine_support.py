"""What each engine can serve. A slow test holds the lists here against the pinned release of vLLM."""

from collections.abc import Collection

from modelyard.domain import vllm_release
from modelyard.domain.engines.sizing import EngineName
from modelyard.errors import SubmissionError
from modelyard_uploader.findings import Description, Quantized
from modelyard_uploader.planning.schemes import METHOD
from modelyard_uploader.planning.vllm_quantization import is_method

# vLLM computes the logits of these from the embedding, whatever the files hold.
ALWAYS_TIED = "Cohere Cohere2 Cohere2Moe Cohere2Vision CohereCompass Gemma2 Gemma3n"
# Dense text models for which vLLM has LoRA, under the very module names that transformers has. With other names it
# would load an adapter without an error, and ignore it.
LORA_FAMILIES = "Cohere Cohere2 Exaone4 Gemma Gemma2 Gemma3 Granite Llama Ministral3 Mistral Nemotron Phi3 Qwen2 Qwen3"
LORA_METHODS = (METHOD, "awq", "fp8", "gptq")
"""The quantized checkpoints to which vLLM attaches adapters."""
_LISTED = vllm_release.OWN_ARCHITECTURES | vllm_release.TRANSFORMERS_ARCHITECTURES


def takes_adapters(architecture: str) -> bool:
    """The built-in engine keeps to vLLM's list, so that a model that is tried on it is served the same way later."""
    return architecture.removesuffix("ForCausalLM") in LORA_FAMILIES.split()


def avoids_float16(architecture: str) -> bool:
    """A description has no model type, but these architectures are named after theirs."""
    return _family(architecture).lower() in {name.replace("_", "") for name in vllm_release.WITHOUT_FLOAT16}


def require_architecture(description: Description, engine: EngineName | None, extra: Collection[str]) -> None:
    """The built-in engine runs whatever transformers has, which is all that inspection lets through."""
    if engine == "vllm" and not _vllm_runs(description) and description.architecture not in extra:
        raise SubmissionError(
            "unsupported_architecture",
            f"config.json's architecture cannot be served: vLLM does not run {description.architecture}.",
            "Use MODELYARD_ENGINE=builtin. If your vLLM does run it, add it to MODELYARD_EXTRA_ARCHITECTURES.",
        )


def require_own_head(description: Description, engine: EngineName | None) -> None:
    family = _family(description.architecture)
    if engine == "vllm" and description.adapter_unties and family in ALWAYS_TIED.split():
        raise SubmissionError(
            "unsupported_adapter",
            f"The adapter makes the head differ from the embedding, but vLLM always ties them in {family}.",
            "Train with PEFT's `ensure_weight_tying=True`, or use MODELYARD_ENGINE=builtin.",
        )


def require_method(description: Description, quantized: Quantized, engine: EngineName | None) -> None:
    cause = quantized.refused_by_vllm
    if "mxfp4" in quantized.method and not _has_own_code(description):
        cause = f"it runs {description.architecture} with transformers' code, which has no MXFP4"
    by_builtin = quantized.method == METHOD and quantized.scheme is not None
    by_vllm = is_method(quantized.method) and not cause
    if not {"builtin": by_builtin, "vllm": by_vllm, None: by_builtin or by_vllm}[engine]:
        loader = {"builtin": "the built-in engine does not load", "vllm": "vLLM does not load", None: "no engine loads"}
        because = f": {cause}" if cause and engine != "builtin" else ""
        raise SubmissionError(
            "unsupported_quantization",
            f"config.json's quantization_config is of a kind ({quantized.method}) that {loader[engine]}{because}.",
            "Submit the model as it was before quantizing, and choose a quantization_mode.",
        )


def _vllm_runs(description: Description) -> bool:
    name = description.architecture
    if name in _LISTED:
        return True
    if not description.is_decoder or _family(name) in map(_family, vllm_release.DROPPED_ARCHITECTURES):
        return False
    # It also runs any decoder that is written to transformers' attention interface.
    return description.has_attention_backend or _is_among(description, _LISTED)


def _has_own_code(description: Description) -> bool:
    return _is_among(description, vllm_release.OWN_ARCHITECTURES)


def _is_among(description: Description, names: Collection[str]) -> bool:
    """vLLM makes a scorer from the model of the same family that generates text."""
    name = description.architecture
    return name in names or (description.kind == "scorer" and _family(name) in map(_family, names))


def _family(architecture: str) -> str:
    return architecture.rpartition("For")[0] or architecture
