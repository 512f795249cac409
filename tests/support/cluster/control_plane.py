"""A real etcd, kube-apiserver and kube-controller-manager, with RBAC."""

import gzip
import secrets
import shutil
import ssl
import tempfile
import urllib.request
from contextlib import ExitStack

import yaml

from modelyard.settings.home import write_private
from modelyard.system.ports import free_port
from tests.support.cluster.daemons import Daemon, flags, run
from tests.support.cluster.kubectl import Kubectl
from tests.support.cluster.tools import program


class ControlPlane:
    def __init__(self, folder, service_range, address="127.0.0.1"):
        self.folder, self.service_range, self.address = folder, service_range, address
        self._port, self._token = free_port(), secrets.token_hex(16)
        self.url = f"https://{address}:{self._port}"
        # The API server writes it at its first start.
        self.certificate = folder / "certificates" / "apiserver.crt"
        self.kubeconfig = self.admin_kubeconfig("default")
        self.kubectl = Kubectl(self.kubeconfig)

    def __enter__(self):
        with ExitStack() as stack:
            # In the sandbox this is memory, where etcd's syncs cost nothing.
            data = tempfile.mkdtemp(dir="/var/lib")
            stack.callback(shutil.rmtree, data)
            store, key = f"http://127.0.0.1:{free_port()}", self.folder / "accounts.key"
            run("openssl", "genrsa", "-out", key, "2048")
            stack.enter_context(self._etcd(data, store))
            self._api_server, self._controllers = self._new_api_server(store, key), self._new_controllers(key)
            stack.callback(self.stop_api_server)
            self.start_api_server()
            self._running = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._running.close()

    def stop_api_server(self):
        """kill -9. The controllers go with it, because they would come back only after a long backoff."""
        self._controllers.stop()
        self._api_server.stop()

    def start_api_server(self):
        self._api_server.start().until(self._ready)
        self._controllers.start()

    def new_namespace(self, name=None):
        """Returns once pods can be made in it."""
        name = name or f"test-{secrets.token_hex(4)}"
        self.kubectl("create", "namespace", name)
        self._controllers.until(lambda: self.kubectl.get("serviceaccounts", f"--namespace={name}"))
        return name

    def install_crds(self, files):
        for file in files:
            self.kubectl("create", "--filename=-", input=gzip.decompress(file.read_bytes()).decode())
        # Not `kubectl wait`, which fails on a definition that has no conditions yet.
        for name in self.kubectl("get", "customresourcedefinitions", "--output=name").stdout.split():
            self._api_server.until(
                lambda name=name: not self.kubectl("get", name.split("/")[1], check=False).returncode
            )
        # A running garbage collector learns of new kinds only every 30 seconds.
        self._controllers.stop()
        self._controllers.start()

    def admin_kubeconfig(self, namespace):
        return self._kubeconfig(f"{namespace}.admin", namespace, self._token)

    def account_kubeconfig(self, namespace, account):
        """With the rights of a ServiceAccount that exists."""
        token = self.kubectl("create", "token", account, f"--namespace={namespace}").stdout.strip()
        return self._kubeconfig(f"{namespace}.account.{account}", namespace, token)

    def _kubeconfig(self, name, namespace, token):
        cluster = {"server": self.url, "certificate-authority": str(self.certificate)}
        content = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "test", "user": {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test", "namespace": namespace}}],
            "current-context": "test",
        }
        path = self.folder / f"{name}.kubeconfig"
        write_private(path, yaml.safe_dump(content))
        return path

    def _ready(self):
        request = urllib.request.Request(f"{self.url}/readyz", headers={"Authorization": f"Bearer {self._token}"})
        try:
            with urllib.request.urlopen(
                request, context=ssl.create_default_context(cafile=self.certificate), timeout=5
            ):
                return True
        except OSError:
            return False

    def _etcd(self, data, url):
        peers = f"http://127.0.0.1:{free_port()}"
        options = flags(data_dir=data, listen_client_urls=url, advertise_client_urls=url, listen_peer_urls=peers)
        return Daemon(self.folder / "etcd.log", program("etcd"), *options)

    def _new_api_server(self, store, key):
        write_private(self.folder / "tokens.csv", f"{self._token},admin,admin,system:masters\n")
        options = flags(
            etcd_servers=store,
            bind_address=self.address,
            advertise_address=self.address,
            secure_port=self._port,
            cert_dir=self.certificate.parent,
            # The Service `kubernetes` may not point at loopback.
            endpoint_reconciler_type="none" if self.address == "127.0.0.1" else "lease",
            service_cluster_ip_range=self.service_range,
            authorization_mode="RBAC",
            token_auth_file=self.folder / "tokens.csv",
            service_account_issuer="https://kubernetes.default.svc",
            service_account_key_file=key,
            service_account_signing_key_file=key,
            kubelet_preferred_address_types="InternalIP",
        )
        return Daemon(self.folder / "kube-apiserver.log", program("kube-apiserver"), *options)

    def _new_controllers(self, key):
        options = flags(
            kubeconfig=self.kubeconfig,
            secure_port=0,
            leader_elect="false",
            root_ca_file=self.certificate,
            service_account_private_key_file=key,
            flex_volume_plugin_dir=self.folder / "volume-plugins",
            kube_api_qps=200,
            kube_api_burst=400,
        )
        return Daemon(self.folder / "kube-controller-manager.log", program("kube-controller-manager"), *options)
