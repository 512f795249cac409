"""Finding `nats-server` and `minio`: a setting, PATH, the cache, or fetched once into the cache."""

import asyncio
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from modelyard.errors import OperatorError
from modelyard.settings import Settings
from modelyard.system.file_locks import locked


class Program(NamedTuple):
    name: str
    setting: str
    conda: str
    debian: str | None
    homebrew: str
    version_argument: str = "--version"


NATS = Program("nats-server", "nats_server", "nats-server >=2.9", "nats-server", "nats-server")
MINIO = Program("minio", "minio", "minio-server", None, "minio")


def locate(program: Program, settings: Settings) -> Path | None:
    """Without fetching anything."""
    chosen: Path | None = getattr(settings, program.setting)
    if chosen:
        if not (chosen.is_file() and os.access(chosen, os.X_OK)):
            variable = f"MODELYARD_{program.setting.upper()}"
            raise OperatorError("program_missing", f"{variable} is {chosen}, which is no program.", how_to_get(program))
        return chosen
    # Debian puts nats-server in sbin, which is not on a user's PATH.
    places = [os.environ.get("PATH", ""), "/usr/sbin", str(settings.tools_dir / program.name / "bin")]
    found = shutil.which(program.name, path=os.pathsep.join(places))
    return Path(found) if found else None


def obtain(program: Program, settings: Settings, say: Callable[[str], None] = lambda _: None) -> Path:
    if found := locate(program, settings):
        return found
    folder = settings.tools_dir / program.name
    causes = []
    with locked(settings.tools_dir / f"{program.name}.lock"):
        for source, fetch in (("conda-forge", _from_conda_forge), ("Debian", _from_debian)):
            if found := locate(program, settings):
                return found
            say(f"Fetching {program.name} from {source}, once")
            # Built aside and renamed, so that an interrupted fetch leaves no half of a program.
            with tempfile.TemporaryDirectory(dir=settings.tools_dir) as scratch:
                prefix = Path(scratch, "prefix")
                try:
                    fetch(program, prefix)
                    trial = [str(prefix / "bin" / program.name), program.version_argument]
                    subprocess.run(trial, check=True, capture_output=True)
                except Exception as error:
                    causes.append(f"{source}: {' '.join(str(error).split())[:200]}")
                else:
                    shutil.rmtree(folder, ignore_errors=True)
                    prefix.rename(folder)
                    return folder / "bin" / program.name
    message = f"{program.name} is not on PATH and could not be fetched ({'; '.join(causes)})."
    raise OperatorError("program_missing", message, how_to_get(program))


def how_to_get(program: Program) -> str:
    if sys.platform == "darwin":
        install = f"brew install {program.homebrew}"
    elif program.debian:
        install = f"sudo apt-get install {program.debian}"
    else:
        install = f"conda install -c conda-forge {program.conda}"
    return f"Run `{install}`, or set MODELYARD_{program.setting.upper()} to the program's path."


def _from_conda_forge(program: Program, prefix: Path) -> None:
    import rattler

    async def install() -> None:
        cache = prefix.parent / "cache"
        records = await rattler.solve(
            ["conda-forge"],
            [program.conda],
            gateway=rattler.Gateway(cache_dir=cache / "index"),
            virtual_packages=rattler.VirtualPackage.detect(),
        )
        await rattler.install(records, prefix, cache_dir=cache / "packages", show_progress=False)

    # In a thread, because the caller's may have an event loop running.
    with ThreadPoolExecutor(1) as pool:
        pool.submit(asyncio.run, asyncio.wait_for(install(), 300)).result()


def _from_debian(program: Program, prefix: Path) -> None:
    """Needs no root: apt gets private folders, and the package is only unpacked."""
    if program.debian is None or not shutil.which("apt-get"):
        raise LookupError("no such package here")
    scratch = prefix.parent
    (scratch / "lists" / "partial").mkdir(parents=True)
    apt = ["apt-get", "-qq", "-o", f"Dir::State::Lists={scratch / 'lists'}", "-o", f"Dir::Cache={scratch}"]
    # One unreachable source fails the update, although the package may come from another.
    subprocess.run([*apt, "update"], capture_output=True, timeout=300, check=False)
    download = subprocess.run(
        [*apt, "download", program.debian], cwd=scratch, capture_output=True, text=True, timeout=300, check=False
    )
    if download.returncode:
        raise LookupError(download.stderr)
    subprocess.run(["dpkg", "-x", next(scratch.glob("*.deb")), scratch / "unpacked"], check=True, capture_output=True)
    (prefix / "bin").mkdir(parents=True)
    next(scratch.glob(f"unpacked/usr/*bin/{program.name}")).rename(prefix / "bin" / program.name)
