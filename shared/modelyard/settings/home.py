"""The files in `MODELYARD_HOME` by which a client finds the local stack."""

import os
import secrets
import tempfile
from contextlib import suppress
from pathlib import Path

from modelyard.system.file_locks import is_locked


def write_private(path: Path, text: str, *, replace: bool = True) -> None:
    """With mode 0600, and whole or not at all."""
    path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
    descriptor, draft = tempfile.mkstemp(dir=path.parent)
    try:
        with os.fdopen(descriptor, "w", encoding="utf-8") as file:
            file.write(text)
        with suppress(FileExistsError):
            (os.replace if replace else os.link)(draft, path)
    finally:
        Path(draft).unlink(missing_ok=True)


def _secret_in(file: Path, prefix: str = "") -> str:
    """It is generated at first use."""
    if not file.exists():
        write_private(file, f"{prefix}{secrets.token_urlsafe(32)}\n", replace=False)
    return file.read_text().strip()


class Home:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.key_file = root / "admin.key"
        self.token_key_file = root / "token.key"
        self.url_file = root / "run" / "url"

    def admin_key(self) -> str:
        return _secret_in(self.key_file, "my_")

    def token_key(self) -> str:
        return _secret_in(self.token_key_file)

    def stack_url(self) -> str | None:
        """The gateway of the stack that runs from this home, if one does."""
        with suppress(FileNotFoundError):
            # The supervisor holds a lock on the file, so one that a killed supervisor left does not count.
            if is_locked(self.url_file):
                return self.url_file.read_text().strip()
        return None
