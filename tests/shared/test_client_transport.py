"""The client against a server that does not answer as a gateway does."""

import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from modelyard import Client, ModelyardError


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.paths.append(self.path)
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.wfile.write(self.server.answer)

    do_POST = do_GET


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.paths, server.answer = [], b"HTTP/1.0 200 OK\r\n\r\n{}"
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        (b"HTTP/1.0 307 Moved\r\nLocation: /elsewhere\r\n\r\n", "it answered 307"),
        (b"HTTP/1.0 502 Bad Gateway\r\n\r\n<html>", "it answered 502"),
        (b"HTTP/1.0 200 OK\r\n\r\n<html>", "not JSON"),
        (b"HTTP/1.0 200 OK\r\nContent-Length: 9\r\n\r\n{", "closed connection"),
        (b"", "disconnected"),
    ],
)
def test_a_strange_answer_is_named_and_no_redirect_is_followed(server, answer, cause):
    server.answer = answer
    with pytest.raises(ModelyardError, match=cause) as caught:
        Client(server.url, "key").ready()
    assert (caught.value.code, server.paths) == ("gateway_unreachable", ["/readyz"])


def test_a_stream_without_its_last_line_is_an_error(server):
    server.answer = b'HTTP/1.0 200 OK\r\n\r\ndata: {"n": 1}\n\n'
    chunks = Client(server.url, "key").stream({})
    assert next(chunks) == {"n": 1}
    with pytest.raises(ModelyardError, match="cut off"):
        next(chunks)


def test_an_empty_key_is_sent_and_dots_in_an_id_do_not_change_the_route(server):
    Client(server.url, "").record("..")
    assert server.paths == ["/models/%2E%2E"]


def test_a_proxy_is_used_for_other_machines_only(server, monkeypatch):
    monkeypatch.setenv("http_proxy", server.url.removeprefix("http://"))
    monkeypatch.setenv("all_proxy", server.url.replace("http", "socks5"))
    monkeypatch.setenv("no_proxy", "other.test")
    Client("http://gateway.test", "key").ready()
    Client(server.url, "key").ready()
    assert server.paths == ["http://gateway.test/readyz", "/readyz"]
