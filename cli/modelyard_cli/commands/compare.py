"""The compare command."""

import textwrap
from collections.abc import Sequence
from typing import Annotated

import typer

from modelyard import Client
from modelyard.results import ComparedModel, Comparison, Record
from modelyard_cli.commands.chat import remarks_on
from modelyard_cli.commands.options import AsJson
from modelyard_cli.labels import name_of
from modelyard_cli.output import local_time, say, show, show_json, show_table

_QUESTION = "What is the capital of France?"
_WIDTH = 44


def compare(
    left: Annotated[str, typer.Argument(metavar="A", help="A submission's id or alias.", show_default=False)],
    right: Annotated[str, typer.Argument(metavar="B", help="Another.", show_default=False)],
    message: Annotated[str | None, typer.Argument(help=f"The message for both. The default is: {_QUESTION}")] = None,
    memory: Annotated[str, typer.Option(help="The system message, which says who the bot is.")] = "",
    replies: Annotated[bool, typer.Option(help="Ask both models, which wakes a sleeping one.")] = True,
    as_json: AsJson = False,
) -> None:
    """Show two submissions side by side: what differs, their figures, and their replies to one message."""
    if not replies and (message is not None or memory):
        raise typer.BadParameter("A message and --memory do not work with --no-replies.")
    if message is not None and not message.strip():
        raise typer.BadParameter("The message is empty.")
    client, message = Client(), message or _QUESTION
    chat = {"memory": memory, "chat_history": [{"sender": "user", "message": message}]}
    if as_json:
        return show_json(client.compare(left, right, chat if replies else None))
    # The tables come first, since a sleeping model may take minutes to reply.
    comparison = client.compare(left, right)
    _show_tables(comparison)
    if replies:
        records = comparison["left"]["record"], comparison["right"]["record"]
        for record in records:
            if record["engine_state"] == "asleep":
                say(f"Waking {record['submission_id']}.")
        answered = client.compare(records[0]["submission_id"], records[1]["submission_id"], chat)
        show(f"\n> {message}")
        for side in (answered["left"], answered["right"]):
            _show_reply(side)
    return None


def _show_tables(comparison: Comparison) -> None:
    from modelyard.domain.submissions.differences import as_text

    left, right = comparison["left"]["record"], comparison["right"]["record"]
    facts = _facts(left), _facts(right)
    rows: list[Sequence[str]] = [("", left["submission_id"], right["submission_id"])]
    rows += [(name, text, facts[1][name]) for name, text in facts[0].items() if text or facts[1][name]]
    rows += [("", "", ""), ("WHAT DIFFERS", "", "")]
    for one in comparison["differences"]:
        rows.append(
            (one["field"], *("-" if value is None else as_text(value) for value in (one["left"], one["right"])))
        )
    if not comparison["differences"]:
        rows.append(("Nothing that is known" if comparison["notes"] else "Nothing", "", ""))
    caveats = list(dict.fromkeys(one["note"] for one in comparison["figures"] if one["note"]))
    rows += [("", "", ""), ("FIGURES", "", "")]
    for figure in comparison["figures"]:
        mark = f" ({caveats.index(figure['note']) + 1})" if figure["note"] else ""
        rows.append((figure["name"] + mark, figure["left"] or "-", figure["right"] or "-"))
    if not comparison["figures"]:
        rows.append(("None", "", ""))
    show_table(line for row in rows for line in _wrapped(row))
    if notes := [*comparison["notes"], *(f"({number}) {text}" for number, text in enumerate(caveats, 1))]:
        show("\n" + "\n".join(notes))


def _facts(record: Record) -> dict[str, str]:
    from modelyard.domain.submissions.tags import tag_texts

    return {
        "Name": name_of(record),
        "Repo": record["model_repo"] or "",
        "Tags": " ".join(tag_texts(record["tags"])),
        "Aliases": " ".join(record["aliases"] or []),
        "Status": record["status"] + (f" ({error['code']})" if (error := record["error"]) else ""),
        "Submitted": f"{local_time(record['timestamp'])} by {record['developer_uid'] or 'an unknown owner'}",
    }


def _wrapped(row: Sequence[str]) -> list[list[str]]:
    """Nothing is cut off, because two templates may differ only at their ends."""
    cells = [textwrap.wrap(cell, _WIDTH, break_on_hyphens=False, drop_whitespace=False) or [""] for cell in row]
    return [[cell[line] if line < len(cell) else "" for cell in cells] for line in range(max(map(len, cells)))]


def _show_reply(side: ComparedModel) -> None:
    show(f"\n{side['record']['submission_id']}:")
    if error := side["error"]:
        show(f"  (No reply: {error['message']} {error['hint']}".rstrip() + ")")
    elif reply := side["reply"]:
        if reasoning := reply["reasoning_content"]:
            show(textwrap.indent(reasoning, "  | ", lambda _: True))
        show(textwrap.indent(reply["model_output"] or "(An empty reply.)", "  "))
        for remark in remarks_on(reply):
            show(f"  ({remark})")
