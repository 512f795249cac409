"""Plays the kubelet and KServe's controller on a control plane that has neither: it sets the status that they would."""

import asyncio
import shlex
import subprocess
from datetime import UTC, datetime, timedelta
from urllib.parse import urlsplit

from modelyard.domain.submissions.ids import resource_name
from modelyard.runtimes.kubernetes.kinds import SUBMISSION_LABEL
from modelyard.runtimes.kubernetes.pod import ADAPTER_PORT, FETCH_ADAPTERS
from tests.support.adapter_fetcher import keys_of, start_fetcher
from tests.support.waiting import eventually


def now(ago=0):
    return (datetime.now(UTC) - timedelta(seconds=ago)).strftime("%Y-%m-%dT%H:%M:%SZ")


def container(name="engine", ready=False, restarts=0, last=None, **state):
    status = {"name": name, "image": "some/image:1", "imageID": "", "ready": ready, "restartCount": restarts}
    return status | {"state": state, "lastState": {"terminated": last} if last else {}}


def ended(status=1, reason="Error", output="ValueError: bad tensor", ago=0):
    return {"exitCode": status, "reason": reason, "message": output, "finishedAt": now(ago)}


def backing_off(name="engine", crashes=2, **ending):
    return container(name, restarts=crashes - 1, last=ended(**ending), waiting={"reason": "CrashLoopBackOff"})


def pod_status(*containers, init=(), ready=False, node_answers=True):
    truth = {"PodScheduled": True, "ContainersReady": ready, "Ready": ready and node_answers}
    conditions = [{"type": name, "status": str(value)} for name, value in truth.items()]
    return {"conditions": conditions, "containerStatuses": list(containers), "initContainerStatuses": list(init)}


def unschedulable(message="0/3 nodes are available: 3 Insufficient nvidia.com/gpu."):
    return {"conditions": [{"type": "PodScheduled", "status": "False", "reason": "Unschedulable", "message": message}]}


class EnginePods:
    def __init__(self, kubectl, orders, runtime, store):
        self.kubectl, self.orders, self.runtime = kubectl, orders, runtime
        self.engine = "kserve-container" if runtime == "kserve" else "engine"
        self._keys, self._servers, self._fetchers = keys_of(store), {}, []

    def close(self):
        self.stop_fetchers()
        for server in self._servers.values():
            server.kill()
            server.wait()

    async def run(self, *arguments, **options):
        return await asyncio.to_thread(self.kubectl, *arguments, **options)

    async def of(self, kinds, name):
        # Tests ask in a loop, and each kubectl takes a tenth of a second of computing from the control plane.
        await asyncio.sleep(0.1)
        label = f"--selector={SUBMISSION_LABEL}={resource_name(name)}"
        return await asyncio.to_thread(self.kubectl.get, kinds, label)

    async def one(self, kind, name, other_than=None):
        async def found():
            present = [one for one in await self.of(kind, name) if "deletionTimestamp" not in one["metadata"]]
            return [one for one in present if not other_than or one["metadata"]["uid"] != other_than["metadata"]["uid"]]

        return (await eventually(found, what=f"the {kind} of {name}"))[0]

    async def set_status(self, name, status, pod=None):
        if self.runtime == "kserve" and not pod:
            await self.reconcile(await self.one("inferenceservices", name))
        pod = pod or await self.one("pods", name)
        await asyncio.to_thread(self.kubectl.set_status, "pod", pod["metadata"]["name"], status)
        return pod

    async def serve(self, name, pod=None):
        """A scripted engine answers on the pod's address, and the pod is ready. Any fetcher of adapters is real."""
        if self.runtime == "kserve" and not pod:
            await self.reconcile(await self.one("inferenceservices", name))
        pod = pod or await self.one("pods", name)
        address = "127." + ".".join(str(1 + byte % 250) for byte in bytes.fromhex(pod["metadata"]["uid"][:6]))
        url, [engine, *others] = f"http://{address}:8000", pod["spec"]["containers"]
        if address not in self._servers:
            flags = [f"--served-model-name={name}", f"--host={address}", "--port=8000"]
            flags += [word for word in engine["command"] if word == "--enable-lora"]
            self._servers[address] = subprocess.Popen([*shlex.split(self.orders.command), *flags])
            for fetcher in (one for one in others if one["name"] == FETCH_ADAPTERS):
                where = (self.orders.folder / address, address, ADAPTER_PORT, url)
                self._fetchers.append(await asyncio.to_thread(start_fetcher, fetcher, *where, self._keys))
        status = pod_status(*(container(one["name"], ready=True, running={}) for one in (engine, *others)), ready=True)
        await self.set_status(name, status | {"podIP": address, "podIPs": [{"ip": address}]}, pod)
        return url

    def stop_fetchers(self):
        for fetcher in self._fetchers:
            fetcher.kill()
            fetcher.wait()

    def pid_at(self, url):
        return self._servers[urlsplit(url).hostname].pid

    async def reconcile(self, service):
        """What KServe makes of an InferenceService in its Standard mode."""
        meta, pod = service["metadata"], dict(service["spec"]["predictor"])
        name = f"{meta['name']}-predictor"
        own = {
            key: pod.pop(key) for key in ("labels", "annotations", "minReplicas", "maxReplicas", "deploymentStrategy")
        }
        app = {"app": f"isvc.{name}"}
        marks = {"labels": meta["labels"] | own["labels"] | app, "annotations": own["annotations"]}
        owner = {
            "apiVersion": service["apiVersion"],
            "kind": "InferenceService",
            "name": meta["name"],
            "uid": meta["uid"],
        }
        head = marks | {"name": name, "ownerReferences": [owner | {"controller": True, "blockOwnerDeletion": True}]}
        workload = {"replicas": own["minReplicas"], "selector": {"matchLabels": app}}
        ports = [{"name": "http", "port": 80, "targetPort": pod["containers"][0]["ports"][0]["containerPort"]}]
        await asyncio.to_thread(
            self.kubectl.apply,
            {"apiVersion": "v1", "kind": "Service", "metadata": head, "spec": {"selector": app, "ports": ports}},
            {
                "apiVersion": "apps/v1",
                "kind": "Deployment",
                "metadata": head,
                "spec": workload | {"template": {"metadata": marks, "spec": pod}},
            },
        )
        # It stays so for as long as the model loads, which must not be taken for a failure.
        loading = {"conditions": [{"type": "Ready", "status": "False", "reason": "MinimumReplicasUnavailable"}]}
        await asyncio.to_thread(self.kubectl.set_status, "inferenceservice", meta["name"], loading)
