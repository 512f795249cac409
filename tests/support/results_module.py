"""shared/modelyard/results.py, from the OpenAPI document. `make docs` writes it, and a test holds it current."""

import json
import re
import subprocess
import sys

from modelyard_gateway.service import build_app

HEAD = '''"""The types of `Client`'s results, which are plain dicts. `make docs` writes this from the API."""

from __future__ import annotations

from typing import Any, Literal, TypedDict
'''
_SCALARS = {"string": "str", "integer": "int", "number": "float", "boolean": "bool", "null": "None"}


def _annotation(schema):
    if "$ref" in schema:
        return schema["$ref"].rpartition("/")[2]
    if choices := schema.get("anyOf") or schema.get("oneOf"):
        return " | ".join(dict.fromkeys(map(_annotation, choices)))
    if values := schema.get("enum") or ([schema["const"]] if "const" in schema else None):
        return f"Literal[{', '.join(map(json.dumps, values))}]"
    if schema.get("type") == "array":
        return f"list[{_annotation(schema.get('items') or schema['prefixItems'][0])}]"
    if schema.get("type") == "object":
        values = schema.get("additionalProperties")
        return f"dict[str, {_annotation(values) if isinstance(values, dict) else 'Any'}]"
    return _SCALARS.get(schema.get("type"), "Any")


def module():
    document = build_app(None).openapi()
    schemas, used = document["components"]["schemas"], set()
    waiting = [operation["responses"]["200"] for path in document["paths"].values() for operation in path.values()]
    while waiting:
        found = set(re.findall(r'"#/components/schemas/([^"]+)"', json.dumps(waiting.pop()))) - used
        used |= found
        waiting += [schemas[name] for name in found]
    text = HEAD
    for name in sorted(used):
        text += f"\n\nclass {name}(TypedDict):\n"
        text += "".join(f"    {key}: {_annotation(value)}\n" for key, value in schemas[name]["properties"].items())
    command = [sys.executable, "-m", "ruff", "format", "--stdin-filename", "results.py"]
    return subprocess.run(command, input=text, capture_output=True, text=True, check=True).stdout


if __name__ == "__main__":
    print(module(), end="")
