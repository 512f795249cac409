"""A cache of this installation's objects of one kind. A watch keeps it current, so reading it needs no API call."""

import asyncio
from collections.abc import Callable

from modelyard.errors import ModelyardError
from modelyard.runtimes.kubernetes.api import Api, ApiError
from modelyard.runtimes.kubernetes.kinds import SUBMISSION_LABEL, Kind, Object, dig
from modelyard.system.retry import as_modelyard_error

_EXPIRED = 410
_PAUSE = 1


class WatchCache:
    def __init__(self, api: Api, kind: Kind, selector: str, on_change: Callable[[], None]) -> None:
        self._api = api
        self._kind = kind
        self._selector = selector
        self._on_change = on_change
        self._objects: dict[str, Object] = {}
        self._problem: ModelyardError | None = None
        self._tried = asyncio.Event()

    async def of(self, label: str) -> list[Object]:
        """One submission's objects. Raises while the watch is down, because stale data could look healthy."""
        await self._tried.wait()
        if self._problem:
            raise self._problem.with_traceback(None)
        return [one for one in self._objects.values() if dig(one, "metadata", "labels", SUBMISSION_LABEL) == label]

    async def run(self) -> None:
        while True:
            try:
                version: str | None = await self._list()
                while version:
                    version = await self._follow(version)
            except Exception as error:
                # A broken watch is not an error yet. It becomes one if the next listing fails too.
                if not self._tried.is_set() or self._problem:
                    self._settle(as_modelyard_error(error))
                    await asyncio.sleep(_PAUSE)
                else:
                    self._tried.clear()
                    await asyncio.sleep(_PAUSE / 10)

    async def _list(self) -> str:
        listed = await self._api.list(self._kind, labelSelector=self._selector)
        self._objects = {one["metadata"]["name"]: one for one in listed["items"]}
        self._settle(None)
        return str(listed["metadata"]["resourceVersion"])

    async def _follow(self, version: str) -> str | None:
        """The version to go on from, or None if the server no longer has the changes since."""
        try:
            async for event in self._api.watch(self._kind, labelSelector=self._selector, resourceVersion=version):
                if event["type"] == "ERROR":
                    return None
                found = event["object"]
                version = found["metadata"]["resourceVersion"]
                if event["type"] == "DELETED":
                    self._objects.pop(found["metadata"]["name"], None)
                elif event["type"] != "BOOKMARK":
                    self._objects[found["metadata"]["name"]] = found
                self._on_change()
        except ApiError as error:
            if error.status != _EXPIRED:
                raise
            return None
        return version

    def _settle(self, problem: ModelyardError | None) -> None:
        self._problem = problem
        self._tried.set()
        self._on_change()
