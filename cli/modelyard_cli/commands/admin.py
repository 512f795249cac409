"""The operator's commands: up, down, serve, provision, env, link, doctor and cleanup."""

import shlex
from typing import Annotated

import typer

from modelyard import Client, ModelyardError
from modelyard_cli import extras
from modelyard_cli.commands.options import AsJson
from modelyard_cli.output import say, show, show_json, show_table

_MAX_SCALE = 32


def _counts(scales: list[str]) -> dict[str, int]:
    counts = dict.fromkeys(extras.SERVICES, 1)
    for scale in scales:
        name, _, count = (part.strip() for part in scale.partition("="))
        if name not in counts or name == "gateway" or not count.isdecimal() or int(count) > _MAX_SCALE:
            names = ", ".join(extras.SERVICES[1:])
            example = f"Write SERVICE=N, such as uploader=2, with N from 0 to {_MAX_SCALE} and one of {names}."
            raise typer.BadParameter(f"Cannot use {scale!r}. {example}", param_hint="--scale")
        counts[name] = int(count)
    return counts


def up(
    port: Annotated[int | None, typer.Option(min=1, max=65535, help="The gateway's port.")] = None,
    scale: Annotated[
        list[str] | None, typer.Option(metavar="SERVICE=N", help="Run N processes of a service. Repeatable.")
    ] = None,
    borrowed: Annotated[bool, typer.Option(hidden=True)] = False,
    spare_engine: Annotated[bool, typer.Option(hidden=True)] = False,
) -> None:
    """Run NATS, MinIO and every service until Ctrl-C. A process that crashes is restarted, and all data is kept."""
    counts = _counts(scale or [])
    extras.require("local")
    from modelyard.settings import load_settings
    from modelyard_cli.stack.supervisor import Supervisor

    Supervisor(load_settings(), counts, port, borrowed, spare_engine).run()


def down() -> None:
    """Stop the local stack and its engines. Its data is kept, and `up` brings the models back."""
    extras.require("local")
    from modelyard.settings import load_settings
    from modelyard_cli.stack.orphans import stop_stack

    say("The stack is stopped." if stop_stack(load_settings().home) else "No stack was running.")


def serve(service: Annotated[str, typer.Argument(help=f"One of {', '.join(extras.SERVICES)}.")]) -> None:
    """Run one service. It uses the NATS and S3 that the settings name, or else those of the local stack."""
    if service not in extras.SERVICES:
        raise typer.BadParameter(f"{service!r} is not a service. Choose from {', '.join(extras.SERVICES)}.")
    extras.require(service)
    import asyncio
    import gc
    import importlib

    # Imports make many lasting objects, which the collector would scan over and over, and again at the exit.
    gc.disable()
    from modelyard.workers import service as hosting
    from modelyard_cli.stack.temporary_broker import settings_or_the_stacks

    settings = settings_or_the_stacks()
    setup, run = importlib.import_module(f"modelyard_{service}.service").setup, asyncio.run
    gc.freeze()
    gc.enable()
    if service == "gateway":
        # Only the gateway is busy enough to gain from uvloop and from fewer garbage collections.
        run = importlib.import_module("uvloop").run
        gc.set_threshold(50_000)
    run(hosting.serve(service, setup, settings))


def provision() -> None:
    """Create or update the streams, buckets and consumers in NATS. It deletes no event, and is safe to repeat."""
    extras.require("worker")
    import asyncio

    from modelyard.broker import provisioning
    from modelyard.workers.logs import configure_logs
    from modelyard_cli.stack.temporary_broker import settings_or_the_stacks

    settings = settings_or_the_stacks()
    configure_logs(settings.log_format)
    for change in asyncio.run(provisioning.provision(settings)):
        show(change)
    say("Streams, buckets and consumers are up to date.")


def env() -> None:
    """Print the local stack's addresses and credentials, for `eval "$(modelyard env)"`. They change at each start."""
    from modelyard.settings import load_settings
    from modelyard_cli.stack.files import StackFiles

    files = StackFiles(load_settings().home)
    variables = files.variables()
    if variables is None:
        raise ModelyardError("no_stack", f"No stack is running in {files.root}.", "Start one with `modelyard up`.")
    for name, value in variables.items():
        if name.startswith(("MODELYARD_NATS", "MODELYARD_S3")):
            show(f"export {name}={shlex.quote(value)}")


def link() -> None:
    """Print a link that signs a browser in to the web pages with your key. It works once, within a day."""
    show(Client().sign_in_link())


def doctor(as_json: AsJson = False) -> None:
    """Check each dependency, and show how to fix any problem. Exits with status 1 if a check fails."""
    from modelyard_cli.doctor import examine

    findings = examine()
    if as_json:
        show_json([finding._asdict() for finding in findings])
    else:
        rows = []
        for finding in findings:
            rows.append(("ok" if finding.ok else "FAIL", finding.check, finding.detail))
            rows += [("", "", f"-> {finding.fix}")] if finding.fix else []
        show_table(rows)
    if not all(finding.ok for finding in findings):
        raise typer.Exit(1)


def cleanup(
    context: typer.Context,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Show what would be done; change nothing.")] = False,
    remove_unknown: Annotated[
        bool, typer.Option("--remove-unknown", help="Also remove engines and files unknown to the event log.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Run the reaper's cleanup now: remove what has ended or expired, and retry stages that are stuck.

    It is also called `sweep`. For a parameter sweep, use `modelyard submit MODEL --grid temperature=0.7,1.0`.
    """
    if context.args:
        raise typer.BadParameter(
            f"This command cleans up, and does not take {context.args[0]!r}. "
            "For a parameter sweep, use `modelyard submit MODEL --grid temperature=0.7,1.0`."
        )
    report = Client().sweep(dry_run=dry_run, remove_unknown=remove_unknown)
    if as_json:
        show_json(report)
    else:
        rows = [("would" if dry_run else "did", *chore.values()) for chore in report["chores"]]
        rows += [("left", "unknown", chore["target"], chore["reason"]) for chore in report["unknown"]]
        show_table(rows or [("Nothing to do.",)])
    for problem in report["problems"]:
        say(problem)
    if report["problems"]:
        raise typer.Exit(1)
