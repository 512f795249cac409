"""Stopping a stack from outside, and what a killed supervisor has left running."""

import json
import os
import signal
import time
from contextlib import suppress
from pathlib import Path

import psutil

from modelyard.errors import OperatorError
from modelyard.runtimes.local.runtime import stop_every_engine
from modelyard.settings.home import write_private
from modelyard.system.file_locks import is_locked, locked
from modelyard_cli.stack.files import StackFiles

SUPERVISOR = "supervisor"
_MAX_WAIT = 120


def note_processes(files: StackFiles, pids: dict[str, int]) -> None:
    """With their start times, so that a pid that has since gone to a stranger is never signalled."""
    noted = {}
    for name, pid in pids.items():
        with suppress(psutil.Error):
            noted[name] = {"pid": pid, "started": psutil.Process(pid).create_time()}
    write_private(files.processes_file, json.dumps(noted))


def noted_processes(files: StackFiles) -> dict[str, psutil.Process]:
    running = {}
    with suppress(FileNotFoundError, ValueError):
        for name, noted in json.loads(files.processes_file.read_text()).items():
            with suppress(psutil.Error):
                process = psutil.Process(noted["pid"])
                if abs(process.create_time() - noted["started"]) < 2 and process.status() != psutil.STATUS_ZOMBIE:
                    running[name] = process
    return running


def stop_orphans(files: StackFiles) -> bool:
    """For whoever holds the stack's lock."""
    found = noted_processes(files)
    for number in (signal.SIGTERM, signal.SIGKILL):
        for process in noted_processes(files).values():
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, number)
        deadline = time.monotonic() + 5
        while noted_processes(files) and time.monotonic() < deadline:
            time.sleep(0.05)
    for file in (files.processes_file, files.url_file, files.variables_file, files.keep_file):
        file.unlink(missing_ok=True)
    return bool(found)


def wait_until_stopped(files: StackFiles) -> None:
    deadline = time.monotonic() + _MAX_WAIT
    while is_locked(files.stack_lock):
        if time.monotonic() > deadline:
            raise OperatorError("stack_failed", "The stack does not stop.", f"See the logs in {files.logs}.")
        time.sleep(0.05)


def stop_stack(home: Path) -> bool:
    files = StackFiles(home)
    if not home.exists():
        return False
    if supervisor := noted_processes(files).get(SUPERVISOR):
        with suppress(psutil.Error):
            supervisor.terminate()
    wait_until_stopped(files)
    with locked(files.stack_lock):
        was_running = stop_orphans(files)
        stop_every_engine(home)
    return was_running or supervisor is not None
