"""How the recipes of submissions differ. It reads records as JSON, so pages and commands say the same. Pure.

A recipe is compared as the uploader resolved it, because one `auto` or default can stand for different things. Before
that, or if it failed, those fields are unknown. An unknown field is left out, and so differs from nothing.
"""

import hashlib
import json
from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Mapping, Sequence
from itertools import combinations
from typing import Any, NamedTuple

from modelyard.domain.chat.formatter import PRESETS
from modelyard.domain.submissions.names import repo_key
from modelyard.domain.submissions.submission import ADMIN_FIELDS, GenerationParams

Fields = Mapping[str, Any]
_DEFAULT_PARAMS = dict(GenerationParams())
_FITTED = ("stopping_words", "max_input_tokens", "max_output_tokens", "max_context_tokens", "best_of", "overflow")
_FORMATTERS = ("formatter", "reward_formatter")
_SOURCE = ("model_repo", "revision", "commit", "base_repo", "base_commit", "files")
_WEIGHTS = (*_SOURCE, "quantization", "calibration", "calibration_data", "adapter_mode")
_AS_GIVEN = ("preset", "chat_template_kwargs", "reward_model", "reward_repo", "reward_formatter")
_SERVING = ("replicas", "dedicated", *ADMIN_FIELDS)
_ORDER = (*_WEIGHTS, "stored_weights", *_DEFAULT_PARAMS, "formatter", "chat_template", *_AS_GIVEN, *_SERVING)
# A hash is worth showing only if no plainer field accounts for its change.
_EXPLAINED_BY = {
    "files": ("model_repo", "commit", "base_repo", "base_commit"),
    "calibration_data": ("calibration",),
    "stored_weights": tuple(field for field in _WEIGHTS if field != "revision"),
    "chat_template": ("formatter",),
}
# Of course these differ between two repos.
_WITHIN_A_REPO = ("commit", "base_commit", *_EXPLAINED_BY)
_DIGITS = 10
_FEWEST_FOR_USUAL = 3
_UNSET = "null"


class Difference(NamedTuple):
    field: str
    left: Any
    right: Any


class RowDifferences(NamedTuple):
    """The fields that are not the same in all rows of a list, with their values as text."""

    usual: dict[str, str]
    own: dict[str, dict[str, str]]
    """By id. Without the usual values, and without what is unset unless a value is usual."""


def recipe_of(record: Fields) -> dict[str, Any]:
    """What is known of it, as flat fields. Another's private submission gives none."""
    if not record.get("model_repo"):
        return {}
    params = _DEFAULT_PARAMS | (record["generation_params"] or {})
    recipe = params | {field: record.get(field) for field in ("model_repo", "revision", *_AS_GIVEN, *_SERVING)}
    recipe["dedicated"] = bool(recipe["dedicated"])
    recipe["formatter"] = "chat_template" if record.get("prompt_format") == "chat_template" else record["formatter"]
    recipe |= {field: _as_preset(recipe[field]) for field in _FORMATTERS}
    if record.get("artifact"):
        return recipe | _found(record) | {"overflow": params["overflow"] or "truncate"}
    recipe |= {field: record.get(field) for field in ("base_repo", "adapter_mode")}
    recipe["quantization"] = record["quantization_mode"]
    left_open = {field: _DEFAULT_PARAMS[field] for field in _FITTED if not record["imported"]}
    left_open |= {"formatter": "auto", "quantization": "auto", "adapter_mode": "auto", "base_repo": None}
    left_open["overflow"] = None
    return {field: value for field, value in recipe.items() if field not in left_open or value != left_open[field]}


def _found(record: Fields) -> dict[str, Any]:
    artifact, calibrated = record["artifact"], record.get("calibrated_on")
    hashes = {field: record.get(field) for field in ("commit", "base_commit")}
    hashes["chat_template"] = record.get("template_digest")
    hashes["calibration_data"] = calibrated and calibrated["digest"]
    # An address is the last but one part of its URI.
    hashes["stored_weights"] = _digest(
        [uri.split("/")[-3:-2] for uri in (artifact["uri"], artifact.get("adapter_uri") or "")]
    )
    if source := record.get("source_digest"):
        hashes["files"] = source
    return {field: value and value[:_DIGITS] for field, value in hashes.items()} | {
        "base_repo": record.get("base_repo"),
        "quantization": record["quantization"],
        "calibration": calibrated and (calibrated["dataset"] or "bundled"),
        "adapter_mode": (record.get("served_as") or {}).get("mode"),
    }


def between(left: Fields, right: Fields) -> list[Difference]:
    """Of two recipes. Two formatters are compared template by template, unless both have a name."""
    differences = []
    for field in _differing(left, right):
        one, other = left[field], right[field]
        if field in _FORMATTERS and (templates := _templates(one, other)):
            prefix = "" if field == "formatter" else f"{field}."
            old, new = templates
            differences += [Difference(prefix + name, old[name], new[name]) for name in old if old[name] != new[name]]
        else:
            differences.append(Difference(field, _in_short(field, one), _in_short(field, other)))
    return differences


