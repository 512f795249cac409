"""The few calls that the runtimes make to the Kubernetes API, with plain dicts and our own errors."""

import asyncio
import json
import os
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from pathlib import Path
from typing import Any

import aiohttp
import yaml

from modelyard.errors import OperatorError
from modelyard.runtimes.kubernetes.kinds import POD, Kind, Object
from modelyard.settings import Settings

_OWN_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")
_TIMEOUT = 20
_WATCH_SECONDS = 240
_WRITE = {"fieldManager": "modelyard", "fieldValidation": "Strict"}
ROLE_HINT = "Bind the Helm chart's Role to this service's ServiceAccount, in that namespace."


class ApiError(OperatorError):
    status = 0


class Api:
    namespace: str
    """Known after `open`."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._client: Any = None
        self._opening = asyncio.Lock()

    async def open(self) -> None:
        async with self._opening:
            if self._client is None:
                # It takes a second to import, which the `process` runtime should not pay.
                await asyncio.to_thread(import_module, "kubernetes.aio.config")
                from kubernetes.aio.client import ApiClient, Configuration

                configuration = Configuration()
                await self._authenticate(configuration)
                self._client = ApiClient(configuration)

    async def close(self) -> None:
        if self._client is not None:
            await self._client.close()

    async def list(self, kind: Kind, **query: str) -> Object:
        listed: Object = json.loads(await self._call("GET", await self._path(kind), query))
        return listed

    async def watch(self, kind: Kind, **query: str) -> AsyncIterator[Object]:
        """Ends when the server ends it, after a few minutes."""
        query |= {"watch": "true", "allowWatchBookmarks": "true", "timeoutSeconds": str(_WATCH_SECONDS)}
        with self._reaching():
            answer = await self._send("GET", await self._path(kind), query, timeout=_WATCH_SECONDS + _TIMEOUT)
            try:
                async for line in answer.response.content:
                    yield json.loads(line)
            finally:
                answer.response.close()

    async def apply(self, kind: Kind, body: Object) -> Object:
        path = await self._path(kind, body["metadata"]["name"])
        applied: Object = json.loads(
            await self._call("PATCH", path, _WRITE | {"force": "true"}, body, "application/apply-patch+yaml")
        )
        return applied

    async def patch(self, kind: Kind, name: str, fields: Object) -> Object:
        path = await self._path(kind, name)
        patched: Object = json.loads(await self._call("PATCH", path, _WRITE, fields, "application/merge-patch+json"))
        return patched

    async def delete(self, kind: Kind, found: Object, grace: int | None = None) -> None:
        """The object stays until its dependents are gone. The uid protects a newer object with the same name."""
        options: Object = {"preconditions": {"uid": found["metadata"]["uid"]}}
        options |= {"propagationPolicy": "Foreground"} if grace is None else {"gracePeriodSeconds": grace}
        try:
            await self._call("DELETE", await self._path(kind, found["metadata"]["name"]), {}, options)
        except ApiError as error:
            if error.status not in (404, 409):
                raise

    async def log(self, pod: str, container: str, *, previous: bool) -> str:
        query = {"container": container, "previous": str(previous).lower(), "tailLines": "400", "limitBytes": "262144"}
        return await self._log(pod, query)

    async def log_head(self, pod: str, container: str, size: int) -> str:
        return await self._log(pod, {"container": container, "limitBytes": str(size)})

    async def _log(self, pod: str, query: dict[str, str]) -> str:
        """Empty if the log is unavailable, for example because the node is gone."""
        with suppress(OperatorError):
            text = await self._call("GET", await self._path(POD, pod, "log"), query, timeout=5)
            # The kubelet sends this with status 200 once it has collected the container.
            return "" if text.startswith("unable to retrieve container logs") else text
        return ""

    async def may(self, verb: str, kind: Kind, subresource: str = "") -> bool:
        await self.open()
        asked = {"namespace": self.namespace, "verb": verb, "group": kind.group, "resource": kind.plural}
        review = {"spec": {"resourceAttributes": asked | {"subresource": subresource}}}
        answer = await self._call("POST", "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews", {}, review)
        return bool(json.loads(answer)["status"]["allowed"])

    async def _authenticate(self, configuration: Any) -> None:
        from kubernetes.aio import config

        file = str(self._settings.kubeconfig or os.environ.get("KUBECONFIG", ""))
        try:
            if not file and "KUBERNETES_SERVICE_HOST" in os.environ:
                config.load_incluster_config(configuration)
                usual = _OWN_NAMESPACE.read_text().strip()
            else:
                file = file or "~/.kube/config"
                loader = await config.load_kube_config(file, client_configuration=configuration, persist_config=False)
                usual = loader.current_context["context"].get("namespace", "default")
        except (config.ConfigException, OSError, yaml.YAMLError) as error:
            hint = "Run the service in a pod with a service account token, or set MODELYARD_KUBECONFIG."
            raise OperatorError("cluster_unreachable", f"Cannot load a cluster's config: {error}", hint) from error
        self.namespace = self._settings.namespace or usual

    async def _path(self, kind: Kind, *rest: str) -> str:
        await self.open()
        return "/".join((kind.path(self.namespace), *rest))

    async def _call(
        self,
        method: str,
        path: str,
        query: dict[str, str],
        body: Object | None = None,
        content_type: str = "application/json",
        timeout: float = _TIMEOUT,
    ) -> str:
        with self._reaching():
            answer = await self._send(method, path, query, body, content_type, timeout)
            return str((await answer.read()).decode(errors="replace"))

    async def _send(
        self,
        method: str,
        path: str,
        query: dict[str, str],
        body: Object | None = None,
        content_type: str = "application/json",
        timeout: float = _TIMEOUT,
    ) -> Any:
        # Below the typed calls, which know no custom kinds, and the dynamic client, which has no strict validation.
        request = await self._client.param_serialize(
            method,
            path,
            query_params=list(query.items()),
            header_params={"Content-Type": content_type, "Accept": "application/json, */*"},
            body=body,
            auth_settings=["BearerToken"],
        )
        answer = await self._client.call_api(*request, _request_timeout=timeout)
        if answer.status < 300:
            return answer
        error = _refusal(answer.status, f"{method} {path}", (await answer.read()).decode(errors="replace"))
        if answer.status == 401:
            # A kubeconfig's token may have run out.
            await self._authenticate(self._client.configuration)
        raise error

    @contextmanager
    def _reaching(self) -> Iterator[None]:
        try:
            yield
        except (aiohttp.ClientError, OSError) as error:
            message = f"Cannot reach the Kubernetes API: {str(error) or type(error).__name__}"
            raise OperatorError(
                "cluster_unreachable", message, "Check the cluster and its network policies."
            ) from error


def _refusal(status: int, request: str, body: str) -> ApiError:
    with suppress(ValueError, KeyError, TypeError):
        body = json.loads(body)["message"]
    message = f"Kubernetes answered {status} to {request}: {body.strip()[:2000]}"
    if status == 403 and "exceeded quota" in body:
        error = ApiError("no_room", message, "Tear down a model, or raise the namespace's quota.")
    elif status in (401, 403):
        error = ApiError("cluster_denied", message, ROLE_HINT)
    elif status == 404:
        error = ApiError(
            "cluster_refused", message, "Check that the namespace exists, and that KServe or KEDA is installed if used."
        )
    # A field that the schema does not have comes back as a 500.
    elif status in (400, 409, 415, 422) or "typed patch object" in body:
        error = ApiError("cluster_refused", message, "Check MODELYARD_ENGINE_POD with `modelyard inspect --manifest`.")
    else:
        error = ApiError("cluster_unreachable", message, "Check the Kubernetes API server's log.")
    error.status = status
    return error
