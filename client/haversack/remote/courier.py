"""A small process that talks to the server for a job, so that the job never has to wait for it.

Threads in the job would not do. gRPC's threads do not survive the forks of a `DataLoader`, and
solving beside a late server would take the GIL from the training loop. The job only puts errands
on a queue. The courier starts at the first one, and ends when the job closes its socket or dies.
"""

from __future__ import annotations

import _thread
import contextlib
import fcntl
import itertools
import os
import queue
import socket
import sys
import threading
import time
import weakref
from collections.abc import Callable
from pathlib import Path

from haversack.remote import adoption, credentials, errands, sigterm
from haversack.remote.errands import Address, Answer, Errand, ServerCall

# It forks at once, so that a script which waits for its children never meets this one.
# Only a job that is process 1 adopts it again: see `adoption`.
_CODE = f"""
import os, sys
os.closerange({errands.SIGTERM_DESCRIPTOR + 1}, min(os.sysconf("SC_OPEN_MAX"), 1 << 16))
if os.fork() == 0:
    sys.path[:] = sys.argv[1:]
    from haversack.remote import courier_process
    courier_process.main()
"""


def in_background(function: Callable[[], None]) -> None:
    """Not a `threading.Thread`, since a job under `memory` gives each of those a dispatch mode."""
    _thread.start_new_thread(function, ())


class Ticket:
    """An answer that is on its way. If the courier is lost, it has neither reply nor error."""

    def __init__(self) -> None:
        self.answer: Answer | None = None
        self._arrived = threading.Event()

    def wait(self, seconds: float) -> Answer | None:
        if self.answer is None:
            self._arrived.wait(seconds)
        return self.answer

    def settle(self, answer: Answer) -> None:
        self.answer = answer
        self._arrived.set()


class Courier:
    """Safe across threads and forks. A forked child that has errands gets a courier of its own."""

    def __init__(
        self, target: str, tls: credentials.TLS | bool | None, token: credentials.Token | None
    ) -> None:
        self.target = target.strip()
        self._address = _address(self.target, tls, token)
        self._process: _CourierProcess | None = None
        self._lasting: list[Ticket] = []
        """Those of the calls that are to finish even if the job ends."""

    def send(self, errand: Errand) -> Ticket:
        """Queue an errand. Returns at once, and never raises."""
        ticket = Ticket()
        try:
            with _lock:
                if self._process is None or not self._process.is_open:
                    self._process = _CourierProcess(self._address)
                    weakref.finalize(self, self._process.close).atexit = False
                self._process.send(errand, ticket)
                if isinstance(errand, ServerCall) and errand.outlives_job:
                    unanswered = [each for each in self._lasting if each.answer is None]
                    self._lasting = [ticket, *unanswered]
        except (OSError, RuntimeError):  # The process may have no more files or threads.
            ticket.settle(Answer())
        return ticket

    def flush(self, seconds: float) -> None:
        """Wait this long at most for the calls that are to outlive the job."""
        deadline = time.monotonic() + seconds
        for ticket in self._lasting:
            ticket.wait(max(deadline - time.monotonic(), 0))

    def close(self) -> None:
        """The errands so far are still delivered. A later one starts a new courier."""
        if self._process is not None:
            self._process.close()


