"""NATS for the length of one command: the settings', the running stack's, or the stopped stack's with no service."""

import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from modelyard.errors import OperatorError
from modelyard.settings import Settings, load_settings
from modelyard.system.file_locks import locked
from modelyard.system.ports import free_port
from modelyard_cli.output import say
from modelyard_cli.stack import orphans, programs
from modelyard_cli.stack.child import Child, stop_all
from modelyard_cli.stack.files import StackFiles
from modelyard_cli.stack.servers import nats_launch

_START_TIMEOUT = 120


def settings_or_the_stacks() -> Settings:
    settings = load_settings()
    if settings.nats_url is None:
        os.environ.update(StackFiles(settings.home).variables() or {})
        settings = load_settings()
    return settings


@contextmanager
def temporary_broker(*, may_be_new: bool) -> Iterator[Settings]:
    settings = settings_or_the_stacks()
    if settings.nats_url:
        yield settings
        return
    files = StackFiles(settings.home)
    if not (may_be_new or (files.root / "nats").exists()):
        hint = "Set MODELYARD_HOME, or MODELYARD_NATS_URL."
        raise OperatorError("no_stack", f"No stack has run in {files.root}.", hint)
    files.root.mkdir(parents=True, exist_ok=True, mode=0o700)
    files.logs.mkdir(exist_ok=True)
    with ExitStack() as held:
        try:
            held.enter_context(locked(files.stack_lock, wait=False))
        except BlockingIOError:
            raise OperatorError("stack_running", "The stack is starting or stopping.", "Try again shortly.") from None
        orphans.stop_orphans(files)
        launch = nats_launch(programs.obtain(programs.NATS, settings, say), files.root / "nats", free_port())
        server = Child(launch, files.logs)
        held.callback(files.processes_file.unlink, missing_ok=True)
        held.callback(stop_all, [server], 15)
        orphans.note_processes(files, {launch.name: server.process.pid})
        deadline = time.monotonic() + _START_TIMEOUT
        while not launch.answers():
            if server.process.poll() is not None or time.monotonic() > deadline:
                raise OperatorError("stack_failed", f"NATS did not start. Its last output:\n{server.last_output()}")
            time.sleep(0.05)
        os.environ.update(launch.settings)
        yield load_settings()
