"""Sizes the state that a model's recurrent layers keep for each sequence, by the formulas of vLLM's mamba_utils.py."""

from typing import Any

import torch

from modelyard.domain.submissions.model_size import RecurrentState

WITHOUT_ATTENTION = ("linear_attention", "mamba", "conv", "mlp", "moe")
_WITH_STATE = ("linear_attention", "mamba", "conv", "hybrid", "hybrid_sliding")


def recurrent_state(model: Any) -> RecurrentState | None:
    text = model.config.get_text_config()
    kinds = getattr(text, "layer_types", None) or []
    if not (layers := sum(kind in _WITH_STATE for kind in kinds)):
        return None
    # Only the decoder, because an audio tower has convolutions too.
    size = max(_convolution_bytes(module) + _matrix_bytes(module, text) for module in model.get_decoder().modules())
    attention_layers = sum(kind not in WITHOUT_ATTENTION for kind in kinds)
    return RecurrentState(layers=layers, bytes_per_layer=size, attention_layers=attention_layers) if size else None


def _convolution_bytes(module: Any) -> int:
    """The last inputs of the module's short convolutions, in 16 bits."""
    convolutions = [child for child in module.children() if isinstance(child, torch.nn.Conv1d)]
    return sum(2 * one.in_channels * (one.kernel_size[0] - 1) for one in convolutions)


def _matrix_bytes(module: Any, config: Any) -> int:
    if not _convolution_bytes(module):
        return 0
    if hasattr(module, "num_v_heads"):
        # A gated delta net, as in Qwen3-Next and Qwen3.5.
        values, dtype = module.num_v_heads * module.head_v_dim * module.head_k_dim, _stated_dtype(config)
    elif hasattr(module, "ssm_state_size"):
        values, dtype = module.intermediate_size * module.ssm_state_size, _stated_dtype(config)
    elif hasattr(module, "qkv_dim"):
        # Kimi's delta attention.
        values, dtype = module.qkv_dim * module.head_dim, "float32"
    else:
        return 0
    return int(values) * (4 if str(dtype).endswith("float32") else 2)


def _stated_dtype(config: Any) -> object:
    """None stands for the model's own 16 bits."""
    if config.model_type == "nemotron_h":
        return getattr(config, "mamba_ssm_cache_dtype", "float32")
    return getattr(config, "mamba_ssm_dtype", None)
