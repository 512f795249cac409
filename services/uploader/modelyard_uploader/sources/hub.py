"""Reads a Hub repo at one commit.

`HfApi` and `hf_hub_download` are not used: they sleep on a 429 while an inspection has to answer, and they write to
disk what we only want to stream.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache, partial
from http.cookiejar import DefaultCookiePolicy
from typing import Any
from urllib.parse import quote

import requests
from huggingface_hub import hf_hub_url
from requests.adapters import HTTPAdapter

from modelyard import __version__
from modelyard.errors import OperatorError, TransientError
from modelyard_uploader.sources.files import File
from modelyard_uploader.sources.hub_download import Download
from modelyard_uploader.sources.hub_errors import Answer, Token, unreachable
from modelyard_uploader.sources.selection import MAX_FILES, Listing, too_many_files

CONNECTIONS = 16
_TIMEOUTS = (10, 60)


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
    def get(
        self, url: str, what: str, headers: dict[str, str] | None = None, method: str = "GET"
    ) -> Iterator[requests.Response]:
        """A HEAD request does not follow redirects."""
        if self.token and url.startswith(f"{self.endpoint}/"):
            headers = (headers or {}) | {"Authorization": f"Bearer {self.token.secret}"}
        try:
            with _session(os.getpid()).request(
                method, url, headers=headers, stream=True, timeout=_TIMEOUTS, allow_redirects=method == "GET"
            ) as response:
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

    def chunks(
        self, start: int = 0, end: int | None = None, *, patient: bool = False, connections: int = 1
    ) -> Iterator[bytes]:
        repo = self.repo
        url = hf_hub_url(repo.label, self.name, revision=repo.commit, endpoint=repo.endpoint)
        request, fault = partial(repo.get, what=self.name), partial(repo.unreachable, self.name)
        download = Download(request, fault, repo.endpoint, url, self.size)
        yield from download.chunks(start, self.size if end is None else end, patient, connections)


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
