"""The chart, installed on the real node as an operator would, with MinIO in a pod as its store."""

import base64
import json
import secrets
import tempfile
import urllib.request

from modelyard import Client
from modelyard.artifacts.s3 import S3Access
from tests.support.chart import CHART, RELEASE
from tests.support.cluster import images, tools
from tests.support.cluster.daemons import run
from tests.support.cluster.kubectl import Helm, Kubectl
from tests.support.policies import policy
from tests.support.s3_listing import keys_in
from tests.support.waiting import wait_for

BUCKET = "modelyard"
# With the cores of a small machine shared by every pod, nothing is quick.
PATIENCE = 400


class Release:
    def __init__(self, node):
        self.namespace = node.control_plane.new_namespace()
        kubeconfig = node.control_plane.admin_kubeconfig(self.namespace)
        self.kubectl, self._helm = Kubectl(kubeconfig), Helm(kubeconfig)

    def install(self, values):
        """The node has to have the images that `values` names, and MinIO's."""
        self._start_store()
        self.kubectl.apply(*(_volume(f"{self.namespace}-{number}") for number in range(3)))
        own = {
            "s3.endpoint": "http://store:9000",
            "s3.bucket": BUCKET,
            "s3.secret": "store-writer",
            "engines.secret": "store-reader",
            "nats.bundled.storageClass": "local",
        }
        self._run_helm("install", *(f"--set={key}={value}" for key, value in own.items()), values=values)
        key = base64.b64decode(self.kubectl.get("secret", f"{RELEASE}-admin")["data"]["admin-key"]).decode()
        self.client = Client(f"http://{self._address(f'{RELEASE}-gateway')}:8750", key)
        self._wait_for_gateway()

    def upgrade(self, values):
        self._run_helm("upgrade", "--reuse-values", values=values)
        wait_for(lambda: not any("deletionTimestamp" in pod["metadata"] for pod in self.kubectl.get("pods")), PATIENCE)
        self._wait_for_gateway()

    def pods(self, component):
        return self.kubectl.get("pods", f"--selector=app.kubernetes.io/component={component}")

    def until(self, submission_id, **expected):
        """The record once it has these values."""
        watch = self.client.watch(submission_id)

        def reached():
            record = next(watch)
            if all(record[key] == value for key, value in expected.items()):
                return record
            assert record["status"] != "failed" or expected.get("status") == "torndown", record["error"]
            return None

        return wait_for(reached, PATIENCE, f"{expected} of {submission_id}")

    def remains(self):
        """What exists for any submission, in the cluster and in the bucket."""
        ours = "--selector=app.kubernetes.io/managed-by=modelyard"
        objects = self.kubectl("get", "deployments,replicasets,pods,services", ours, "--output=name").stdout.split()
        return objects + [key for key in keys_in(self._store) if "/probe/" not in key]

    def report(self):
        """For a failed test's output."""
        said = [self.kubectl("get", "pods", "--output=wide"), self.kubectl("events", "--types=Warning")]
        for pod in self.kubectl("get", "pods", "--output=name").stdout.split():
            said.append(self.kubectl("logs", pod, "--all-containers", "--prefix", "--tail=25", check=False))
        return "\n".join(done.stdout for done in said)

    def _run_helm(self, verb, *options, values):
        waiting = ["--wait", "--wait-for-jobs", f"--timeout={PATIENCE}s"]
        done = self._helm(verb, RELEASE, CHART, *options, *waiting, values=values, check=False)
        assert not done.returncode, f"{done.stderr}\n{self.report()}"

    def _wait_for_gateway(self):
        """kube-proxy routes to a pod a moment after it is ready."""
        wait_for(lambda: _answers(f"{self.client.url}/readyz"))

    def _address(self, service):
        return self.kubectl.get("service", service)["spec"]["clusterIP"]

    def _start_store(self):
        """With one user for the services and one for the engines, each under its published policy."""
        passwords = {"writer": secrets.token_hex(16), "reader": secrets.token_hex(16)}
        for user, password in passwords.items():
            keys = {"AWS_ACCESS_KEY_ID": user, "AWS_SECRET_ACCESS_KEY": password}
            self.kubectl.apply(
                {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": f"store-{user}"}, "stringData": keys}
            )
        root = secrets.token_hex(16)
        variables = ["ROOT_USER=owner", f"ROOT_PASSWORD={root}"]
        variables += ["UPDATE=off", "BROWSER=off", "CALLHOME_ENABLE=off"]
        options = [f"--image={images.minio()}", "--port=9000", "--expose", *(f"--env=MINIO_{v}" for v in variables)]
        self.kubectl("run", "store", *options, "--", "server", "/data", "--quiet")
        host = f"{self._address('store')}:9000"
        wait_for(lambda: _answers(f"http://{host}/minio/health/cluster"))
        self._store = S3Access(BUCKET, f"http://{host}", "us-east-1", "owner", root, "path")

        def admin(*arguments, **options):
            known = {"MC_HOST_store": f"http://owner:{root}@{host}", "MC_CONFIG_DIR": "/run/mc"}
            run(tools.program("mc"), "admin", *arguments, environment=known, **options)

        self._store.client().create_bucket(Bucket=BUCKET)
        for user, name in (("writer", "services"), ("reader", "engines")):
            admin("policy", "create", "store", name, "/dev/stdin", input=json.dumps(policy(name, BUCKET)))
            admin("user", "add", "store", user, passwords[user])
            admin("policy", "attach", "store", name, f"--user={user}")


def _answers(url):
    try:
        with urllib.request.urlopen(url, timeout=2):
            return True
    except OSError:
        return False


def _volume(name):
    anywhere = {"matchExpressions": [{"key": "kubernetes.io/hostname", "operator": "Exists"}]}
    spec = {
        "storageClassName": "local",
        "capacity": {"storage": "100Gi"},
        "accessModes": ["ReadWriteOnce"],
        "local": {"path": tempfile.mkdtemp(dir="/var/lib")},
        "nodeAffinity": {"required": {"nodeSelectorTerms": [anywhere]}},
    }
    return {"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": name}, "spec": spec}
