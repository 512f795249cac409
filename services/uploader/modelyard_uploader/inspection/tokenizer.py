"""Converts a tokenizer, saved in any usual format, to one self-contained tokenizer.json."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import transformers
from tokenizers import Tokenizer, processors

from modelyard.errors import SubmissionError
from modelyard_uploader.findings import TokenNames
from modelyard_uploader.inspection import tekken
from modelyard_uploader.sources import selection
from modelyard_uploader.sources.documents import dump_json, read_bytes, read_json, read_text
from modelyard_uploader.sources.files import File

_ROLES = ("bos_token", "eos_token", "unk_token", "pad_token", "sep_token", "cls_token", "mask_token")
# Only what describes tokens is kept: other keys name classes, code or files anywhere on this machine.
_OPTIONS = {
    "tokenizer_class",
    "added_tokens_decoder",
    "additional_special_tokens",
    "extra_special_tokens",
    "model_specific_special_tokens",
    "add_prefix_space",
    "legacy",
    "do_lower_case",
    "strip_accents",
    "tokenize_chinese_chars",
    "split_by_punct",
}
_SAMPLE = "Hello there"


@dataclass(frozen=True)
class Prepared:
    documents: dict[str, bytes]
    names: TokenNames
    roles: dict[str, int]
    """The ids of the special tokens, such as `eos_token`."""
    max_length: int | None
    notes: list[str]


def prepare(files: dict[str, File], folder: Path, model: Any, *, is_chat: bool) -> Prepared:
    names = selection.tokenizer_files(files)
    settings = read_json(files["tokenizer_config.json"]) if "tokenizer_config.json" in files else {}
    if names[0] == selection.TEKKEN:
        # Mistral's models always start with BOS, and the file has no place to say so.
        settings = {"add_bos_token": True} | settings
    _copy_for_loading({name: files[name] for name in names}, settings, folder)
    loaded = _load(folder, names[0], settings, model.config)
    backend = loaded.backend_tokenizer
    backend.no_truncation()
    backend.no_padding()

    text_config = model.config.get_text_config()
    roles = {role: str(token) for role, token in loaded.special_tokens_map.items() if not isinstance(token, list)}
    # Older files leave these to their class's defaults. A null in tokenizer_config.json is a choice, and stands.
    for role in (role for role in _ROLES if role not in roles and role not in settings):
        stated = getattr(text_config, f"{role}_id", None)
        if type(stated) is int and 0 <= stated < 2**31 and backend.id_to_token(stated):
            roles[role] = backend.id_to_token(stated)
    _normalize_bos(backend, roles.get("bos_token"), settings.get("add_bos_token"), is_chat=is_chat)

    rows = model.get_input_embeddings().weight.shape[0]
    unused = _require_rows(backend, rows, roles, names[0], is_chat=is_chat)
    if unused:
        backend = _without(backend, unused)
    roles = {role: token for role, token in roles.items() if token not in unused}
    added = {token.content: number for number, token in backend.get_added_tokens_decoder().items()}
    length = settings.get("model_max_length")
    # The stored config has no chat template, so that no engine renders one.
    stored = {"tokenizer_class": "PreTrainedTokenizerFast", "clean_up_tokenization_spaces": False, **roles}
    if getattr(text_config, "type_vocab_size", 0) > 1:
        stored["model_input_names"] = ["input_ids", "token_type_ids", "attention_mask"]
    return Prepared(
        documents={"tokenizer.json": backend.to_str().encode(), "tokenizer_config.json": dump_json(stored)},
        names=TokenNames(special=roles, added=added),
        roles={role: backend.token_to_id(token) for role, token in roles.items()},
        max_length=length if type(length) is int and 0 < length < 2**31 else None,
        notes=[f"Left out of the tokenizer, having no embedding: {selection.some(unused)}."] if unused else [],
    )


def _copy_for_loading(files: dict[str, File], settings: dict[str, Any], folder: Path) -> None:
    for name, file in files.items():
        if name in ("tokenizer_config.json", "special_tokens_map.json"):
            given = settings if name == "tokenizer_config.json" else read_json(file)
            content = dump_json(
                {key: given[key] for key in given if key in _OPTIONS or _names_a_token(key, given[key])}
            )
        elif name.endswith(".model"):
            content = read_bytes(file)
        elif name == "merges.txt":
            content = _merges(file)
        else:
            content = read_text(file).encode()
        (folder / name).write_bytes(content)


def _merges(file: File) -> bytes:
    """Without the blank lines and closing spaces that an editor adds. Other white space may be part of a token."""
    lines = [line.rstrip(" \t") for line in read_text(file).split("\n")]
    if not any(lines):
        raise SubmissionError("invalid_tokenizer", "merges.txt is empty.", "Copy it from the base model.")
    return "".join(f"{line}\n" for line in lines if line).encode()


def _names_a_token(key: str, value: object) -> bool:
    return key.endswith("_token") and not key.startswith(("add_", "use_")) and isinstance(value, str | dict)


def _load(folder: Path, vocabulary: str, settings: dict[str, Any], config: Any) -> Any:
    try:
        if vocabulary == "tokenizer.json":
            # The file as it is. A named class may be another version's, and would rebuild it by its own rules.
            loaded = transformers.TokenizersBackend.from_pretrained(folder)
        elif vocabulary == selection.TEKKEN:
            roles = {role: token for role, token in tekken.convert(folder / vocabulary).items() if role not in settings}
            loaded = transformers.TokenizersBackend.from_pretrained(folder, **roles)
        else:
            loaded = _class_for(settings, config).from_pretrained(folder, config=config, trust_remote_code=False)
        backend = loaded.backend_tokenizer
        ids = backend.encode(_SAMPLE, add_special_tokens=False).ids
        # transformers makes a tokenizer of special tokens alone when its class does not take the files that are there.
        if not ids or backend.get_vocab_size(with_added_tokens=False) <= len(loaded.all_special_tokens):
            raise ValueError("it has no vocabulary")
    except (SubmissionError, MemoryError):
        raise
    # The tokenizers library reports some faults by a panic, which is not an Exception.
    except BaseException as error:
        cause = " ".join(str(error).replace(f"{folder}/", "").split())[:400]
        message = f"The tokenizer in {vocabulary} cannot be loaded: {type(error).__name__}: {cause}"
        hint = "Copy the tokenizer's files from the base model, or save them again with `save_pretrained`."
        raise SubmissionError("invalid_tokenizer", message, hint) from None
    return loaded


def _class_for(settings: dict[str, Any], config: Any) -> Any:
    """Bare vocabulary files do not say how text is split; the named class does, or else the model's usual one."""
    named = str(settings.get("tokenizer_class")).removesuffix("Fast")
    found = getattr(transformers, named, None)
    is_ours = isinstance(found, type) and issubclass(found, transformers.TokenizersBackend)
    if is_ours and named not in ("TokenizersBackend", "PreTrainedTokenizer"):
        return found
    if not is_ours and settings.get("auto_map"):
        raise SubmissionError(
            "needs_remote_code",
            f"tokenizer_config.json's auto_map asks for {named[:100]} from the repo, and there is no tokenizer.json.",
            "Modelyard never runs code from a repo. Add a tokenizer.json.",
        )
    return transformers.TOKENIZER_MAPPING.get(type(config), None) or transformers.TokenizersBackend


