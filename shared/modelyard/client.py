"""The Python client. Results are the API's JSON as plain dicts and lists; errors are ModelyardError."""

import json
import re
import time
import urllib.error
import urllib.request
from collections.abc import Iterator, Mapping
from http.client import HTTPException, HTTPMessage
from typing import Any
from urllib.parse import quote, urlencode, urlsplit

from modelyard.errors import ModelyardError

Json = dict[str, Any]
_LOOPBACK = ("127.0.0.1", "localhost", "::1")
_AWAY = ("gateway_unreachable", "broker_unavailable")
_PATIENCE = 60
_POLL = 0.25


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


class Client:
    """Without arguments it reads `MODELYARD_URL` and `MODELYARD_API_KEY`, and else finds the local stack."""

    def __init__(self, url: str | None = None, api_key: str | None = None, timeout: float = 330) -> None:
        if url is None or api_key is None:
            url, api_key = _discover(url, api_key)
        if urlsplit(url).scheme not in ("http", "https"):
            raise ModelyardError("invalid_setting", f"{url!r} is no HTTP URL.", "Write it as http://HOST:PORT.")
        self.url = url.rstrip("/")
        self._api_key = api_key.strip()
        self._timeout = timeout
        proxies = urllib.request.ProxyHandler({} if urlsplit(url).hostname in _LOOPBACK else None)
        self._opener = urllib.request.build_opener(proxies, _NoRedirects)

    def submit(self, submission: Mapping[str, Any]) -> str:
        return str(self._call("POST", "/models/submit", submission)["submission_id"])

    def inspect(self, submission: Mapping[str, Any], *, manifest: bool = False) -> Json:
        return dict(self._call("POST", "/models/inspect", submission, manifest=manifest or None))

    def resubmit(
        self, submission_id: str, changes: Mapping[str, Any] | None = None, *, same_revision: bool = False
    ) -> str:
        answer = self._call("POST", _path(submission_id, "resubmit"), changes or {}, same_revision=same_revision)
        return str(answer["submission_id"])

    def record(self, submission_id: str) -> Json:
        return dict(self._call("GET", _path(submission_id)))

    def records(self, *, limit: int | None = None, **filters: str | bool | None) -> Iterator[Json]:
        """Newest first and without logs. The filters are those of `GET /models/`."""
        query = _query({**filters, "records": True, "limit": min(limit or 200, 1000)})
        count = 0
        while True:
            page, headers = self._send("GET", f"/models/?{query}", None)
            for record in page.values():
                yield record
                count += 1
                if count == limit:
                    return
            if not (link := re.match(r'<([^>]*)>; rel="next"', headers.get("Link", ""))):
                return
            query = urlsplit(link[1]).query

    def watch(self, submission_id: str) -> Iterator[Json]:
        """The record a few times a second, for ever, with only the new log lines. Outlasts a restart of the gateway."""
        after, answered = 0, time.monotonic()
        while True:
            try:
                record = self._call("GET", _path(submission_id), logs_after=after)
            except ModelyardError as error:
                if error.code not in _AWAY or time.monotonic() - answered > _PATIENCE:
                    raise
            else:
                after = max((line["sequence"] for line in record["logs"]), default=after)
                yield record
                answered = time.monotonic()
            time.sleep(_POLL)

    def wait(self, submission_id: str, timeout: float | None = None) -> Json:
        """The record once it is no longer `pending`. Look at its `status`: a failure is not raised."""
        started = time.monotonic()
        for record in self.watch(submission_id):
            if record["status"] != "pending":
                break
            if timeout is not None and time.monotonic() - started > timeout:
                raise ModelyardError("wait_timeout", f"{submission_id} is still {record['stage']} after {timeout:g} s.")
        return self.record(submission_id)

    def events(self, submission_id: str) -> list[Json]:
        return list(self._call("GET", _path(submission_id, "events")))

    def flagged(self, submission_id: str) -> list[Json]:
        """The replies that lowered its family-friendly score."""
        return list(self._call("GET", _path(submission_id, "flagged")))

    def chat(self, submission_id: str, chat: Mapping[str, Any]) -> Json:
        return dict(self._call("POST", _path(submission_id, "chat"), chat))

    def scale(self, submission_id: str, replicas: int) -> Json:
        return dict(self._call("POST", _path(submission_id, "scale"), {"replicas": replicas}))

    def pin(self, submission_id: str, pinned: bool = True) -> Json:
        return dict(self._call("POST", _path(submission_id, "pin"), {"pinned": pinned}))

    def deactivate(self, submission_id: str, reason: str = "", *, force: bool = False) -> Json:
        return dict(self._call("POST", _path(submission_id, "deactivate"), reason=reason or None, force=force or None))

    def teardown(self, submission_id: str, reason: str = "", *, force: bool = False) -> Json:
        return dict(self._call("POST", _path(submission_id, "teardown"), reason=reason or None, force=force or None))

    def aliases(self) -> dict[str, str]:
        return dict(self._call("GET", "/aliases"))

    def alias(self, name: str, submission_id: str) -> Json:
        return dict(self._call("PUT", f"/aliases/{quote(name, safe='')}", {"submission_id": submission_id}))

    def remove_alias(self, name: str) -> Json:
        return dict(self._call("DELETE", f"/aliases/{quote(name, safe='')}"))

    def workers(self) -> list[Json]:
        return list(self._call("GET", "/workers"))

    def request(self, method: str, path: str, body: Mapping[str, Any] | None = None) -> Any:
        """Any other route."""
        return self._send(method, path, body)[0]

    def _call(self, method: str, path: str, body: Mapping[str, Any] | None = None, **query: object) -> Any:
        return self.request(method, f"{path}?{_query(query)}".removesuffix("?"), body)

    def _send(self, method: str, path: str, body: Mapping[str, Any] | None) -> tuple[Any, HTTPMessage]:
        headers = {"Authorization": f"Bearer {self._api_key}", "Content-Type": "application/json"}
        data = None if body is None else json.dumps(dict(body)).encode()
        try:
            request = urllib.request.Request(self.url + path, data, headers, method=method)
            with self._opener.open(request, timeout=self._timeout) as response:
                return json.load(response), response.headers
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


def _path(submission_id: str, *rest: str) -> str:
    if not submission_id or "/" in submission_id:
        hint = "An id looks like owner-name_v1; see `modelyard list`."
        raise ModelyardError("not_found", f"There is no submission {submission_id!r}.", hint)
    return "/".join(("/models", quote(submission_id, safe=""), *rest))


def _query(values: Mapping[str, object]) -> str:
    return urlencode({key: value for key, value in values.items() if value is not None})
