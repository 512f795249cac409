"""Free ports on loopback."""

import errno
import secrets
import socket
from itertools import chain

from modelyard.errors import OperatorError

_LOOPBACK = "127.0.0.1"
# Below those that Linux and macOS give to outgoing connections and to servers that ask for any port.
_PORTS = range(20000, 26000)


def is_free(port: int, host: str = _LOOPBACK) -> bool:
    try:
        socket.create_server((host, port)).close()
    except OSError:
        return False
    return True


def free_port() -> int:
    """A port for a server that has yet to start, and that sets SO_REUSEADDR, as servers do."""
    first = secrets.randbelow(len(_PORTS))
    for port in chain(_PORTS[first:], _PORTS[:first]):
        if _reserve(port):
            return port
    message = f"Every port from {_PORTS[0]} to {_PORTS[-1]} is in use."
    raise OperatorError("port_in_use", message, "Stop what holds them, or try again in a minute.")


def _reserve(port: int) -> bool:
    """Leaves the port in TIME_WAIT, so that no process's `free_port` gives it again while its server starts.

    That state lasts a minute on Linux, and refuses only a bind without SO_REUSEADDR, such as this one.
    """
    with socket.socket() as listener:
        try:
            listener.bind((_LOOPBACK, port))
        except OSError as error:
            if error.errno in (errno.EADDRINUSE, errno.EACCES):
                return False
            raise
        # Linux lets the server in only if the waiting socket has the option too.
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.listen()
        with socket.create_connection((_LOOPBACK, port)):
            # The side that closes first is the one that waits.
            listener.accept()[0].close()
    return True
