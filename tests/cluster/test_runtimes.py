"""The deployer and the reaper under the chart's own roles, against a real API server and its controllers."""

import asyncio

import pytest

from modelyard.broker.rpc.sweep import SWEEP_SUBJECT, SweepReport, SweepRequest
from modelyard.domain.submissions import events as ev
from modelyard.runtimes.kubernetes import runtime as cluster_runtime
from modelyard.runtimes.kubernetes.api import Api
from tests.support.buckets import Buckets
from tests.support.engine_pods import backing_off, container, ended, pod_status, unschedulable
from tests.support.samples import manifest_of, weighing
from tests.support.waiting import eventually

both = pytest.mark.parametrize("runtime", ["kubernetes", "kserve"])


@both
async def test_a_model_is_deployed_by_a_real_answer_scaled_restored_and_torn_down(cluster, installation, runtime):
    name = "-odd_id"
    async with cluster.services():
        await installation.upload(name, size=weighing(30))
        await cluster.set_status(name, pod_status(container(cluster.engine, running={})))
        await cluster.progress(name, "deploying", "starting the engine")
        url = await cluster.serve(name)
        deployed = await installation.event(name, ev.Deployed)
        first = await cluster.one(cluster.workload, name)
        assert (deployed.runtime, deployed.gpu_counts) == (runtime, {"L4": 2})
        assert deployed.resource_name == first["metadata"]["name"]
        assert [request["model"] for request in installation.orders.requests(name)] == [name]
        assert (await Buckets(installation.broker).endpoints.get(name)).urls == [url]

    # A deployer with other settings leaves the template of a model that serves alone.
    async with cluster.services(engine_image="other:1"):
        await installation.override(name, replicas=3)

        async def scaled():
            spec = (await cluster.one(cluster.workload, name))["spec"]
            return spec if 3 in (spec.get("replicas"), spec.get("predictor", {}).get("minReplicas")) else None

        assert "other:1" not in str(await eventually(scaled))

        await installation.override(name, replicas=1)
        await cluster.run("delete", cluster.workload, first["metadata"]["name"], "--cascade=foreground")
        assert "other:1" in str(await cluster.one(cluster.workload, name, other_than=first))
        await installation.condition(name, 0, "engine_down")
        await cluster.serve(name)
        await installation.condition(name, 1)

        assert f"engine {deployed.resource_name}" in (await installation.tear_down(name)).removed
        assert await cluster.left(name) == []
        cluster.close()
        await installation.nothing_remains()


async def test_a_deleted_service_is_restored_and_the_pod_stays_published(cluster, installation):
    async with cluster.services():
        await cluster.deploy("a")
        old = await cluster.one("services", "a")
        await cluster.run("delete", "service", old["metadata"]["name"])
        await cluster.one("services", "a", other_than=old)
        url = await cluster.serve("a")

        async def published():
            return (await Buckets(installation.broker).endpoints.get("a")).urls == [url]

        await eventually(published)


async def test_each_pod_is_published_and_one_that_hangs_or_is_deleted_leaves_routing(
    cluster, installation, monkeypatch
):
    monkeypatch.setattr("modelyard_deployer.replica_watch._ROUND", 0.5)

    async def endpoints_are(urls, draining=()):
        async def reached():
            found = await installation.buckets.endpoints.get("a")
            return found and (set(found.urls), set(found.draining)) == (set(urls), set(draining))

        await eventually(reached, what=f"the endpoints {urls}")

    async with cluster.services():
        await installation.upload("a", replicas=3)
        pods = [await cluster.one("pods", "a")]
        while len(pods) < 3:
            pods = await cluster.of("pods", "a")
        kept, hung, deleted = [await cluster.serve("a", pod) for pod in pods]
        await endpoints_are([kept, hung, deleted])

        # Without a kubelet, only a finalizer keeps a deleted pod for a while.
        name = pods[2]["metadata"]["name"]
        await cluster.run("patch", "pod", name, "--type=merge", '--patch={"metadata": {"finalizers": ["a.test/hold"]}}')
        await cluster.run("delete", "pod", name, "--wait=false")
        await endpoints_are([kept, hung], draining=[deleted])
        await cluster.run("patch", "pod", name, "--type=merge", '--patch={"metadata": {"finalizers": null}}')

        installation.orders.give("a", "stuck", str(cluster.pid_at(hung)))
        await endpoints_are([kept])
        assert pods[1]["metadata"]["uid"] not in [pod["metadata"]["uid"] for pod in await cluster.of("pods", "a")]


