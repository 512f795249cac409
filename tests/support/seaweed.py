"""SeaweedFS, a second implementation of S3."""

import json
import socket

from modelyard.artifacts.probe import probe
from modelyard.artifacts.s3 import S3Access
from modelyard.errors import OperatorError
from modelyard.settings import Settings
from modelyard_cli.stack import programs
from modelyard_cli.stack.servers import Launch
from tests.support.ports import held_port
from tests.support.servers import Server

WEED = programs.Program("weed", "weed", "seaweedfs 4.18.*", None, "seaweedfs", "version")


class _WithWeed(Settings):
    weed: None = None


def seaweed_server(folder):
    ports = {name: held_port() for name in ("master", "volume", "filer", "s3")}
    identity = {"name": "test", "credentials": [{"accessKey": "test", "secretKey": "secret"}], "actions": ["Admin"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    command = [
        str(programs.obtain(WEED, _WithWeed())),
        "server",
        "-s3",
        f"-dir={folder}",
        f"-s3.config={folder}/s3.json",
    ]
    command += ["-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-s3.ip.bind=127.0.0.1", "-master.telemetry=false"]
    command += ["-volume.max=100", "-master.volumeSizeLimitMB=256", "-s3.port.iceberg=0"]
    for name, port in ports.items():
        command += [f"-{name}.port={port}", f"-{name}.port.grpc={held_port()}"]
    endpoint = f"http://127.0.0.1:{ports['s3']}"

    def answers():
        try:
            socket.create_connection(("127.0.0.1", ports["s3"]), 1).close()
            return probe(S3Access("warm-up", endpoint, None, "test", "secret", "path"), "start", write=True)
        except (OSError, OperatorError):
            return False

    settings = {
        "MODELYARD_S3_ENDPOINT": endpoint,
        "MODELYARD_S3_ACCESS_KEY": "test",
        "MODELYARD_S3_SECRET_KEY": "secret",
    }
    return Server(Launch("seaweedfs", command, {}, answers, settings), folder)
