"""Starting the servers and services in order, keeping them running, and stopping them in order."""

import json
import os
import signal
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress

from modelyard import Client, ModelyardError
from modelyard.errors import OperatorError
from modelyard.runtimes.local.engine_wrapper import trim
from modelyard.runtimes.local.runtime import stop_every_engine
from modelyard.runtimes.local.spare_engine import SpareEngine
from modelyard.settings import Settings
from modelyard.settings.home import write_private
from modelyard.system.disk import lack_of_space
from modelyard.system.file_locks import locked
from modelyard.system.ports import free_port, is_free
from modelyard_cli.output import say
from modelyard_cli.stack import forking, orphans, programs
from modelyard_cli.stack.child import Child, stop_all
from modelyard_cli.stack.files import StackFiles
from modelyard_cli.stack.servers import Launch, minio_launch, nats_launch

_START_TIMEOUT = 120
# Where the operator has not chosen otherwise. A job that is handed back resumes, so Ctrl-C need not wait for it.
_ONE_MACHINE = {"admin_reads_any_folder": "true", "drain_timeout": "0", "lease": "15"}


class Supervisor:
    def __init__(
        self, settings: Settings, counts: dict[str, int], port: int | None, borrowed: bool, spare_engine: bool
    ) -> None:
        self._settings = settings
        self._counts = counts
        self._port = port or (settings.port if "port" in settings.model_fields_set else None)
        self._borrowed = borrowed
        self._spare_engine = spare_engine
        self._files = StackFiles(settings.home)
        self._servers: list[Child] = []
        self._services: list[Child] = []
        self._stopping = False
        self._is_noted = True
        self._is_full = False

    def run(self) -> None:
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, self._ask_to_stop)
        self._files.root.mkdir(parents=True, exist_ok=True, mode=0o700)
        with ExitStack() as held:
            self._take_the_home(held)
            orphans.stop_orphans(self._files)
            try:
                url = self._start()
                if not self._stopping:
                    self._announce(url, held)
                    if self._spare_engine and self._settings.runtime == "process":
                        SpareEngine(self._files.root).start(self._settings)
                while not self._stopping and self._is_wanted():
                    self._revive()
                    self._watch_disk()
                    time.sleep(0.1)
            finally:
                self._stop()

    def _ask_to_stop(self, *_: object) -> None:
        self._stopping = True

    def _take_the_home(self, held: ExitStack) -> None:
        # A command that looks for the stack holds the lock for an instant.
        for _ in range(10):
            with suppress(BlockingIOError):
                held.enter_context(locked(self._files.stack_lock, wait=False))
                return
            time.sleep(0.05)
        raise OperatorError(
            "stack_running",
            f"A stack is running in {self._files.root} already.",
            "Stop it with `modelyard down`, or set another MODELYARD_HOME.",
        )

    def _is_wanted(self) -> bool:
        if not self._borrowed:
            return True
        try:
            with locked(self._files.borrowers_lock, wait=False):
                if self._files.keep_file.exists():
                    return True
                # Under the lock, so that no command borrows a stack that is about to stop.
                self._files.url_file.unlink(missing_ok=True)
                return False
        except BlockingIOError:
            return True

    def _start(self) -> str:
        settings, files = self._settings, self._files
        files.logs.mkdir(exist_ok=True)
        self._note()
        port = self._choose_port()
        launches = []
        if settings.nats_url is None:
            launches.append(
                nats_launch(programs.obtain(programs.NATS, settings, say), files.root / "nats", free_port())
            )
        if settings.s3_endpoint is None:
            launches.append(
                minio_launch(programs.obtain(programs.MINIO, settings, say), files.root / "minio", free_port())
            )
        if settings.admin_key:
            write_private(files.key_file, settings.admin_key.get_secret_value())
        variables = {
            f"MODELYARD_{name.upper()}": value
            for name, value in _ONE_MACHINE.items()
            if name not in settings.model_fields_set
        }
        # With the operator's own NATS, uploaders on other machines would lack a key that is generated here.
        if not (settings.token_key or settings.nats_url):
            variables["MODELYARD_TOKEN_KEY"] = files.token_key()
        for launch in launches:
            self._servers.append(Child(launch, files.logs))
            variables |= launch.settings
        self._note()
        # A command waits for a borrowed stack. An operator's own has services that `ps` can tell apart.
        if fork := self._borrowed and forking.CAN_FORK:
            forking.import_shared_modules()
        self._await("The servers", lambda: all(launch.answers() for launch in launches))

        write_private(files.variables_file, json.dumps(variables))
        variables |= {"MODELYARD_HOME": str(files.root), "MODELYARD_PORT": str(port)}
        for service, count in self._counts.items():
            for number in range(1, count + 1):
                # -P: a folder named like one of our packages in the working directory is not imported.
                command = [sys.executable, "-P", "-m", "modelyard_cli", "serve", service]
                name = service if number == 1 else f"{service}-{number}"
                health_port = str(settings.health_port + len(self._services)) if settings.health_port else ""
                launch = Launch(name, command, variables | {"MODELYARD_HEALTH_PORT": health_port})
                self._services.append(Child(launch, files.logs, fork=fork))
        self._note()
        host = {"0.0.0.0": "127.0.0.1", "::": "[::1]", "::1": "[::1]"}.get(settings.host, settings.host)
        client = Client(f"http://{host}:{port}", files.admin_key(), timeout=5)
        self._await("The services", lambda: self._have_reported(client))
        return client.url

    def _announce(self, url: str, held: ExitStack) -> None:
        files = self._files
        write_private(files.url_file, url)
        held.enter_context(locked(files.url_file))
        say(f"Modelyard is up at {url}\nThe admin's key is in {files.key_file}, and logs are in {files.logs}")
        # A borrowed stack's output goes to a file, where nobody would see the link.
        if not self._borrowed:
            with suppress(ModelyardError):
                say(f"Sign in to the web pages at {Client(url, files.admin_key(), timeout=5).sign_in_link()}")

    def _choose_port(self) -> int:
        """The one asked for, else the last one while it is free, so that clients find a restarted stack."""
        if self._port and not is_free(self._port):
            raise OperatorError("port_in_use", f"Port {self._port} is in use.", "Choose another with --port.")
        port = self._port
        with suppress(FileNotFoundError, ValueError):
            last = int(self._files.port_file.read_text())
            port = port or (last if is_free(last) else None)
        port = port or free_port()
        self._files.port_file.write_text(str(port))
        return port

    def _have_reported(self, client: Client) -> bool:
        """Every service is ready, or has said why it is not."""
        try:
            problems = {worker["pid"]: worker["problem"] for worker in client.workers()}
        except ModelyardError:
            return False
        found = [problems.get(child.process.pid, {"code": "starting"}) for child in self._services]
        if any(problem and problem["code"] == "starting" for problem in found):
            return False
        for child, problem in zip(self._services, found, strict=True):
            if problem:
                say(f"The {child.launch.name} takes no work. {problem['message']} {problem['hint']}")
        return True

    def _await(self, what: str, condition: Callable[[], bool]) -> None:
        deadline = time.monotonic() + _START_TIMEOUT
        while not self._stopping and not condition():
            for child in (*self._servers, *self._services):
                if child.process.poll() is not None:
                    message = f"{child.launch.name} did not start. Its last output:\n{child.last_output()}"
                    raise OperatorError("stack_failed", message, "Run `modelyard doctor`.")
            if time.monotonic() > deadline:
                message = f"{what} did not answer within {_START_TIMEOUT} s."
                raise OperatorError("stack_failed", message, f"Run `modelyard doctor`, and see {self._files.logs}.")
            time.sleep(0.05)

    def _revive(self) -> None:
        for child in (*self._servers, *self._services):
            trim(child.log)
            # A full disk must not stop the stack. Whatever could not be done is tried again later.
            with suppress(OSError):
                if news := child.revive():
                    self._is_noted = False
                    say(news)
        with suppress(OSError):
            if not self._is_noted:
                self._note()
                self._is_noted = True

    def _watch_disk(self) -> None:
        """After a failed write NATS stays unusable, and 2.9 even ignores SIGTERM. So restart it once there is space."""
        was_full, self._is_full = self._is_full, lack_of_space(self._files.root) is not None
        if was_full and not self._is_full:
            stop_all([server for server in self._servers if server.launch.name == "nats"], patience=3)
        if was_full != self._is_full:
            with suppress(OSError):
                say(f"The disk of {self._files.root} is full" if self._is_full else "The disk has space again")

    def _note(self) -> None:
        pids = {child.launch.name: child.process.pid for child in (*self._servers, *self._services)}
        orphans.note_processes(self._files, {orphans.SUPERVISOR: os.getpid(), **pids})

    def _stop(self) -> None:
        self._files.url_file.unlink(missing_ok=True)
        # The terminal may be gone, and that must not keep the stack up.
        with suppress(OSError):
            say("Stopping")
        patience = 15 + (self._settings.drain_timeout if "drain_timeout" in self._settings.model_fields_set else 0)
        stop_all(self._services, patience)
        try:
            stop_every_engine(self._files.root)
        finally:
            stop_all(self._servers, 15)
            for file in (self._files.processes_file, self._files.variables_file, self._files.keep_file):
                file.unlink(missing_ok=True)
