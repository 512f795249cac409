"""How NATS and MinIO are started: on loopback, with generated credentials, and telling nobody about it."""

import json
import os
import re
import secrets
import socket
import subprocess
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from http.client import HTTPConnection, HTTPException
from pathlib import Path

from modelyard.settings.home import write_private


@dataclass(frozen=True)
class Launch:
    name: str
    command: list[str]
    environment: dict[str, str] = field(default_factory=dict, repr=False)
    answers: Callable[[], bool] = lambda: True
    settings: dict[str, str] = field(default_factory=dict, repr=False)
    """The variables by which services find it."""


@cache
def nats_version(program: Path) -> tuple[int, ...]:
    said = subprocess.run([program, "--version"], capture_output=True, text=True, check=False).stdout
    match = re.search(r"(\d+)\.(\d+)\.(\d+)", said)
    return tuple(map(int, match.groups())) if match else ()


def nats_launch(program: Path, folder: Path, port: int) -> Launch:
    # The letter keeps NATS's configuration parser from taking the password for a number.
    password = "p" + secrets.token_hex(16)
    # NATS acknowledges at once and by default syncs every two minutes. Before 2.10 that cannot be changed.
    sync = "sync_interval: always" if nats_version(program) >= (2, 10) else ""
    config = folder / "nats.conf"
    write_private(
        config,
        f"listen: 127.0.0.1:{port}\n"
        f'authorization {{ user: modelyard, password: "{password}" }}\n'
        f"jetstream {{\n store_dir: {json.dumps(str(folder), ensure_ascii=False)}\n {sync}\n}}\n",
    )

    def answers() -> bool:
        try:
            with socket.create_connection(("127.0.0.1", port), timeout=1) as connection:
                return connection.recv(4) == b"INFO"
        except OSError:
            return False

    url = f"nats://modelyard:{password}@127.0.0.1:{port}"
    return Launch("nats", [str(program), "-c", str(config)], {}, answers, {"MODELYARD_NATS_URL": url})


def minio_launch(program: Path, folder: Path, port: int) -> Launch:
    password = secrets.token_hex(16)
    (folder / "data").mkdir(parents=True, exist_ok=True)
    command = [str(program), "server", str(folder / "data"), "--address", f"127.0.0.1:{port}", "--quiet"]
    environment = {
        "MINIO_ROOT_USER": "modelyard",
        "MINIO_ROOT_PASSWORD": password,
        "MINIO_UPDATE": "off",
        "MINIO_BROWSER": "off",
        "MINIO_CALLHOME_ENABLE": "off",
    }
    settings = {
        "MODELYARD_S3_ENDPOINT": f"http://127.0.0.1:{port}",
        "MODELYARD_S3_ACCESS_KEY": "modelyard",
        "MODELYARD_S3_SECRET_KEY": password,
        "MODELYARD_S3_ADDRESSING": "path",
        "MODELYARD_S3_REGION": "us-east-1",
        # A proxy in the environment is for the Hub, and cannot reach this machine's loopback.
        "no_proxy": ",".join(filter(None, [os.environ.get("no_proxy") or os.environ.get("NO_PROXY"), "127.0.0.1"])),
    }
    return Launch(
        "minio",
        [*command, "--certs-dir", str(folder / "certs")],
        environment,
        lambda: _minio_answers(port),
        settings,
    )


def _minio_answers(port: int) -> bool:
    connection = HTTPConnection("127.0.0.1", port, timeout=2)
    try:
        connection.request("GET", "/minio/health/cluster")
        return connection.getresponse().status == 200
    except (OSError, HTTPException):
        return False
    finally:
        connection.close()
