"""The two generated files: a module with the facts that Modelyard acts on, and JSON with those that tests check."""

import json
import textwrap
from pathlib import Path

from tests.support.vllm_facts import arguments, models, server
from tests.support.vllm_facts.source import REPOSITORY, pinned_version

MODULE = REPOSITORY / "shared/modelyard/domain/vllm_release.py"
INTERFACE = Path(__file__).with_name("interface.json")

_MODULE = '''"""What the pinned release of vLLM takes. `make vllm-facts` writes this from its source."""

from typing import NamedTuple


class Method(NamedTuple):
    least_capability: float
    dtypes: tuple[str, ...]


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


VERSION = "{version}"

OWN_ARCHITECTURES = _names("""
{own}
""")
"""vLLM has code of its own for these."""

TRANSFORMERS_ARCHITECTURES = _names("""
{through_transformers}
""")
"""vLLM lists these too, but runs them with transformers' code."""

DROPPED_ARCHITECTURES = _names("""
{dropped}
""")

WITHOUT_FLOAT16 = {without_float16}
"""Model types that are unstable in float16."""

METHODS = {{
{methods}
}}
"""The quantization methods that are not deprecated."""

GPTQ_FORMATS = {gptq}
"""Bits, and whether they are symmetric."""
AWQ_BITS = {awq}
ADAPTER_RANKS = {ranks}
MAX_LOGIT_BIASES = {biases}

FLAG_ALIASES = {{
{aliases}
}}
'''


def generate(source):
    """The text of each file, by its path."""
    flags = arguments.flags(source)
    interface = {
        "flags": flags,
        "variables": arguments.variables(source),
        "routes": server.routes(source),
        "metrics": server.metrics(source),
        "errors": server.errors(source),
        "timings": server.timings(source),
    }
    return {MODULE: _module(source, flags), INTERFACE: _one_fact_a_line(interface)}


def _module(source, flags):
    homes = models.architectures(source)
    through_transformers = {name for name, (module, _) in homes.items() if module.endswith(".transformers")}
    aliases = {alias: name for name, flag in flags.items() for alias in flag.get("aliases", ())}
    return _MODULE.format(
        version=pinned_version(),
        own=_wrapped(homes.keys() - through_transformers),
        through_transformers=_wrapped(through_transformers),
        dropped=_wrapped(models.dropped(source)),
        without_float16=_literal(tuple(sorted(models.without_float16(source)))),
        methods="\n".join(
            f'    "{name}": Method({capability}, {_literal(tuple(dtypes))}),'
            for name, (capability, dtypes) in models.methods(source).items()
        ),
        gptq=models.number_formats(source, "gptq"),
        awq=models.number_formats(source, "awq"),
        ranks=source.value("vllm.config.lora", "MaxLoRARanks"),
        biases=source.value("vllm.v1.worker.gpu.sample.logit_bias", "MAX_NUM_LOGIT_BIAS_TOKENS"),
        aliases="\n".join(f'    "{alias}": "{name}",' for alias, name in sorted(aliases.items())),
    )


def _wrapped(names):
    return textwrap.fill(" ".join(sorted(names)), 120, initial_indent=" " * 4, subsequent_indent=" " * 4)


def _literal(value):
    return repr(value).replace("'", '"')


def _one_fact_a_line(interface):
    """So that the diff of an upgrade shows what has changed."""
    parts = []
    for name, facts in interface.items():
        if isinstance(facts, dict):
            brackets, lines = "{}", [f"{json.dumps(key)}: {json.dumps(value)}" for key, value in facts.items()]
        else:
            brackets, lines = "[]", map(json.dumps, facts)
        parts.append(f' "{name}": {brackets[0]}\n  ' + ",\n  ".join(lines) + f"\n {brackets[1]}")
    return "{\n" + ",\n".join(parts) + "\n}\n"
