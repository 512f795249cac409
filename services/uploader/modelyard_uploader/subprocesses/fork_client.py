"""The fork server's client: starts the server, gets a child process from it, and reports why a child died."""

import asyncio
import os
import pickle
import signal
import socket
import subprocess
import sys
import urllib.request
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import ParamSpec, TypeVar, cast

from modelyard.errors import OperatorError, TransientError
from modelyard_uploader.subprocesses import channel

P = ParamSpec("P")
T = TypeVar("T")

_KILL_WAIT = 5
_SAFE_TO_FORK = {
    # A thread pool made before the fork would hang the children. They set their own thread count.
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "TOKENIZERS_PARALLELISM": "false",
    # Importing transformers asks whether there is a GPU; asked through CUDA, no child could use it afterwards.
    "PYTORCH_NVML_BASED_CUDA_CHECK": "1",
    "OBJC_DISABLE_INITIALIZE_FORK_SAFETY": "YES",
}
_QUIET = {
    # Libraries fetch nothing by themselves, whatever a config names. Our own requests do not go through them.
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "TRANSFORMERS_VERBOSITY": "error",
    "LLM_COMPRESSOR_LOG_DISABLED": "true",
    "AR_LOG_LEVEL": "ERROR",
    "TQDM_DISABLE": "1",
}


class OutOfTime(Exception):
    """The child used up the processor time that its task allowed itself."""


class Child:
    def __init__(self, calls: socket.socket, status_socket: socket.socket, on_progress: Callable[[int], None]) -> None:
        self._calls = calls
        self._status_socket = status_socket
        self._on_progress = on_progress

    async def call(self, task: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Run a function of `tasks`. One call at a time."""
        loop = asyncio.get_running_loop()
        try:
            await loop.sock_sendall(self._calls, channel.frame(partial(task, *args, **kwargs)))
            while True:
                (length,) = channel.LENGTH.unpack(await self._receive(channel.LENGTH.size))
                kind, value = pickle.loads(await self._receive(length))
                if kind != "progress":
                    break
                self._on_progress(value)
        except (ConnectionError, EOFError):
            raise _cause_of_death(await self._exit_code()) from None
        if kind == "result":
            return cast(T, value)
        raise _out_of_memory(f"could not allocate memory ({value})") if isinstance(value, MemoryError) else value

    async def kill(self) -> None:
        """Returns once the child is gone, so that it writes nothing after its job has cleaned up."""
        with suppress(OSError):
            self._status_socket.shutdown(socket.SHUT_WR)
        with suppress(TimeoutError):
            async with asyncio.timeout(_KILL_WAIT):
                await self._exit_code()

    async def _receive(self, count: int) -> bytearray:
        data, filled = bytearray(count), 0
        while filled < count:
            received = await asyncio.get_running_loop().sock_recv_into(self._calls, memoryview(data)[filled:])
            if not received:
                raise EOFError
            filled += received
        return data

    async def _exit_code(self) -> int | None:
        with suppress(ConnectionError, ValueError):
            return int(await asyncio.get_running_loop().sock_recv(self._status_socket, 16))
        return None


class ForkServer:
    """Starts the server at once, and restarts it if it dies. It is not tied to an event loop."""

    def __init__(self) -> None:
        self._start()

    @property
    def pid(self) -> int:
        return self._process.pid

    @asynccontextmanager
    async def child(self, on_progress: Callable[[int], None] = lambda _: None) -> AsyncIterator[Child]:
        if self._process.poll() is not None:
            self._control.close()
            self._start()
        (calls, their_calls), (status_socket, their_status) = socket.socketpair(), socket.socketpair()
        with calls, status_socket:
            calls.setblocking(False)
            status_socket.setblocking(False)
            # Our copies stay open until the parent has its own: macOS drops a descriptor that is closed on its way.
            with their_calls, their_status:
                with suppress(ConnectionError):
                    socket.send_fds(self._control, [b"f"], [their_calls.fileno(), their_status.fileno()])
                await _forked(self._process, status_socket)
            child = Child(calls, status_socket, on_progress)
            try:
                yield child
            finally:
                await child.kill()

    async def run(self, task: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        async with self.child() as child:
            return await child.call(task, *args, **kwargs)

    def close(self) -> None:
        self._control.close()
        if self._process.poll() is None:
            os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()

    def _start(self) -> None:
        self._control, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                # -P: a file in the working folder, which may be a model's, must not pass for a module.
                [sys.executable, "-P", "-m", "modelyard_uploader.subprocesses.fork_server", str(theirs.fileno())],
                env=_proxies() | _QUIET | dict(os.environ) | _SAFE_TO_FORK,
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                process_group=0,
            )


async def _forked(fork_server: "subprocess.Popen[bytes]", status_socket: socket.socket) -> None:
    answer = asyncio.ensure_future(asyncio.get_running_loop().sock_recv(status_socket, 1))
    try:
        while not (await asyncio.wait([answer], timeout=0.2))[0]:
            if (exit_code := fork_server.poll()) is not None and exit_code > 0:
                raise OperatorError(
                    "uploader_broken",
                    "The uploader cannot load torch and transformers; its own log has the traceback.",
                    "Install it again with `pip install 'modelyard[uploader]'`.",
                )
            if exit_code is not None:
                raise _cause_of_death(exit_code)
    finally:
        answer.cancel()
        # The loop has to let go of the socket before it is closed.
        await asyncio.wait([answer])


def _proxies() -> dict[str, str]:
    """With no proxy variable set, Python asks macOS for its settings, which crashes a forked process."""
    if urllib.request.getproxies_environment():
        return {}
    return {"no_proxy": "localhost,127.0.0.1"} | {f"{to}_proxy": url for to, url in urllib.request.getproxies().items()}


def _cause_of_death(exit_code: int | None) -> Exception:
    if exit_code == -signal.SIGXCPU:
        return OutOfTime()
    if exit_code == -signal.SIGKILL:
        return _out_of_memory("was killed by SIGKILL, probably because the system ran out of memory")
    if exit_code is None:
        how = "ended with its parent"
    else:
        how = f"exited with status {exit_code}" if exit_code >= 0 else f"died of {signal.Signals(-exit_code).name}"
    return TransientError("child_died", f"The uploader's child process {how}.", "Check the uploader's log.")


def _out_of_memory(how: str) -> TransientError:
    hint = "Give the uploader more memory, or lower MODELYARD_UPLOAD_SHARDS."
    return TransientError("out_of_memory", f"The uploader's child process {how}.", hint)
