"""The bundled NATS, from the rendered configuration, variables and files, each server with an address of its own."""

import json
import shlex
import sys
import urllib.request
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest

from modelyard.broker.connection import BrokerError, connect
from modelyard.broker.provisioning import provision
from modelyard.errors import OperatorError
from modelyard.settings import Settings
from modelyard_cli.stack import programs
from modelyard_cli.stack.servers import nats_version
from tests.support import samples
from tests.support.chart import RELEASE, one, render
from tests.support.cluster import tools
from tests.support.cluster.daemons import Daemon, run
from tests.support.cluster.kubectl import Helm
from tests.support.credentials import Authority
from tests.support.rendered_pod import RenderedPod
from tests.support.waiting import eventually, wait_for

DOMAIN = f"{RELEASE}-nats.default.svc"
ADDRESSES = {f"{RELEASE}-nats-{number}": f"10.77.0.1{number}" for number in range(3)}
# A leading digit, which NATS would take for a number.
LOGIN = {"user": "yard", "password": "7kPassword"}
VALUES = {
    "nats": {"secret": "login", "tls": {"secret": "servers", "clientSecret": "clients"}},
    "keda": {"enabled": True},
}


@pytest.fixture
def program(sandbox):
    found = [*tools.NATS.folder.glob("usr/*bin/nats-server"), programs.obtain(programs.NATS, Settings())]
    newest = max(found, key=nats_version)
    if nats_version(newest) < (2, 10):
        pytest.skip("the chart needs NATS 2.10; MODELYARD_NATS_SERVER can name one")
    return newest


@pytest.fixture
def network(sandbox):
    """A network namespace for each server, under the name that the headless Service would give it."""
    hosts = Path("/etc/hosts")
    with ExitStack() as undo:
        undo.callback(hosts.write_text, hosts.read_text())
        run("ip", "link", "add", "nats", "up", "type", "bridge")
        undo.callback(run, "ip", "link", "delete", "nats")
        run("ip", "address", "add", "10.77.0.1/24", "dev", "nats")
        for name, address in ADDRESSES.items():
            run("ip", "netns", "add", name)
            undo.callback(run, "ip", "netns", "delete", name)
            run("ip", "link", "add", name, "up", "master", "nats", "type", "veth", "peer", "eth0", "netns", name)
            undo.callback(run, "ip", "link", "delete", name)
            setup = f"address add {address}/24 dev eth0\nlink set eth0 up\nlink set lo up\n"
            run("ip", "-netns", name, "-batch", "-", input=setup)
            hosts.write_text(f"{hosts.read_text()}{address} {name}.{DOMAIN} {DOMAIN}\n")
        yield


def command_of(pod, program, folder):
    """With its volumes where the chart mounts them. /tmp stays, as the volumes are in it."""
    mounts = []
    for path, files in pod.mounts.items():
        volume = folder / pod.name / path.strip("/").replace("/", "-")
        volume.mkdir(parents=True, exist_ok=True)
        for name, text in files.items():
            (volume / name).write_text(text)
        if path != "/tmp":
            mounts.append(f"mkdir -p {path} && mount --bind {shlex.quote(str(volume))} {path} && ")
    return ["unshare", "--mount", "sh", "-c", f'{"".join(mounts)}exec "$@"', "sh", program, *pod.container["args"]]


def monitor(host, path):
    try:
        with urllib.request.urlopen(f"http://{host}{path}", timeout=5) as answer:
            return json.load(answer)
    except OSError:
        return None


def lag_as_keda_reads_it(trigger):
    """From the consumer's leader, which it looks for under each route's first label."""
    host = trigger["natsServerMonitoringEndpoint"]
    for node in (url.split(".")[0] for url in monitor(host, "/varz")["cluster"]["urls"]):
        report = monitor(f"{node}.{host}", f"/jsz?acc={trigger['account']}&consumers=true&config=true")
        [account] = report["account_details"]
        for stream in (found for found in account.get("stream_detail", []) if found["name"] == trigger["stream"]):
            for found in stream.get("consumer_detail", []):
                if (found["name"], found["cluster"].get("leader")) == (trigger["consumer"], node):
                    return found["num_pending"] + found["num_ack_pending"]
    return None


