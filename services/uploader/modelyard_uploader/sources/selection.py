"""Selects the files of a repo that make up the model. Other files are not downloaded or hashed. Pure."""

import re
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from modelyard.artifacts.manifest import stays_inside
from modelyard.errors import SubmissionError
from modelyard_uploader.sources.files import WEIGHT_SUFFIXES, File

MAX_FILES = 10_000
CONFIG = "config.json"
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
TEKKEN = "tekken.json"
# The first set whose files all exist is the vocabulary.
VOCABULARIES = (
    ("tokenizer.json",),
    ("vocab.json", "merges.txt"),
    ("tokenizer.model",),
    ("spiece.model",),
    ("sentencepiece.bpe.model",),
    ("spm.model",),
    ("vocab.txt",),
    (TEKKEN,),
)
TOKENIZER_CONFIG = "tokenizer_config.json"
TOKENIZER_SETTINGS = (TOKENIZER_CONFIG, "special_tokens_map.json", "added_tokens.json")
CHAT_TEMPLATES = ("chat_template.jinja", "chat_template.json")
PASSED_ON = (
    "preprocessor_config.json",
    "processor_config.json",
    "video_preprocessor_config.json",
    "quantize_config.json",
    "hf_quant_config.json",
)
# In the order in which transformers looks for them.
_ENTRIES = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")
_NUMBERED = re.compile(r"(model|pytorch_model)-(\d+)-of-(\d{1,5})\.(safetensors|bin)")
_NOT_THE_MODEL = re.compile(r"consolidated|adapter|optimizer|scheduler|training_args|rng_state|value_head|^\.")


class Listing(NamedTuple):
    """One folder, without what is in its subfolders."""

    files: dict[str, File]
    folders: list[str]


def weight_entry(names: Collection[str]) -> list[str]:
    """The index, or else the weight files themselves; empty if there is neither."""
    for entries, suffix in ((_ENTRIES[:2], "safetensors"), (_ENTRIES[2:], "bin")):
        entry = next((name for name in entries if name in names), None)
        numbered = [match for name in sorted(names) if (match := _NUMBERED.fullmatch(name)) and match[4] == suffix]
        # An index is often left behind when the weights are converted to the other format.
        stale = not any(name.endswith(f".{suffix}") for name in names) and any(name in names for name in _ENTRIES[2:])
        if entry and not (stale and suffix == "safetensors"):
            return [entry]
        if numbered:
            return _whole_series(numbered)
    others = [name for name in names if name.endswith(".safetensors") and not _NOT_THE_MODEL.search(name)]
    return others if len(others) == 1 else []


def _whole_series(numbered: list[re.Match[str]]) -> list[str]:
    total = int(numbered[0][3])
    if len(numbered) != total or any(int(match[3]) != total for match in numbered):
        message = f"There is no index, and {len(numbered)} shards like {numbered[0][0]} exist where {total} should."
        raise SubmissionError("shard_missing", message, "Upload every shard and the index of one save, and no others.")
    return [match[0] for match in numbered]


def weight_map(index_name: str, index: Mapping[str, Any]) -> dict[str, str]:
    found = index.get("weight_map")
    if not isinstance(found, dict) or not found or not all(isinstance(name, str) for name in found.values()):
        message = f"{index_name} has no weight_map from tensor names to file names."
        raise SubmissionError("invalid_file", message, "Save the model again.")
    for name in sorted(set(found.values())):
        if not stays_inside(name.removeprefix("./")):
            message = f"{index_name} names {name[:200]!r}, which leaves the model's folder."
            raise SubmissionError("unsafe_file_name", message, "Keep the shards in the same folder as the index.")
    return {tensor: name.removeprefix("./") for tensor, name in found.items()}


def tokenizer_files(names: Collection[str]) -> list[str]:
    """Empty without a vocabulary."""
    vocabulary = next((files for files in VOCABULARIES if all(name in names for name in files)), None)
    return [name for name in (*vocabulary, *TOKENIZER_SETTINGS, *CHAT_TEMPLATES) if name in names] if vocabulary else []


def left_behind(listing: Listing, used: Collection[str]) -> list[str]:
    bulky = (*WEIGHT_SUFFIXES, ".pt", ".pth", ".gguf", ".onnx", ".h5", ".msgpack", ".ot", ".tflite")
    files = [name for name in listing.files if name not in used and name.endswith(bulky)]
    unused = [name for name in listing.folders if not any(file.startswith(f"{name}/") for file in used)]
    return sorted(files + [f"{name}/" for name in unused if not name.startswith(".")])


def nothing_to_load(label: str, listing: Listing, has_weights: bool) -> SubmissionError:
    gguf = [name for name in listing.files if name.lower().endswith(".gguf")]
    if gguf and not has_weights:
        message = f"{label} has its weights only as GGUF ({some(gguf)}), which the engines do not load."
        return SubmissionError("gguf_only", message, "Submit the repo that the GGUF files were made from.")
    hint = "Save the model with `save_pretrained`, and put all of its files in the top folder."
    if checkpoints := sorted(name for name in listing.folders if name.startswith("checkpoint-")):
        hint = (
            f"Only the top folder is read. Move the files of one of {some(checkpoints)} there, or submit that folder."
        )
    if not has_weights and any(name.startswith("consolidated") for name in listing.files):
        own = [name for name in sorted(listing.files) if re.match(r"consolidated|params\.json|tekken\.json", name)]
        message = f"{label} has its weights only in Mistral's or Meta's own format ({some(own)})."
        hint = "Convert them with transformers' script for the model, such as `convert_mistral_weights_to_hf`."
        return SubmissionError("no_weights" if CONFIG in listing.files else "no_config", message, hint)
    if CONFIG not in listing.files:
        return SubmissionError("no_config", f"{label} has no {CONFIG}.", hint)
    return SubmissionError(
        "no_weights", f"{label} has no model.safetensors, pytorch_model.bin or index of shards.", hint
    )


def too_many_files(label: str) -> SubmissionError:
    message = f"{label} has more than {MAX_FILES} files in one folder."
    return SubmissionError("too_many_files", message, "Give the model a folder or a repo of its own.")


def some(names: Collection[str], most: int = 3) -> str:
    """The first few names, formatted for a message."""
    shown = ", ".join(name[:200] if name.isprintable() else repr(name[:200]) for name in list(names)[:most])
    return shown if len(names) <= most else f"{shown} and {len(names) - most} more"