@both
async def test_what_has_failed_fails_at_once_with_its_last_lines(cluster, installation):
    waiting = container(cluster.engine, waiting={"reason": "PodInitializing"})
    troubles = {
        "engine_crash_loop": pod_status(backing_off(cluster.engine)),
        "out_of_memory": pod_status(container(cluster.engine, terminated=ended(137, "OOMKilled"))),
        "init_failed": pod_status(waiting, init=[backing_off("fetch")]),
    }
    async with cluster.services():
        for code, status in troubles.items():
            await installation.upload(code)
            await cluster.set_status(code, status)
            failed = await installation.event(code, ev.Failed)
            assert (failed.stage, failed.code, "ValueError: bad tensor" in failed.message) == ("deploy", code, True)
        await installation.nothing_remains()
        assert [await cluster.left(code) for code in troubles] == [[], [], []]


async def test_a_bad_image_waits_for_the_operator_without_holding_a_gpu(cluster, installation):
    async with cluster.services(max_attempts=1) as deployer:
        await installation.upload("a")
        refused = container(waiting={"reason": "ErrImagePull", "message": "manifest unknown"})
        stuck = await cluster.set_status("a", pod_status(refused))
        await eventually(lambda: deployer.health.problem and deployer.health.problem.code == "bad_image")
        assert "manifest unknown" in (await installation.logged("a", "Waiting for the operator")).entry
        await cluster.serve("a", await cluster.one("pods", "a", other_than=stuck))
        await installation.event("a", ev.Deployed)


@pytest.mark.parametrize(
    ("options", "code", "cause"),
    [
        ({"accounts": {"deployer": "reaper"}}, "cluster_denied", "may not create deployments"),
        ({"namespace": "default"}, "cluster_denied", "In namespace default"),
        ({"engine_pod": {"spec": {"nodeSelecter": {"a": "b"}}}}, "cluster_refused", "nodeSelecter"),
        ({"engine_pod": {"spec": {"serviceAccountName": "nobody"}}}, "pod_refused", "nobody"),
        ({"start_timeout": 0.5}, "pod_stuck", "No engine was started"),
    ],
)
async def test_the_operators_faults_leave_a_submission_waiting(cluster, installation, options, code, cause):
    await installation.upload("a", size=weighing(0))
    async with cluster.services(max_attempts=1, **options) as deployer:
        problem = await eventually(lambda: (now := deployer.health.problem) and now.code == code and now)
    assert cause in problem.message
    assert (await installation.broker.events.state("a")).due == "deploy"


@pytest.mark.parametrize("runtime", ["kserve"])
async def test_kserves_own_refusal_is_the_operators(cluster, installation):
    async with cluster.services() as deployer:
        await installation.upload("a")
        name = (await cluster.one("inferenceservices", "a"))["metadata"]["name"]
        status = {"modelStatus": {"transitionStatus": "InvalidSpec", "lastFailureInfo": {"message": "no such mode"}}}
        await asyncio.to_thread(cluster.kubectl.set_status, "inferenceservice", name, status)
        await eventually(lambda: deployer.health.problem and "no such mode" in deployer.health.problem.message)


async def test_without_quota_or_a_free_gpu_it_waits_visibly_and_holds_no_worker(cluster, installation):
    await cluster.run("create", "quota", "gpus", "--hard=requests.nvidia.com/gpu=0")
    await eventually(lambda: cluster.kubectl.get("quota", "gpus").get("status", {}).get("used"))
    async with cluster.services(max_attempts=1):
        await installation.upload("a")
        await cluster.progress("a", "waiting", "exceeded quota: gpus")
        await cluster.run("delete", "quota", "gpus")
        await cluster.set_status("a", unschedulable())
        await cluster.progress("a", "waiting", "3 Insufficient nvidia.com/gpu")

        async def is_let_go():
            return await Buckets(installation.broker).claims.get("deploy", "a") is None

        await eventually(is_let_go)
        await cluster.serve("a")
        await installation.event("a", ev.Deployed)


