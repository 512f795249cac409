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
    with tempfile.NamedTemporaryFile("w", dir=path.parent, encoding="utf-8", delete=False) as file:
        file.write(text)
    draft = Path(file.name)
    if replace:
        draft.replace(path)
    else:
        with suppress(FileExistsError):
            os.link(draft, path)
        draft.unlink()


class Home:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.key_file = root / "admin.key"
        self.url_file = root / "run" / "url"

    def admin_key(self) -> str:
        """Generated at first use."""
        if not self.key_file.exists():
            write_private(self.key_file, f"my_{secrets.token_urlsafe(32)}\n", replace=False)
        return self.key_file.read_text().strip()

    def stack_url(self) -> str | None:
        """The gateway of the stack that runs from this home, if one does."""
        with suppress(FileNotFoundError):
            # The supervisor holds a lock on the file, so one that a killed supervisor left does not count.
            if is_locked(self.url_file):
                return self.url_file.read_text().strip()
        return None
