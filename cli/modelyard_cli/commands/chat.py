"""The chat command."""

import sys
import textwrap
from collections.abc import Iterator, Mapping
from contextlib import suppress
from importlib import import_module
from typing import Annotated, Any

import typer

from modelyard import Client, ModelyardError
from modelyard_cli.commands.options import AsJson, Id
from modelyard_cli.output import counted, print_error, say, show, show_json

_HELP = "/prompt and /scores explain the last reply, /retry asks again, /reset starts over, /quit ends."


def chat(
    submission_id: Id,
    message: Annotated[str | None, typer.Argument(help="One message. Omit it for an interactive chat.")] = None,
    memory: Annotated[str, typer.Option(help="The system message, which says who the bot is.")] = "",
    show_prompt: Annotated[bool, typer.Option("--show-prompt", help="Print the exact prompt too.")] = False,
    show_scores: Annotated[bool, typer.Option("--show-scores", help="Print every candidate with its score.")] = False,
    as_json: AsJson = False,
) -> None:
    """Talk to a deployed model."""
    client, is_interactive = Client(), message is None and sys.stdin.isatty()
    history: list[dict[str, str]] = []
    reply: Mapping[str, Any] = {}
    for text in [message] if message is not None else _typed_lines(is_interactive):
        match text.strip() if message is None else None:
            case "/quit":
                return
            case "/reset":
                history, reply = [], {}
            case "/prompt" | "/scores" | "/retry" if not reply:
                say("There is no reply yet.")
            case "/prompt":
                say(reply["model_input"])
            case "/scores":
                _say_scores(reply)
            case command:
                asked = history[:-1] if command == "/retry" else [*history, {"sender": "user", "message": text}]
                try:
                    reply = client.chat(submission_id, {"memory": memory, "chat_history": asked})
                except ModelyardError as error:
                    if not is_interactive or error.code == "not_found":
                        raise
                    # Keep the conversation: the engine may only be restarting.
                    print_error(error.code, error.message, error.hint)
                else:
                    history = [*asked, {"sender": "bot", "message": reply["model_output"]}]
                    _show_reply(reply, show_prompt, show_scores, as_json)


def _show_reply(reply: Mapping[str, Any], show_prompt: bool, show_scores: bool, as_json: bool) -> None:
    if show_prompt:
        say(reply["model_input"])
    if show_scores:
        _say_scores(reply)
    if as_json:
        _say_remarks(reply)
        show_json(reply)
    else:
        show_answer(reply)


def show_answer(reply: Mapping[str, Any]) -> None:
    """Only the answer goes to standard output. An older gateway gives no reasoning and no counts."""
    _say_remarks(reply)
    if reasoning := reply.get("reasoning_content"):
        say(f"Reasoning:\n{textwrap.indent(reasoning, '  | ', lambda _: True)}")
    show(reply["model_output"])


def _say_remarks(reply: Mapping[str, Any]) -> None:
    for remark in remarks_on(reply):
        say(f"({remark})")


def remarks_on(reply: Mapping[str, Any]) -> Iterator[str]:
    if reply["degraded"]:
        yield reply["degraded"]
    if dropped := reply.get("dropped_input_tokens"):
        yield f"The model did not see {counted(dropped, 'token')} of the chat, which did not fit."
    if reply.get("output_limit_lowered"):
        yield "The output limit was lowered to fit the context."


def _say_scores(reply: Mapping[str, Any]) -> None:
    say(f"Scores by {reply['reward_model']}:")
    for candidate in reply["candidates"]:
        say(f"{candidate['score']:9.3f}  {candidate['text']!r}")


def _typed_lines(is_interactive: bool) -> Iterator[str]:
    if is_interactive:
        say(_HELP)
        # Importing readline gives `input` line editing and a history.
        with suppress(ImportError):
            import_module("readline")
    with suppress(EOFError):
        while True:
            if (line := input("> " if is_interactive else "")).strip():
                yield line