async def test_one_that_keeps_crashing_fails_unless_pinned_and_one_that_lost_its_node_waits(cluster, installation):
    async with cluster.services(max_restarts=1):
        await cluster.deploy("a")
        await cluster.set_status("a", pod_status(container(ready=True, running={}), ready=True, node_answers=False))
        assert "does not answer" in (await installation.condition("a", 0, "engine_down")).alert.message
        assert (await Buckets(installation.broker).endpoints.get("a")).urls == []
        await cluster.set_status("a", unschedulable())
        await installation.condition("a", 0, "no_room")
        await cluster.serve("a")
        await installation.condition("a", 1)

        await installation.override("a", pinned=True)
        crashed = container(restarts=0, terminated=ended(ago=60), running=None)
        await cluster.set_status("a", pod_status(crashed))
        await installation.condition("a", 0, "engine_crashed")
        await cluster.set_status("a", pod_status(backing_off()))
        await installation.condition("a", 0, "engine_crash_loop")
        assert (await installation.logged("a", "It has crashed 2 times")).level == "ERROR"

        await installation.override("a", pinned=False)
        failed = await installation.event("a", ev.Failed)
    assert (failed.stage, failed.code, "bad tensor" in failed.message) == ("restore", "engine_crash_loop", True)


async def test_keda_is_given_the_bounds_and_left_the_count(crds, cluster, installation):
    url = "http://prometheus:9090"
    async with cluster.services({"autoscaler": "keda", "prometheusUrl": url}, autoscaler="keda", prometheus_url=url):
        name = (await cluster.deploy("a")).resource_name
        await cluster.run("scale", "deployment", name, "--replicas=3")
        await installation.override("a", replicas=2)

        async def moved():
            return (await cluster.one("scaledobjects", "a"))["spec"]["minReplicaCount"] == 2

        await eventually(moved)
        assert (await cluster.one("deployments", "a"))["spec"]["replicas"] == 3
        await installation.tear_down("a")
        assert await cluster.of("scaledobjects", "a") == []


async def test_torndown_comes_only_once_the_objects_are_gone(cluster, installation, monkeypatch):
    monkeypatch.setattr(cluster_runtime, "TEARDOWN_SECONDS", 0.5)
    async with cluster.services():
        await cluster.deploy("a")
        pod = (await cluster.one("pods", "a"))["metadata"]["name"]
        await cluster.run("patch", "pod", pod, "--type=merge", '--patch={"metadata": {"finalizers": ["a.test/hold"]}}')
        await installation.broker.events.append("a", ev.TeardownRequested())
        await installation.logged("a", "finalizers: a.test/hold")
        assert (await installation.broker.events.state("a")).status == "inactive"
        await cluster.run("patch", "pod", pod, "--type=merge", '--patch={"metadata": {"finalizers": null}}')
        await installation.event("a", ev.TornDown)
    assert await cluster.left("a") == []


async def test_the_sweep_removes_what_has_ended_reports_the_unknown_and_leaves_strangers(cluster, installation):
    async def sweep(**options):
        answer = await installation.broker.client.request(
            SWEEP_SUBJECT, SweepRequest(**options).model_dump_json().encode(), 60
        )
        return SweepReport.model_validate_json(answer.data)

    async with cluster.services():
        await installation.upload("ended")
        await installation.tear_down("ended")
        ours = installation.broker.installation
        for name, owner in (("ended", ours), ("unknown", ours), ("stranger", "another")):
            objects = manifest_of(name, namespace=cluster.namespace, installation=owner)
            await asyncio.to_thread(cluster.kubectl.apply, *objects.values())
        assert [chore.target for chore in (await sweep()).unknown] == ["unknown"]
        assert [bool(await cluster.left(name)) for name in ("ended", "unknown")] == [False, True]
        await sweep(remove_unknown=True)
        assert [bool(await cluster.left(name)) for name in ("unknown", "stranger")] == [False, True]


async def test_an_expired_watch_and_a_restarted_api_server_cost_nothing(cluster, installation, monkeypatch):
    watch, expired = Api.watch, []

    async def stale_at_first(api, kind, **query):
        is_first = kind not in expired
        async for event in watch(api, kind, **query | ({"resourceVersion": "1"} if is_first else {})):
            if event["type"] == "ERROR":
                assert event["object"]["code"] == 410
                expired.append(kind)
            yield event

    monkeypatch.setattr(Api, "watch", stale_at_first)
    async with cluster.services(max_attempts=1) as deployer:
        await installation.upload("a")
        await cluster.set_status("a", pod_status(container(running={})))
        await cluster.progress("a", "deploying", "starting the engine")
        await asyncio.to_thread(cluster.control_plane.stop_api_server)
        try:
            await eventually(lambda: deployer.health.problem and deployer.health.problem.code == "cluster_unreachable")
        finally:
            await asyncio.to_thread(cluster.control_plane.start_api_server)
        await cluster.serve("a")
        await installation.event("a", ev.Deployed)
    assert len(set(expired)) == 3
