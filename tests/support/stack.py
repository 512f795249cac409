"""The `modelyard` command as a user runs it, and the stack that it starts."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryFile

from modelyard import Client
from modelyard.artifacts.s3 import S3Access
from modelyard.settings import Settings
from modelyard_cli.stack.files import StackFiles
from modelyard_cli.stack.orphans import noted_processes, stop_stack
from tests.support.s3_listing import keys_in
from tests.support.waiting import wait_for

REPOSITORY = Path(__file__).parents[2]


def _written(file):
    file.seek(0)
    return file.read()


class Shell:
    """One user's terminal, with a home of its own."""

    def __init__(self, home, programs=Path(sys.executable).parent, **variables):
        self.files = StackFiles(home)
        self.program = str(programs / "modelyard")
        path = f"{programs}{os.pathsep}{os.environ['PATH']}"
        self.environment = os.environ | {"MODELYARD_HOME": str(home), "PATH": path} | variables
        self._started = []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self._started:
            process.terminate()
        stop_stack(self.files.root)
        for process in self._started:
            process.communicate()

    def __call__(self, *arguments, status=0, **options):
        return self.run(self.program, *arguments, status=status, **options)

    def run(self, *command, status=0, **options):
        """The only limit is the test's own. If that ends the command, files still show how far it came."""
        with TemporaryFile("w+") as stdout, TemporaryFile("w+") as stderr:
            try:
                done = subprocess.run(command, env=self.environment, stdout=stdout, stderr=stderr, text=True, **options)
            except BaseException:
                print(_written(stdout), _written(stderr), sep="\n")
                raise
            done.stdout, done.stderr = _written(stdout), _written(stderr)
        assert done.returncode == status, f"{done.stdout}\n{done.stderr}"
        assert "Traceback" not in done.stderr
        return done

    def json(self, *arguments, **options):
        return json.loads(self(*arguments, "--json", **options).stdout)

    def start(self, *command):
        process = subprocess.Popen(
            command, env=self.environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        )
        self._started.append(process)
        return process

    def up(self, *arguments):
        supervisor = self.start(self.program, "up", *arguments)
        wait_for(lambda: self.files.stack_url() or supervisor.poll() is not None, what="the stack")
        assert supervisor.poll() is None, supervisor.stdout.read()
        return supervisor

    @property
    def client(self):
        return Client(self.files.stack_url(), self.files.admin_key())

    def pids(self):
        return {name: process.pid for name, process in noted_processes(self.files).items()}

    def kill(self, name):
        """kill -9, and wait for the supervisor to have started another."""
        old = self.pids()[name]
        os.kill(old, signal.SIGKILL)
        wait_for(lambda: self.pids().get(name, old) != old)

    def until(self, submission_id, **expected):
        """The record once it has these values."""
        watch, last = self.client.watch(submission_id), {}

        def reached():
            last.update(record := next(watch))
            if all(record[key] == value for key, value in expected.items()):
                return record
            assert record["status"] != "failed" or expected.get("status") in ("failed", "torndown"), record["error"]
            return None

        try:
            return wait_for(reached, what=f"{expected} of {submission_id}")
        except AssertionError:
            print({key: last.get(key) for key in ("status", "stage", "progress", "alert", "events")})
            # The home folder may be on a disk that ends with the test.
            for log in sorted(self.files.logs.glob("*.log")):
                print(f"--- {log.name}\n{log.read_text(errors='replace')[-3000:]}")
            raise

    def tear_everything_down(self):
        """Also checks that nothing is left."""
        ids = [record["submission_id"] for record in self.client.records() if record["status"] != "torndown"]
        # An alias would keep its previous holder's artifact.
        if [self.client.remove_alias(name) for name in self.client.aliases()]:
            self.client.sweep()
        for submission_id in ids:
            self.client.teardown(submission_id)
        for submission_id in ids:
            self.until(submission_id, status="torndown")
        assert self.remains() == []

    def s3_access(self):
        variables = self.files.variables()
        return S3Access.of(Settings(**{key[10:].lower(): variables[key] for key in variables if "_S3_" in key}))

    def stored(self):
        """Every object and open upload in the bucket."""
        return [key for key in keys_in(self.s3_access()) if "/probe/" not in key]

    def remains(self):
        """What exists for any submission, in the bucket and on disk."""
        root = self.files.root
        return [
            *self.stored(),
            *root.glob("engines/*/m-*"),
            *root.glob("cache/*/*"),
            *root.glob("scratch/**/*.safetensors"),
        ]
