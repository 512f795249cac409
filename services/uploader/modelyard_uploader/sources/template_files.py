"""Reads a model's chat template from the files in which versions of transformers save it."""

from collections.abc import Mapping
from typing import NamedTuple

from modelyard_uploader.sources import selection
from modelyard_uploader.sources.documents import MAX_CONFIG, read_json, read_text
from modelyard_uploader.sources.files import File

FOLDER = "additional_chat_templates"
_DEFAULT, _TOOL_USE = "default", "tool_use"


class TemplateSource(NamedTuple):
    default: str
    tool_use: str | None = None


FoundTemplate = TemplateSource | str | None
"""A string says why the template that the files have cannot be used."""


def read_template(files: Mapping[str, File], in_settings: object) -> FoundTemplate:
    """`in_settings` is the `chat_template` of tokenizer_config.json. As in transformers, a Jinja file wins over it."""
    named: dict[str, object]
    if "chat_template.jinja" in files:
        place, named = "chat_template.jinja", {_DEFAULT: read_text(files["chat_template.jinja"], MAX_CONFIG)}
    elif not in_settings and "chat_template.json" in files:
        place, named = "chat_template.json", _by_name(read_json(files["chat_template.json"]).get("chat_template"))
    else:
        place, named = selection.TOKENIZER_CONFIG, _by_name(in_settings)
    for name in (_DEFAULT, _TOOL_USE):
        if file := files.get(f"{FOLDER}/{name}.jinja"):
            named[name] = read_text(file, MAX_CONFIG)
            place = file.name if name == _DEFAULT else place
    if not named:
        return f"{place} has no `chat_template`" if place == "chat_template.json" else None
    if _DEFAULT not in named:
        return f"it has templates named {selection.some(named)}, but none named `{_DEFAULT}`"
    default, tool_use = named[_DEFAULT], named.get(_TOOL_USE)
    if not isinstance(default, str) or not isinstance(tool_use, str | None):
        return f"the template in {place} is not a string"
    return TemplateSource(default, tool_use) if default.strip() else f"the template in {place} is empty"


def _by_name(given: object) -> dict[str, object]:
    if isinstance(given, list) and all(isinstance(entry, dict) for entry in given):
        return {str(entry.get("name")): entry.get("template") for entry in given}
    if isinstance(given, dict):
        return dict(given)
    return {} if given in (None, "") else {_DEFAULT: given}
