"""A cluster of one real node: scheduler, containerd, kubelet, kube-proxy and CoreDNS around a control plane."""

import json
import subprocess
from contextlib import ExitStack
from pathlib import Path

import yaml

from tests.support.cluster import images, tools
from tests.support.cluster.control_plane import ControlPlane
from tests.support.cluster.daemons import Daemon, flags, run
from tests.support.cluster.docker import ADDRESS as DOCKER
from tests.support.cluster.docker import container_programs

ADDRESS = "10.42.0.1"
"""The node's, and so where pods reach a server that a test runs."""
_PODS, _SERVICES, _BRIDGE = "10.42.0.0/24", "10.43.0.0/24", "pods"
_CONTAINERD = "/run/node/containerd.sock"


class Node:
    def __init__(self, folder):
        self.folder = folder
        self.control_plane = ControlPlane(folder, _SERVICES, ADDRESS)

    def __enter__(self):
        _make_network()
        _shadow_kernel_settings()
        with ExitStack() as stack:
            containerd = stack.enter_context(self._containerd())
            stack.enter_context(self.control_plane)
            containerd.until(Path(_CONTAINERD).exists)
            for daemon in (self._scheduler(), self._proxy(), self._dns()):
                stack.enter_context(daemon)
            stack.enter_context(self._kubelet()).until(self._takes_pods)
            self._running = stack.pop_all()
        return self

    def __exit__(self, *_):
        """Pods end with the sandbox."""
        self._running.close()

    def load(self, *names):
        """Copies images from the sandbox's Docker, with the one that holds each pod's namespaces."""
        saving = [tools.program("docker"), f"--host={DOCKER}", "save", images.base(), *names]
        with subprocess.Popen(saving, stdout=subprocess.PIPE) as save:
            ctr = [tools.program("ctr"), f"--address={_CONTAINERD}", "--namespace=k8s.io"]
            run(*ctr, "images", "import", "-", stdin=save.stdout)

    def _takes_pods(self):
        nodes = self.control_plane.kubectl.get("nodes")
        return nodes and not nodes[0]["spec"].get("taints")

    def _daemon(self, name, *arguments):
        return Daemon(self.folder / f"{name}.log", tools.program(name), *arguments, environment=container_programs())

    def _file(self, name, content):
        (self.folder / name).parent.mkdir(exist_ok=True)
        (self.folder / name).write_text(content)
        return self.folder / name

    def _containerd(self):
        addresses = {"type": "host-local", "subnet": _PODS}
        bridge = {"type": "bridge", "bridge": _BRIDGE, "isDefaultGateway": True, "hairpinMode": True, "ipam": addresses}
        network = self._file(
            "cni/pods.conflist", json.dumps({"cniVersion": "1.0.0", "name": "pods", "plugins": [bridge]})
        )
        config = f"""
            version = 2
            root = "/var/lib/node"
            state = "/run/node"
            grpc.address = "{_CONTAINERD}"
            disabled_plugins = ["io.containerd.internal.v1.opt", "io.containerd.snapshotter.v1.aufs"]

            [plugins."io.containerd.grpc.v1.cri"]
            sandbox_image = "{images.base()}"
            cni.bin_dir = "{tools.CONTAINER_PROGRAMS.folder}/usr/lib/cni"
            cni.conf_dir = "{network.parent}"
            # Root in a container or a small VM may lack what these need.
            restrict_oom_score_adj = true
            disable_apparmor = true
            disable_hugetlb_controller = true
        """
        return self._daemon("containerd", f"--config={self._file('containerd.toml', config)}")

    def _scheduler(self):
        options = flags(kubeconfig=self.control_plane.kubeconfig, secure_port=0, leader_elect="false")
        return self._daemon("kube-scheduler", *options)

    def _kubelet(self):
        config = {
            "apiVersion": "kubelet.config.k8s.io/v1beta1",
            "kind": "KubeletConfiguration",
            "address": ADDRESS,
            "containerRuntimeEndpoint": f"unix://{_CONTAINERD}",
            "clusterDNS": [ADDRESS],
            "clusterDomain": "cluster.local",
            # The API server has no client certificate with which to ask for logs.
            "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
            "authorization": {"mode": "AlwaysAllow"},
            "cgroupsPerQOS": False,
            "enforceNodeAllocatable": [],
            "failSwapOn": False,
            "oomScoreAdj": 0,
            "makeIPTablesUtilChains": False,
            # No image can be pulled again, and the machine's other work is no reason to evict.
            "imageGCHighThresholdPercent": 100,
            "evictionHard": {"memory.available": "50Mi"},
            "volumePluginDir": str(self.folder / "volume-plugins"),
        }
        file = self._file("kubelet.yaml", yaml.safe_dump(config))
        return self._daemon("kubelet", *flags(config=file, kubeconfig=self.control_plane.kubeconfig, node_ip=ADDRESS))

    def _proxy(self):
        # With zeros it leaves the machine's connection tracking as it is.
        zeros = ("conntrack_max_per_core", "conntrack_tcp_timeout_established", "conntrack_tcp_timeout_close_wait")
        options = flags(kubeconfig=self.control_plane.kubeconfig, proxy_mode="nftables", masquerade_all="true")
        return self._daemon("kube-proxy", *options, *flags(oom_score_adj=0, **dict.fromkeys(zeros, 0)))

    def _dns(self):
        config = f"""
            .:53 {{
                bind {ADDRESS}
                kubernetes cluster.local {{
                    kubeconfig {self.control_plane.kubeconfig} test
                }}
            }}
        """
        return self._daemon("coredns", "-conf", self._file("Corefile", config))


def _make_network():
    run("ip", "link", "add", _BRIDGE, "type", "bridge")
    run("ip", "address", "add", f"{ADDRESS}/24", "dev", _BRIDGE)
    run("ip", "link", "set", _BRIDGE, "up")
    # The tests' own packets need a route before kube-proxy's rules can redirect them.
    run("ip", "route", "add", _SERVICES, "dev", _BRIDGE)


def _shadow_kernel_settings():
    """kubelet would set these for the whole machine, and does not start when it cannot; so it finds them set."""
    wanted = {"vm/overcommit_memory": 1, "vm/panic_on_oom": 0, "kernel/panic": 10, "kernel/panic_on_oops": 1}
    wanted |= {"kernel/keys/root_maxkeys": 1_000_000, "kernel/keys/root_maxbytes": 25_000_000}
    for name, value in wanted.items():
        shadow = Path("/run", Path(name).name)
        shadow.write_text(f"{value}\n")
        run("mount", "--bind", shadow, f"/proc/sys/{name}")
