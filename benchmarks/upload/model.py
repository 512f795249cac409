"""A random bf16 Llama of 1.17 B parameters in five shards, or one that is deeper by some factor."""

import json

import torch
from safetensors.torch import save_file
from transformers import LlamaConfig, LlamaForCausalLM

from tests.support.models import save_tokenizer

WIDTHS = {"hidden_size": 2048, "intermediate_size": 8192, "num_attention_heads": 32, "num_key_value_heads": 8}
VOCABULARY = 49152
LAYERS = 16
SHARDS = 5
# The embedding and the head together are as large as this many layers.
_ENDS = 3.3


def generate(folder, factor=1, shards=None):
    """`factor` times the bytes, in `factor` times the shards unless their number is given."""
    folder.mkdir()
    layers = round(factor * (LAYERS + _ENDS) - _ENDS)
    config = LlamaConfig(vocab_size=VOCABULARY, num_hidden_layers=layers, dtype="bfloat16", **WIDTHS)
    config.architectures = ["LlamaForCausalLM"]
    config.save_pretrained(folder)
    save_tokenizer(folder)
    with torch.device("meta"):
        shapes = {name: value.shape for name, value in LlamaForCausalLM(config).state_dict().items()}

    total, count, done, homes = sum(shape.numel() for shape in shapes.values()), shards or SHARDS * factor, 0, {}
    for name, shape in shapes.items():
        homes[name] = f"model-{done * count // total + 1:05}-of-{count:05}.safetensors"
        done += shape.numel()
    # Every tensor is cut from one pool, which is quicker than drawing them all. Nothing on the way compresses.
    torch.manual_seed(0)
    pool = (torch.randn(VOCABULARY * WIDTHS["hidden_size"]) * 0.02).bfloat16()
    for file in sorted(set(homes.values())):
        own = {name: pool[: shape.numel()].view(shape).clone() for name, shape in shapes.items() if homes[name] == file}
        save_file(own, folder / file, {"format": "pt"})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": homes}))
    return total
