"""chat, scale, pin, deactivate and teardown."""

import sys
from collections.abc import Iterator
from typing import Annotated

import typer

from modelyard import Client
from modelyard_cli.commands.options import AsJson, Id
from modelyard_cli.output import say, show, show_json

Reason = Annotated[str, typer.Option(help="Why; it is kept in the event.")]


def chat(
    submission_id: Id,
    message: Annotated[str | None, typer.Argument(help="Without one, a conversation is read line by line.")] = None,
    memory: Annotated[str, typer.Option(help="Who the bot is; the system message.")] = "",
    show_prompt: Annotated[bool, typer.Option("--show-prompt", help="Print the exact prompt too.")] = False,
    as_json: AsJson = False,
) -> None:
    """Talk to a deployed model."""
    client, history = Client(), []
    for text in [message] if message is not None else _typed_lines():
        history.append({"sender": "user", "message": text})
        reply = client.chat(submission_id, {"memory": memory, "chat_history": history})
        history.append({"sender": "bot", "message": reply["model_output"]})
        if show_prompt:
            say(reply["model_input"])
        if as_json:
            show_json(reply)
        else:
            show(reply["model_output"])


def _typed_lines() -> Iterator[str]:
    while True:
        try:
            line = input("> " if sys.stdin.isatty() else "")
        except EOFError:
            return
        if line.strip():
            yield line


def scale(
    submission_id: Id,
    replicas: Annotated[int, typer.Argument(min=1, max=64, help="How many engines should serve it.")],
    as_json: AsJson = False,
) -> None:
    """Change a live submission's replicas. Those that stay keep serving."""
    answer = Client().scale(submission_id, replicas)
    (show_json if as_json else show)(answer if as_json else f"{submission_id} is being scaled to {replicas}")


def pin(
    submission_id: Id,
    off: Annotated[bool, typer.Option("--off", help="Take the pin away.")] = False,
    as_json: AsJson = False,
) -> None:
    """Keep a deployed submission whatever befalls its engines: it raises an alert where it would have failed."""
    answer = Client().pin(submission_id, not off)
    (show_json if as_json else show)(answer if as_json else f"{submission_id} is {'not ' if off else ''}pinned")


def deactivate(submission_id: Id, reason: Reason = "", as_json: AsJson = False) -> None:
    """Refuse its chats and cancel unfinished stages. It is torn down after a grace period."""
    answer = Client().deactivate(submission_id, reason)
    (show_json if as_json else show)(answer if as_json else f"{submission_id} is {answer['status']}")


def teardown(
    submission_id: Id,
    reason: Reason = "",
    wait: Annotated[bool, typer.Option("--wait", help="Return only when everything is gone.")] = False,
    as_json: AsJson = False,
) -> None:
    """Remove a submission's engine and all else that it holds, from any state. This is final."""
    client = Client()
    answer = client.teardown(submission_id, reason)
    if wait:
        answer["status"] = next(one["status"] for one in client.watch(submission_id) if one["status"] == "torndown")
    done = "is torndown" if answer["status"] == "torndown" else "is being torn down"
    (show_json if as_json else show)(answer if as_json else f"{submission_id} {done}")