def _normalize_bos(backend: Any, bos: str | None, stated: object, *, is_chat: bool) -> None:
    """A prompt starts with BOS if the model wants it, and is never closed by EOS as a training example is."""
    encoded = backend.encode(_SAMPLE)
    marks = encoded.special_tokens_mask
    opening = encoded.tokens[: marks.index(0)] if 0 in marks else []
    wanted = opening if not isinstance(stated, bool) or bos is None else [bos] * stated
    if is_chat and (wanted != opening or marks[-1]):
        special = [{"id": f"s{n}", "ids": [backend.token_to_id(t)], "tokens": [t]} for n, t in enumerate(wanted)]
        start = [token["id"] for token in special]
        backend.post_processor = processors.TemplateProcessing([*start, "$A"], [*start, "$A", "$B:1"], special)


def _require_rows(backend: Any, rows: int, roles: dict[str, str], vocabulary: str, *, is_chat: bool) -> list[str]:
    """Returns the tokens without a row that no chat needs: padding, and the image placeholder of a text-only Gemma."""
    beyond = {token: number for token, number in backend.get_vocab().items() if number >= rows}
    spare = {roles.get(role) for role in ("pad_token", "image_token", "audio_token")} if is_chat else set()
    spare -= {roles.get("bos_token"), roles.get("eos_token")}
    harmful = [token for token in beyond if token not in spare or backend.model.token_to_id(token) is not None]
    if harmful:
        token = max(harmful, key=beyond.__getitem__)
        raise SubmissionError(
            "token_ids_out_of_range",
            f"The tokenizer in {vocabulary} gives {token[:100]!r} the id {beyond[token]}, "
            f"but the embedding has only {rows} rows (vocab_size in config.json).",
            "Call `model.resize_token_embeddings(len(tokenizer))` before saving, or use the base model's tokenizer.",
        )
    return sorted(beyond)


def _without(backend: Any, tokens: list[str]) -> Any:
    document = json.loads(backend.to_str())
    document["added_tokens"] = [token for token in document["added_tokens"] if token["content"] not in tokens]
    return Tokenizer.from_str(json.dumps(document))
