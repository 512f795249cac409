"""A submission from bytes: JSON, YAML, or a record copied off a page."""

import ast
import json
import re
import textwrap
import warnings
from collections.abc import Container, Iterable
from typing import Any

import yaml
from pydantic import Field, ValidationError

from modelyard.domain.chat.formatter import PRESETS
from modelyard.domain.submissions.record import Record
from modelyard.domain.submissions.submission import MAX_BYTES, GenerationParams, Submission
from modelyard.domain.validation_messages import validation_message
from modelyard.errors import SubmissionError
from modelyard.parsing.text import decode, unfenced

MAX_DEPTH = 16
_MAX_VALUES = 2000

_RESULT_FIELDS = frozenset(Record.model_fields) - frozenset(Submission.model_fields)
_MIRRORED_FIELDS = _RESULT_FIELDS & frozenset(GenerationParams.model_fields)
KWARGS = "chat_template_kwargs"
"""The one field whose values have no declared type. Left as text, `false` would be true to a template."""
_JSON_NUMBER = re.compile(r"-?(0|[1-9]\d*)(\.\d+)?([eE][+-]?\d+)?")
_RECORD_LINE = re.compile(r"(?P<key>[A-Za-z_]\w*)\s*:\s*(?P<value>[^\s|>].*)")
_INDENT_AND_KEY = re.compile(r"^[ \t\u00a0]*(?:(?:\w+:|-)[ \t\u00a0]+)?", re.MULTILINE)
_TITLE_LINE = re.compile(r"[^:{\[\"']*")
# The closing quote is optional, or a line of escaped quotes would be scanned once for each of them.
_STRING_OR_BRACKET = re.compile(r""""(?:[^"\\\n]|\\.)*+"?|'(?:[^'\\\n]|\\.)*+'?|[\[\]{}]""")
_HINT = "docs/reference/submissions.md lists the fields and their ranges."


class SubmitRequest(Submission):
    """A submission as the API takes it. The token is split off before anything is logged."""

    hf_auth_token: str | None = Field(default=None, pattern=r"^[!-~]+$", max_length=512, repr=False)


def validate(fields: dict[str, Any]) -> SubmitRequest:
    try:
        return SubmitRequest.model_validate(fields)
    except ValidationError as error:
        raise SubmissionError("invalid_submission", validation_message(error, SubmitRequest), _HINT) from None


def read_fields(data: bytes) -> dict[str, Any]:
    """The keys and values of a document, without a record's result fields. They are not yet validated."""
    fields = read_document(data, unread=_RESULT_FIELDS - _MIRRORED_FIELDS - {"prompt_format"})
    # Outside a record, `best_of` at the top is a misplaced setting, and ignoring it would go unnoticed.
    is_record = not (_RESULT_FIELDS - _MIRRORED_FIELDS).isdisjoint(fields)
    if is_record and str(fields.get("private")).lower() == "false":
        # It was found so, not asked for, and must not publish whatever repo is put in its place.
        del fields["private"]
    if fields.get("prompt_format") == "chat_template" and isinstance(fields.get("formatter"), dict):
        # The five templates only approximate the model's own, which made its prompts.
        fields["formatter"] = "auto"
    if is_record and isinstance(fields.get("fidelity"), dict):
        # A record has the figures where a submission asks for them.
        fields["fidelity"] = True
    return {key: value for key, value in fields.items() if not (is_record and key in _RESULT_FIELDS)}


def read_document(data: bytes, unread: Container[str] = ()) -> dict[str, Any]:
    """In a record that was copied off a page, the values of `unread` may be anything."""
    if len(data) > MAX_BYTES:
        raise SubmissionError("too_large", f"A submission may have {MAX_BYTES // 1024} KiB, and this is larger.", _HINT)
    try:
        return _parse(decode(data), unread)
    except ValueError as error:
        raise SubmissionError("unreadable_submission", f"Cannot read the submission: {error}.", _HINT) from None


def read_value(text: str, typed: bool = False) -> Any:
    """One value as typed after `key:` or `key=`. Unless `typed`, scalars stay text, for the field's type to convert."""
    text = text.strip()
    if text.startswith(("{", "[", "'", '"')):
        _refuse_deep_nesting(text)
        try:
            return _python_literal(text)
        except ValueError:
            return _yaml(text, typed)
    text = re.split(r"\s#", text, maxsplit=1)[0].rstrip()
    return _unquoted(text, typed)


def _unquoted(text: str, typed: bool) -> Any:
    if text in ("", "~", "null", "None"):
        return None
    if typed and text.lower() in ("yes", "no", "on", "off"):
        raise ValueError(f"in {KWARGS}, {text} could be a word or a switch; write true or false, or put it in quotes")
    if typed and (text.lower() in ("true", "false") or _JSON_NUMBER.fullmatch(text)):
        return json.loads(text.lower())
    return text


