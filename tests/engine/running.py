"""An engine as a real process, started by the command that the deployer would use."""

import contextlib
import os
import signal
import socket
import subprocess

from modelyard.domain.engines.sizing import GIB, MIB, Device
from modelyard.runtimes.commands import engine_command
from modelyard.runtimes.spec import EngineSpec
from tests.support.ports import held_port
from tests.support.samples import REF
from tests.support.waiting import wait_for

CPU = Device(id="cpu", name="main memory", memory=8 * GIB, total_memory=16 * GIB)
NAME = "owner-model_v1"
CONTEXT_LENGTH = 1024


def engine_spec(**fields):
    usual = {
        "engine_id": NAME,
        "engine": "builtin",
        "artifact": REF,
        "kind": "chat",
        "quantization": "none",
        "context_length": CONTEXT_LENGTH,
        "best_of": 8,
        "memory": 2 * GIB,
        "kv_cache": 256 * MIB,
        "replicas": [[CPU]],
    }
    return EngineSpec(**usual | fields)


class Engine:
    def __init__(self, spec, folder, log, vllm_command=None, port=None, environment=None):
        self.kind = spec.engine
        self.port = port or held_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.log = log
        command = engine_command(spec, 0, str(folder), "127.0.0.1", self.port, vllm_command)
        with log.open("wb") as output:
            self.process = subprocess.Popen(
                command.arguments,
                # Tiny models gain nothing from threads, which wait on each other when the machine is busy.
                env=os.environ | {"OMP_NUM_THREADS": "1"} | command.environment | (environment or {}),
                stdout=output,
                stderr=output,
                start_new_session=True,
            )

    def ready(self):
        wait_for(self._listens, timeout=480, what=f"the engine; see {self.log}")
        return self

    def lines(self):
        return self.log.read_text().splitlines()

    def _listens(self):
        assert self.process.poll() is None, "the engine exited:\n" + "\n".join(self.lines()[-40:])
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0

    def __enter__(self):
        return self

    def __exit__(self, *_):
        # The group, because vLLM has children.
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()