class _CourierProcess:
    """One courier's process, with a thread that writes to it and one that reads from it."""

    def __init__(self, address: Address) -> None:
        self.is_open = True
        self._address = address
        self._environment = dict(os.environ)
        self._socket, self._other_end = socket.socketpair()
        self._socket.setblocking(True)  # The script may have set a default timeout.
        self._outbox: queue.SimpleQueue[tuple[int, Errand] | None] = queue.SimpleQueue()
        self._tickets: dict[int, Ticket] = {}
        self._numbers = itertools.count()
        _processes.add(self)
        in_background(self._write)

    def send(self, errand: Errand, ticket: Ticket) -> None:
        number = next(self._numbers)
        self._tickets[number] = ticket
        self._outbox.put((number, errand))

    def close(self) -> None:
        if self.is_open:
            self.is_open = False
            self._outbox.put(None)

    def leave_fork(self) -> None:
        """In a forked child, whose copy of the socket would keep the courier from ending."""
        self.is_open = False
        for end in (self._socket, self._other_end):
            if end.fileno() >= 0:
                os.close(end.detach())
        for ticket in self._tickets.values():
            ticket.answer = Answer()

    def _write(self) -> None:
        try:
            with self._other_end:
                _start_process(self._other_end.fileno(), self._environment)
            in_background(self._read)
        except Exception:  # The job then does without its server.
            self._end()
            return
        with contextlib.suppress(Exception):
            errands.send(self._socket, self._address)
            while (message := self._outbox.get()) is not None:
                errands.send(self._socket, message)
        with contextlib.suppress(OSError):  # The courier then ends, and the reader finds out.
            self._socket.shutdown(socket.SHUT_WR)

    def _read(self) -> None:
        with contextlib.suppress(OSError, EOFError, ValueError):
            while True:
                number, answer = errands.receive(self._socket, tuple[int, Answer])
                self._tickets.pop(number).settle(answer)
        self._end()

    def _end(self) -> None:
        with _lock:
            self.close()
        self._socket.close()
        while self._tickets:
            _, ticket = self._tickets.popitem()
            ticket.settle(Answer())


def _start_process(connection: int, variables: dict[str, str]) -> None:
    """Not with `subprocess`: it waits on a pipe, which another thread's fork could keep open."""
    given = {
        errands.SOCKET_DESCRIPTOR: connection,
        errands.SIGTERM_DESCRIPTOR: sigterm.reading_end(),
    }
    # This leaves out the folders that add code to each Python that a job starts.
    environment = {name: text for name, text in variables.items() if name != "PYTHONPATH"}
    environment["OPENBLAS_NUM_THREADS"] = "1"
    with contextlib.ExitStack() as copies:
        actions: list[tuple[object, ...]] = []
        for place, descriptor in given.items():
            # Out of the way first, since it may have the number that the other is to get.
            copy = fcntl.fcntl(descriptor, fcntl.F_DUPFD_CLOEXEC, max(given) + 1)
            copies.callback(os.close, copy)
            actions.append((os.POSIX_SPAWN_DUP2, copy, place))
        actions += [(os.POSIX_SPAWN_OPEN, each, os.devnull, os.O_RDWR, 0) for each in (0, 1, 2)]
        command = [sys.executable, "-c", _CODE, *map(str, sys.path)]
        # In a process group of its own, it is spared Ctrl-C.
        child = os.posix_spawn(
            sys.executable, command, environment, file_actions=actions, setpgroup=0
        )
    adoption.hide(process_group=child)
    with contextlib.suppress(ChildProcessError):
        os.waitpid(child, 0)


def _address(
    target: str, tls: credentials.TLS | bool | None, token: credentials.Token | None
) -> Address:
    """The server's address and credentials, with absolute paths: the job may change directory."""
    fields = None
    settings = credentials.resolve_tls(tls)
    if settings is not None:
        fields = {
            "ca": _absolute(settings.ca),
            "cert": _absolute(settings.cert),
            "key": _absolute(settings.key),
            "server_name": settings.server_name,
        }
    token = credentials.resolve_token(token)
    if token is None or isinstance(token, str):
        return Address(target, fields, token=token, token_file=None)
    return Address(target, fields, token=None, token_file=_absolute(token))


def _absolute(file: str | os.PathLike[str] | None) -> str | None:
    return None if file is None else str(Path(file).absolute())


def _after_fork() -> None:
    global _lock
    _lock = threading.RLock()
    for process in list(_processes):
        process.leave_fork()
    _processes.clear()


_lock = threading.RLock()
_processes: weakref.WeakSet[_CourierProcess] = weakref.WeakSet()
os.register_at_fork(after_in_child=_after_fork)
