"""NATS and MinIO in containers, through testcontainers."""

import dataclasses
import os
import secrets
import socket
from pathlib import Path

from testcontainers.core.container import DockerContainer

from modelyard.system.ports import free_port
from modelyard_cli.stack.servers import Launch, minio_launch
from tests.support.servers import Server
from tests.support.waiting import wait_for


class Container(Server):
    """`launch.command` is the image and its arguments. Data and port outlast a stop, as with a local program."""

    def __init__(self, launch, folder, inner_port, port):
        super().__init__(launch, folder)
        image, *arguments = launch.command
        self._container = DockerContainer(image, command=arguments)
        # `with_bind_ports` would listen on every interface.
        self._container.ports[str(inner_port)] = ("127.0.0.1", port)

    def start(self):
        self._container.get_wrapped_container().start()
        wait_for(self.launch.answers, what=f"{self.launch.name}; see {self.log}")
        return self

    def stop(self):
        self._container.get_wrapped_container().stop(timeout=0)

    def __enter__(self):
        self._container.with_envs(**self.launch.environment).start()
        try:
            return self.start()
        except BaseException:
            self.__exit__()
            raise

    def __exit__(self, *_):
        self.log.write_bytes(b"".join(self._container.get_logs()))
        self._container.stop()


def nats_container(folder):
    port, password = free_port(), secrets.token_hex(16)

    def greets():
        # Docker's proxy accepts connections before the server does.
        try:
            with socket.create_connection(("127.0.0.1", port), timeout=1) as connection:
                return connection.recv(4) == b"INFO"
        except OSError:
            return False

    image = os.environ.get("MODELYARD_TEST_NATS_IMAGE", "nats:2.11")
    command = [image, "--jetstream", "--store_dir=/data", "--user=modelyard", f"--pass={password}"]
    settings = {"MODELYARD_NATS_URL": f"nats://modelyard:{password}@127.0.0.1:{port}"}
    return Container(Launch("nats", command, {}, greets, settings), folder, 4222, port)


def minio_container(folder):
    port = free_port()
    image = os.environ.get("MODELYARD_TEST_MINIO_IMAGE", "minio/minio:RELEASE.2025-01-20T14-49-07Z")
    # Credentials, switches and the health check are those of the local program.
    local = minio_launch(Path("minio"), folder, port)
    return Container(dataclasses.replace(local, command=[image, "server", "/data", "--quiet"]), folder, 9000, port)
