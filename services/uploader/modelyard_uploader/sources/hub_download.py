"""Downloads a file of the Hub in bounded ranges, each of which goes on where it was cut."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from urllib.parse import urljoin

import requests

from modelyard.errors import ModelyardError, TransientError
from modelyard_uploader.sources import ranges
from modelyard_uploader.sources.files import CHUNK

_RESUMES = 4
# A longer wait goes back to the worker loop, which frees the slot meanwhile.
_LONGEST_WAIT = 30
_REDIRECTS = 5


Request = Callable[..., AbstractContextManager[requests.Response]]
"""`HubRepo.get` for this file."""


class Download:
    def __init__(
        self, request: Request, unreachable: Callable[[str], TransientError], endpoint: str, url: str, size: int
    ) -> None:
        self._request = request
        self._unreachable = unreachable
        self._endpoint = endpoint
        self._url = url
        self._size = size
        self._location: str | None = url
        """Where ranges are asked for. None has the Hub asked for that."""
        self._locating = threading.Lock()
        self._has_ranges = True

    def chunks(self, start: int, end: int, patient: bool, connections: int) -> Iterator[bytes]:
        def fetch(first: int, last: int) -> Iterator[bytes]:
            return self._resuming(first, last, _RESUMES if patient else 0)

        if connections > 1 and end - start > ranges.RANGE:
            self._location = None
            # A mirror that ignores ranges would send the file from its beginning for each of them.
            list(fetch(0, 1))
            if self._has_ranges:
                return ranges.in_order(fetch, start, end, connections)
        return fetch(start, end)

    def _resuming(self, start: int, end: int, resumes: int) -> Iterator[bytes]:
        failures = 0
        while start < end:
            try:
                for chunk in self._range(start, end):
                    start, failures = start + len(chunk), 0
                    yield chunk
            except TransientError as error:
                failures += 1
                if failures > resumes or error.retry_after > _LONGEST_WAIT:
                    raise
                time.sleep(max(error.retry_after, 0.1 * 3 ** (failures - 1)))

    def _range(self, start: int, end: int) -> Iterator[bytes]:
        headers = {"Accept-Encoding": "identity"}
        # The Hub refuses a request for the whole of a very large file.
        if end - start < self._size or self._size > ranges.RANGE:
            headers["Range"] = f"bytes={start}-{end - 1}"
        with self._response(headers) as response:
            self._has_ranges = response.status_code == 206
            position = start if response.status_code == 206 else 0
            for chunk in response.iter_content(min(CHUNK, end - position)):
                if wanted := chunk[max(start - position, 0) : end - position]:
                    yield wanted
                position += len(chunk)
                if position >= end:
                    return
        raise self._unreachable(f"it ended at byte {position} of {self._size}")

    @contextmanager
    def _response(self, headers: dict[str, str]) -> Iterator[requests.Response]:
        with self._locating:
            location = self._location = self._location or self._locate()
        with ExitStack() as stack:
            try:
                response = stack.enter_context(self._request(location, headers=headers))
            except ModelyardError as error:
                if location == self._url or error.code == "hub_busy":
                    raise
                # A signed URL expires. If anything else is wrong, the Hub's own answer says what.
                with self._locating:
                    self._location = None if self._location == location else self._location
                response = stack.enter_context(self._request(self._url, headers=headers))
            yield response

    def _locate(self) -> str:
        """The file's signed URL, so that thousands of ranges count as one request against the Hub's rate limit."""
        url = self._url
        try:
            for _ in range(_REDIRECTS):
                with self._request(url, headers={}, method="HEAD") as response:
                    url = urljoin(url, response.headers["Location"]) if response.is_redirect else url
                if not (response.is_redirect and url.startswith(f"{self._endpoint}/")):
                    break
        except ModelyardError as error:
            # Some mirrors answer only GET.
            if error.code in ("hub_busy", "hub_unreachable"):
                raise
        return url
