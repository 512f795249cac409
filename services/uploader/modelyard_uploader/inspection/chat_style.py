"""Derives a formatter from a chat template: render chats of marker messages, and keep the text between the markers."""

import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from itertools import takewhile
from typing import Any

from pydantic import ValidationError
from transformers.utils.chat_template_utils import render_jinja_template

from modelyard.domain.chat.formatter import MAX_TEMPLATE_LENGTH, Formatter, escape_template
from modelyard_uploader.findings import ChatStyle

_MARKER = re.compile(r"Marker(\d)x")
_SYSTEM, _USER, _BOT = "system", "user", "assistant"
_MAX_RENDERED = 8 * MAX_TEMPLATE_LENGTH

Gaps = Callable[[list[str], bool], list[str]]
"""From roles, and whether a reply is asked for, to the text before, between and after their messages."""


class _Unusable(Exception):
    pass


def style_of(source: str, variables: dict[str, Any], added_tokens: dict[str, int]) -> ChatStyle | str:
    """The style, or why there is none."""
    try:
        return _derive(_gaps_of(source, variables, lambda text: text), added_tokens)
    except _Unusable as error:
        # Some multimodal templates take a message only as a list of parts.
        with suppress(_Unusable):
            return _derive(_gaps_of(source, variables, lambda text: [{"type": "text", "text": text}]), added_tokens)
        return str(error)


def _gaps_of(source: str, variables: dict[str, Any], content: Callable[[str], Any]) -> Gaps:
    def gaps(roles: list[str], reply: bool) -> list[str]:
        chat = [{"role": role, "content": content(f"Marker{number}x")} for number, role in enumerate(roles)]
        try:
            # In Jinja's immutable sandbox, with the functions that templates expect of transformers.
            rendered, _ = render_jinja_template([chat], chat_template=source, add_generation_prompt=reply, **variables)
            length = len(rendered[0].encode())
        except Exception as error:
            cause = str(error)[:200].encode(errors="backslashreplace").decode()
            raise _Unusable(f"rendering it fails with {type(error).__name__}: {cause}") from None
        if length > _MAX_RENDERED:
            raise _Unusable(f"it renders more than {_MAX_RENDERED} bytes for a short chat")
        pieces: list[str] = _MARKER.split(rendered[0])
        if pieces[1::2] != [str(number) for number in range(len(roles))]:
            raise _Unusable("it does not render each message once and in order")
        return pieces[::2]

    return gaps


def _derive(gaps: Gaps, added_tokens: dict[str, int]) -> ChatStyle:
    opening, to_bot, to_user, *again, ending = gaps([_USER, _BOT, _USER, _BOT, _USER], True)
    if again != [to_bot, to_user] or gaps([_USER], True) != [opening, ending]:
        raise _Unusable("it renders a message differently according to its place in the chat")
    after_user, after_bot = gaps([_USER], False)[-1], gaps([_USER, _BOT], False)[-1]
    whole = [
        token for token in added_tokens if token.strip() and token in opening + to_bot + to_user + ending + after_bot
    ]
    # Cut only between tokens: `<|end|>` and `<|user|>` share two characters, and nothing else.
    atoms = re.compile(
        "|".join([*map(re.escape, sorted(whole, key=len, reverse=True)), r"<[^<>\s]+>", "."]), re.S
    ).findall

    user_close = "".join(_shared(map(atoms, (after_user, to_bot, ending))))
    after_close = to_user.removeprefix("".join(_shared(map(atoms, (after_bot, to_user)))))
    user_open = "".join(reversed(_shared(atoms(text)[::-1] for text in (opening, after_close))))
    preamble = opening.removesuffix(user_open)

    system = None
    with suppress(_Unusable):
        before, between, *rest = gaps([_SYSTEM, _USER, _BOT, _USER], True)
        if between.endswith(user_open) and rest == [to_bot, to_user, ending]:
            system = _around(before, "memory", between.removesuffix(user_open))
    try:
        formatter = Formatter(
            memory_template=system or _around(opening, "memory", user_close),
            prompt_template=_around(user_open, "prompt", user_close),
            user_template=_around(user_open, "message", user_close),
            bot_template=_around(to_bot.removeprefix(user_close), "message", to_user.removesuffix(user_open)),
            response_template=escape_template(ending.removeprefix(user_close)),
            truncate_by_message=True,
        )
    except ValidationError:
        raise _Unusable(f"one of its turns is longer than {MAX_TEMPLATE_LENGTH} characters") from None
    # Where a reply has no closing token of its own, the model ends it by opening the user's turn.
    end_token = next((added_tokens[atom] for atom in atoms(after_bot + to_user) if atom in whole), None)
    return ChatStyle(formatter=formatter, preamble=preamble, end_token=end_token, has_system_turn=system is not None)


def _shared(sequences: Iterable[list[str]]) -> list[str]:
    """The start that all have in common."""
    return [first for first, *_ in takewhile(lambda column: len(set(column)) == 1, zip(*sequences, strict=False))]


def _around(before: str, placeholder: str, after: str) -> str:
    return f"{escape_template(before)}{{{placeholder}}}{escape_template(after)}"
