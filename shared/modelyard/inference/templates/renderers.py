"""Runs chat templates in limited processes. A process serves one template, so no template can affect another."""

import asyncio
import marshal
import os
import signal
import socket
import subprocess
import sys
from dataclasses import dataclass
from typing import Any
from weakref import WeakValueDictionary

from modelyard.domain.chat.conversation import Conversation
from modelyard.domain.chat.template import ChatTemplate
from modelyard.errors import SubmissionError
from modelyard.inference.templates import sandbox
from modelyard.inference.templates.rendering import failure, refusal, source_for, variables_to_try

SECONDS = 2.0
"""Of CPU time, for all the renderings that one prompt takes."""
_BUSY_FOR_A_TEMPLATE = 2
_BUSY = 8
_IDLE = 16
# For a process that neither answers nor uses the CPU.
_PATIENCE = 60
_INHERITED = ("LD_LIBRARY_PATH", "TZ")


@dataclass
class Allowance:
    seconds: float


def _too_slow() -> SubmissionError:
    return failure(f"needs more than {SECONDS:g} s of CPU time for this chat.")


class _Process:
    def __init__(self, source: str) -> None:
        self.source = source
        self.is_ready = False
        self._socket, theirs = socket.socketpair()
        self._socket.setblocking(False)
        # It gets none of the credentials in our environment.
        variables = {name: os.environ[name] for name in _INHERITED if name in os.environ}
        with theirs:
            self._child = subprocess.Popen(
                [sys.executable, "-S", "-P", sandbox.__file__],
                stdin=theirs.fileno(),
                stdout=theirs.fileno(),
                stderr=subprocess.DEVNULL,
                env=variables | {"PYTHONPATH": os.pathsep.join(sys.path)},
                start_new_session=True,
            )

    async def render(self, request: bytes, allowance: Allowance) -> tuple[int, str]:
        async with asyncio.timeout(_PATIENCE):
            if not self.is_ready:
                await self._ask(self.source.encode(), allowance)
                self.is_ready = True
            return await self._ask(request, allowance)

    async def _ask(self, request: bytes, allowance: Allowance) -> tuple[int, str]:
        loop, header = asyncio.get_running_loop(), sandbox.RESPONSE
        await loop.sock_sendall(self._socket, sandbox.REQUEST.pack(len(request), allowance.seconds) + request)
        response, size = bytearray(), 0
        while len(response) < header.size + size:
            if not (part := await loop.sock_recv(self._socket, 1 << 16)):
                raise ConnectionResetError
            response += part
            if len(response) >= header.size:
                size, outcome, seconds = header.unpack_from(response)
                if size > sandbox.longest_text(self.source, request):
                    raise ConnectionResetError
        allowance.seconds -= seconds
        return outcome, response[header.size :].decode()

    def end(self) -> int:
        """Returns its exit status. A process that is already dying keeps the signal that it had."""
        self._socket.close()
        self._child.kill()
        return self._child.wait()


class Renderers:
    def __init__(self) -> None:
        self._idle: list[_Process] = []
        self._busy = asyncio.Semaphore(_BUSY)
        self._turns: WeakValueDictionary[str, asyncio.Semaphore] = WeakValueDictionary()

    async def render(
        self, template: ChatTemplate, conversation: Conversation, generation_prompt: bool, allowance: Allowance
    ) -> str:
        source, reasons = source_for(template, conversation), []
        turn = self._turns.setdefault(source, asyncio.Semaphore(_BUSY_FOR_A_TEMPLATE))
        async with turn, self._busy:
            for variables in variables_to_try(template, conversation, generation_prompt):
                outcome, text = await self._render(source, variables, allowance)
                if outcome == sandbox.RENDERED:
                    return text
                if outcome == sandbox.OUT_OF_MEMORY:
                    raise failure(f"needs more than {sandbox.MEMORY_BYTES >> 20} MiB of memory for this chat.")
                if outcome == sandbox.TOO_LONG:
                    raise failure("writes a prompt that is many times as long as the chat.")
                reasons.append(text)
        raise refusal(reasons[0])

    def close(self) -> None:
        while self._idle:
            self._idle.pop().end()

    async def _render(self, source: str, variables: dict[str, Any], allowance: Allowance) -> tuple[int, str]:
        request = marshal.dumps(variables)
        while allowance.seconds > 0:
            process = self._take(source)
            was_idle = process.is_ready
            try:
                outcome, text = await process.render(request, allowance)
            except (ConnectionError, TimeoutError) as error:
                status = process.end()
                if status == -signal.SIGPROF:
                    break
                if not process.is_ready:
                    raise RuntimeError(f"The process that renders chat templates did not start ({status}).") from error
                # One that was idle may have been killed from outside.
                if not was_idle:
                    raise failure("ended or hung the process that renders it.") from None
            except BaseException:
                process.end()
                raise
            else:
                self._keep(process, is_sound=outcome in (sandbox.RENDERED, sandbox.REFUSED))
                return outcome, text
        raise _too_slow()

    def _take(self, source: str) -> _Process:
        for index in reversed(range(len(self._idle))):
            if self._idle[index].source == source:
                return self._idle.pop(index)
        return _Process(source)

    def _keep(self, process: _Process, *, is_sound: bool) -> None:
        self._idle.append(process)
        if not is_sound or len(self._idle) > _IDLE:
            self._idle.pop(0 if is_sound else -1).end()
