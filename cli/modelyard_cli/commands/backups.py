"""The backup and restore commands."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from modelyard_cli import extras
from modelyard_cli.output import say, show

if TYPE_CHECKING:
    from modelyard.broker.backups import BackupManifest

File = Annotated[Path, typer.Argument(metavar="FILE", dir_okay=False, show_default=False, help="The backup file.")]


def backup(file: File) -> None:
    """Save the events, battles, logs, keys and other lasting data in NATS to a file. The stack may be running."""
    extras.require("worker")
    import asyncio

    from modelyard.broker import backups
    from modelyard_cli.stack.temporary_broker import temporary_broker

    with temporary_broker(may_be_new=False) as settings:
        show(f"Saved {_contents(asyncio.run(backups.back_up(settings, file)))} to {file}")
    say("The backup holds any stored Hub tokens, but not the key that decrypts them: keep that key separately.")
    say("It does not hold the artifacts or the admin's own key.")


def restore(file: File) -> None:
    """Load a backup into an empty NATS. Stop all services first."""
    extras.require("worker")
    import asyncio

    from pydantic import SecretStr

    from modelyard.broker import backups
    from modelyard.settings.home import Home
    from modelyard_cli.stack.temporary_broker import temporary_broker

    with temporary_broker(may_be_new=True) as settings:
        manifest = asyncio.run(backups.restore(settings, file))
        key_file = Home(settings.home).token_key_file
        key = settings.token_key or (SecretStr(key_file.read_text()) if key_file.exists() else None)
        if locked := asyncio.run(backups.count_unreadable_tokens(settings, key)):
            say(f"Hub tokens that cannot be decrypted: {locked}. Submissions that need one will wait.")
            say(f"Copy the old token.key to {key_file}, or set the old MODELYARD_TOKEN_KEY, or store the tokens again.")
    show(f"Restored {_contents(manifest)}, as of {manifest.made:%Y-%m-%d %H:%M:%S} UTC")


def _contents(manifest: "BackupManifest") -> str:
    from modelyard.broker.streams import topology

    return f"{manifest.messages(topology.EVENTS):,} events and {manifest.messages(topology.BATTLES):,} battles"
