"""Runs chat templates in limited processes. A process serves one template, so no template can affect another."""

import asyncio
import marshal
import os
import signal
import socket
import subprocess
import sys
from dataclasses import dataclass
from operator import itemgetter
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

from cachetools import LRUCache

from modelyard.domain.chat.conversation import Conversation
from modelyard.domain.chat.template import ChatTemplate
from modelyard.errors import SubmissionError
from modelyard.inference.templates import sandbox
from modelyard.inference.templates.rendering import failure, refusal, source_for, variables_to_try
from modelyard.inference.templates.skeleton import Skeleton

SECONDS = 2.0
"""Of CPU time, for all the renderings that one prompt takes."""
_BUSY_FOR_A_TEMPLATE = 2
_BUSY = 8
_IDLE = 16
# For a process that neither answers nor uses the CPU.
_PATIENCE = 60
_INHERITED = ("LD_LIBRARY_PATH", "TZ")
# An empty module stands in for the package, whose own imports are those of the client.
_START = """
import sys, types
sys.modules["modelyard"] = package = types.ModuleType("modelyard")
package.__path__ = sys.argv[1:]
from modelyard.inference.templates.sandbox import serve
serve()
"""
_SKELETON_BYTES = 32 * 2**20
_MOST_TRACED_TURNS = 500
_ROLE, _CONTENT = itemgetter("role"), itemgetter("content")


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
                [sys.executable, "-S", "-P", "-c", _START, str(Path(sandbox.__file__).parents[2])],
                stdin=theirs.fileno(),
                stdout=theirs.fileno(),
                stderr=subprocess.DEVNULL,
                env=variables | {"PYTHONPATH": os.pathsep.join(sys.path)},
                start_new_session=True,
            )

    async def run(self, task: int, request: bytes, allowance: Allowance) -> tuple[int, str]:
        async with asyncio.timeout(_PATIENCE):
            if not self.is_ready:
                await self._ask(sandbox.LOAD, self.source.encode(), allowance)
                self.is_ready = True
            return await self._ask(task, request, allowance)

    async def _ask(self, task: int, request: bytes, allowance: Allowance) -> tuple[int, str]:
        loop, header = asyncio.get_running_loop(), sandbox.RESPONSE
        await loop.sock_sendall(self._socket, sandbox.REQUEST.pack(len(request), task, allowance.seconds) + request)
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
        self._skeletons: LRUCache[tuple[str, str], tuple[Skeleton | None, int]]
        self._skeletons = LRUCache(_SKELETON_BYTES, getsizeof=itemgetter(1))

    async def render(
        self, template: ChatTemplate, conversation: Conversation, generation_prompt: bool, allowance: Allowance
    ) -> str:
        source, reasons, turns = source_for(template, conversation), [], conversation.messages
        if not conversation.tools and len(turns) <= _MOST_TRACED_TURNS and set(map(len, turns)) == {2}:
            skeleton = await self._skeleton(template, conversation, generation_prompt, allowance)
            if skeleton and (text := skeleton.filled(list(map(_CONTENT, turns)))):
                return text
        async with self._turn(source), self._busy:
            for variables in variables_to_try(template, conversation, generation_prompt):
                outcome, text = await self._run(sandbox.RENDER, source, variables, allowance)
                if outcome == sandbox.DONE:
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

    async def _skeleton(
        self, template: ChatTemplate, conversation: Conversation, generation_prompt: bool, allowance: Allowance
    ) -> Skeleton | None:
        source, roles = template.source, "".join(map(_ROLE, conversation.messages))
        key = (
            source,
            f"{template.variables}{conversation.template_kwargs}{template.content_as_parts}{generation_prompt}{roles}",
        )
        if known := self._skeletons.get(key):
            return known[0]
        async with self._turn(source), self._busy:
            variables = next(variables_to_try(template, conversation, generation_prompt))
            outcome, text = await self._run(sandbox.TRACE, source, variables, allowance)
        skeleton = Skeleton.parse(text, len(conversation.messages)) if outcome == sandbox.DONE else None
        size = len(key[1]) + len(text) + 128 * len(skeleton.literals if skeleton else ()) + 512
        if size < _SKELETON_BYTES // 100:
            self._skeletons[key] = skeleton, size
        return skeleton

    def _turn(self, source: str) -> asyncio.Semaphore:
        return self._turns.setdefault(source, asyncio.Semaphore(_BUSY_FOR_A_TEMPLATE))

    async def _run(self, task: int, source: str, variables: dict[str, Any], allowance: Allowance) -> tuple[int, str]:
        request = marshal.dumps(variables)
        while allowance.seconds > 0:
            process = self._take(source)
            was_idle = process.is_ready
            try:
                outcome, text = await process.run(task, request, allowance)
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
                self._keep(process, is_sound=outcome in (sandbox.DONE, sandbox.REFUSED))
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
