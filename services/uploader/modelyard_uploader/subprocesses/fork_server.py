"""The fork server: it imports torch and transformers once, and forks a child for each request.

Each request brings two sockets. The child serves calls on the first. On the second, the status socket, the server sends
one byte once the child exists, and its exit code when it ends. If the service closes that socket, the child is killed.

multiprocessing's fork server does not suit: it imports `__main__` again, and its children outlive a killed service.
"""

import gc
import os
import selectors
import signal
import socket
import sys
import threading
import traceback
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from modelyard_uploader.subprocesses import channel, tasks


def main(control: socket.socket) -> NoReturn:
    # Importing torch and transformers makes millions of lasting objects, which the collector would scan over and over.
    gc.disable()
    tasks.warm_up()
    # Otherwise each child's first collection writes to every page that it shares with us.
    gc.freeze()
    gc.enable()
    woken, wake = socket.socketpair()
    wake.setblocking(False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    signal.set_wakeup_fd(wake.fileno())
    lifeline, held = socket.socketpair()
    status_sockets: dict[int, socket.socket] = {}
    # Not kqueue, whose descriptor a forked child does not inherit.
    selector = selectors.PollSelector()
    selector.register(control, selectors.EVENT_READ)
    selector.register(woken, selectors.EVENT_READ)
    while True:
        key, _ = selector.select()[0]
        if key.fileobj is woken:
            woken.recv(4096)
            _report_exits(status_sockets, selector)
        elif key.fileobj is control:
            message, descriptors, _, _ = socket.recv_fds(control, 1, 2)
            if not message:
                os.killpg(0, signal.SIGKILL)
            calls, status_socket = (socket.socket(fileno=descriptor) for descriptor in descriptors)
            if (pid := os.fork()) == 0:
                _run_child(calls, lifeline, [control, woken, wake, held, status_socket, *status_sockets.values()])
            calls.close()
            with suppress(OSError):
                status_socket.sendall(b"+")
            status_sockets[pid] = status_socket
            selector.register(status_socket, selectors.EVENT_READ, pid)
        else:
            selector.unregister(key.fileobj)
            os.kill(key.data, signal.SIGKILL)


def _report_exits(status_sockets: dict[int, socket.socket], selector: selectors.BaseSelector) -> None:
    for pid in list(status_sockets):
        ended, status = os.waitpid(pid, os.WNOHANG)
        if ended:
            with status_sockets.pop(pid) as status_socket:
                with suppress(KeyError):
                    selector.unregister(status_socket)
                with suppress(OSError):
                    status_socket.sendall(b"%d" % os.waitstatus_to_exitcode(status))


def _run_child(calls: socket.socket, lifeline: socket.socket, parents_sockets: list[socket.socket]) -> NoReturn:
    def end_with_parent() -> None:
        lifeline.recv(1)
        os._exit(1)

    try:
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        for inherited in parents_sockets:
            inherited.close()
        threading.Thread(target=end_with_parent, daemon=True).start()
        # When memory runs out, Linux should kill this process rather than the service.
        with suppress(OSError):
            Path("/proc/self/oom_score_adj").write_text("1000")
        channel.serve(calls)
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


if __name__ == "__main__":
    main(socket.socket(fileno=int(sys.argv[1])))
