"""A Hugging Face Hub on loopback, for counting what moves and for injecting faults.

Like the real one it shows anyone a gated repo's listing, and redirects large files to a second origin.
"""

import hashlib
import io
import json
import re
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, quote, unquote, urlsplit

_LARGE = (".safetensors", ".bin", ".gguf", ".onnx", ".pt", ".pth")
_API = re.compile(r"/api/models/([^/]+/[^/]+)(?:/(revision|tree)/([^/]+)(?:/(.+))?)?")
_RESOLVE = re.compile(r"/([^/]+/[^/]+)/resolve/([^/]+)/(.+)")
_PAGE = 50
_BLOCK = 2**20


class Link:
    """A rate in bytes a second, shared by all connections; None is no limit."""

    def __init__(self, rate=None):
        self.rate = rate
        self._free_at = 0.0
        self._lock = threading.Lock()

    def carry(self, count):
        if self.rate:
            with self._lock:
                # The small credit makes up for oversleeping; an idle link saves up no more than that.
                self._free_at = until = max(self._free_at, time.monotonic() - 0.02) + count / self.rate
            time.sleep(max(until - time.monotonic(), 0))


@dataclass
class Request:
    method: str
    path: str
    authorization: str | None
    range: str | None
    at: float = field(default_factory=time.monotonic)
    sent: int = 0
    port: int = 0
    """The client's, which tells its connections apart."""

    @property
    def span(self):
        """The first byte that is asked for, and the end or None."""
        asked = re.fullmatch(r"bytes=(\d+)-(\d*)", self.range or "")
        return (int(asked[1]), int(asked[2]) + 1 if asked[2] else None) if asked else (0, None)

    @property
    def is_weights(self):
        return self.path.startswith("/cdn/")

    @property
    def is_download(self):
        """Of a whole file of weights, or of a range of megabytes; reading a header is not."""
        start, end = self.span
        return self.is_weights and self.method == "GET" and (end is None or end - start >= 4 * _BLOCK)


@dataclass
class _Fault:
    pattern: str
    times: int
    kind: str
    status: int = 0
    headers: dict = field(default_factory=dict)
    asked: str = ""
    damage: bytes = b""


class _File:
    def __init__(self, path):
        self.large = path.name.endswith(_LARGE)
        self.size = path.stat().st_size
        # A copy, so that editing the folder does not change a commit. Benchmarks' weights stay on disk.
        self._content = path.read_bytes() if self.size < 32 * _BLOCK else path
        digest = hashlib.sha256() if self.large else hashlib.sha1(b"blob %d\0" % self.size)
        with self.open() as content:
            self.oid = hashlib.file_digest(content, lambda: digest).hexdigest()

    def open(self):
        return self._content.open("rb") if isinstance(self._content, Path) else io.BytesIO(self._content)

    def entry(self, name):
        lfs = {"lfs": {"oid": self.oid, "size": self.size, "pointerSize": 134}} if self.large else {}
        return {"type": "file", "path": name, "size": self.size, "oid": self.oid[:40]} | lfs


@dataclass
class _Repo:
    token: str | None = None
    gated: bool = False
    branches: dict = field(default_factory=dict)
    commits: dict = field(default_factory=dict)


