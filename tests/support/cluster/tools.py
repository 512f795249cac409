"""The tier's programs. They are fetched once into the tools folder, before the sandbox takes the network away."""

import asyncio
import hashlib
import shutil
import tempfile
from pathlib import Path

import rattler

from modelyard.runtimes.locks import locked
from modelyard.settings import Settings

KUBERNETES = ("etcd==3.4.16", "kubernetes-server==1.34.3", "kubernetes-client==1.34.3", "kubernetes-helm==4.2.0")


def folder_for(name, contents):
    """Named after what it holds, so that a changed pin is fetched anew."""
    return Settings().tools_dir / f"{name}-{hashlib.sha256(repr(contents).encode()).hexdigest()[:8]}"


def fetch_once(folder, fetch):
    """`fetch` fills a folder that is then renamed, so that an interruption leaves no half of it."""
    with locked(folder.with_suffix(".lock")):
        if not folder.exists():
            print(f"Fetching {folder.name}, once", flush=True)
            with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
                fetch(Path(scratch, "fetched"))
                Path(scratch, "fetched").rename(folder)


def from_conda_forge(packages, prefix):
    async def install():
        cache = prefix.parent / "cache"
        index = rattler.Gateway(cache_dir=cache / "index")
        found = await rattler.solve(["conda-forge"], packages, index, virtual_packages=rattler.VirtualPackage.detect())
        await rattler.install(found, prefix, cache_dir=cache / "packages", show_progress=False)

    asyncio.run(install())


def fetch_kubernetes():
    fetch_once(folder_for("kubernetes", KUBERNETES), lambda prefix: from_conda_forge(KUBERNETES, prefix))


def program(name):
    found = shutil.which(name, path=folder_for("kubernetes", KUBERNETES) / "bin")
    assert found, f"{name} has not been fetched; run the tests with `python -m tests.support.cluster`"
    return found
