"""Reads the facts that decide whether an adapter can be attached. Each depends on few files, and so can be cached."""

import hashlib
import json
from pathlib import Path

import torch
from tokenizers import Tokenizer

from modelyard_uploader.findings import Layers, Pair, Tokens
from modelyard_uploader.inspection import architecture, tokenizer
from modelyard_uploader.inspection.adapter import Lora
from modelyard_uploader.inspection.examine import token_ids
from modelyard_uploader.inspection.headers import read_header
from modelyard_uploader.sources.checkpoint import Adapter
from modelyard_uploader.sources.documents import read_json
from modelyard_uploader.sources.files import File
from modelyard_uploader.sources.selection import CONFIG

# Versions of transformers write the same rules for normalizing and splitting in different ways, so we compare results.
_SAMPLES = (
    "Hello there, I'm sure THEY'LL say: \"it's $1,234,567.89 (or 20260 at 3:05)\"...",
    " Leading,  double and trailing   spaces \n\n\tdef f(x_1):\r\n        return x_1**2\n",
    "\nCaf\u00e9 cafe\u0301 \ufb01n \u0130\u00df\u00a0\u041c\u0438\u0440 \u4f60\u597d\uff0c\uff21 \U0001f642\u200b",
)


def pairs_of(adapter: Adapter) -> list[Pair] | str:
    return Lora(adapter.config, read_header(adapter.weights).tensors).pairs()


def layers_of(config_file: File) -> Layers:
    config = architecture.settle(read_json(config_file))
    model = architecture.build(config)
    linear = {
        name: (module.out_features, module.in_features)
        for name, module in model.named_modules()
        if isinstance(module, torch.nn.Linear) and module is not model.get_output_embeddings()
    }
    return Layers(config["architectures"][0], architecture.kind_of(config), linear)


def tokens_of(documents: dict[str, File], scratch: Path) -> Tokens:
    model = architecture.build(architecture.settle(read_json(documents[CONFIG])))
    prepared = tokenizer.prepare(documents, scratch, model, is_chat=True)
    text = prepared.documents["tokenizer.json"].decode()
    backend = Tokenizer.from_str(text)
    added: dict[str, tuple[int, ...]] = {
        token.content: (number, token.special, token.lstrip, token.rstrip, token.single_word, token.normalized)
        for number, token in backend.get_added_tokens_decoder().items()
    }
    padding = next((name for name, (number, *_) in added.items() if number == prepared.roles.get("pad_token")), None)
    ends = frozenset(token_ids(documents, model, prepared)["eos_token_id"])
    # Some tokenizers treat the text after a special token unlike that at the start.
    end = backend.id_to_token(prepared.roles["eos_token"]) if "eos_token" in prepared.roles else ""
    encoded = [backend.encode(f"{sample}{end}{sample}").ids for sample in _SAMPLES]
    facts = [*map(json.loads(text)["model"].get, ("type", "vocab", "merges")), encoded, backend.decode_batch(encoded)]
    digest = hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()
    return Tokens(digest, added, padding, ends, prepared.names)
