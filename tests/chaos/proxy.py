"""A TCP proxy that can be away, answer with an HTTP error, or cut its connections."""

import asyncio
from contextlib import suppress
from urllib.parse import urlsplit

from tests.support.ports import held_port

_BODIES = {429: "TooManyRequests", 503: "SlowDown"}


class Proxy:
    def __init__(self, url):
        self._target, self._port = urlsplit(url).port, held_port()
        self.url = f"http://127.0.0.1:{self._port}"
        self._open, self._mode, self._server = set(), None, None

    async def set(self, mode):
        """None, "away", "cut", 429 or 503. Connections that are open end with any fault."""
        self._mode = mode
        for writer in list(self._open) if mode else ():
            writer.transport.abort()
        if mode == "away" and self._server:
            self._server.close()
            self._server = None
        elif mode != "away" and not self._server:
            self._server = await asyncio.start_server(self._serve, "127.0.0.1", self._port)

    async def _serve(self, reader, writer):
        self._open.add(writer)
        with suppress(OSError, asyncio.IncompleteReadError, asyncio.CancelledError):
            if (status := self._mode) in _BODIES:
                await reader.readuntil(b"\r\n\r\n")
                body = f"<Error><Code>{_BODIES[status]}</Code></Error>"
                head = f"HTTP/1.1 {status} Busy\r\nRetry-After: 1\r\nConnection: close\r\nContent-Length: {len(body)}"
                writer.write(f"{head}\r\n\r\n{body}".encode())
            else:
                upstream, to_upstream = await asyncio.open_connection("127.0.0.1", self._target)
                await asyncio.gather(self._pump(reader, to_upstream), self._pump(upstream, writer))
        self._open.discard(writer)
        writer.close()

    async def _pump(self, reader, writer):
        carried = 0
        with suppress(OSError):
            while data := await reader.read(2**16):
                carried += len(data)
                # Small requests pass, so that a probe finds nothing wrong.
                if self._mode == "cut" and carried > 8192:
                    writer.write(data[: len(data) // 2])
                    break
                writer.write(data)
                await writer.drain()
        writer.close()
