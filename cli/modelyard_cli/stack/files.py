"""What a running stack keeps in its home, for other commands to find."""

import json
from contextlib import suppress
from pathlib import Path

from modelyard.settings.home import Home


class StackFiles(Home):
    def __init__(self, root: Path) -> None:
        super().__init__(root)
        self.logs = root / "logs"
        self.port_file = root / "port"
        self.stack_lock = root / "run" / "stack.lock"
        self.processes_file = root / "run" / "processes.json"
        self.variables_file = root / "run" / "variables.json"
        # A stack that `run` started lives while some command holds the first, or for good once the second exists.
        self.borrowers_lock = root / "run" / "borrowers.lock"
        self.keep_file = root / "run" / "keep"

    def variables(self) -> dict[str, str] | None:
        """The settings that the running stack gave its services."""
        with suppress(FileNotFoundError):
            if self.stack_url():
                return dict(json.loads(self.variables_file.read_text()))
        return None
