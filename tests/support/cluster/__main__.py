"""`python -m tests.support.cluster [PYTEST ARGUMENTS]` fetches what the tier needs and runs pytest in the sandbox."""

import os
import platform
import subprocess
import sys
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


def main():
    pytest = [sys.executable, "-m", "pytest", *sys.argv[1:]]
    if reason := obstacle():
        os.execve(sys.executable, pytest, os.environ | {"MODELYARD_TEST_NO_SANDBOX": reason})
    for server in (programs.NATS, programs.MINIO):
        programs.obtain(server, Settings(), print)
    tools.fetch_kubernetes()
    sys.stdout.flush()
    os.execv(SANDBOX, [SANDBOX, *pytest])


if __name__ == "__main__":
    main()