def merged(base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """Mappings merge key by key; anything else is replaced, and null brings the default back."""
    result = dict(base)
    for key, value in changes.items():
        if isinstance(value, dict):
            old = result.get(key)
            if key.endswith("formatter") and isinstance(old, str) and old in PRESETS:
                old = PRESETS[old].model_dump()
            result[key] = merged(old if isinstance(old, dict) else {}, value)
        elif value is None and key in result:
            del result[key]
        else:
            result[key] = value
    return result


def _parse(text: str, unread: Container[str]) -> dict[str, Any]:
    _refuse_deep_nesting(text)
    text = _as_typed(text)
    lines = text.split("\n")
    # A record copied off a page may start with the page's title. Blanking it keeps the line numbers.
    for number, line in enumerate(lines):
        if not _TITLE_LINE.fullmatch(line):
            break
        lines[number] = ""
    body = textwrap.dedent("\n".join(lines))
    if text.lstrip().startswith(("{", "[")):
        document = _json(text.strip())
    elif (record := _record(lines, unread)) is not None:
        document = record
    else:
        document = _yaml(body)
    if not isinstance(document, dict) or (not document and text.strip() not in ("", "{}")):
        raise ValueError("it should be a mapping, such as 'model_repo: owner/name'")
    try:
        json.dumps(document, ensure_ascii=False).encode()
    except UnicodeEncodeError:
        raise ValueError("it holds half of a surrogate pair, which is no character") from None
    return _unique(document.items())


def _as_typed(text: str) -> str:
    """Undo what pasting does: a Markdown fence around it, and tabs or no-break spaces where YAML wants spaces."""
    text = unfenced(text)
    step = min(re.findall(r"^ +(?=\S)", text, re.MULTILINE), default="  ")[:8]
    return _INDENT_AND_KEY.sub(lambda match: match[0].replace("\u00a0", " ").replace("\t", step), text)


def _json(text: str) -> Any:
    try:
        return json.loads(text, object_pairs_hook=_unique)
    except json.JSONDecodeError as error:
        try:
            return read_value(text)
        except ValueError:
            raise ValueError(f"{error.msg} at line {error.lineno}, column {error.colno}") from None


def _record(lines: list[str], unread: Container[str]) -> dict[str, Any] | None:
    """One `key: value` a line, however indented. None if the text has more structure than that."""
    pairs: list[tuple[str, Any]] = []
    for line in map(str.strip, lines):
        if not line or line.startswith("#") or line.removesuffix(":").strip() in _RESULT_FIELDS:
            continue
        match = _RECORD_LINE.fullmatch(line)
        if match is None or len(pairs) > _MAX_VALUES // 2 or match["value"].startswith(("#", "&", "*", "!")):
            return None
        try:
            key = match["key"]
            pairs.append((key, None if key in unread else read_value(match["value"], key == KWARGS)))
        except ValueError:
            return None
    return _unique(pairs)


def _yaml(text: str, typed: bool = False) -> Any:
    try:
        depth = 0
        for count, event in enumerate(yaml.parse(text, yaml.SafeLoader)):
            if count > _MAX_VALUES:
                raise ValueError(f"it has more than {_MAX_VALUES} keys and values")
            depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
            if depth > MAX_DEPTH:
                raise ValueError(f"it is nested more than {MAX_DEPTH} deep")
            if isinstance(event, yaml.AliasEvent) and event.start_mark:
                raise ValueError(f"line {event.start_mark.line + 1} has a YAML alias; write the value out")
        node = yaml.compose(text, yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        # Only the position: PyYAML's own text quotes the line, which may hold a token.
        where = f" at line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise ValueError(f"{error.context or 'in YAML'}, {error.problem}{where}") from None
    except yaml.YAMLError:
        raise ValueError("it holds control characters") from None
    return None if node is None else _from_node(node, text, typed)


def _from_node(node: yaml.Node, text: str, typed: bool = False) -> Any:
    """Scalars stay text, so that the revision 0123456 is no octal number and the stopping word `no` no boolean."""
    if isinstance(node, yaml.ScalarNode):
        if node.style in (None, "'") and "\\n" in node.value:
            raise ValueError(
                f"line {node.start_mark.line + 1} has \\n outside double quotes, where it is a backslash and an n; "
                'write "\\n" for a newline or "\\\\n" for the two characters'
            )
        return _unquoted(node.value, typed) if node.style is None else node.value
    if isinstance(node, yaml.CollectionNode) and node.flow_style:
        try:
            return _python_literal(text[node.start_mark.index : node.end_mark.index])
        except ValueError:
            pass
    if isinstance(node, yaml.SequenceNode):
        return [_from_node(item, text, typed) for item in node.value]
    pairs = ((str(_from_node(key, text)), value) for key, value in node.value)
    return _unique((key, _from_node(value, text, typed or key == KWARGS)) for key, value in pairs)


def _python_literal(text: str) -> Any:
    """JSON or Python, in both of which `\\n` between quotes is a newline. Raises ValueError if it is neither."""
    try:
        return json.loads(text, object_pairs_hook=_unique)
    except json.JSONDecodeError:
        pass
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            tree = ast.parse(text, mode="eval")
        # Python would join 'it''s' into "its"; that is YAML's way to write an apostrophe.
        if re.search(r"\w''\w", text):
            raise ValueError("not a literal")
        for node in ast.walk(tree):
            if isinstance(node, ast.Dict):
                _unique((str(ast.literal_eval(key)), None) for key in node.keys if key)
        return json.loads(json.dumps(ast.literal_eval(tree)))
    except (SyntaxError, TypeError, RecursionError, MemoryError) as error:
        raise ValueError("not a literal") from error


def _unique(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    mapping: dict[str, Any] = {}
    for key, value in pairs:
        key = key.strip()
        if key in mapping:
            raise SubmissionError("unreadable_submission", f"The key {key[:80]!r} is given twice.", "Keep one.")
        mapping[key] = value
    return mapping


def _refuse_deep_nesting(text: str) -> None:
    depth = 0
    for token in _STRING_OR_BRACKET.finditer(text):
        depth = max(0, depth + (token[0] in ("[", "{")) - (token[0] in ("]", "}")))
        if depth > MAX_DEPTH:
            raise ValueError(f"it is nested more than {MAX_DEPTH} deep")
