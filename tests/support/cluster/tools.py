"""What the tier needs from outside. It is fetched once into the tools folder, before the sandbox takes the network."""

import hashlib
import shutil
import sys
import tempfile
import tomllib
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from modelyard.settings import Settings
from modelyard.system.file_locks import locked
from tests.support.cluster.registries import from_conda_forge, from_debian, from_pypi

REPOSITORY = Path(__file__).parents[3]
PYTHON = "{}.{}".format(*sys.version_info)


@dataclass
class Download:
    name: str
    contents: list[str]
    fill: Callable[[list[str], Path], None]

    @cached_property
    def folder(self):
        """Named after its contents, so that a changed pin is fetched anew."""
        return (
            Settings().tools_dir / f"{self.name}-{hashlib.sha256(repr(tuple(self.contents)).encode()).hexdigest()[:8]}"
        )

    def fetch(self):
        with locked(self.folder.with_suffix(".lock")):
            if not self.folder.exists():
                print(f"Fetching {self.name}, once", flush=True)
                # Filled aside and renamed, so that an interruption leaves no half of it.
                with tempfile.TemporaryDirectory(dir=self.folder.parent) as scratch:
                    self.fill(self.contents, Path(scratch, "fetched"))
                    Path(scratch, "fetched").rename(self.folder)


def _root_file_system(packages, folder):
    """What the Dockerfile asks of a base image: sh, and a Python like this one with the libraries that wheels need."""
    from_debian(packages[1:], folder)
    from_conda_forge(packages[:1], folder / "usr" / "local", seen_as="/usr/local")
    # The interpreter is linked statically, and every byte is copied several times on its way to the node.
    for unused in folder.glob("usr/local/lib/libpython*"):
        unused.unlink()


def _wheels(_, folder):
    wanted = [
        f"{REPOSITORY}[uploader,deployer,checker,evaluator,reaper,arena,gateway,engine]",
        *_PROJECT["build-system"]["requires"],
    ]
    from_pypi(wanted, folder, _CONSTRAINTS)
    next(folder.glob("modelyard-*")).unlink()


def _model(contents, folder):
    from huggingface_hub import snapshot_download

    snapshot_download(contents[0], local_dir=folder, allow_patterns=contents[1:])
    shutil.rmtree(folder / ".cache")


_PROJECT = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())
_CONSTRAINTS = REPOSITORY / "constraints.txt"
_REQUIREMENTS = [_PROJECT["project"][key] for key in ("dependencies", "optional-dependencies")]

KUBERNETES = Download(
    "kubernetes",
    ["etcd==3.4.16", "kubernetes-server==1.34.3", "kubernetes-client==1.34.3", "kubernetes-helm==4.2.0"],
    from_conda_forge,
)
ADD_ONS = Download("add-ons", ["coredns==1.8.4", "minio-client==2025.08.13.08.35.41"], from_conda_forge)
# Debian's release is the pin: its mirrors keep one version of each package.
CONTAINER_PROGRAMS = Download(
    "containers",
    [
        *("docker.io", "containerd", "runc", "containernetworking-plugins", "nftables", "libdevmapper1.02.1"),
        *("libseccomp2", "libnftables1", "libnftnl11", "libmnl0", "libxtables12", "libjansson4", "libedit2"),
    ],
    from_debian,
)
# The chart needs a newer NATS than Debian 12's, and Debian 13's 2.10.27 sometimes leaves a server out of a new cluster.
NATS = Download("nats-forky", ["nats-server"], lambda packages, folder: from_debian(packages, folder, "forky"))
BASE = Download(
    "base-image",
    [
        *(f"python {PYTHON}.*", "busybox-static", "libc6", "libgcc-s1", "libstdc++6", "zlib1g"),
        # vLLM's CPU build loads libnuma and runs lscpu.
        *("libnuma1", "util-linux", "libsmartcols1"),
    ],
    _root_file_system,
)
WHEELS = Download("wheels", [PYTHON, repr(_REQUIREMENTS), _CONSTRAINTS.read_text()], _wheels)
MODEL = Download(
    "model",
    ["HuggingFaceTB/SmolLM2-135M-Instruct", "model.safetensors", "*config.json", "tokenizer.json", "special_*.json"],
    _model,
)
FOR_CONTAINERS = [WHEELS, CONTAINER_PROGRAMS, BASE, NATS, ADD_ONS, MODEL]


def program(name):
    folders = [KUBERNETES.folder / "bin", ADD_ONS.folder / "bin", *CONTAINER_PROGRAMS.folder.glob("usr/*bin")]
    found = shutil.which(name, path=":".join(map(str, folders)))
    assert found, f"{name} has not been fetched; run the tests with `python -m tests.support.cluster`"
    return found
