"""Writes a random LoRA adapter, so that the selftest needs none from the Hub."""

import json
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import save_file

_RANK = 8
# Of the spread of the base's initial weights. That changes the predictions clearly, and leaves the model able to write.
_STRENGTH = 0.5


def write_adapter(folder: Path, base: str) -> None:
    """For a base with Llama's names. Raises KeyError or OSError if its config.json does not give their shapes."""
    path = Path(base, "config.json") if base.startswith("/") else Path(hf_hub_download(base, "config.json"))
    config = json.loads(path.read_bytes())
    spread = _STRENGTH * config.get("initializer_range", 0.02)
    random, tensors = np.random.default_rng(0), {}
    for layer in range(config["num_hidden_layers"]):
        module = f"base_model.model.model.layers.{layer}.mlp.up_proj"
        tensors[f"{module}.lora_A.weight"] = random.normal(0, _RANK**-0.5, (_RANK, config["hidden_size"]))
        tensors[f"{module}.lora_B.weight"] = random.normal(0, spread, (config["intermediate_size"], _RANK))
    folder.mkdir()
    save_file(
        {name: tensor.astype(np.float32) for name, tensor in tensors.items()}, folder / "adapter_model.safetensors"
    )
    settings = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "r": _RANK, "lora_alpha": _RANK}
    settings |= {"base_model_name_or_path": base, "target_modules": ["up_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(settings))
