"""Starts a service as a fork of the supervisor, so that the modules that all services share are imported only once."""

import gc
import importlib
import os
import runpy
import signal
import subprocess
import sys
import traceback
from collections.abc import Mapping
from pathlib import Path
from typing import IO, NoReturn

import psutil

# On macOS, system libraries do not survive a fork.
CAN_FORK = sys.platform == "linux"


def import_shared_modules() -> None:
    gc.disable()
    for module in ("modelyard.workers.service", "modelyard.workers.stage", "modelyard.inference.models"):
        importlib.import_module(module)
    # Otherwise each fork's first collection writes to every page that it shares with the supervisor.
    gc.freeze()
    gc.enable()


class Fork:
    """What the supervisor needs of `subprocess.Popen`, for `python -m` in a session of its own."""

    def __init__(self, name: str, command: list[str], environment: Mapping[str, str], log: IO[bytes]) -> None:
        sys.stdout.flush()
        self.pid = os.fork()
        if self.pid == 0:
            _become(name, command[command.index("-m") + 1 :], environment, log)
        self._process = psutil.Process(self.pid)
        self._status: int | None = None

    def poll(self) -> int | None:
        try:
            return self.wait(0)
        except subprocess.TimeoutExpired:
            return None

    def wait(self, timeout: float | None = None) -> int:
        if self._status is None:
            try:
                self._status = int(self._process.wait(timeout) or 0)
            except psutil.TimeoutExpired:
                raise subprocess.TimeoutExpired(str(self.pid), timeout or 0) from None
        return self._status

    def terminate(self) -> None:
        self._process.terminate()


def _become(name: str, arguments: list[str], environment: Mapping[str, str], log: IO[bytes]) -> NoReturn:
    status = 1
    try:
        os.setsid()
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, signal.SIG_DFL)
        for stream in (1, 2):
            os.dup2(log.fileno(), stream)
        # A service that held the supervisor's lock would make a killed stack look alive.
        os.closerange(3, os.sysconf("SC_OPEN_MAX"))
        # Its command line stays the supervisor's, but `top` and `pgrep` show this name.
        Path("/proc/self/comm").write_text(name)
        os.environ.update(environment)
        sys.argv = arguments
        runpy.run_module(arguments[0], run_name="__main__")
        status = 0
    except SystemExit as ending:
        status = int(bool(ending.code))
    except BaseException:
        traceback.print_exc()
    finally:
        try:
            sys.stdout.flush()
        finally:
            # Returning would run the supervisor's own cleanup.
            os._exit(status)
