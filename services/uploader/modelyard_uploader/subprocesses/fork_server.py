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
    tasks.warm_up()
    # Otherwise each child's first collection writes to every page that it shares with us.
    gc.freeze()
    woken, wake = socket.socketpair()
    wake.setblocking(False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    signal.set_wakeup_fd(wake.fileno())
    lifeline, held = socket.socketpair()
    leashes: dict[int, socket.socket] = {}
    # Not kqueue, whose descriptor a forked child does not inherit.
    selector = selectors.PollSelector()
    selector.register(control, selectors.EVENT_READ)
    selector.register(woken, selectors.EVENT_READ)
    while True:
        key, _ = selector.select()[0]
        if key.fileobj is woken:
            woken.recv(4096)
            _report_exits(leashes, selector)
        elif key.fileobj is control:
            message, descriptors, _, _ = socket.recv_fds(control, 1, 2)
            if not message:
                os.killpg(0, signal.SIGKILL)
            calls, leash = (socket.socket(fileno=descriptor) for descriptor in descriptors)
            if (pid := os.fork()) == 0:
                _be_child(calls, lifeline, [control, woken, wake, held, leash, *leashes.values()])
            calls.close()
            with suppress(OSError):
                leash.sendall(b"+")
            leashes[pid] = leash
            selector.register(leash, selectors.EVENT_READ, pid)
        else:
            selector.unregister(key.fileobj)
            os.kill(key.data, signal.SIGKILL)


def _report_exits(leashes: dict[int, socket.socket], selector: selectors.BaseSelector) -> None:
    for pid in list(leashes):
        ended, status = os.waitpid(pid, os.WNOHANG)
        if ended:
            with leashes.pop(pid) as leash:
                with suppress(KeyError):
                    selector.unregister(leash)
                with suppress(OSError):
                    leash.sendall(b"%d" % os.waitstatus_to_exitcode(status))


def _be_child(calls: socket.socket, lifeline: socket.socket, not_ours: list[socket.socket]) -> NoReturn:
    def end_with_parent() -> None:
        lifeline.recv(1)
        os._exit(1)

    try:
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        for inherited in not_ours:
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
