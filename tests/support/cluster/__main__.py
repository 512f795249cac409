"""`python -m tests.support.cluster [PYTEST ARGUMENTS]` fetches what the tier needs and runs pytest in the sandbox.

With `--short` first, it leaves out the tests that need the built images, and fetches nothing for them. With `--fetch`
it only fetches, and with `--can-run-containers` its exit status says whether this machine can.
"""

import os
import platform
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from modelyard.settings import Settings
from modelyard_cli.stack import programs
from tests.support.cluster import tools

SANDBOX = str(Path(__file__).with_name("sandbox.sh"))


def obstacle():
    """Why this machine cannot make the sandbox, or None."""
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        return "the sandbox needs Linux on x86-64"
    if os.geteuid():
        return "the sandbox needs root"
    trial = subprocess.run([SANDBOX, "true"], capture_output=True, text=True, check=False)
    return f"this machine cannot make the sandbox: {trial.stderr.strip()}" if trial.returncode else None


def obstacle_to_containers():
    """Why the sandbox cannot run Docker and a node here, or None."""
    if not Path("/sys/fs/cgroup/memory/tasks").exists():
        return "containers in the sandbox need cgroups v1"
    if platform.freedesktop_os_release()["ID"] != "debian":
        return "containers in the sandbox need Debian's packages"
    return None


def fetch(is_short):
    for server in (programs.NATS, programs.MINIO):
        programs.obtain(server, Settings(), print)
    wanted = [tools.KUBERNETES]
    if not obstacle_to_containers():
        wanted += [tools.NATS] if is_short else tools.FOR_CONTAINERS
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(tools.Download.fetch, wanted))
    sys.stdout.flush()


def main(arguments):
    reason, is_short = obstacle(), arguments[:1] == ["--short"]
    if is_short:
        arguments = arguments[1:]
    if arguments == ["--can-run-containers"]:
        sys.exit(bool(reason or obstacle_to_containers()))
    if not reason:
        fetch(is_short)
    if arguments == ["--fetch"]:
        return
    pytest = [sys.executable, "-m", "pytest", "-m", "cluster and not images" if is_short else "cluster", *arguments]
    if reason:
        os.execve(sys.executable, pytest, os.environ | {"MODELYARD_TEST_NO_SANDBOX": reason})
    os.execve(
        SANDBOX, [SANDBOX, *pytest], os.environ | {"MODELYARD_TEST_NO_CONTAINERS": obstacle_to_containers() or ""}
    )


if __name__ == "__main__":
    main(sys.argv[1:])
