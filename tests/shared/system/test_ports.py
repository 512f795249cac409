import socket
import subprocess
import sys
from contextlib import ExitStack

import pytest

from modelyard.errors import OperatorError
from modelyard.system import ports
from modelyard.system.ports import free_port


def test_processes_that_ask_together_get_different_ports():
    asking = "from modelyard.system.ports import free_port; print(*(free_port() for _ in range(150)))"
    children = [subprocess.Popen([sys.executable, "-c", asking], stdout=subprocess.PIPE) for _ in range(3)]
    given = [port for child in children for port in child.communicate()[0].split()]
    assert len(set(given)) == 450


def test_a_port_waits_for_its_server_while_others_take_any_port():
    given = [free_port() for _ in range(150)]
    with ExitStack() as others:
        for _ in range(500):
            others.enter_context(socket.create_server(("127.0.0.1", 0)))
        for port in given:
            with socket.create_server(("127.0.0.1", port)), socket.create_connection(("127.0.0.1", port)) as client:
                assert client.getpeername()[1] == port


def test_until_its_server_listens_a_port_refuses_connections():
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", free_port()))


def test_with_every_port_given_or_in_use_the_error_names_the_range(monkeypatch):
    port = free_port()
    monkeypatch.setattr(ports, "_PORTS", range(port, port + 1))
    with pytest.raises(OperatorError, match=f"from {port} to {port}"):
        free_port()
    with socket.create_server(("127.0.0.1", port)), pytest.raises(OperatorError) as caught:
        free_port()
    assert caught.value.code == "port_in_use"
