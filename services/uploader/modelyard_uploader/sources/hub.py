"""Reads a Hub repo at one commit.

`HfApi` and `hf_hub_download` are not used: they sleep on a 429 while an inspection has to answer, and they write to
disk what we only want to stream.
"""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache
from http.cookiejar import DefaultCookiePolicy
from typing import Any
from urllib.parse import quote

import requests
from huggingface_hub import hf_hub_url
from requests.adapters import HTTPAdapter

from modelyard import __version__
from modelyard.errors import OperatorError, TransientError
from modelyard_uploader.sources.files import CHUNK, File
from modelyard_uploader.sources.hub_errors import Answer, Token, unreachable
from modelyard_uploader.sources.selection import MAX_FILES, Listing, too_many_files

CONNECTIONS = 16
_TIMEOUTS = (10, 60)
_RESUMES = 4
# A longer wait goes back to the worker loop, which frees the slot meanwhile.
_LONGEST_WAIT = 30


def _endpoint() -> str:
    return os.environ.get("HF_ENDPOINT", "").rstrip("/") or "https://huggingface.co"


def is_hub_down() -> bool:
    """Whether the Hub also fails a request that concerns no repo. A refusal shows that it is up."""
    try:
        status = _session(os.getpid()).get(f"{_endpoint()}/api/models?limit=1", timeout=_TIMEOUTS[0]).status_code
    except requests.RequestException:
        return True
    return status in (408, 429) or status >= 500


@dataclass(frozen=True)
class HubRepo:
    label: str
    commit: str
    endpoint: str
    token: Token | None
    private: bool = False

    @classmethod
    def open(cls, name: str, revision: str, token: Token | None) -> "HubRepo":
        """Pins the revision."""
        repo = cls(name, revision, _endpoint(), token)
        with repo.get(f"{repo._api}/revision/{quote(revision, safe='')}", "revision") as response, repo._unexpected():
            info = response.json()
            return replace(repo, commit=str(info["sha"]), private=bool(info.get("private")))

    def listing(self, inside: str = "") -> Listing:
        files: dict[str, File] = {}
        folders: list[str] = []
        url: str | None = f"{self._api}/tree/{self.commit}/{quote(inside)}".rstrip("/")
        while url:
            with self.get(url, "file list") as response, self._unexpected():
                for entry in response.json():
                    if entry["type"] == "directory":
                        folders.append(entry["path"])
                    else:
                        files[entry["path"]] = self._file(entry)
                url = response.links.get("next", {}).get("url")
            if len(files) + len(folders) > MAX_FILES:
                raise too_many_files(self.label)
        return Listing(files, folders)

    @contextmanager
    def get(self, url: str, what: str, headers: dict[str, str] | None = None) -> Iterator[requests.Response]:
        if self.token and url.startswith(f"{self.endpoint}/"):
            headers = (headers or {}) | {"Authorization": f"Bearer {self.token.secret}"}
        try:
            with _session(os.getpid()).get(url, headers=headers, stream=True, timeout=_TIMEOUTS) as response:
                if not response.ok:
                    is_elsewhere = bool(response.history) and not response.url.startswith(f"{self.endpoint}/")
                    raise Answer(self.label, self.commit, self.token, what, response, is_elsewhere).error()
                yield response
        except (requests.exceptions.MissingSchema, requests.exceptions.InvalidSchema):
            raise OperatorError("invalid_setting", "HF_ENDPOINT is not a URL.", "Add https:// at the start.") from None
        except requests.RequestException as error:
            raise self.unreachable(what, _first_cause(error)) from None

    def unreachable(self, what: str, cause: str) -> TransientError:
        return unreachable(self.label, what, cause)

    @property
    def _api(self) -> str:
        return f"{self.endpoint}/api/models/{self.label}"

    def _file(self, entry: dict[str, Any]) -> "HubFile":
        lfs = entry.get("lfs")
        digest = f"sha256:{lfs['oid']}" if lfs else f"git:{entry['oid']}"
        return HubFile(self, entry["path"], int((lfs or entry)["size"]), digest)

    @contextmanager
    def _unexpected(self) -> Iterator[None]:
        try:
            yield
        except (ValueError, KeyError, TypeError):
            raise self.unreachable("file list", "the response is not in the format of the Hub's API") from None


@dataclass(frozen=True)
class HubFile:
    repo: HubRepo
    name: str
    size: int
    digest: str

    def chunks(self, start: int = 0, end: int | None = None, *, patient: bool = False) -> Iterator[bytes]:
        failures = 0
        while start < (self.size if end is None else end):
            try:
                for chunk in self._request(start, end):
                    start, failures = start + len(chunk), 0
                    yield chunk
            except TransientError as error:
                failures += 1
                if not patient or failures > _RESUMES or error.retry_after > _LONGEST_WAIT:
                    raise
                time.sleep(max(error.retry_after, 0.1 * 3 ** (failures - 1)))

    def _request(self, start: int, end: int | None) -> Iterator[bytes]:
        url = hf_hub_url(self.repo.label, self.name, revision=self.repo.commit, endpoint=self.repo.endpoint)
        headers = {"Accept-Encoding": "identity"}
        if start or end is not None:
            headers["Range"] = f"bytes={start}-{'' if end is None else end - 1}"
        end = self.size if end is None else end
        with self.repo.get(url, self.name, headers) as response:
            # A mirror may ignore the range and start from the beginning.
            position = start if response.status_code == 206 else 0
            for chunk in response.iter_content(min(CHUNK, end - position)):
                if wanted := chunk[max(start - position, 0) : end - position]:
                    yield wanted
                position += len(chunk)
                if position >= end:
                    return
        raise self.repo.unreachable(self.name, f"it ended at byte {position} of {self.size}")


class _Session(requests.Session):
    """All submitters share this session, so it adds no credentials from cookies or ~/.netrc."""

    def __init__(self) -> None:
        super().__init__()
        self.auth = lambda request: request
        self.cookies.set_policy(DefaultCookiePolicy(allowed_domains=[]))
        self.headers["User-Agent"] = f"modelyard/{__version__}"
        self.verify = os.environ.get("SSL_CERT_FILE") or True
        for scheme in ("http://", "https://"):
            self.mount(scheme, HTTPAdapter(pool_maxsize=CONNECTIONS))

    def rebuild_auth(self, prepared_request: requests.PreparedRequest, response: requests.Response) -> None:
        if self.should_strip_auth(response.url, prepared_request.url or ""):
            prepared_request.headers.pop("Authorization", None)


@cache
def _session(pid: int) -> _Session:
    """One for each process: connections do not survive a fork."""
    return _Session()


def _first_cause(error: BaseException) -> str:
    """The outer errors quote the URL, which at the Hub's file server is signed and so a secret."""
    while cause := error.__cause__ or error.__context__:
        error = cause
    return type(error).__name__ if "?" in str(error) else f"{type(error).__name__}: {error}"
