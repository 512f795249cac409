"""Unpacking packages from conda-forge, Debian and PyPI into a folder. Nothing is installed on the machine."""

import asyncio
import platform
import sys
import tempfile
from pathlib import Path

import rattler

from tests.support.cluster.daemons import run


def from_conda_forge(packages, folder, seen_as=None):
    """`seen_as` is where the folder will be in an image."""

    async def install(cache):
        index = rattler.Gateway(cache_dir=cache / "index")
        found = await rattler.solve(["conda-forge"], packages, index, virtual_packages=rattler.VirtualPackage.detect())
        await rattler.install(found, folder, cache / "packages", show_progress=False, alternative_target_prefix=seen_as)

    with tempfile.TemporaryDirectory(dir=folder.parent) as cache:
        asyncio.run(install(Path(cache)))


def from_debian(packages, folder, release="bookworm"):
    """From the mirror that the machine itself uses."""
    own = platform.freedesktop_os_release()["VERSION_CODENAME"]
    sources = run("apt-get", "indextargets", "--no-release-info", "--format", "$(RELEASE) $(REPO_URI)").stdout
    mirror = next(line.split()[1] for line in sources.splitlines() if line.split()[0] == own)
    with tempfile.TemporaryDirectory(dir=folder.parent) as name:
        scratch = Path(name)
        (scratch / "lists" / "partial").mkdir(parents=True)
        keys = "/usr/share/keyrings/debian-archive-keyring.gpg"
        (scratch / "sources.list").write_text(f"deb [signed-by={keys}] {mirror} {release} main\n")
        private = {"Etc::SourceList": "sources.list", "Etc::SourceParts": "lists/partial", "State::Lists": "lists"}
        apt = ["apt-get", f"-oDir::Cache={scratch}", *(f"-oDir::{key}={scratch / to}" for key, to in private.items())]
        run(*apt, "update", "--error-on=any")
        run(*apt, "download", *packages, cwd=scratch)
        for package in scratch.glob("*.deb"):
            run("dpkg", "--extract", package, folder)


def from_pypi(requirements, folder, constraints):
    """As wheels, for this Python."""
    run(sys.executable, "-m", "pip", "wheel", f"--constraint={constraints}", f"--wheel-dir={folder}", *requirements)
