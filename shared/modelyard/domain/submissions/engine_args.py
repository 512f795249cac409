"""Flags for an engine, as an operator or an admin's submission writes them."""

import shlex

from modelyard.domain.vllm_release import FLAG_ALIASES

_RESERVED = {
    "no code from a repo may run": ("--trust-remote-code", "--config"),
    "the deployer sets this flag itself": ("--model", "--served-model-name", "--host", "--port", "--uds", "--api-key"),
    "the number of GPUs is computed from the model's size": (
        "--tensor-parallel-size",
        "--pipeline-parallel-size",
        "--data-parallel-size",
    ),
}


def flag_name(word: str) -> str:
    """vLLM also takes `--flag=value`, `--a_flag`, `--no-flag`, `--flag.key`, and `--disable-x` for `--enable-x`."""
    name = word.partition("=")[0].partition(".")[0].replace("_", "-").replace("--no-", "--", 1)
    return FLAG_ALIASES.get(name, name).replace("--disable-", "--enable-", 1)


def as_words(value: object) -> object:
    return shlex.split(value) if isinstance(value, str) else value


def without_reserved_flags(words: list[str]) -> list[str]:
    for word in words:
        name = flag_name(word)
        for reason, flags in _RESERVED.items():
            # vLLM accepts any unambiguous prefix of a flag.
            if name.startswith("--") and any(flag.startswith(name) for flag in flags):
                raise ValueError(f"must not contain {word.partition('=')[0]}: {reason}")
    return words
