"""Holds a command line and its variables against the pinned release's own arguments."""

import argparse
import json
import operator
from functools import cache, partial

from tests.support.vllm_facts.files import INTERFACE

_TYPES = {"int": int, "float": float, "str": str, "dict": json.loads}
_BOUNDS = ("gt", "ge", "lt", "le")


@cache
def interface():
    return json.loads(INTERFACE.read_text())


class _Parser(argparse.ArgumentParser):
    def error(self, message):
        raise ValueError(message)


@cache
def _parser():
    """Stricter than vLLM's, which takes a prefix for a flag: that would hide one that has been renamed."""
    parser = _Parser(allow_abbrev=False, add_help=False)
    parser.add_argument("model_tag", nargs="?")
    for name, flag in interface()["flags"].items():
        options = {"type": partial(_value, flag), "nargs": "+" if flag.get("many") else None}
        if flag["type"] == "bool":
            options = {"action": argparse.BooleanOptionalAction}
        parser.add_argument(name, *flag.get("aliases", ()), **options)
    return parser


def _value(flag, word):
    value = _TYPES[flag["type"]](word)
    is_within = all(getattr(operator, bound)(value, flag[bound]) for bound in _BOUNDS if bound in flag)
    has_known_keys = "keys" not in flag or value.keys() <= set(flag["keys"])
    if not (is_within and has_known_keys and word in flag.get("choices", [word])):
        raise argparse.ArgumentTypeError(f"{word} is not {flag}")
    return value


def check_arguments(words):
    """`words` come after `vllm serve` or the module's name. Raises ValueError for any that vLLM would refuse."""
    _parser().parse_args(words)


def check_variables(environment):
    """vLLM only warns of a variable that it does not know, and then runs without the setting."""
    known = interface()["variables"]
    for name, value in environment.items():
        if name.startswith("VLLM_") and (name not in known or value not in (known[name] or [value])):
            raise ValueError(f"vLLM does not take {name}={value}")
