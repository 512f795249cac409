"""The datasets commands: add, list, show and remove."""

import hashlib
import re
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from modelyard import Client, ModelyardError
from modelyard.results import AddedDataset, ShownExample
from modelyard_cli.commands.options import AsJson
from modelyard_cli.output import counted, local_time, say, show, show_json, show_table

app = typer.Typer(no_args_is_help=True, help="Keep the conversations that models are evaluated on.")

Name = Annotated[str, typer.Argument(help="The dataset's name.")]
_SHOWN_BAD_ROWS = 10
_SHOWN_CHARACTERS = 300


def name_or_file(client: Client, given: str) -> str:
    """A dataset's name. A file is added first."""
    from modelyard.domain.evaluations.dataset import is_dataset_name

    path = Path(given)
    return given if is_dataset_name(given) and not path.is_file() else add_file(client, path, _read(path))


def with_stored_dataset(client: Client, fields: dict[str, Any]) -> dict[str, Any]:
    """If `evaluate` or `calibration` names a file, that is added as a dataset."""
    if isinstance(calibration := fields.get("calibration"), str):
        fields = fields | {"calibration": name_or_file(client, calibration)}
    gate = fields.get("evaluate")
    if not (isinstance(gate, dict) and isinstance(gate.get("dataset"), str)):
        return fields
    return fields | {"evaluate": gate | {"dataset": name_or_file(client, gate["dataset"])}}


def add_file(client: Client, path: Path, data: bytes) -> str:
    """The name holds a hash, so that it replaces no dataset that was added by name, or from an earlier version."""
    stem = re.sub(r"[^A-Za-z0-9._-]+", "-", path.stem).strip("._-")[:100] or "dataset"
    added = client.add_dataset(f"{stem}-{hashlib.sha256(data).hexdigest()[:8]}", data, filename=path.name)
    say(_summary(added))
    _say_what_was_left_out(added)
    return added["name"]


def _read(path: Path) -> bytes:
    from modelyard.domain.evaluations.dataset import MAX_BYTES

    try:
        # One byte more than the limit is enough for a refusal.
        with sys.stdin.buffer if str(path) == "-" else path.expanduser().open("rb") as file:
            return file.read(MAX_BYTES + 1)
    except OSError as error:
        raise ModelyardError(
            "unreadable_dataset", f"Cannot read {path}: {error.strerror}.", "Check the path."
        ) from None


def _summary(added: AddedDataset) -> str:
    return (
        f"The dataset {added['name']} {'now ' * added['replaced']}has {counted(added['rows'], 'conversation')}, "
        f"{added['references']} with a reference reply. The file was read as {added['reading']['read_as']}."
    )


def _say_what_was_left_out(added: AddedDataset) -> None:
    reading = added["reading"]
    if count := reading["duplicates"]:
        say(f"Left out {counted(count, 'row')} with the same prompt as an earlier row.")
    if count := reading["first_turn_only"]:
        say(f"Took only the first question of {counted(count, 'row')}: the others follow replies that the file lacks.")
    if count := reading["bad_rows"]:
        say(f"Left out {counted(count, 'bad row')}{', such as these' * (count > _SHOWN_BAD_ROWS)}:")
        for bad in reading["bad_lines"][:_SHOWN_BAD_ROWS]:
            say(f"  line {bad['line']}: {bad['message']}")
    _say_cancelled(added["cancelled"])


def _say_cancelled(ids: list[str]) -> None:
    if ids:
        say(f"Cancelled {counted(len(ids), 'evaluation')}: {', '.join(ids)}")


def _show_example(example: ShownExample) -> None:
    chat = example["chat"]
    lines = [(key, chat[key]) for key in ("memory", "prompt") if chat.get(key)]
    lines += [(one["sender"], one["message"]) for one in chat.get("chat_history", [])]
    lines += [(one["role"], one["content"] or str(one.get("tool_calls", ""))) for one in chat.get("messages", [])]
    show(f"\nRow {example['row']}")
    for speaker, text in [*lines, ("reference", example["reference"])]:
        if text is not None:
            line = " ".join(text.split())
            show(f"  {speaker}: {line[:_SHOWN_CHARACTERS]}{'...' * (len(line) > _SHOWN_CHARACTERS)}")


@app.command(epilog="Example: modelyard datasets add support chats.jsonl")
def add(
    name: Name,
    file: Annotated[Path, typer.Argument(help="JSON, JSON Lines, CSV or text. `-` is standard input.")],
    skip_bad_rows: Annotated[bool, typer.Option("--skip-bad-rows", help="Store the other rows anyway.")] = False,
    as_json: AsJson = False,
) -> None:
    """Store conversations under a name. If the name is in use, its dataset is replaced."""
    added = Client().add_dataset(name, _read(file), filename=file.name, skip_bad_rows=skip_bad_rows)
    if as_json:
        return show_json(added)
    show(_summary(added))
    return _say_what_was_left_out(added)


@app.command("list")
def list_(as_json: AsJson = False) -> None:
    """List your datasets. An admin sees everybody's."""
    datasets = Client().datasets()
    if as_json:
        return show_json(datasets)
    if not datasets:
        return say("There are no datasets yet. The bundled one, `default`, is listed after its first use.")
    rows = [
        (
            one["name"],
            one["developer_uid"],
            *(f"{figure:,}" for figure in (one["rows"], one["references"], one["size"])),
            one["digest"][:12],
            local_time(one["created"]),
        )
        for one in datasets
    ]
    return show_table([("NAME", "OWNER", "ROWS", "REFERENCES", "BYTES", "DIGEST", "ADDED"), *rows])


@app.command("show")
def show_(
    name: Name,
    sample: Annotated[int, typer.Option(min=0, max=16, help="How many conversations to show.")] = 3,
    as_json: AsJson = False,
) -> None:
    """Describe a dataset, and show some of its conversations as they were read."""
    dataset = Client().dataset(name, sample=sample)
    if as_json:
        return show_json(dataset)
    for key, value in dataset.items():
        if key != "sample":
            show(f"{key}: {value}")
    for example in dataset["sample"]:
        _show_example(example)
    return None


@app.command()
def remove(
    name: Name,
    owner: Annotated[str | None, typer.Option(help="For an admin: the developer whose dataset it is.")] = None,
    as_json: AsJson = False,
) -> None:
    """Remove a dataset with its replies, verdicts and votes, and cancel its open evaluations."""
    removed = Client().remove_dataset(name, developer_uid=owner)
    if as_json:
        return show_json(removed)
    show(f"The dataset {name} is removed")
    return _say_cancelled(removed["cancelled"])
