"""Ports that are bound from the moment they are chosen until the test ends."""

import socket
import sys

from modelyard.system.ports import free_port

_held = []


def held_port():
    """A port that refuses connections until a server listens on it, and again after that server stops.

    `free_port` reserves a port for a minute, which a slow start or a restart can outlast. This one stays bound to a
    socket that never listens. Linux lets a server with SO_REUSEADDR share it; other systems get only the minute.
    """
    port = free_port()
    if sys.platform == "linux":
        holder = socket.socket()
        _held.append(holder)
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", port))
    return port


def release_ports():
    while _held:
        _held.pop().close()
