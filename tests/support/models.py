"""Tiny random models, saved the way their authors would save them. torch is imported only when one is made."""

import json
from pathlib import Path

CHATML = (
    "{% for message in messages %}<|im_start|>{{ message['role'] }}\n{{ message['content'] }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
REASONING_CHATML = CHATML + (
    "{% if add_generation_prompt and enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}"
)
SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
# Every width divides by 128, which the strictest scheme needs. The embedding has more rows than there are tokens.
TINY = {
    "vocab_size": 512,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "max_position_embeddings": 2048,
    "tie_word_embeddings": False,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
PROSE = (
    "The lighthouse keeper wrote to her brother every week, and every week he answered that the weather was the same. "
    "What do you think about when the night is long? I think about the ships, and whether they think about me. "
    "A system has a user and an assistant, and the assistant is there to help with anything that the user would ask."
)


def tiny_llama(folder, *, seed=0, shards=1, **config) -> Path:
    return tiny_model(folder, "LlamaForCausalLM", seed=seed, shards=shards, **TINY | config)


def tiny_reasoner(folder, seed=0) -> Path:
    """Its template marks reasoning with <think>, and takes `enable_thinking`."""
    folder = tiny_llama(folder, seed=seed)
    edit_json(folder / "tokenizer_config.json", chat_template=REASONING_CHATML)
    return folder


def tiny_scorer(folder) -> Path:
    return tiny_model(folder, "LlamaForSequenceClassification", **TINY, num_labels=1)


def tiny_model(folder, architecture, *, seed=0, shards=1, dtype="bfloat16", **config) -> Path:
    """Any architecture of transformers, with the byte-level tokenizer."""
    import torch
    import transformers

    transformers.logging.disable_progress_bar()
    folder = Path(folder)
    model_class = getattr(transformers, architecture)
    torch.manual_seed(seed)
    model_class(model_class.config_class(**config)).to(getattr(torch, dtype)).save_pretrained(folder)
    if shards > 1:
        save_weights(folder, load_weights(folder), shards)
    save_tokenizer(folder)
    return folder


def save_tokenizer(folder):
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=400, special_tokens=SPECIAL_TOKENS, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator([PROSE], trainer)
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "pad_token": "<|endoftext|>",
        "bos_token": "<|im_start|>",
        "eos_token": "<|im_end|>",
        "chat_template": CHATML,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


def load_weights(folder):
    from safetensors.torch import load

    files = sorted(folder.glob("model*.safetensors"))
    return {name: tensor for file in files for name, tensor in load(file.read_bytes()).items()}


def save_weights(folder, tensors, shards=1):
    """In place of the folder's weights, in exactly this many files."""
    from safetensors.torch import save_file

    for old in folder.glob("model*.safetensors*"):
        old.unlink()
    names, weight_map = sorted(tensors), {}
    for number in range(shards):
        file = f"model-{number + 1:05}-of-{shards:05}.safetensors" if shards > 1 else "model.safetensors"
        own = names[len(names) * number // shards : len(names) * (number + 1) // shards]
        save_file({name: tensors[name].contiguous() for name in own}, folder / file, {"format": "pt"})
        weight_map |= dict.fromkeys(own, file)
    if shards > 1:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))


def edit_json(path, **changes):
    """A value of `...` removes its key."""
    fields = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: value for key, value in fields.items() if value is not ...}))
