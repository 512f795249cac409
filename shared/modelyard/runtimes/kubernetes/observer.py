"""Watches the cluster for the deployer, and derives an engine's status from cached objects, logs and events."""

import asyncio
from contextlib import suppress

from cachetools import LRUCache

from modelyard.domain.submissions.cold_start import ColdStart
from modelyard.domain.submissions.ids import resource_name
from modelyard.runtimes.crash_output import relevant_lines
from modelyard.runtimes.kubernetes import diagnosis, kinds
from modelyard.runtimes.kubernetes.api import Api
from modelyard.runtimes.kubernetes.diagnosis import Termination
from modelyard.runtimes.kubernetes.kinds import Kind, Object, dig, is_leaving
from modelyard.runtimes.kubernetes.manifests import has_fields, replica_fields
from modelyard.runtimes.kubernetes.pod import PORT
from modelyard.runtimes.kubernetes.start_times import fetching_and_total
from modelyard.runtimes.kubernetes.watch_cache import WatchCache
from modelyard.runtimes.runtime import Crash, EngineStatus
from modelyard.runtimes.start_output import START_BYTES, cold_start_of
from modelyard.settings import Settings

_REMEMBERED_OUTPUTS = 1000


class Observer:
    def __init__(self, api: Api, settings: Settings, installation: str) -> None:
        self._api = api
        self._settings = settings
        self._owned = kinds.owned_kinds(settings.runtime, settings.autoscaler)
        self.kinds = tuple(dict.fromkeys((*self._owned, kinds.DEPLOYMENT, kinds.SERVICE, kinds.POD)))
        selector = kinds.selector({kinds.INSTALLATION_LABEL: installation})
        self._caches = {kind: WatchCache(api, kind, selector, self._announce) for kind in self.kinds}
        self._watches: list[asyncio.Task[None]] = []
        self._change = asyncio.Event()
        self._outputs: LRUCache[tuple[str, str, float], str] = LRUCache(_REMEMBERED_OUTPUTS)

    async def close(self) -> None:
        for watch in self._watches:
            watch.cancel()
        await asyncio.gather(*self._watches, return_exceptions=True)

    async def changed(self, timeout: float) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                await self._change.wait()

    async def objects(self, kind: Kind, engine_id: str) -> list[Object]:
        # Started at first use, because the reaper has no right to watch.
        self._watches = self._watches or [asyncio.create_task(cache.run()) for cache in self._caches.values()]
        return await self._caches[kind].of(resource_name(engine_id))

    async def observe(self, engine_id: str, replicas: int) -> EngineStatus:
        found = {
            kind: [one for one in await self.objects(kind, engine_id) if not is_leaving(one)] for kind in self.kinds
        }
        # Ignore the pods of a workload that is being deleted. They are not marked for deletion yet.
        pods = diagnosis.living(found[kinds.POD]) if found[self._owned[0]] else []
        urls = sorted(filter(None, (pod_url(pod) for pod in pods if diagnosis.is_ready(pod))))
        leaving = (pod_url(pod) for pod in await self.objects(kinds.POD, engine_id) if is_leaving(pod))
        unready = [pod for pod in pods if not diagnosis.is_ready(pod)]
        endings = [ending for pod in unready for ending in diagnosis.endings(pod)]
        causes = {ending: diagnosis.cause_of(ending, await self._output(ending)) for ending in endings}
        blockers = (
            *map(diagnosis.refused_pods, found[kinds.DEPLOYMENT] + found.get(kinds.INFERENCE_SERVICE, [])),
            *map(diagnosis.cannot_start, unready),
            *(diagnosis.blocker_of(ending, cause) for ending, cause in causes.items()),
            diagnosis.cannot_mount(await self._warnings(list(filter(diagnosis.is_being_created, pods))[:1])),
        )
        return EngineStatus(
            intact=all(
                any(has_fields(one, replica_fields(kind, replicas, self._settings)) for one in found[kind])
                for kind in self._owned
            ),
            urls=tuple(urls),
            up=len(urls),
            leaving=tuple(filter(None, leaving)),
            service_url=next(map(_url_of, found[kinds.SERVICE]), None) if urls else None,
            launched=any(map(diagnosis.engine_container, pods)),
            crashes=tuple(Crash(ending.at, cause) for ending, cause in causes.items() if diagnosis.is_crash(ending)),
            blocker=next(filter(None, blockers), None),
            waiting=diagnosis.no_room(pods, found[kinds.DEPLOYMENT]),
            doing=diagnosis.doing(pods),
        )

    async def last_output(self, engine_id: str) -> str:
        pods = diagnosis.living(await self.objects(kinds.POD, engine_id))
        for pod in pods:
            if status := diagnosis.engine_container(pod):
                return relevant_lines(await self._api.log(pod["metadata"]["name"], status["name"], previous=False))
        return relevant_lines("\n".join(event.get("message", "") for event in await self._warnings(pods[:1])))

    async def cold_start(self, engine_id: str, url: str) -> ColdStart:
        for pod in diagnosis.living(await self.objects(kinds.POD, engine_id)):
            if pod_url(pod) == url and (status := diagnosis.engine_container(pod)):
                output = await self._api.log_head(pod["metadata"]["name"], status["name"], START_BYTES)
                return cold_start_of(output, *fetching_and_total(pod))
        return ColdStart()

    async def _output(self, ending: Termination) -> str:
        """The status holds only the last 2 KB, and vLLM's cause comes earlier than that."""
        key = (ending.pod, ending.container, ending.at)
        if key not in self._outputs:
            log = await self._api.log(ending.pod, ending.container, previous=ending.is_previous)
            self._outputs[key] = relevant_lines(log or ending.message)
        return self._outputs[key]

    async def _warnings(self, pods: list[Object]) -> list[Object]:
        about = (f"type=Warning,involvedObject.uid={pod['metadata']['uid']}" for pod in pods)
        return [event for one in about for event in (await self._api.list(kinds.EVENT, fieldSelector=one))["items"]]

    def _announce(self) -> None:
        self._change.set()
        self._change = asyncio.Event()


def pod_url(pod: Object) -> str | None:
    """Gateways choose among the pods themselves, which a Service would do at random for each connection."""
    host = dig(pod, "status", "podIP")
    return _url(host, PORT) if host else None


def _url_of(service: Object) -> str:
    """KServe may make its Services headless."""
    host = dig(service, "spec", "clusterIP")
    port = service["spec"]["ports"][0]
    if host in (None, "None"):
        return f"http://{service['metadata']['name']}.{service['metadata']['namespace']}.svc:{port['targetPort']}"
    return _url(host, port["port"])


def _url(host: str, port: int) -> str:
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
