"""The Helm chart, rendered."""

from pathlib import Path

import yaml

from modelyard_cli.extras import SERVICES
from tests.support.cluster.kubectl import Helm, Kubectl

CHART = Path(__file__).parents[2] / "infra" / "helm" / "modelyard"
RELEASE = "yard"
IMAGES = {"images": {"slim": "example.com/modelyard:1", "uploader": "example.com/modelyard-uploader:1"}}


def render(helm, values=None, namespace="default", release=RELEASE):
    """Every object of the release."""
    done = helm("template", release, CHART, f"--namespace={namespace}", values=IMAGES | (values or {}))
    return [found for found in yaml.load_all(done.stdout, yaml.CSafeLoader) if found]


def one(objects, kind, component):
    [found] = [
        found
        for found in objects
        if (found["kind"], found["metadata"]["labels"]["app.kubernetes.io/component"]) == (kind, component)
    ]
    return found


def install_accounts(control_plane, namespace, values=None):
    """Only the service accounts and their roles. Gives a kubeconfig for each service, by its name."""
    admin = control_plane.admin_kubeconfig(namespace)
    objects = render(Helm(admin), values, namespace)
    Kubectl(admin).apply(*(found for found in objects if found["kind"] in ("ServiceAccount", "Role", "RoleBinding")))
    return {name: control_plane.account_kubeconfig(namespace, f"{RELEASE}-{name}") for name in SERVICES}