async def test_three_servers_form_a_cluster_that_demands_credentials_and_outlives_one_of_them(
    program, network, tmp_path
):
    authority = Authority(tmp_path / "tls")
    pairs = {"servers": authority.issue("server", f"DNS:*.{DOMAIN}"), "clients": authority.issue("client")}
    secrets = {"login": LOGIN} | {
        name: {"ca.crt": authority.certificate.read_text(), "tls.crt": crt.read_text(), "tls.key": key.read_text()}
        for name, (crt, key) in pairs.items()
    }
    objects = render(Helm(tmp_path / "none"), VALUES)
    job = RenderedPod(one(objects, "Job", "provision"), objects, secrets, "provision")
    known = {"nats_url": job.variables["MODELYARD_NATS_URL"], "nats_ca": authority.certificate}
    known |= {"nats_user": "yard", "nats_password": LOGIN["password"]}
    known |= dict(zip(("nats_cert", "nats_key"), pairs["clients"], strict=True))

    with ExitStack() as stack:
        servers = {}
        for name in ADDRESSES:
            pod = RenderedPod(one(objects, "StatefulSet", "nats"), objects, secrets, name)
            command = ["ip", "netns", "exec", name, *command_of(pod, program, tmp_path)]
            servers[name] = stack.enter_context(Daemon(tmp_path / f"{name}.log", *command, environment=pod.variables))
        for name, server in servers.items():
            for kind in ("startup", "readiness", "liveness"):
                path = pod.container[f"{kind}Probe"]["httpGet"]["path"]
                server.until(lambda name=name, path=path: monitor(f"{ADDRESSES[name]}:8222", path))
            assert monitor(f"{ADDRESSES[name]}:8222", "/jsz")["config"]["sync_always"]
        wait_for(
            lambda: monitor(f"{DOMAIN}:8222", "/jsz")["meta_cluster"]["cluster_size"] == 3,
            timeout=30,
            what="all three to join; NATS 2.10 leaves one out in about one start of twenty",
        )
        assert LOGIN["password"] not in str(monitor(f"{DOMAIN}:8222", "/varz"))

        for wrong in ({"nats_password": "mistaken"}, {"nats_cert": None, "nats_key": None}):
            with pytest.raises(OperatorError) as caught:
                await provision(Settings(**known | wrong), patience=20)
            assert caught.value.code == "broker_denied"

        # The log starts on one server, and the chart's job copies it to all three.
        await provision(Settings(**known))
        async with connect(Settings(**known)) as broker:
            await broker.events.append("a_v1", samples.submitted())
        modelyard = Path(sys.executable).with_name("modelyard")
        done = run(*command_of(job, modelyard, tmp_path), environment=job.variables, timeout=90)
        assert "Changed the stream MODELYARD: num_replicas" in done.stdout
        assert await provision(Settings(**known)) == [], "without the setting, the replicas stay"

        triggers = [
            t["metadata"] for found in objects if found["kind"] == "ScaledObject" for t in found["spec"]["triggers"]
        ]
        for trigger in triggers:
            lag = 1 if trigger["consumer"] == "upload" else 0
            wait_for(lambda trigger=trigger, lag=lag: lag_as_keda_reads_it(trigger) == lag, what=str(trigger))

        async with connect(Settings(**known)) as broker:

            async def is_on_every_server():
                copies = [stream.cluster for stream in await broker.js.streams_info()]
                copies.append((await broker.js.consumer_info("MODELYARD", "upload")).cluster)
                return all(sum(bool(peer.current) for peer in found.replicas or []) == 2 for found in copies)

            await eventually(is_on_every_server)
            servers[(await broker.js.stream_info("MODELYARD")).cluster.leader].stop()

            async def takes_an_event():
                with suppress(BrokerError):
                    await broker.events.append("a_v1", samples.uploaded())
                    return await broker.events.state("a_v1")

            assert (await eventually(takes_an_event)).due == "deploy"
