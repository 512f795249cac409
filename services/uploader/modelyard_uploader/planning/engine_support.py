"""What each engine can serve. The facts about vLLM were read from its version 0.32."""

from collections.abc import Collection

from modelyard.domain.engines.sizing import EngineName
from modelyard.errors import SubmissionError
from modelyard_uploader.findings import Description, Quantized
from modelyard_uploader.planning.schemes import METHOD

# vLLM runs any decoder that is written to transformers' attention interface. These it has code of its own for.
_VLLM_DECODERS = (
    "Bloom Falcon FalconH1 FalconMamba GPTJ Inkling Jamba KimiLinear Mamba Mamba2 MiniCPMV4_6 MiniCPMV4_7 NemotronH "
    "NemotronH_Omni_Reasoning_V3 OlmoHybrid Qwen3Next Qwen3_5 Qwen3_5Moe Qwen4Exp StableLm Zamba2"
)
_VLLM_ENCODERS = "Bert ModernBert Roberta XLMRoberta"
# vLLM has dropped these architectures, and refuses them by name.
_VLLM_DROPPED = "AyaVision Bamba Chameleon Dots1 Fuyu MiniMax Mllama Mpt MusicFlamingo Persimmon"
# vLLM computes the logits of these from the embedding, whatever the files hold.
_VLLM_ALWAYS_TIED = "Cohere Cohere2 Cohere2Moe Cohere2Vision CohereCompass Gemma2 Gemma3n"
_VLLM_METHODS = f"{METHOD} awq fbgemm_fp8 fp8 fp_quant gptq auto-round modelopt mxfp4 quark torchao"
# Dense text models for which vLLM has LoRA, under the very module names that transformers has. With other names it
# would load an adapter without an error, and ignore it.
_LORA_FAMILIES = "Cohere Cohere2 Exaone4 Gemma Gemma2 Gemma3 Granite Llama Ministral3 Mistral Nemotron Phi3 Qwen2 Qwen3"
LORA_METHODS = (METHOD, "awq", "fp8", "gptq")
"""The quantized checkpoints to which vLLM attaches adapters."""


def takes_adapters(architecture: str) -> bool:
    """The built-in engine keeps to vLLM's list, so that a model that is tried on it is served the same way later."""
    return architecture.removesuffix("ForCausalLM") in _LORA_FAMILIES.split()


def require_architecture(description: Description, engine: EngineName | None, extra: Collection[str]) -> None:
    """The built-in engine runs whatever transformers has, which is all that inspection lets through."""
    family = description.architecture.rpartition("For")[0] or description.architecture
    if description.is_decoder:
        served = description.has_attention_backend or family in _VLLM_DECODERS.split()
    else:
        served = family in _VLLM_ENCODERS.split()
    if engine == "vllm" and (not served or family in _VLLM_DROPPED.split()) and description.architecture not in extra:
        raise SubmissionError(
            "unsupported_architecture",
            f"config.json's architecture cannot be served: vLLM does not run {description.architecture}.",
            "Use MODELYARD_ENGINE=builtin. If your vLLM does run it, add it to MODELYARD_EXTRA_ARCHITECTURES.",
        )


def require_own_head(description: Description, engine: EngineName | None) -> None:
    family = description.architecture.rpartition("For")[0]
    if engine == "vllm" and description.adapter_unties and family in _VLLM_ALWAYS_TIED.split():
        raise SubmissionError(
            "unsupported_adapter",
            f"The adapter makes the head differ from the embedding, but vLLM always ties them in {family}.",
            "Train with PEFT's `ensure_weight_tying=True`, or use MODELYARD_ENGINE=builtin.",
        )


def require_method(quantized: Quantized, engine: EngineName | None) -> None:
    if engine == "builtin":
        served = quantized.method == METHOD and quantized.scheme is not None
    else:
        served = quantized.method in _VLLM_METHODS.split()
    if not served:
        loader = {"builtin": "the built-in engine does not load", "vllm": "vLLM does not load", None: "no engine loads"}
        raise SubmissionError(
            "unsupported_quantization",
            f"config.json's quantization_config is of a kind ({quantized.method}) that {loader[engine]}.",
            "Submit the model as it was before quantizing, and choose a quantization_mode.",
        )
