"""Converts Mistral's tekken.json to a tokenizer.json."""

import json
from pathlib import Path

from transformers.integrations.mistral.tokenizer import MistralConverter

ROLES = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "pad_token": "<pad>"}
# Files of these versions need not list their control tokens, which are always the same.
_EARLY_VERSIONS = ("v1", "v2", "v3", "v7")
_EARLY_TOKENS = (
    "<unk> <s> </s> [INST] [/INST] [AVAILABLE_TOOLS] [/AVAILABLE_TOOLS] [TOOL_RESULTS] [/TOOL_RESULTS] [TOOL_CALLS] "
    "[IMG] <pad> [IMG_BREAK] [IMG_END] [PREFIX] [MIDDLE] [SUFFIX] [SYSTEM_PROMPT] [/SYSTEM_PROMPT] [TOOL_CONTENT]"
)
_MAX_CONTROL_TOKENS = 100_000


def convert(file: Path) -> dict[str, str]:
    """Puts a tokenizer.json in the file's place, and returns its tokens that have a role."""
    document = json.loads(file.read_bytes())
    config = document["config"]
    if (config.get("default_num_special_tokens") or 0) > _MAX_CONTROL_TOKENS:
        raise ValueError(f"it has more than {_MAX_CONTROL_TOKENS} control tokens")
    if document.get("special_tokens") is None:
        if config.get("version") not in _EARLY_VERSIONS:
            raise ValueError("it does not list its special_tokens")
        document["special_tokens"] = [{"rank": n, "token_str": text} for n, text in enumerate(_EARLY_TOKENS.split())]
        file.write_text(json.dumps(document))
    converted = MistralConverter(str(file)).converted()
    file.unlink()
    converted.save(str(file.with_name("tokenizer.json")))
    return {role: token for role, token in ROLES.items() if converted.token_to_id(token) is not None}
