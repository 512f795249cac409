"""How the client finds a gateway and speaks to it."""

import json
import re
import urllib.error
import urllib.request
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from http.client import HTTPException, HTTPResponse
from typing import Any
from urllib.parse import urlencode, urlsplit

from modelyard.errors import ModelyardError

_LOOPBACK = ("127.0.0.1", "localhost", "::1")


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    def redirect_request(self, *_: Any, **__: Any) -> None:
        """urllib would hand the key to wherever a redirect points."""


def _discover(url: str | None, api_key: str | None) -> tuple[str, str]:
    # Imported late: `import modelyard` stays cheap for the processes that never make a client.
    from modelyard.settings import load_settings
    from modelyard.settings.home import Home

    settings = load_settings()
    home = Home(settings.home)
    url = url or settings.url or home.stack_url()
    if url is None:
        hint = "Start one with `modelyard up`, or set MODELYARD_URL."
        raise ModelyardError("no_stack", f"No stack is running in {home.root}.", hint)
    secret = settings.api_key or settings.admin_key
    api_key = api_key or (secret.get_secret_value() if secret else None)
    # The saved key is for this machine, and is never sent off it.
    if api_key is None and urlsplit(url).hostname in _LOOPBACK and home.key_file.exists():
        api_key = home.admin_key()
    return url, api_key or ""


def with_query(path: str, **values: object) -> str:
    query = urlencode({key: value for key, value in values.items() if value is not None})
    return f"{path}?{query}" if query else path


class Transport:
    def __init__(self, url: str | None, api_key: str | None, timeout: float) -> None:
        if url is None or api_key is None:
            url, api_key = _discover(url, api_key)
        if urlsplit(url).scheme not in ("http", "https"):
            raise ModelyardError("invalid_setting", f"{url!r} is no HTTP URL.", "Write it as http://HOST:PORT.")
        self.url = url.rstrip("/")
        self._api_key = api_key.strip()
        self._timeout = timeout
        proxies = urllib.request.ProxyHandler({} if urlsplit(url).hostname in _LOOPBACK else None)
        self._opener = urllib.request.build_opener(proxies, _NoRedirects)

    def send(self, method: str, path: str, body: object = None, headers: Mapping[str, str] | None = None) -> Any:
        with self._open(method, path, body, headers) as response:
            return json.load(response)

    def pages(self, path: str) -> Iterator[Any]:
        while True:
            with self._open("GET", path) as response:
                page, link = json.load(response), re.match(r'<([^>]*)>; rel="next"', response.headers.get("Link", ""))
            yield page
            if link is None:
                return
            # Only its query: behind a proxy the gateway may not know its own address.
            path = f"{urlsplit(path).path}?{urlsplit(link[1]).query}"

    def events(self, path: str, body: object) -> Iterator[Any]:
        """Server-sent, as OpenAI's API sends them."""
        with self._open("POST", path, body) as response:
            for data in (line[5:].strip() for line in response if line.startswith(b"data:")):
                if data == b"[DONE]":
                    return
                if "error" in (event := json.loads(data)):
                    raise ModelyardError(**event["error"])
                yield event
            raise ConnectionError("the stream was cut off")

    @contextmanager
    def _open(
        self, method: str, path: str, body: object = None, headers: Mapping[str, str] | None = None
    ) -> Iterator[HTTPResponse]:
        headers = {"Authorization": f"Bearer {self._api_key}", "Content-Type": "application/json", **(headers or {})}
        if not all(value.isascii() and value.isprintable() for value in headers.values()):
            raise ModelyardError("invalid_request", "A key may hold only printable ASCII characters.", "Copy it again.")
        data = body if body is None or isinstance(body, bytes) else json.dumps(body, default=dict).encode()
        try:
            request = urllib.request.Request(self.url + path, data, headers, method=method)
            with self._opener.open(request, timeout=self._timeout) as response:
                yield response
                return
        except urllib.error.HTTPError as answer:
            with answer:
                try:
                    problem = json.load(answer)["error"]
                    raise ModelyardError(problem["code"], problem["message"], problem["hint"]) from None
                except (ValueError, KeyError, TypeError):
                    cause = f"it answered {answer.code}, and not as a gateway does"
        except (OSError, HTTPException) as error:
            cause = str(getattr(error, "reason", error))
        except json.JSONDecodeError:
            cause = "its answer is not JSON"
        hint = "Check MODELYARD_URL, or that `modelyard up` is running."
        raise ModelyardError("gateway_unreachable", f"Cannot reach the gateway at {self.url}: {cause}.", hint)
