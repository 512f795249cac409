"""The preview command."""

import re
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from modelyard import Client, ModelyardError
from modelyard.results import Preview
from modelyard_cli.commands import options
from modelyard_cli.output import counted, plain, say, show_json

Model = Annotated[
    str, typer.Argument(metavar="REPO_OR_ID", help="A submission's id or alias, or anything that `submit` takes.")
]
ChatPath = Annotated[
    Path,
    typer.Argument(
        metavar="CHAT", help="A JSON file: OpenAI's messages, or a request with messages and tools (- for input)."
    ),
]


def preview(
    source: Model,
    chat_file: ChatPath,
    revision: options.Revision = None,
    formatter: options.FormatterName = None,
    preset: options.Preset = None,
    base_repo: options.BaseRepo = None,
    sets: options.Sets = None,
    send_token: options.SendToken = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, with the token ids.")] = False,
) -> None:
    """Print the exact prompt that a model gets for a chat, before or after it is submitted."""
    from modelyard.domain.submissions.ids import is_valid_id
    from modelyard.parsing.chats import MAX_BYTES, read_chat
    from modelyard_cli.sources import changes_from, read_whole, submission_from
    from modelyard_cli.stack.temporary_stack import temporary_stack

    if source == str(chat_file) == "-":
        raise typer.BadParameter("only one of the submission and the chat can come from standard input")
    chat, ignored = read_chat(read_whole(chat_file, MAX_BYTES))
    if ignored:
        say(f"Ignored in the chat: {', '.join(ignored)}")
    flags = {"revision": revision, "formatter": formatter, "preset": preset, "base_repo": base_repo}
    changes = changes_from(sets or [], hf_auth_token=options.own_token(send_token), **flags)
    may_be_id = source != "-" and is_valid_id(source) and not Path(source).exists()
    submission = None if may_be_id else submission_from(source, changes)
    with temporary_stack(deploys=False) as (client, _):
        found = client.preview(submission, **chat) if submission else _of_name(client, source, changes, chat)
    if as_json:
        return show_json(found)
    _show_exactly(found["model_input"])
    dropped = found["dropped_input_tokens"]
    return say(counted(len(found["tokens"]), "token") + (f"; {dropped} more did not fit" if dropped else ""))


def _of_name(client: Client, name: str, changes: dict[str, Any], chat: dict[str, Any]) -> Preview:
    """A name without a slash may also be one of the Hub's oldest repos, such as gpt2."""
    from modelyard_cli.sources import submission_from

    try:
        found = client.preview(name, **chat)
    except ModelyardError as error:
        if error.code != "not_found" or re.search(r"_v\d+$", name):
            raise
        say(f"There is no submission {name}, so it is taken for a Hub repo.")
        return client.preview(submission_from(name, changes), **chat)
    if changes:
        raise typer.BadParameter(f"{name} is submitted, so its recipe is fixed; give its repo to try another")
    return found


def _show_exactly(prompt: str) -> None:
    """A file or a pipe gets the very bytes, with no newline added. A terminal gets no control characters."""
    if sys.stdout.isatty():
        print(plain(prompt), end="" if prompt.endswith("\n") else "\n", flush=True)
    else:
        sys.stdout.buffer.write(prompt.encode())
        sys.stdout.buffer.flush()
