"""A built-in engine that is started before there is a model, and imports its libraries while the weights move."""

import json
from contextlib import suppress
from pathlib import Path

from modelyard.errors import OperatorError
from modelyard.runtimes.commands import SPARE_ARGUMENTS, Command, spare_command
from modelyard.runtimes.local.devices import local_hardware
from modelyard.runtimes.local.engine_process import EngineProcess
from modelyard.settings import Settings
from modelyard.settings.home import write_private


class SpareEngine:
    def __init__(self, home: Path) -> None:
        self.process = EngineProcess(home / "engines" / "spare")

    def start(self, settings: Settings) -> None:
        """Only where the built-in engine would run, and without an NVIDIA GPU. The deployer reports a wrong setting."""
        with suppress(OperatorError, OSError):
            hardware = local_hardware(settings)
            if hardware.engine == "builtin" and not (hardware.devices[0].is_gpu or self.process.is_running):
                self.process.start(spare_command(), url="", fetching=0, links={})

    def become(self, replica: EngineProcess, command: Command, url: str, fetching: float) -> bool:
        """Makes the spare this replica, if there is one and it differs from the command only in its flags."""
        spare = spare_command()
        program = spare.arguments[: spare.arguments.index("--arguments-from")]
        suits = command.arguments[: len(program)] == program and command.environment == spare.environment
        # Its lock is held from before its process exists, and until then its folder has to stay in place.
        has_started = self.process.is_running and (self.process.folder / "group").exists()
        if not (suits and has_started and replica.take_over(self.process, url, fetching)):
            return False
        write_private(replica.folder / SPARE_ARGUMENTS, json.dumps(command.arguments[len(program) :]))
        return True
