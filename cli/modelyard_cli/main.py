"""The `modelyard` command. Commands import heavy modules when they run, so that `--help` and `status` stay fast."""

import os
import sys
from collections.abc import Callable
from typing import Annotated

import typer

from modelyard import ModelyardError, __version__
from modelyard_cli.commands import (
    admin,
    arena,
    backups,
    chat,
    compare,
    credentials,
    datasets,
    engines,
    evaluate,
    evaluations,
    fidelity,
    import_history,
    inspect,
    judges,
    keys,
    lifecycle,
    preview,
    records,
    resubmit,
    run,
    selftest,
    submit,
    wait,
)

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)

_COMMANDS: dict[str, list[Callable[..., None]]] = {
    "Submit": [
        run.run,
        submit.submit,
        wait.wait,
        inspect.inspect,
        preview.preview,
        resubmit.resubmit,
        import_history.import_,
    ],
    "View": [
        records.status,
        records.list_,
        records.logs,
        records.events,
        records.flagged,
        engines.engines,
        engines.cost,
        admin.link,
    ],
    "Use and manage": [
        chat.chat,
        lifecycle.alias,
        lifecycle.rollback,
        lifecycle.scale,
        lifecycle.pin,
        lifecycle.deactivate,
        lifecycle.teardown,
    ],
    "Compare": [evaluate.evaluate, compare.compare, fidelity.fidelity, arena.leaderboard, arena.battles, arena.retire],
    "Operate": [
        admin.up,
        admin.down,
        admin.serve,
        admin.provision,
        admin.env,
        admin.doctor,
        selftest.selftest,
        backups.backup,
        backups.restore,
    ],
}
_EXAMPLES = {
    "run": "HuggingFaceTB/SmolLM2-135M-Instruct --keep",
    "submit": "HuggingFaceTB/SmolLM2-135M-Instruct --set best_of=4 --alias prod --wait",
    "wait": "owner-name_v1 owner-name_v2 --timeout 30m",
    "inspect": "HuggingFaceTB/SmolLM2-135M-Instruct --quantization w8a8",
    "preview": "HuggingFaceTB/SmolLM2-135M-Instruct chat.json",
    "resubmit": "--status failed --since 2h --dry-run",
    "list": "--tag lr=2e-3 --since 2d",
    "cost": "--since 7d --by owner",
    "logs": "prod --follow",
    "chat": 'prod "What is the capital of France?"',
    "alias": "prod owner-name_v2",
    "rollback": "prod",
    "scale": "prod 3",
    "teardown": "owner-name_v1 --wait",
    "evaluate": "chats.jsonl ./runs/support/checkpoint-* --baseline prod --judge my-judge",
    "compare": 'prod owner-name_v2 "How do I reset my password?"',
    "fidelity": "owner-name_v1 --dataset support",
    "leaderboard": "--from battles.csv --anchor model-a --anchor-rating 1200",
    "selftest": "--only fp8 --only sleep",
    "up": "--scale uploader=2",
}
for _panel, _commands in _COMMANDS.items():
    for _command in _commands:
        _name = _command.__name__.rstrip("_")
        _example = f"Example: modelyard {_name} {_EXAMPLES[_name]}" if _name in _EXAMPLES else None
        app.command(_name, rich_help_panel=_panel, epilog=_example)(_command)
for _name, _help in (
    ("cleanup", None),
    ("sweep", "The same as `cleanup`. For a parameter sweep, see `submit --grid`."),
):
    # It gets the words that it does not know, so that it can point somebody who wants a parameter sweep to --grid.
    _lenient = {"allow_extra_args": True, "ignore_unknown_options": True}
    app.command(_name, rich_help_panel="Operate", short_help=_help, context_settings=_lenient)(admin.cleanup)
app.add_typer(datasets.app, name="datasets", rich_help_panel="Compare")
app.add_typer(evaluations.app, name="evaluations", rich_help_panel="Compare")
app.add_typer(judges.app, name="judges", rich_help_panel="Compare")
app.add_typer(keys.app, name="keys", rich_help_panel="Operate")
app.add_typer(credentials.app, name="credentials", rich_help_panel="Operate")


def _print_version(asked: bool) -> None:
    if asked:
        print(__version__)
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Serve Hugging Face models, and find out which one to ship. Start with `modelyard evaluate --help`."""


def main() -> None:
    if sys.argv[1:2] != ["serve"]:
        # Without credentials, boto3 would query the instance metadata address. Only `serve` may do that.
        os.environ.setdefault("AWS_EC2_METADATA_DISABLED", "true")
    try:
        app(prog_name="modelyard")
    except ModelyardError as error:
        from modelyard_cli.output import print_error

        print_error(error.code, error.message, error.hint)
        sys.exit(1)
    except BrokenPipeError:
        # The reader, such as `head`, has closed the pipe.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
