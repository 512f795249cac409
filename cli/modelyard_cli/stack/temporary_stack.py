"""A stack for the length of one command: the one that runs, or one that stops when its last borrower is gone.

The supervisor is a process of its own that watches a lock, so it also stops after a borrower is killed.
"""

import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from modelyard import Client
from modelyard.errors import OperatorError
from modelyard.settings import Settings, load_settings
from modelyard.system.file_locks import is_locked, locked
from modelyard.system.nvidia import visible_gpus
from modelyard_cli import extras
from modelyard_cli.output import say
from modelyard_cli.stack import programs
from modelyard_cli.stack.files import StackFiles


@contextmanager
def temporary_stack(*, deploys: bool = True) -> Iterator[tuple[Client, Callable[[], None]]]:
    """A client, and a function that makes the stack stay. A command that `deploys` is not started on too old a GPU."""
    settings = load_settings()
    if settings.url:
        yield Client(), lambda: None
        return
    files = StackFiles(settings.home)
    if files.stack_url() is None:
        extras.require("local")
    if deploys and settings.runtime == "process" and not settings.nats_url and files.stack_url() is None:
        _require_usable_gpus(settings)
    files.root.mkdir(parents=True, exist_ok=True, mode=0o700)
    supervisor = None
    try:
        with locked(files.borrowers_lock, shared=True):
            with locked(files.root / "run" / "starting.lock"):
                while (url := files.stack_url()) is None:
                    if supervisor is None and not is_locked(files.stack_lock):
                        supervisor = _start(settings, files, deploys)
                    elif supervisor and supervisor.poll() is not None:
                        said = (files.logs / "stack.log").read_text(errors="replace").strip()
                        raise OperatorError("stack_failed", f"The stack did not start.\n{said}")
                    time.sleep(0.05)
            yield Client(url, files.admin_key()), files.keep_file.touch
    finally:
        if supervisor and not files.keep_file.exists():
            # It stays if another command has borrowed it meanwhile; it then keeps its URL.
            with suppress(subprocess.TimeoutExpired):
                supervisor.wait(1)
            if files.stack_url() is None:
                supervisor.wait()


def has_stopped() -> bool:
    """After `temporary_stack`: whether the stack was only borrowed, and is gone."""
    settings = load_settings()
    return not settings.url and StackFiles(settings.home).stack_url() is None


def _require_usable_gpus(settings: Settings) -> None:
    """Otherwise the model would be downloaded and stored, only to wait for a deployer that takes no work."""
    from modelyard.runtimes.local.devices import local_hardware

    if visible_gpus():
        local_hardware(settings)


def _start(settings: Settings, files: StackFiles, deploys: bool) -> subprocess.Popen[bytes]:
    # Here rather than in the supervisor, so that a first fetch and its failure are seen.
    for program, replaced in ((programs.NATS, settings.nats_url), (programs.MINIO, settings.s3_endpoint)):
        if not replaced:
            programs.obtain(program, settings, say)
    say(f"Starting NATS, S3 and the services in {files.root}")
    files.logs.mkdir(exist_ok=True)
    with (files.logs / "stack.log").open("wb") as log:
        return subprocess.Popen(
            [sys.executable, "-P", "-m", "modelyard_cli", "up", "--borrowed", *["--spare-engine"] * deploys],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
