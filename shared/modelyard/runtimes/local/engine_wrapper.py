"""The engine wrapper: runs one engine detached, so that it outlives the deployer and its exit is still recorded.

    python -P engine_wrapper.py LOCK_FD COMMAND...

It is started as the leader of a new session, holding the replica's lock, which it shares with the engine.
Its working directory is the replica's folder, which may be renamed while it runs.
It runs as a file and uses only the standard library, so that no engine waits for this package to be imported.
"""

import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

_LOG_LIMIT = 16 * 2**20


def trim(log: Path) -> None:
    """Drop the older part of a log that has outgrown its limit. Its writers must have it open for appending."""
    with suppress(OSError), log.open("r+b") as file:
        if file.seek(0, os.SEEK_END) > _LOG_LIMIT:
            file.seek(-_LOG_LIMIT // 4, os.SEEK_END)
            kept = file.read()
            file.seek(0)
            file.write(b"[earlier output was cut]\n" + kept)
            file.truncate()


def main(lock: int, command: list[str]) -> None:
    Path("group").write_text(str(os.getpgrp()))
    if os.fork():
        return
    # SIGTERM goes to the whole group. The wrapper ignores it, to record the engine's exit status.
    signal.signal(signal.SIGTERM, lambda *_: None)
    try:
        try:
            engine = subprocess.Popen(command, pass_fds=[lock])
        except OSError as error:
            print(f"Cannot run {command[0]}: {error.strerror}", flush=True)
            Path("exit").write_text("127")
            return
        # Without its folder nobody could find the engine again.
        while engine.poll() is None and Path("lock").exists():
            with suppress(subprocess.TimeoutExpired):
                engine.wait(2)
            trim(Path("output.log"))
        Path("exit").write_text(str(engine.returncode))
    finally:
        # vLLM's workers would keep the GPU.
        os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2:])
