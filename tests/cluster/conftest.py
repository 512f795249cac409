import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.cluster import images
from tests.support.cluster.control_plane import ControlPlane
from tests.support.cluster.daemons import run
from tests.support.cluster.docker import docker, docker_daemon
from tests.support.cluster.kubectl import Helm, Kubectl
from tests.support.cluster.node import Node
from tests.support.cluster.services import Cluster


def uses(item, fixture):
    return fixture in getattr(item, "fixturenames", ())


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if uses(item, "sandbox"):
            item.add_marker(pytest.mark.cluster)
        if uses(item, "dockerd"):
            item.add_marker(pytest.mark.images)
    # The node goes last, because its pods run until the sandbox ends.
    items.sort(key=lambda item: (uses(item, "node"), uses(item, "dockerd")))


@pytest.fixture(scope="session")
def sandbox():
    if not os.environ.get("MODELYARD_TEST_SANDBOX"):
        pytest.skip(os.environ.get("MODELYARD_TEST_NO_SANDBOX", "not in the sandbox; `make test-cluster` makes one"))


@pytest.fixture(scope="session")
def control_plane(sandbox, tmp_path_factory):
    """It has no node, so tests set the status of pods, and a stand-in for one can listen on its Service's address."""
    # Each pytest worker has its own, and they share one network.
    worker = os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw")
    with ControlPlane(tmp_path_factory.mktemp("control-plane"), f"10.96.{worker}.0/24") as started:
        run("ip", "route", "replace", "local", started.service_range, "dev", "lo")
        yield started


@pytest.fixture(scope="session")
def crds(sandbox, outside_data, control_plane):
    """KServe's and KEDA's schemas, without their controllers."""
    control_plane.install_crds(sorted(outside_data.glob("crds/*.yaml.gz")))


@pytest.fixture
def namespace(control_plane):
    name = control_plane.new_namespace()
    yield name
    control_plane.kubectl("delete", "namespace", name, "--wait=false", "--ignore-not-found")


@pytest.fixture
def kubeconfig(control_plane, namespace):
    """An admin's, whose current namespace is the test's."""
    return control_plane.admin_kubeconfig(namespace)


@pytest.fixture
def kubectl(kubeconfig):
    return Kubectl(kubeconfig)


@pytest.fixture
def helm(kubeconfig):
    return Helm(kubeconfig)


@pytest.fixture
def runtime():
    return "kubernetes"


@pytest.fixture
def cluster(request, installation, control_plane, namespace, kubectl, runtime):
    if runtime == "kserve":
        request.getfixturevalue("crds")
    made = Cluster(installation, control_plane, namespace, kubectl, runtime)
    yield made
    made.close()


@pytest.fixture(scope="session", autouse=True)
def image_builds(request, tmp_path_factory):
    """They take minutes, so they go on behind the tests that need no image. None where there will be none."""
    possible = os.environ.get("MODELYARD_TEST_SANDBOX") and not os.environ.get("MODELYARD_TEST_NO_CONTAINERS")
    if not (possible and any(uses(item, "dockerd") for item in request.session.items)):
        yield None
        return
    with ThreadPoolExecutor(1) as pool, docker_daemon(tmp_path_factory.mktemp("docker")) as daemon:

        def build():
            daemon.until(lambda: not docker("version", check=False).returncode)
            return images.modelyard("slim"), images.modelyard("uploader")

        yield pool.submit(build)


@pytest.fixture(scope="session")
def dockerd(sandbox, image_builds):
    """Docker runs, and has Modelyard's images."""
    if image_builds is None:
        pytest.skip(os.environ["MODELYARD_TEST_NO_CONTAINERS"])
    image_builds.result()


@pytest.fixture(scope="session")
def node(dockerd, tmp_path_factory):
    """With a control plane of its own."""
    with Node(tmp_path_factory.mktemp("node")) as started:
        yield started
