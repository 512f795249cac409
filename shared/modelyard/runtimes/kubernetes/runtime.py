"""Engines as pods: through a Deployment and a Service, or through KServe."""

import asyncio
import time

from modelyard.artifacts.store import Store
from modelyard.domain.engines.sizing import Hardware
from modelyard.domain.submissions.cold_start import ColdStart
from modelyard.domain.submissions.events import ArtifactRef
from modelyard.domain.submissions.ids import SHORTEST_NAME
from modelyard.errors import OperatorError, TransientError
from modelyard.runtimes.kubernetes import adapters, kinds
from modelyard.runtimes.kubernetes.api import ROLE_HINT, Api
from modelyard.runtimes.kubernetes.kinds import Kind, Object, dig, is_leaving
from modelyard.runtimes.kubernetes.manifests import KSERVE_NAME_AND_NAMESPACE, manifests, object_name, replica_fields
from modelyard.runtimes.kubernetes.nodes import cluster_hardware
from modelyard.runtimes.kubernetes.observer import Observer, pod_url
from modelyard.runtimes.kubernetes.pod import ADAPTER_PORT, Site, require_fetch_image
from modelyard.runtimes.runtime import EngineStatus, OnBytes
from modelyard.runtimes.spec import EngineSpec
from modelyard.settings import Settings

# After this long the stage says what it is waiting for, and tries again.
TEARDOWN_SECONDS = 90
_SEEN_WITHIN = 20


