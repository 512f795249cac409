"""Commands and long-running programs inside the sandbox."""

import os
import subprocess

from tests.support.waiting import wait_for


def run(*command, check=True, environment=None, **options):
    """The finished process, with its output as text."""
    command = [str(word) for word in command]
    done = subprocess.run(command, env=os.environ | (environment or {}), capture_output=True, text=True, **options)
    assert not (check and done.returncode), f"{' '.join(command)}\n{done.stdout[-4000:]}\n{done.stderr[-4000:]}"
    return done


def flags(**values):
    return [f"--{name.replace('_', '-')}={value}" for name, value in values.items()]


class Daemon:
    def __init__(self, log, *command, environment=None):
        self.log, self._command = log, [str(word) for word in command]
        self._environment = os.environ | (environment or {})
        self._process = None

    def start(self):
        with self.log.open("ab") as log:
            self._process = subprocess.Popen(
                self._command, env=self._environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )
        return self

    def until(self, condition):
        """Fails at once, with the last lines, if the program ends."""

        def reached():
            assert self._process.poll() is None, f"{self._command[0]} ended:\n{self.log.read_text()[-3000:]}"
            return condition()

        return wait_for(reached, what=f"{self._command[0]}; see {self.log}")

    def stop(self):
        if self._process:
            self._process.kill()
            self._process.wait()

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.stop()
