"""Keeps chats going while NATS is unavailable, with the values that were last read from it."""

import asyncio
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, TypeVar, cast

import nats.errors
from cachetools import LRUCache
from nats.aio.client import Client

T = TypeVar("T")
Name = tuple[str, str]
"""The kind of value, and whose it is."""
# A NATS that is electing a leader does not answer at all. A read then fails only after 5 s.
_PATIENCE = 3
_MOST_VALUES = 65_536


class LastKnown:
    def __init__(self, client: Client) -> None:
        self._client = client
        self._values: LRUCache[Name, Any] = LRUCache(_MOST_VALUES)
        self._is_failing = False

    def replace(self, values: Mapping[Name, object]) -> None:
        self._values = LRUCache(_MOST_VALUES)
        self._values.update(values)
        self._is_failing = False

    async def read(self, name: Name, start: Callable[[], asyncio.Future[T]]) -> T:
        """The result of the read that `start` gives, or the last result if NATS fails. The read is never cancelled."""
        if not self._client.is_connected:
            return cast(T, self._last(name, nats.errors.ConnectionReconnectingError()))
        reading = start()
        if not reading.done():
            reading.add_done_callback(partial(self._note, name))
            patience = None if name not in self._values else 0 if self._is_failing else _PATIENCE
            await asyncio.wait([reading], timeout=patience)
        failure = reading.exception() if reading.done() else nats.errors.TimeoutError()
        if isinstance(failure, nats.errors.Error):
            self._is_failing = True
            return cast(T, self._last(name, failure))
        return reading.result()

    def _last(self, name: Name, failure: Exception) -> object:
        if name not in self._values:
            raise failure
        return self._values[name]

    def _note(self, name: Name, reading: asyncio.Future[Any]) -> None:
        if not reading.cancelled() and reading.exception() is None:
            self._values[name], self._is_failing = reading.result(), False
