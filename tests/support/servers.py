"""Real NATS and MinIO servers: as the one-machine stack starts them or, with MODELYARD_TEST_CONTAINERS, in Docker."""

import os
import re
import subprocess
from dataclasses import replace

from modelyard.settings import Settings
from modelyard_cli.stack import programs
from modelyard_cli.stack.servers import minio_launch, nats_launch
from tests.support.ports import held_port
from tests.support.waiting import wait_for


class Server:
    def __init__(self, launch, folder):
        self.launch = launch
        self.log = folder / f"{launch.name}.log"
        self.process = None

    @property
    def variables(self):
        return self.launch.settings

    @property
    def settings(self):
        """As keyword arguments for `Settings`."""
        prefix = "MODELYARD_"
        return {key.removeprefix(prefix).lower(): value for key, value in self.variables.items() if prefix in key}

    def start(self):
        with self.log.open("ab") as log:
            environment = os.environ | self.launch.environment
            self.process = subprocess.Popen(self.launch.command, env=environment, stdout=log, stderr=log)
        wait_for(self.launch.answers, what=f"{self.launch.name}; see {self.log}")
        return self

    def stop(self):
        self.process.kill()
        self.process.wait()

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.stop()


def nats_server(folder):
    if os.environ.get("MODELYARD_TEST_CONTAINERS"):
        from tests.support.containers import nats_container

        return nats_container(folder)
    return Server(nats_launch(programs.obtain(programs.NATS, Settings()), folder, held_port()), folder)


def nats_cluster(folder, nodes, program=None):
    """Servers that are yet to be started, each named as its cluster knows it."""
    program, routes = program or programs.obtain(programs.NATS, Settings()), [held_port() for _ in range(nodes)]
    servers = []
    for number, route in enumerate(routes):
        name = f"nats-{number}"
        launch = nats_launch(program, folder / name, held_port())
        others = ", ".join(f"nats://127.0.0.1:{port}" for port in routes if port != route)
        with (folder / name / "nats.conf").open("r+") as config:
            # One password for all: clients move between them.
            password = re.search('password: "(.*?)"', text := config.read())[1]
            config.seek(0)
            config.write(text.replace(password, "p" * len(password)) + f"server_name: {name}\n")
            config.write(f"cluster {{ name: test, listen: 127.0.0.1:{route}, routes: [{others}] }}\n" * (nodes > 1))
        settings = {key: url.replace(password, "p" * len(password)) for key, url in launch.settings.items()}
        servers.append(Server(replace(launch, name=name, settings=settings), folder))
    return servers


def minio_server(folder):
    if os.environ.get("MODELYARD_TEST_CONTAINERS"):
        from tests.support.containers import minio_container

        return minio_container(folder)
    return Server(minio_launch(programs.obtain(programs.MINIO, Settings()), folder, held_port()), folder)
