"""The container that fetches adapters, as a process: the manifest's command, with a folder and a loopback address."""

import os
import socket
import subprocess
import sys

from tests.support.waiting import wait_for


def start_fetcher(container, folder, host, port, engine_url, variables):
    """`variables` stand for the pod's Secret."""
    python, *program, installation, _, _, _, _ = container["command"]
    assert python == "python"
    own = {one["name"]: one["value"] for one in container["env"] if "value" in one}
    others = {name: value for name, value in os.environ.items() if not name.startswith(("MODELYARD_", "AWS_"))}
    command = [sys.executable, *program, installation, str(folder), host, str(port), engine_url]
    process = subprocess.Popen(command, env=others | own | variables)

    def listens():
        assert process.poll() is None
        with socket.socket() as probe:
            return probe.connect_ex((host, port)) == 0

    try:
        wait_for(listens)
    except BaseException:
        process.kill()
        raise
    return process


def keys_of(access):
    return {"AWS_ACCESS_KEY_ID": access.access_key, "AWS_SECRET_ACCESS_KEY": access.secret_key}