class ClusterRuntime:
    def __init__(self, settings: Settings, store: Store) -> None:
        self.name: str = settings.runtime
        self._settings = settings
        self._store = store
        self._owned = kinds.owned_kinds(settings.runtime, settings.autoscaler)
        self._api = Api(settings)
        self._observer = Observer(self._api, settings, store.installation)

    async def hardware(self) -> Hardware:
        require_fetch_image(self._settings)
        await self._require_rights()
        longest = KSERVE_NAME_AND_NAMESPACE - SHORTEST_NAME
        if self.name == "kserve" and len(self._api.namespace) > longest:
            message = f"The namespace {self._api.namespace} is too long for the names that KServe generates."
            raise OperatorError("invalid_setting", message, f"Use a namespace of at most {longest} characters.")
        # Raises if a kind is not installed.
        await self.observe("", 1)
        return cluster_hardware(self._settings)

    def resource_name(self, engine_id: str) -> str:
        return object_name(engine_id, self.name, self._api.namespace)

    async def start(self, spec: EngineSpec, on_bytes: OnBytes) -> None:
        is_serving = (await self.observe(spec.engine_id, len(spec.replicas))).up > 0
        if not is_serving:
            await asyncio.to_thread(self._store.require_manifest, spec.artifact)
        site = Site(self._settings, self._store.installation, self._store.access, self._api.namespace)
        for kind, body in manifests(spec, site).items():
            found = await self._observer.objects(kind, spec.engine_id)
            if any(map(is_leaving, found)):
                await self._until_gone({kind: found}, spec.engine_id, (kind,))
            elif found and is_serving and kind == self._owned[0]:
                # Settings may have changed since it was made, and a new template would restart engines that serve.
                fields = replica_fields(kind, len(spec.replicas), self._settings)
                written = await self._api.patch(kind, body["metadata"]["name"], fields) if fields else found[0]
                await self._until_cached(kind, spec.engine_id, written)
                continue
            await self._until_cached(kind, spec.engine_id, await self._api.apply(kind, body))

    async def fetch_adapter(self, engine_id: str, url: str, adapter: ArtifactRef) -> str:
        return await adapters.fetch_adapter(f"{url.rpartition(':')[0]}:{ADAPTER_PORT}", adapter)

    async def observe(self, engine_id: str, replicas: int) -> EngineStatus:
        return await self._observer.observe(engine_id, replicas)

    async def changed(self, timeout: float) -> None:
        await self._observer.changed(timeout)

    async def last_output(self, engine_id: str) -> str:
        return await self._observer.last_output(engine_id)

    async def cold_start(self, engine_id: str, url: str) -> ColdStart:
        return await self._observer.cold_start(engine_id, url)

    async def stop(self, engine_id: str) -> bool:
        # Pods too: their GPUs are not free until they are gone.
        all_kinds = (*self._owned, kinds.POD)
        found = await self._list(all_kinds, kinds.labels_of(self._store.installation, engine_id))
        await self._until_gone(found, engine_id, all_kinds)
        return bool(found)

    async def stop_replica(self, engine_id: str, url: str, *, is_hung: bool) -> None:
        """A pod that is leaving has been deleted already, and ends by itself."""
        for pod in await self._observer.objects(kinds.POD, engine_id) if is_hung else []:
            if pod_url(pod) == url:
                await self._api.delete(kinds.POD, pod, grace=1)

    async def cpu_seconds(self, engine_id: str, url: str) -> float | None:
        return None

    async def memory_used(self, engine_id: str, url: str, *, on_gpu: bool) -> int | None:
        return None

    async def engines(self) -> list[str]:
        found = await self._list((*self._owned, kinds.POD), {kinds.INSTALLATION_LABEL: self._store.installation})
        ids = {dig(one, "metadata", "annotations", kinds.ID_ANNOTATION) for some in found.values() for one in some}
        return sorted(filter(None, ids))

    async def cached(self) -> list[ArtifactRef]:
        """A cache volume is out of the reaper's reach. The pods that fill it also clean it."""
        return []

    async def evict(self, artifact: ArtifactRef) -> None:
        """See `cached`."""

    async def close(self) -> None:
        await self._observer.close()
        await self._api.close()

    async def _require_rights(self) -> None:
        wanted = [
            *((verb, kind, "") for kind in self._owned for verb in ("create", "patch", "delete")),
            *((verb, kind, "") for kind in self._observer.kinds for verb in ("list", "watch")),
            ("get", kinds.POD, "log"),
            ("list", kinds.EVENT, ""),
        ]
        missing = [
            f"{v} {kind.plural}/{sub}".rstrip("/") for v, kind, sub in wanted if not await self._api.may(v, kind, sub)
        ]
        if missing:
            message = f"In namespace {self._api.namespace} the deployer may not {', '.join(missing)}."
            raise OperatorError("cluster_denied", message, ROLE_HINT)

    async def _list(self, some_kinds: tuple[Kind, ...], labels: dict[str, str]) -> dict[Kind, list[Object]]:
        listed = {kind: await self._api.list(kind, labelSelector=kinds.selector(labels)) for kind in some_kinds}
        return {kind: found["items"] for kind, found in listed.items() if found["items"]}

    async def _until_gone(self, found: dict[Kind, list[Object]], engine_id: str, some: tuple[Kind, ...]) -> None:
        started, pause = time.monotonic(), 0.1
        while found:
            # In every round, because a slow deployer may have made one since.
            for kind in self._owned:
                for one in found.get(kind, []):
                    if not is_leaving(one):
                        await self._api.delete(kind, one)
            if time.monotonic() - started > TEARDOWN_SECONDS:
                raise _stuck(found)
            await asyncio.sleep(pause)
            pause = min(1.5 * pause, 2)
            found = await self._list(some, kinds.labels_of(self._store.installation, engine_id))

    async def _until_cached(self, kind: Kind, engine_id: str, written: Object) -> None:
        """Wait until the watch cache has the object, so that it does not look missing. It may be deleted meanwhile."""
        uid, generation = written["metadata"]["uid"], written["metadata"].get("generation", 0)
        started = time.monotonic()
        while time.monotonic() - started < _SEEN_WITHIN:
            seen = (one["metadata"] for one in await self._observer.objects(kind, engine_id))
            if any(one["uid"] == uid and one.get("generation", 0) >= generation for one in seen):
                return
            await self.changed(1)


def _stuck(found: dict[Kind, list[Object]]) -> TransientError:
    left = [
        f"{kind.name} {one['metadata']['name']}"
        + (f" (finalizers: {', '.join(held)})" if (held := one["metadata"].get("finalizers")) else "")
        for kind, some in found.items()
        for one in some
    ]
    hint = "A finalizer's controller or the pod's node may be down; `kubectl describe` says more."
    return TransientError("teardown_stuck", f"Not deleted after {TEARDOWN_SECONDS} s: {'; '.join(left[:10])}.", hint)
