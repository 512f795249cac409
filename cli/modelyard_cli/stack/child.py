"""One supervised process."""

import os
import signal
import subprocess
import time
from contextlib import suppress
from pathlib import Path

from modelyard.runtimes.crash_output import relevant_lines
from modelyard_cli.stack.forking import Fork
from modelyard_cli.stack.servers import Launch

_STEADY = 30
_LONGEST_PAUSE = 15


class Child:
    def __init__(self, launch: Launch, logs: Path, *, fork: bool = False) -> None:
        """`fork` holds for the first start only. After a crash, a process starts afresh."""
        self.launch = launch
        self.log = logs / f"{launch.name}.log"
        self._pause = 0.0
        self._restart_at: float | None = None
        self.start(fork=fork)

    def start(self, *, fork: bool = False) -> None:
        with self.log.open("ab") as log:
            self._log_start = log.tell()
            name, command, environment = self.launch.name, self.launch.command, os.environ | self.launch.environment
            # A session of its own: Ctrl-C goes to the supervisor alone, which stops things in order.
            self.process = (
                Fork(name, command, environment, log)
                if fork
                else subprocess.Popen(
                    command, env=environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True
                )
            )
        self._started = time.monotonic()

    def revive(self) -> str | None:
        """Restart it if it has died, after a pause that grows while it keeps dying. Returns any news."""
        if self._restart_at is None and (status := self.process.poll()) is not None:
            self._kill_group()
            steady = time.monotonic() - self._started > _STEADY
            self._pause = 0 if steady else min(max(2 * self._pause, 0.5), _LONGEST_PAUSE)
            self._restart_at = time.monotonic() + self._pause
            how = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
            return f"{self.launch.name} {how}; see {self.log}"
        if self._restart_at is not None and time.monotonic() >= self._restart_at:
            self.start()
            self._restart_at = None
            return f"{self.launch.name} was started again"
        return None

    def last_output(self) -> str:
        with self.log.open("rb") as log:
            log.seek(self._log_start)
            return relevant_lines(log.read().decode(errors="replace"))

    def _kill_group(self) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, signal.SIGKILL)


def stop_all(children: list[Child], patience: float) -> None:
    running = [child for child in children if child.process.poll() is None]
    for child in running:
        child.process.terminate()
    deadline = time.monotonic() + patience
    for child in running:
        with suppress(subprocess.TimeoutExpired):
            child.process.wait(max(0, deadline - time.monotonic()))
        child._kill_group()
        child.process.wait()
