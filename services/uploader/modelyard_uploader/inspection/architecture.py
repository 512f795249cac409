"""Builds a model without weights from config.json, using only transformers' own classes."""

import copy
from typing import Any

import torch
import transformers
from transformers.models.auto import modeling_auto

from modelyard.domain.submissions.recipe import ModelKind
from modelyard.errors import SubmissionError
from modelyard_uploader.inspection.recurrent_state import WITHOUT_ATTENTION

MAX_LAYERS = 2048
SCORER_SUFFIX = "ForSequenceClassification"
# These make a loader import code, fetch a kernel from the Hub, or read another file than the one inspected.
_NEVER_PASSED_ON = {
    "auto_map",
    "custom_pipelines",
    "attn_implementation",
    "_attn_implementation",
    "_attn_implementation_internal",
    "experts_implementation",
    "_experts_implementation",
    "_experts_implementation_internal",
    "transformers_weights",
    "configuration_files",
    "chat_template",
    "_name_or_path",
}
_LENGTHS = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length", "max_seq_length")


def without_code(document: dict[str, Any]) -> dict[str, Any]:
    return {
        key: without_code(value) if isinstance(value, dict) else value
        for key, value in document.items()
        if key not in _NEVER_PASSED_ON
    }


def settle(config: dict[str, Any], *, as_scorer: bool = False) -> dict[str, Any]:
    """The config as it will be stored: it names one architecture that we can serve, and no code."""
    model_type, named = config.get("model_type"), config.get("architectures") or [None]
    if not isinstance(model_type, str) or not isinstance(named, list) or not isinstance(named[0], str | None):
        raise _invalid("it needs a model_type, and architectures has to be a list of names")
    _refuse_absurd_depth(config)
    wanted: str | None = named[0]
    chat = [
        table[model_type]
        for table in (
            modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
            modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
        )
        if model_type in table
    ]
    scorer = modeling_auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES.get(model_type)
    # Ignore case: early Llama checkpoints say LLaMAForCausalLM.
    found = next((name for name in (*chat, scorer) if name and (not wanted or name.lower() == wanted.lower())), None)
    if found is None and config.get("auto_map"):
        raise SubmissionError(
            "needs_remote_code",
            f"config.json's auto_map asks for code from the repo, and transformers has no {wanted or model_type}.",
            "Modelyard never runs code from a repo. Convert the model to an architecture that transformers has.",
        )
    architecture = scorer if as_scorer else found
    if architecture is None:
        known = model_type in transformers.CONFIG_MAPPING
        raise unsupported(
            f"{wanted or model_type} is neither a causal language model nor a sequence classifier"
            if known
            else f"transformers {transformers.__version__} does not know the model_type {model_type[:100]!r}"
        )
    return without_code(config) | {"architectures": [architecture]}


def kind_of(config: dict[str, Any]) -> ModelKind:
    return "scorer" if config["architectures"][0].endswith(SCORER_SUFFIX) else "chat"


def build(config: dict[str, Any]) -> Any:
    """Build the model on the meta device, which allocates no memory."""
    architecture = config["architectures"][0]
    fields = {key: value for key, value in copy.deepcopy(config).items() if key != "quantization_config"}
    try:
        config_class = transformers.CONFIG_MAPPING[config["model_type"]]
        # transformers 5 saves infinity as {"__float__": "Infinity"}, and undoes that only when it reads a file.
        parsed = config_class.from_dict(config_class._decode_special_floats(fields))
        model_class = getattr(transformers, architecture)
        if model_class.config_class is not type(parsed) and parsed.sub_configs.get("text_config"):
            parsed = parsed.get_text_config()
        with torch.device("meta"):
            model = model_class(parsed)
    except ImportError as error:
        raise unsupported(f"{architecture} needs a library that is not installed: {_short_message(error)}") from None
    except MemoryError:
        raise
    except Exception as error:
        raise _invalid(f"transformers cannot build a {architecture} from it: {_short_message(error)}") from None
    if kind_of(config) == "chat" and getattr(parsed, "is_encoder_decoder", False):
        raise unsupported(f"{architecture} is an encoder-decoder model, which does not continue a prompt")
    return model


def is_decoder(model: Any) -> bool:
    """A scorer made from a causal model keeps a KV cache; an encoder such as BERT has none."""
    if model.can_generate():
        return True
    causal = [module.is_causal for module in model.modules() if isinstance(getattr(module, "is_causal", None), bool)]
    return any(causal) if causal else hasattr(model, "score")


def attention_sizes(model: Any) -> tuple[int, int, int]:
    """Heads, KV heads, and the bytes of KV cache for one token."""
    text = model.config.get_text_config()
    heads = _positive_int(text, "num_attention_heads") or 1
    multi_query = getattr(text, "multi_query", False) and not getattr(text, "new_decoder_architecture", False)
    kv_heads = (
        1 if multi_query else _positive_int(text, "num_key_value_heads") or _positive_int(text, "num_kv_heads") or heads
    )
    if not is_decoder(model) or not _positive_int(text, "num_attention_heads"):
        return heads, kv_heads, 0
    kinds = getattr(text, "layer_types", None) or ["attention"] * _positive_int(text, "num_hidden_layers")
    layers = sum(kind not in WITHOUT_ATTENTION for kind in kinds)
    if latent := _positive_int(text, "kv_lora_rank"):
        # Latent attention caches one vector for all heads, and every rank holds the whole of it.
        return heads, 1, 2 * layers * (latent + _positive_int(text, "qk_rope_head_dim"))
    head_size = _positive_int(text, "head_dim") or _positive_int(text, "hidden_size") // heads
    return heads, kv_heads, 2 * layers * 2 * kv_heads * head_size


def context_limit(model: Any) -> int | None:
    text = model.config.get_text_config()
    limit = min(filter(None, (_positive_int(text, key) for key in _LENGTHS)), default=None)
    if limit is None:
        return None
    # RoBERTa's positions start after its padding index.
    positions = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
    if isinstance(padding := getattr(positions, "padding_idx", None), int):
        return limit - padding - 1
    # Other kinds of scaling are counted in max_position_embeddings already, and so is Gemma 3's.
    rope = getattr(text, "rope_parameters", None) or {}
    if rope.get("rope_type") in ("linear", "dynamic") and "gemma3" not in text.model_type:
        return int(limit * (rope.get("factor") or 1))
    return limit


def unsupported(cause: str) -> SubmissionError:
    hint = "Submit a model saved from AutoModelForCausalLM or AutoModelForSequenceClassification."
    return SubmissionError("unsupported_architecture", f"config.json's architecture cannot be served: {cause}.", hint)


def _refuse_absurd_depth(config: dict[str, Any]) -> None:
    """Runs before transformers creates a module, or even a list entry, for each layer."""
    for key, value in config.items():
        if isinstance(value, dict):
            _refuse_absurd_depth(value)
        elif (key.endswith("layers") or key in ("n_layer", "depth")) and isinstance(value, int) and value > MAX_LAYERS:
            raise _invalid(f"{key} is {value}, and the limit is {MAX_LAYERS}")


def _positive_int(config: Any, key: str) -> int:
    """0 if it is not stated, and the largest where layers differ."""
    if key in (config.per_layer_attributes or ()):
        return max(_positive_int(layer, key) for layer in config.per_layer_config)
    value = getattr(config, key, None)
    return value if isinstance(value, int) and value > 0 else 0


def _short_message(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:400]}".rstrip(".")


def _invalid(cause: str) -> SubmissionError:
    hint = "Fix config.json, or save the model again with `save_pretrained`."
    return SubmissionError("invalid_config", f"config.json cannot be used: {cause}.", hint)