class FakeHub:
    def __init__(self, address="127.0.0.1"):
        self._address = address
        self.requests: list[Request] = []
        self.link = Link()
        self.connection_rate = None
        """Bytes a second for each connection."""
        self.largest_whole = 50 * 10**9
        """A request without an end is refused for a larger file."""
        self.ignores_ranges = False
        self.signature = 1
        """Changing it makes the links to large files expire."""
        self.held = False
        self._repos: dict[str, _Repo] = {}
        self._large: dict[str, _File] = {}
        self._faults: list[_Fault] = []
        self._lock = threading.Lock()
        self._holding = ("", 0)
        self._released = threading.Event()
        self._released.set()

    def __enter__(self):
        self._servers = [_Server((self._address, 0), _Handler) for _ in range(2)]
        for server in self._servers:
            server.hub = self
            threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        self.url, self.cdn_url = (f"http://{self._address}:{server.server_port}" for server in self._servers)
        return self

    def __exit__(self, *_):
        self.release_weights()
        for server in self._servers:
            server.shutdown()
            server.server_close()

    def add(self, repo, folder, token=None, gated=False, branch="main"):
        """Commit the folder. With a token the repo is private, or gated; a gated one without a token admits nobody."""
        folder = Path(folder)
        files = {str(path.relative_to(folder)): _File(path) for path in sorted(folder.rglob("*")) if path.is_file()}
        commit = hashlib.sha1(repr([repo, *((name, file.oid) for name, file in files.items())]).encode()).hexdigest()
        stored = self._repos.setdefault(repo, _Repo())
        stored.token, stored.gated = token, gated
        stored.branches[branch], stored.commits[commit] = commit, files
        self._large |= {file.oid: file for file in files.values() if file.large}
        return commit

    @property
    def weight_bytes(self):
        """Sent from weight files, headers included."""
        return sum(request.sent for request in self.requests if request.is_weights)

    @property
    def downloads(self):
        """The file name of each download of weights, in order."""
        return [one.path.split("/", 3)[3] for one in self.requests if one.is_download and one.span[0] == 0]

    def hold_weights(self, pattern="", after=0):
        """Freeze downloads whose path matches, halfway through. With `after`, only the ranges from that byte on."""
        self._holding, self.held = (pattern, after), False
        self._released.clear()

    def release_weights(self):
        self._released.set()
        self.held = False

    def fail(self, pattern, status, times=1, headers=None):
        self._faults.append(_Fault(pattern, times, "status", status, headers or {}))

    def recover(self):
        self._faults.clear()

    def cut(self, pattern="", times=1):
        """Close the connection halfway through a download."""
        self._faults.append(_Fault(pattern, times, "cut"))

    def corrupt(self, pattern="", times=1, asked="", damage=b"\xff" * 4):
        """Send this in place of the last bytes of a download, whose Range header starts as given."""
        self._faults.append(_Fault(pattern, times, "corrupt", asked=asked, damage=damage))

    def _fault(self, kind, request):
        with self._lock:
            for fault in self._faults:
                is_meant = re.search(fault.pattern, request.path) and (request.range or "").startswith(fault.asked)
                if fault.kind == kind and fault.times and is_meant:
                    fault.times -= 1
                    return fault
        return None


