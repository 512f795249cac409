"""Tries a chat template on short chats, to learn whether it can be served and how its model writes replies."""

from contextlib import suppress
from functools import partial

from pydantic import JsonValue

from modelyard.domain.chat.conversation import Conversation, Role
from modelyard.domain.chat.template import MAX_SOURCE_BYTES, ChatTemplate
from modelyard.domain.submissions.recipe import ModelKind
from modelyard.errors import SubmissionError
from modelyard.inference.replies.formats import detect_formats
from modelyard.inference.templates.rendering import render
from modelyard_uploader.findings import ChatStyle, OwnChat, TokenNames
from modelyard_uploader.inspection.chat_style import style_of
from modelyard_uploader.sources.template_files import TemplateSource

# With both sources at their limit, the `uploaded` event still has to fit the broker's payload limit of 1 MiB.
_MAX_TEMPLATE_BYTES = 4 * MAX_SOURCE_BYTES
_MAX_RENDERED = 64 * 1024
_ANY_TOOL = {
    "type": "function",
    "function": {
        "name": "look_up",
        "description": "Looks a word up.",
        "parameters": {
            "type": "object",
            "properties": {"word": {"type": "string", "description": "The word."}},
            "required": ["word"],
        },
    },
}


class _Unusable(Exception):
    pass


def chat_of(source: TemplateSource, names: TokenNames, kwargs: dict[str, JsonValue], kind: ModelKind) -> OwnChat:
    """Runs the template without limits, so it belongs in a process that has them."""
    variables = {**names.special, **kwargs}
    try:
        template = _in_the_form_it_takes(_storable(source, variables), kind)
    except _Unusable as error:
        # A template that is too large to keep may still reduce to a formatter.
        return OwnChat(style=_style(source, variables, names), unusable_because=str(error))
    notes = _remarks(template, kind)
    style = _style(source, variables, names)
    if kind == "chat":
        template = _with_formats(template, style, names)
    reasons = template.reasoning_format is not None and not _is_thinking_off(template)
    shortest = _rendered(template, ["user"], kind)
    return OwnChat(template=template, style=style, shortest_prompt=shortest, reasons=reasons, notes=notes)


def _storable(source: TemplateSource, variables: dict[str, JsonValue]) -> ChatTemplate:
    try:
        sizes = [len(text.encode()) for text in source if text]
        template = ChatTemplate(source=source.default, tool_source=source.tool_use, variables=variables)
        whole = len(template.model_dump_json().encode())
    except ValueError:
        raise _Unusable("it is not valid Unicode") from None
    if max(sizes) > MAX_SOURCE_BYTES:
        raise _Unusable(f"it has {max(sizes)} bytes, and the limit is {MAX_SOURCE_BYTES}")
    if whole > _MAX_TEMPLATE_BYTES:
        raise _Unusable(f"as JSON with its variables it has {whole} bytes, and the limit is {_MAX_TEMPLATE_BYTES}")
    return template


def _in_the_form_it_takes(template: ChatTemplate, kind: ModelKind) -> ChatTemplate:
    try:
        _require_ordinary_chats(template, kind)
    except _Unusable:
        # Some multimodal templates take a message only as a list of parts.
        with suppress(_Unusable):
            as_parts = template.model_copy(update={"content_as_parts": True})
            _require_ordinary_chats(as_parts, kind)
            return as_parts
        raise
    return template


def _require_ordinary_chats(template: ChatTemplate, kind: ModelKind) -> None:
    chats: tuple[list[Role], ...] = (["user"], ["user", "assistant", "user"])
    for roles in chats:
        last = len(roles) - (kind == "chat")
        if _marker(last) not in _rendered(template, roles, kind):
            raise _Unusable("it leaves the newest message out of the prompt")


def _remarks(template: ChatTemplate, kind: ModelKind) -> list[str]:
    notes = []
    try:
        if _marker(0) not in _rendered(template, ["system", "user"], kind):
            notes.append("The chat template leaves system messages out of the prompt, and so the memory too.")
    except _Unusable as error:
        notes.append(f"A chat with a system message or a memory will be refused: {error}.")
    if template.tool_source is not None and kind == "chat":
        try:
            for_tools = template.model_copy(update={"source": template.tool_source})
            if _marker(0) not in _rendered(for_tools, ["user"], kind, with_tools=True):
                raise _Unusable("it leaves the newest message out of the prompt")
        except _Unusable as error:
            notes.append(f"The template named `tool_use` cannot be used: {error}.")
    return notes


def _rendered(template: ChatTemplate, roles: list[Role], kind: ModelKind, *, with_tools: bool = False) -> str:
    """A scorer reads a chat that has been answered, with no further turn opened."""
    roles = roles if kind == "chat" else [*roles, "assistant"]
    chat = Conversation(
        [{"role": role, "content": _marker(number)} for number, role in enumerate(roles)], [_ANY_TOOL] * with_tools
    )
    try:
        text = render(template, chat, generation_prompt=kind == "chat")
        size = len(text.encode())
    except SubmissionError as error:
        raise _Unusable(f"it fails on a short chat ({error.message.partition(': ')[2]})") from None
    except MemoryError:
        raise _Unusable("it runs out of memory on a short chat") from None
    except UnicodeError:
        raise _Unusable("it renders text that is not valid Unicode") from None
    if size > _MAX_RENDERED:
        raise _Unusable(f"it renders more than {_MAX_RENDERED} bytes for a short chat")
    return text


def _marker(number: int) -> str:
    return f"marker{number}x"


def _style(source: TemplateSource, variables: dict[str, JsonValue], names: TokenNames) -> ChatStyle | None:
    style = style_of(source.default, variables, names.added)
    return None if isinstance(style, str) else style


def _with_formats(template: ChatTemplate, style: ChatStyle | None, names: TokenNames) -> ChatTemplate:
    formats = detect_formats(partial(_render_for_detection, template))
    ends = [*map(names.added.get, formats.end_tokens), style.end_token if style else None]
    found = {
        "reasoning_format": formats.reasoning_format,
        "tool_format": formats.tool_format,
        "end_tokens": [end for end in dict.fromkeys(ends) if end is not None],
    }
    return template.model_copy(update=found)


def _is_thinking_off(template: ChatTemplate) -> bool:
    """The template has the usual switch, and its own default or the submission has turned that off."""
    try:
        usual, off, on = [
            render(template, Conversation([{"role": "user", "content": _marker(0)}], template_kwargs=switch))
            for switch in ({}, {"enable_thinking": False}, {"enable_thinking": True})
        ]
    except (SubmissionError, MemoryError):
        return False
    return usual == off != on


def _render_for_detection(template: ChatTemplate, conversation: Conversation, generation_prompt: bool) -> str:
    return render(template, conversation, generation_prompt=generation_prompt)
