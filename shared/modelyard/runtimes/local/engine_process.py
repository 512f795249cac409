"""One replica of an engine on this machine, identified by its folder. Any process can observe it or stop it."""

import os
import re
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

import psutil

from modelyard.domain.submissions.cold_start import ColdStart
from modelyard.errors import ModelyardError, OperatorError, TransientError
from modelyard.runtimes.commands import Command
from modelyard.runtimes.crash_output import engine_killed, model_crash_error, relevant_lines, with_output
from modelyard.runtimes.local import engine_wrapper
from modelyard.runtimes.runtime import Crash
from modelyard.runtimes.start_output import START_BYTES, cold_start_of
from modelyard.system.disk import lack_of_space
from modelyard.system.file_locks import is_locked, locked

_GRACE = 10
_SECRETS = ("MODELYARD_", "AWS_", "MINIO_", "HF_TOKEN", "HUGGING_FACE_HUB_TOKEN")


class EngineProcess:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    @property
    def is_running(self) -> bool:
        # Unlike a pid, the lock is never mistaken after a reboot, and is held from before the process exists.
        return is_locked(self.folder / "lock")

    def start(self, command: Command, url: str, fetching: float, links: Mapping[str, Path]) -> None:
        """`fetching` is the seconds that it took to get the artifact. `links` are made in its working directory."""
        shutil.rmtree(self.folder, ignore_errors=True)
        self.folder.mkdir(parents=True)
        for name, target in links.items():
            (self.folder / name).symlink_to(target.absolute())
        self._note(url, fetching)
        environment = {name: value for name, value in os.environ.items() if not name.startswith(_SECRETS)}
        with locked(self.folder / "lock") as lock, (self.folder / "output.log").open("ab") as output:
            wrapper = [sys.executable, "-P", engine_wrapper.__file__, str(lock.fileno())]
            subprocess.run(
                [*wrapper, *command.arguments],
                cwd=self.folder,
                env=environment | {"PYTHONUNBUFFERED": "1"} | command.environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                pass_fds=[lock.fileno()],
                start_new_session=True,
                check=True,
            )

    def take_over(self, other: "EngineProcess", url: str, fetching: float) -> bool:
        """Instead of `start`: the other's process goes on as this one. False if somebody else has taken it first."""
        shutil.rmtree(self.folder, ignore_errors=True)
        try:
            other._note(url, fetching)
            other.folder.rename(self.folder)
        except FileNotFoundError:
            return False
        return True

    def _note(self, url: str, fetching: float) -> None:
        (self.folder / "url").write_text(url)
        (self.folder / "fetching").write_text(str(fetching))

    def observe(self) -> str | Crash | None:
        """Its URL while it runs, or why it ended by itself."""
        with suppress(FileNotFoundError, ValueError):
            if self.is_running:
                return (self.folder / "url").read_text()
            # With no exit status it was stopped on purpose, or went down with the machine.
            if not (self.folder / "stopped").exists():
                ended = self.folder / "exit"
                # An engine cannot even say that it died of a full disk.
                error = lack_of_space(self.folder) or crash_of(int(ended.read_text()), self.last_output())
                return Crash(ended.stat().st_mtime, error)
        return None

    def last_output(self) -> str:
        try:
            with (self.folder / "output.log").open("rb") as log:
                log.seek(max(0, log.seek(0, os.SEEK_END) - 2**17))
                return relevant_lines(log.read().decode(errors="replace"))
        except FileNotFoundError:
            return ""

    def cold_start(self) -> ColdStart:
        """Up to now. All is unknown if an older release started it."""
        with suppress(FileNotFoundError, ValueError), (self.folder / "output.log").open("rb") as log:
            note = self.folder / "fetching"
            fetching, running = float(note.read_text()), time.time() - note.stat().st_mtime
            return cold_start_of(log.read(START_BYTES).decode(errors="replace"), fetching, fetching + running)
        return ColdStart()

    def processes(self) -> Iterator[psutil.Process]:
        """There can be several: vLLM runs the model in a child."""
        with suppress(FileNotFoundError, ValueError):
            group = int((self.folder / "group").read_text())
            for process in psutil.process_iter():
                with suppress(ProcessLookupError, PermissionError):
                    if os.getpgid(process.pid) == group:
                        yield process

    def cpu_seconds(self) -> float:
        total = 0.0
        for process in self.processes():
            with suppress(psutil.Error):
                total += sum(process.cpu_times()[:2])
        return total

    def stop(self, grace: float = _GRACE) -> None:
        # The disk may be full, or the folder gone.
        with suppress(OSError):
            (self.folder / "stopped").touch()
        started, sent = time.monotonic(), None
        while self.is_running:
            waited = time.monotonic() - started
            if waited > 6 * _GRACE:
                raise TransientError("engine_stuck", f"The engine in {self.folder} did not stop, even after SIGKILL.")
            number = signal.SIGTERM if waited < grace else signal.SIGKILL
            # While the lock is held the group has a member, so its number cannot have gone to another.
            with suppress(FileNotFoundError, ValueError, ProcessLookupError, PermissionError):
                if number != sent:
                    os.killpg(int((self.folder / "group").read_text()), number)
                    sent = number
            time.sleep(0.05)


def crash_of(status: int, output: str) -> ModelyardError:
    how = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
    message = with_output(f"The engine {how}", output)
    if status == 127 or re.search(r"No module named '?(vllm|modelyard_engine|torch)\b", output):
        return OperatorError("engine_missing", message, "Check MODELYARD_VLLM_COMMAND, and `modelyard doctor`.")
    if -status in (signal.SIGKILL, signal.SIGTERM) or "address already in use" in output.lower():
        return engine_killed(message)
    return model_crash_error(message)
