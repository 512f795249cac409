"""Loads a folder as a transformers model with plain weights. No code in the folder is run, and nothing is fetched."""

import json
from pathlib import Path
from typing import Any

import torch
import transformers

from modelyard_engine.model.devices import choose_dtype
from modelyard_engine.model.weights import CheckpointError, dequantized, open_tensors

Model = Any
Tokenizer = Any

_LOCAL = {"trust_remote_code": False, "local_files_only": True}


def load_tokenizer(folder: Path) -> Tokenizer:
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, **_LOCAL)
    # Without its files, transformers makes a tokenizer of special tokens alone, and every reply would be empty.
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 1:
        raise CheckpointError("the checkpoint lacks its tokenizer's vocabulary")
    return tokenizer


def load_model(folder: Path, device: torch.device, *, scorer: bool) -> Model:
    config = transformers.AutoConfig.from_pretrained(folder, **_LOCAL)
    tensors = open_tensors(folder)
    quantization = _take_quantization(config)
    if quantization:
        tensors = dequantized(tensors, quantization)
    model_class = _model_class(config, scorer)
    if isinstance(config.get_text_config(), model_class.config_class):
        # Some multimodal checkpoints load as their text model alone.
        config = config.get_text_config()
    model, report = model_class.from_pretrained(
        None,
        config=config,
        state_dict=tensors,
        # Scores are compared with each other, so a scorer keeps all the precision that the device has.
        dtype=choose_dtype(device, config.model_type, config.dtype, quantized=bool(quantization) and not scorer),
        device_map=None if device.type == "cpu" else device,
        # None is transformers' own choice, in place of one from the config, which may name code on the Hub.
        attn_implementation=None,
        experts_implementation=None,
        output_loading_info=True,
        ignore_mismatched_sizes=True,
        **_LOCAL,
    )
    # transformers fills both kinds with random values.
    if missing := sorted(report["missing_keys"]):
        raise CheckpointError(f"the checkpoint lacks {len(missing)} of the model's weights: {', '.join(missing[:5])}")
    for name, stored, wanted in sorted(report["mismatched_keys"]):
        raise CheckpointError(f"{name} has the shape {list(stored)}, but config.json asks for {list(wanted)}")
    return model.eval().requires_grad_(False)


def end_tokens(folder: Path, model: Model, tokenizer: Tokenizer) -> frozenset[int]:
    """The tokenizer's EOS token and those of generation_config.json (or else config.json), as in vLLM."""
    path = folder / "generation_config.json"
    named = json.loads(path.read_bytes()).get("eos_token_id") if path.exists() else model.generation_config.eos_token_id
    tokens = [tokenizer.eos_token_id, *(named if isinstance(named, list) else [named])]
    return frozenset(token for token in tokens if token is not None)


def _take_quantization(config: Any) -> dict[str, Any] | None:
    """Remove the quantization from the config and return it, so that transformers sees a plain model."""
    found = [vars(owner).pop("quantization_config", None) for owner in (config, config.get_text_config())]
    quantization: dict[str, Any] | None = found[0] or found[1]
    if quantization and (method := quantization.get("quant_method")) != "compressed-tensors":
        raise CheckpointError(f"the built-in engine loads compressed-tensors checkpoints, but this one is {method}")
    return quantization


def _model_class(config: Any, scorer: bool) -> Any:
    """Only classes that ship with transformers, whatever the config's `auto_map` names."""
    mappings = [transformers.MODEL_FOR_CAUSAL_LM_MAPPING, transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING]
    for mapping in [transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING] if scorer else mappings:
        if type(config) in mapping:
            return mapping[type(config)]
    kind = "sequence classifier" if scorer else "causal language model"
    raise CheckpointError(f"transformers has no {kind} of the type {config.model_type!r}")