class _Server(ThreadingHTTPServer):
    request_queue_size = 128


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def handle(self):
        self.link = Link()
        with suppress(ConnectionError):
            super().handle()

    def do_GET(self):
        self.hub, url = self.server.hub, urlsplit(self.path)
        self.seen = Request(self.command, unquote(url.path), self.headers["Authorization"], self.headers["Range"])
        self.seen.port, self.link.rate = self.client_address[1], self.hub.connection_rate
        self.hub.requests.append(self.seen)
        if fault := self.hub._fault("status", self.seen):
            self._reply(fault.status, fault.headers)
        elif self.seen.is_weights and url.query != f"signature={self.hub.signature}":
            self._reply(403)
        elif self.seen.is_weights:
            self._send(self.hub._large[url.path.split("/")[2]], {})
        elif api := _API.fullmatch(url.path):
            self._api(*(part and unquote(part) for part in api.groups()), parse_qs(url.query))
        elif resolve := _RESOLVE.fullmatch(url.path):
            self._resolve(*map(unquote, resolve.groups()))
        else:
            self._reply(404)

    do_HEAD = do_GET

    def _commit(self, name, revision, *, listing):
        """None after replying with the refusal."""
        repo = self.hub._repos.get(name)
        admitted = repo and repo.token and self.seen.authorization == f"Bearer {repo.token}"
        if repo is None or (repo.token and not repo.gated and not admitted):
            return self._reply(404 if self.seen.authorization else 401, {"X-Error-Code": "RepoNotFound"})
        if repo.gated and not admitted and not listing:
            return self._reply(403 if self.seen.authorization else 401, {"X-Error-Code": "GatedRepo"})
        commit = repo.branches.get(revision, revision)
        return commit if commit in repo.commits else self._reply(404, {"X-Error-Code": "RevisionNotFound"})

    def _api(self, name, view, revision, folder, query):
        if not (commit := self._commit(name, revision or "main", listing=True)):
            return
        files = self.hub._repos[name].commits[commit]
        if view != "tree":
            repo, siblings = self.hub._repos[name], [{"rfilename": file} for file in files]
            is_private = bool(repo.token and not repo.gated)
            self._reply(200, body={"id": name, "sha": commit, "private": is_private, "siblings": siblings})
            return
        recursive = query.get("recursive", ["false"])[0].lower() in ("true", "1")
        prefix, entries = f"{folder}/" if folder else "", {}
        for path, file in files.items():
            if path.startswith(prefix):
                top = path if recursive else prefix + path.removeprefix(prefix).split("/")[0]
                entries[top] = file.entry(path) if top == path else {"type": "directory", "path": top, "oid": "0" * 40}
        start = int(query.get("cursor", [0])[0])
        more = f'<{self.hub.url}{urlsplit(self.path).path}?recursive={recursive}&cursor={start + _PAGE}>; rel="next"'
        page = list(entries.values())[start : start + _PAGE]
        self._reply(200 if entries or not folder else 404, {"Link": more} if start + _PAGE < len(entries) else {}, page)

    def _resolve(self, name, revision, path):
        if not (commit := self._commit(name, revision, listing=False)):
            return
        file = self.hub._repos[name].commits[commit].get(path)
        if file is None:
            self._reply(404, {"X-Error-Code": "EntryNotFound"})
        elif file.large:
            linked = {"X-Repo-Commit": commit, "X-Linked-Etag": f'"{file.oid}"', "X-Linked-Size": file.size}
            location = f"{self.hub.cdn_url}/cdn/{file.oid}/{quote(path)}?signature={self.hub.signature}"
            self._reply(302, linked | {"Location": location})
        else:
            self._send(file, {"X-Repo-Commit": commit})

    def _reply(self, status, headers=None, body=None):
        content = b"" if body is None else json.dumps(body).encode()
        self._start(status, (headers or {}) | {"Content-Length": len(content)})
        if self.command == "GET":
            self.wfile.write(content)

    def _start(self, status, headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, str(value))
        self.end_headers()

    def _send(self, file, headers):
        start, end = 0, file.size
        if self.command == "GET" and self.seen.span[1] is None and file.size > self.hub.largest_whole:
            self._reply(400)
            return
        if asked := self.seen.range and not self.hub.ignores_ranges:
            start, end = self.seen.span[0], min(self.seen.span[1] or end, end)
            if start >= end:
                self._reply(416)
                return
            headers |= {"Content-Range": f"bytes {start}-{end - 1}/{file.size}"}
        self._start(206 if asked else 200, headers | {"Content-Length": end - start, "ETag": f'"{file.oid}"'})
        if self.command == "HEAD":
            return
        middle, download = (start + end) // 2, self.seen.is_download
        self._copy(file, start, middle)
        pattern, after = self.hub._holding
        if download and not self.hub._released.is_set() and start >= after and re.search(pattern, self.seen.path):
            self.hub.held = True
            self.hub._released.wait()
        if download and self.hub._fault("cut", self.seen):
            self.close_connection = True
        elif (download or not file.large) and (fault := self.hub._fault("corrupt", self.seen)):
            self._copy(file, middle, end - len(fault.damage))
            self.wfile.write(fault.damage)
        else:
            self._copy(file, middle, end)

    def _copy(self, file, start, end):
        with file.open() as content:
            for offset in range(start, end, _BLOCK):
                count = min(_BLOCK, end - offset)
                self.hub.link.carry(count)
                self.link.carry(count)
                self.seen.sent += count
                content.seek(offset)
                self.connection.sendfile(content, offset, count)