def changes_in(versions: Sequence[Fields]) -> dict[str, list[Difference]]:
    """Of each record but the last, from the one after it. What that one leaves unknown comes from an older one."""
    changes, known = {}, dict[str, Any]()
    for record in reversed(versions):
        recipe = recipe_of(record)
        if known:
            changes[record["submission_id"]] = between(known, recipe)
        known = recipe if record.get("artifact") else known | recipe
    return changes


def among_few(records: Sequence[Fields], without: Container[str] = ()) -> dict[str, dict[str, Any]]:
    """Each record's values of the fields in which any two differ, and None where it is unknown."""
    recipes = {record["submission_id"]: recipe for record in records if (recipe := recipe_of(record))}
    differing = {
        field for pair in combinations(recipes.values(), 2) for field in _differing(*pair) if field not in without
    }
    return {
        name: {field: _in_short(field, recipe.get(field)) for field in _ORDER if field in differing}
        for name, recipe in recipes.items()
    }


def among_rows(records: Sequence[Fields], without: Container[str] = ()) -> RowDifferences:
    """For a list of any length. A value that most rows share is given once, so that the others stand out."""
    recipes = {record["submission_id"]: recipe_of(record) for record in records}
    # A scorer samples nothing, so its defaults would only make those of chat models look like choices.
    for record in records:
        if record.get("model_kind") == "scorer":
            recipe = recipes[record["submission_id"]]
            recipes[record["submission_id"]] = {field: recipe[field] for field in _WEIGHTS if field in recipe}
    known = list(filter(None, recipes.values()))
    everywhere = _varying(known, (field for field in _ORDER if field not in ("model_repo", *_WITHIN_A_REPO)))
    identifying = _identifying(records, recipes)
    fields = [field for field in _ORDER if field not in without]
    usual = {field: text for field in fields if field in everywhere and (text := _usual(field, known))}

    def row(name: str, recipe: Fields) -> dict[str, str]:
        shown = (field for field in fields if field in recipe and (field in everywhere or field in identifying[name]))
        texts = {field: as_text(_in_short(field, recipe[field])) for field in shown}
        return {field: text for field, text in texts.items() if text != usual.get(field, _UNSET)}

    own = {name: row(name, recipe) for name, recipe in recipes.items()}
    return RowDifferences({field: text for field, text in usual.items() if text != _UNSET}, own)


def as_text(value: object) -> str:
    """Plain text as it is, and anything else as JSON, in which a newline can be seen."""
    is_plain = isinstance(value, str) and value and value.isprintable() and value == value.strip()
    return str(value) if is_plain else json.dumps(value, ensure_ascii=False)


def _varying(recipes: Sequence[Fields], fields: Iterable[str]) -> set[str]:
    def varies(field: str) -> bool:
        values = [recipe[field] for recipe in recipes if field in recipe]
        return any(value != values[0] for value in values)

    return set(filter(varies, fields))


def _usual(field: str, recipes: Sequence[Fields]) -> str | None:
    texts = Counter(as_text(_in_short(field, recipe[field])) for recipe in recipes if field in recipe)
    [(text, count)] = texts.most_common(1)
    return text if count >= _FEWEST_FOR_USUAL and count > len(recipes) / 2 else None


def _identifying(records: Sequence[Fields], recipes: Mapping[str, Fields]) -> dict[str, set[str]]:
    """For each, the hashes that differ among its versions, and its repo if another goes by the same name."""
    repos = {name: repo_key(recipe["model_repo"]) for name, recipe in recipes.items() if recipe}
    names = {record["submission_id"]: record["model_name"] for record in records}
    versions, repos_named = defaultdict(list), defaultdict(set)
    for submission_id, repo in repos.items():
        versions[repo].append(recipes[submission_id])
        repos_named[names[submission_id]].add(repo)
    hashes = {
        repo: _unexplained(_varying(group, _ORDER)).intersection(_WITHIN_A_REPO) for repo, group in versions.items()
    }
    return {
        submission_id: hashes[repo] | ({"model_repo"} if len(repos_named[names[submission_id]]) > 1 else set())
        for submission_id, repo in repos.items()
    }


def _unexplained(fields: set[str]) -> set[str]:
    return {field for field in fields if fields.isdisjoint(_EXPLAINED_BY.get(field, ()))}


def _differing(left: Fields, right: Fields) -> list[str]:
    fields = _varying([left, right], _ORDER)
    if "model_repo" in fields and repo_key(left["model_repo"]) == repo_key(right["model_repo"]):
        fields.remove("model_repo")
    return sorted(_unexplained(fields), key=_ORDER.index)


def _as_preset(formatter: object) -> object:
    return next((name for name, preset in PRESETS.items() if formatter == dict(preset)), formatter)


def _templates(*formatters: Any) -> list[Fields] | None:
    if all(isinstance(one, str) for one in formatters):
        return None
    spelled_out = [dict(PRESETS.get(one, {})) if isinstance(one, str) else one for one in formatters]
    return spelled_out if all(spelled_out) else None


def _in_short(field: str, value: object) -> object:
    return f"custom-{_digest(value)[:6]}" if field in _FORMATTERS and isinstance(value, dict) else value


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()
