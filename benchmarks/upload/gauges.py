"""Measuring a process tree's memory and a folder's size, and slowing a link."""

import socket
import socketserver
import threading
import time
from contextlib import contextmanager, suppress

import psutil


class Peaks:
    """Sampled while the block runs. Memory is the tree's PSS, which counts a page once however many share it."""

    def __init__(self, pid, folder):
        self.memory = self.disk = 0
        self._process = psutil.Process(pid)
        self._folder = folder
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._sample)

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._stop.set()
        self._thread.join()

    def _sample(self):
        cost = 0
        # Reading PSS costs more the larger the process; no side is to lose more than a thirtieth of a core to it.
        while not self._stop.wait(max(0.15, 30 * cost)):
            started = time.thread_time()
            with suppress(psutil.Error, OSError):
                found = [process.memory_full_info() for process in (self._process, *self._process.children(True))]
                # Only Linux has PSS.
                self.memory = max(self.memory, sum(getattr(info, "pss", info.rss) for info in found))
                self.disk = max(self.disk, sum(file.stat().st_size for file in self._folder.rglob("*")))
            cost = time.thread_time() - started


@contextmanager
def throttled(port, link_of):
    """The URL of a proxy for that loopback port. What a connection sends goes at the rate of `link_of()`."""

    def pump(source, target, carry):
        with suppress(OSError):
            while data := source.recv(2**20):
                carry(len(data))
                target.sendall(data)
            target.shutdown(socket.SHUT_WR)

    class Handler(socketserver.BaseRequestHandler):
        def handle(self):
            with socket.create_connection(("127.0.0.1", port)) as store:
                for end in (store, self.request):
                    end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                back = threading.Thread(target=pump, args=(store, self.request, lambda _: None), daemon=True)
                back.start()
                pump(self.request, store, link_of().carry)
                back.join()

    class Server(socketserver.ThreadingTCPServer):
        daemon_threads = True
        request_queue_size = 128

    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_address[1]}"
        finally:
            server.shutdown()
