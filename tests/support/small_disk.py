"""A small disk that a test can fill. It is mounted in a namespace of its own, which commands can enter."""

import os
import subprocess
from contextlib import suppress
from pathlib import Path

from tests.support.stack import REPOSITORY

_MOUNT = 'mount -t tmpfs -o size="$1" disk "$0" && echo mounted && exec cat'


class SmallDisk:
    def __init__(self, folder, size="256m"):
        folder.mkdir(exist_ok=True)
        command = ["sh", "-c", 'exec "$@"', "sh", "unshare", "--map-root-user", "--mount", "sh", "-c", _MOUNT]
        self._holder = subprocess.Popen(
            [*command, folder, size], stdin=subprocess.PIPE, stdout=subprocess.PIPE, cwd=REPOSITORY
        )
        self.exists = bool(self._holder.stdout.readline())
        """False where there are no user namespaces. The folder is then an ordinary one, and is never filled."""
        pid = self._holder.pid
        self.seen_from_outside = Path(f"/proc/{pid}/root{folder}") if self.exists else folder
        self.enter = ["nsenter", f"--target={pid}", "--user", "--mount", "--preserve-credentials", "--wd"] * self.exists

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._holder.communicate()

    def fill(self):
        assert self.exists
        with suppress(OSError), (self.seen_from_outside / "filler").open("ab", buffering=0) as filler:
            while True:
                filler.write(bytes(2**20))
        return os.statvfs(self.seen_from_outside).f_bavail < 256

    def free(self):
        (self.seen_from_outside / "filler").unlink()
