"""infra/Dockerfile, built and run by a real Docker daemon; and the integration tests on testcontainers."""

import json
import sys
import time

import pytest

from tests.support.cluster import images
from tests.support.cluster.daemons import run
from tests.support.cluster.docker import ADDRESS, docker
from tests.support.cluster.tools import REPOSITORY

pytestmark = [pytest.mark.usefixtures("dockerd"), pytest.mark.timeout(900)]

# As the chart runs them.
CONFINED = ["--rm", "--read-only", "--cap-drop=ALL", "--network=none", "--volume=/var/lib/modelyard", "--tmpfs=/tmp"]
SERVICES = {"slim": ["gateway", "deployer", "checker", "reaper", "arena", "evaluator"], "uploader": ["uploader"]}

LOOK_AROUND = """
import importlib, importlib.util, json, os, pathlib, sys
for name in sys.argv[1:]:
    importlib.import_module(name)
modules = [vars(module) for module in list(sys.modules.values())]
caches = [module["__cached__"] for module in modules if isinstance(module.get("__cached__"), str)]
pathlib.Path(os.environ["MODELYARD_HOME"], "written").touch()
print(json.dumps({
    "user": [os.getuid(), os.getgid()],
    "torch": bool(importlib.util.find_spec("torch")),
    "uncompiled": [path for path in caches if not os.path.exists(path)],
    "modules": len(caches),
}))
"""


@pytest.mark.parametrize("target", SERVICES)
def test_an_image_loads_its_services_from_bytecode_as_an_ordinary_user_and_only_the_uploaders_has_torch(target):
    modules = [f"modelyard_{service}.service" for service in SERVICES[target]]
    done = docker("run", *CONFINED, "--entrypoint=python", images.modelyard(target), "-c", LOOK_AROUND, *modules)
    seen = json.loads(done.stdout)
    assert seen.pop("modules") > 100
    assert seen == {"user": [2000, 0], "torch": target == "uploader", "uncompiled": []}


def test_the_slim_image_says_what_it_lacks_for_the_uploader():
    done = docker("run", *CONFINED, images.modelyard("slim"), "serve", "uploader", check=False)
    assert done.returncode == 1
    assert "modelyard[uploader]" in done.stderr


def test_the_integration_tests_pass_on_servers_in_containers(tmp_path):
    asked = {
        "MODELYARD_TEST_CONTAINERS": "1",
        "MODELYARD_TEST_NATS_IMAGE": images.nats(),
        "MODELYARD_TEST_MINIO_IMAGE": images.minio(),
        # Falling back to a local program would fail.
        "MODELYARD_NATS_SERVER": str(tmp_path / "missing"),
        "MODELYARD_MINIO": str(tmp_path / "missing"),
        "DOCKER_HOST": ADDRESS,
        # Its clean-up container cannot be pulled.
        "TESTCONTAINERS_RYUK_DISABLED": "true",
    }
    subset = [
        "tests/shared/broker/test_broker.py",
        "tests/shared/artifacts/test_store.py",
        "tests/shared/workers/test_loop.py::test_a_worker_outlasts_a_restart_of_nats",
    ]
    began = time.time()
    options = ["-k", "not seaweedfs", "--tb=short", f"--basetemp={tmp_path / 'inner'}", "-p", "no:cacheprovider"]
    run(sys.executable, "-m", "pytest", *options, *subset, environment=asked, cwd=REPOSITORY)

    started = docker("events", f"--since={began}", f"--until={time.time()}", "-f", "event=start", "--format={{.From}}")
    assert {images.nats(), images.minio()} <= set(started.stdout.split())
    assert not docker("ps", "--all", "--quiet", "--filter=label=org.testcontainers").stdout
