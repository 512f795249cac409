"""A Docker daemon in the sandbox. It can pull nothing, so it has only the images that are made here."""

import os

from tests.support.cluster import tools
from tests.support.cluster.daemons import Daemon, flags, run

ADDRESS = "unix:///run/docker.sock"


def container_programs():
    """The variables by which Debian's unpacked programs find each other and their libraries."""
    root = tools.CONTAINER_PROGRAMS.folder
    return {
        "PATH": f"{root}/usr/bin:{root}/usr/sbin:{os.environ['PATH']}",
        "LD_LIBRARY_PATH": f"{root}/usr/lib/x86_64-linux-gnu:{root}/lib/x86_64-linux-gnu",
    }


def docker(*arguments, **options):
    own = {"DOCKER_HOST": ADDRESS, "DOCKER_CONFIG": "/run/docker-client", "DOCKER_BUILDKIT": "1"}
    return run(tools.program("docker"), *arguments, environment=own, **options)


def docker_daemon(folder):
    options = flags(
        host=ADDRESS,
        config_file=folder / "daemon.json",
        iptables="false",
        ip_masq="false",
        oom_score_adjust=0,
        exec_opt="native.cgroupdriver=cgroupfs",
    )
    (folder / "daemon.json").write_text("{}")
    return Daemon(folder / "dockerd.log", tools.program("dockerd"), *options, environment=container_programs())
