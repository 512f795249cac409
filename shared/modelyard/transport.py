"""How the client finds a gateway and speaks to it."""

import json
import ssl
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any
from urllib.parse import urlsplit

import httpx

from modelyard.errors import ModelyardError
from modelyard.system.proxies import LOOPBACK, proxy_for


def _discover(url: str | None, api_key: str | None) -> tuple[str, str]:
    # Imported late: a client that is given both needs no settings.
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
    if api_key is None and urlsplit(url).hostname in LOOPBACK and home.key_file.exists():
        api_key = home.admin_key()
    return url, api_key or ""


class Transport:
    def __init__(self, url: str | None, api_key: str | None, timeout: float) -> None:
        if url is None or api_key is None:
            url, api_key = _discover(url, api_key)
        if urlsplit(url).scheme not in ("http", "https"):
            raise ModelyardError("invalid_setting", f"{url!r} is no HTTP URL.", "Write it as http://HOST:PORT.")
        self.url = url.rstrip("/")
        self._api_key = api_key.strip()
        self._http = httpx.Client(
            timeout=timeout,
            proxy=proxy_for(url),
            trust_env=False,
            # The system's authorities, which include a company's own.
            verify=ssl.create_default_context(),
            # No connection is kept, so a client needs no closing and can be used after a fork.
            limits=httpx.Limits(max_keepalive_connections=0),
        )

    def send(self, method: str, path: str, body: object = None, headers: Mapping[str, str] | None = None) -> Any:
        with self._open(method, path, body, headers) as response:
            return json.loads(response.read())

    def pages(self, path: str) -> Iterator[Any]:
        while True:
            with self._open("GET", path) as response:
                page = json.loads(response.read())
            yield page
            if "next" not in response.links:
                return
            # Only its query: behind a proxy the gateway may not know its own address.
            path = f"{urlsplit(path).path}?{urlsplit(response.links['next']['url']).query}"

    def download(self, path: str) -> Iterator[bytes]:
        with self._open("GET", path) as response:
            yield from response.iter_bytes()

    def events(self, path: str, body: object) -> Iterator[Any]:
        """Server-sent events, as OpenAI's API sends them."""
        with self._open("POST", path, body) as response:
            for data in (line[5:].strip() for line in response.iter_lines() if line.startswith("data:")):
                if data == "[DONE]":
                    return
                if "error" in (event := json.loads(data)):
                    raise ModelyardError(**event["error"])
                yield event
            raise httpx.ReadError("the stream was cut off")

    @contextmanager
    def _open(
        self, method: str, path: str, body: object = None, headers: Mapping[str, str] | None = None
    ) -> Iterator[httpx.Response]:
        headers = {"Authorization": f"Bearer {self._api_key}", "Content-Type": "application/json", **(headers or {})}
        if not all(value.isascii() and value.isprintable() for value in headers.values()):
            raise ModelyardError("invalid_request", "A key may hold only printable ASCII characters.", "Copy it again.")
        # httpx refuses a value that ends in a space, as the header of an empty key does.
        headers = {name: value.strip() for name, value in headers.items()}
        content = body if body is None or isinstance(body, bytes) else json.dumps(body, default=dict).encode()
        try:
            with self._http.stream(method, self.url + path, content=content, headers=headers) as response:
                if response.is_success:
                    yield response
                    return
                with suppress(ValueError, KeyError, TypeError):
                    problem = json.loads(response.read())["error"]
                    raise ModelyardError(problem["code"], problem["message"], problem["hint"])
                cause = f"it answered {response.status_code}, and not as a gateway does"
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            cause = str(error)
        except json.JSONDecodeError:
            cause = "its answer is not JSON"
        hint = "Check MODELYARD_URL, or that `modelyard up` is running."
        raise ModelyardError("gateway_unreachable", f"Cannot reach the gateway at {self.url}: {cause}.", hint)
