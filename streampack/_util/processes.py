"""Helper processes that run calls for this one.

A helper is a new interpreter, and neither a fork nor one of `multiprocessing`. So it is safe after CUDA has started,
and it never imports the user's main script.
"""

import json
import logging
import os
import select
import signal
import socket
import subprocess
import sys
import threading
import weakref
from collections.abc import Callable
from contextlib import ExitStack, suppress
from queue import SimpleQueue
from typing import Any, TypeVar

from ..errors import StreamPackError, logger, relay_log
from . import messages
from .threads import Pool, last_sign_of_life, pause, relay

T = TypeVar("T")

_PROGRAM = (
    "import json, sys; sys.path[:], *rest = json.loads(sys.argv[1]); "
    "from streampack._util.processes import serve; serve(*rest)"
)
_HEARTBEAT_SECONDS = 1.0


class Helper:
    """One process. It ends when this object does, and when the process that made it does."""

    def __init__(self) -> None:
        self._connection, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._connection.settimeout(None)  # whatever the program's default is
        arguments = json.dumps([list(map(str, sys.path)), theirs.fileno(), os.getpid(), logger.getEffectiveLevel()])
        before = signal.pthread_sigmask(signal.SIG_BLOCK, _outlived_signals())  # until it has its handlers
        try:
            with theirs:
                self._process = subprocess.Popen(
                    [sys.executable, "-c", _PROGRAM, arguments],
                    stdin=subprocess.DEVNULL,
                    pass_fds=[theirs.fileno()],
                    start_new_session=True,  # so that what the user's code starts there can be ended with it
                    env={"OMP_NUM_THREADS": "1", **os.environ},
                )
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)
        self._owner, self._sending, self._turn = os.getpid(), threading.Lock(), threading.Lock()
        self._shared: dict[str, tuple[Any, ...]] = {}
        self.close: Callable[[], object] = weakref.finalize(self, _end, self._process, self._owner)
        weakref.finalize(self, self._connection.close)

    @property
    def is_alive(self) -> bool:
        return self._owner == os.getpid() and self._process.poll() is None

    @property
    def is_busy(self) -> bool:
        return self._sending.locked() or self._turn.locked()

    def share(self, name: str, *objects: Any) -> None:
        """Send objects once, for later calls to refer to. They replace the others of that name."""
        if list(map(id, objects)) != list(map(id, self._shared.get(name, ()))):
            self._shared.pop(name, None)
            self.post(_keep, name, objects)
            self._shared[name] = objects

    def forget(self, *names: str) -> None:
        """Drop what was shared under these names, or else under any, so that it is sent anew."""
        for name in names or list(self._shared):
            self.share(name)

    def post(self, function: Callable[..., object], *arguments: Any) -> None:
        """Begin a call, and do not wait for it. If it fails, so does every later one."""
        self._send(False, function, arguments)

    def call(self, function: Callable[..., T], *arguments: Any) -> T:
        """A second thread may send its call while the first waits. The answers come in the same order."""
        with ExitStack() as waiting:
            with self._sending:
                pause(0)
                self._send(True, function, arguments)
                waiting.enter_context(self._turn)
            while True:
                try:
                    kind, parts = messages.receive(self._connection)
                except ConnectionError:
                    raise self._death() from None
                value = messages.load(parts)
                if kind == "result":
                    return value  # type: ignore[no-any-return]
                if kind == "error":
                    raise value
                if kind == "log":
                    relay_log(*value)
                elif kind == "question":
                    self._answer(*value)
                else:
                    relay(*value)

    def _answer(self, function: Callable[..., object], arguments: tuple[Any, ...]) -> None:
        answer: tuple[object, Exception | None]
        try:
            answer = function(*arguments), None
        except StreamPackError as error:
            answer = None, error
        with suppress(ConnectionError):  # the wait for its result says how it ended
            messages.send(self._connection, "answer", answer, {})

    def _send(self, wants_answer: bool, function: Callable[..., object], arguments: tuple[Any, ...]) -> None:
        known = {id(one): (name, at) for name, objects in self._shared.copy().items() for at, one in enumerate(objects)}
        try:
            messages.send(self._connection, "call" if wants_answer else "post", (function, arguments), known)
        except ConnectionError:
            raise self._death() from None
        except StreamPackError:
            self.close()
            raise
        except Exception as error:
            self.close()
            raise StreamPackError(
                f"A source, a row or a function of yours cannot be sent to a helper process ({error!r}). Open files "
                "and connections inside the function that uses them, or pass processes=0."
            ) from error

    def _death(self) -> StreamPackError:
        pause(0)  # if it was ended on purpose, nobody is waiting
        self.close()
        code = self._process.wait()
        how = f"was ended by {signal.Signals(-code).name}" if code < 0 else f"ended with the exit code {code}"
        doubt = " That is often the system's answer when memory runs out." * (code == -signal.SIGKILL)
        return StreamPackError(
            f"The helper process {self._process.pid} {how}.{doubt} No data is lost: another loop over the loader "
            "starts a new helper at the same position."
        )


def _end(process: "subprocess.Popen[bytes]", owner: int) -> None:
    if owner == os.getpid():  # and not a forked copy
        if process.returncode is None:  # or its id may be another's by now
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def _outlived_signals() -> list[int]:
    """A scheduler signals all of a job's processes, and the trainer needs its helpers until it has saved."""
    named = [getattr(signal, f"SIG{name}") for name in ("HUP", "INT", "QUIT", "TERM", "USR1", "USR2", "XCPU")]
    return [*named, *range(signal.SIGRTMIN, signal.SIGRTMAX + 1)]


def _outlive_signals() -> None:
    """With handlers that do nothing. A process that the user's code starts would inherit any other way."""

    def handle_with(handler: Any) -> None:
        for number in _outlived_signals():
            signal.signal(number, handler)
            signal.siginterrupt(number, False)

    handle_with(lambda number, frame: None)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _outlived_signals())
    os.register_at_fork(after_in_child=lambda: handle_with(signal.SIG_DFL))


def _keep(name: str, objects: tuple[Any, ...]) -> None:
    messages.kept[name] = objects


class _Server(logging.Handler):
    """The helper's side. Its log goes to the other one."""

    def __init__(self, connection: socket.socket) -> None:
        super().__init__()
        self._connection, self.is_awaited = connection, False
        self._failure: BaseException | None = None
        self.answers, self.asking = SimpleQueue[list[Any]](), threading.Lock()

    def emit(self, record: logging.LogRecord) -> None:
        self.send("log", (record.levelno, record.getMessage(), getattr(record, "topic", None)))

    def send(self, kind: str, value: Any) -> None:
        messages.send(self._connection, kind, value, {})

    def run(self, wants_answer: bool, message: list[Any]) -> None:
        self.is_awaited = wants_answer
        try:
            if self._failure:
                raise self._failure
            function, arguments = messages.load(message)
            result = function(*arguments)
            if wants_answer:
                self.send("result", result)
        except BaseException as error:
            if not wants_answer:
                self._failure = error
                return
            try:
                self.send("error", error)
            except BaseException:
                os._exit(1)  # or the other side would wait for ever
        finally:
            self.is_awaited = False


_server: _Server | None = None  # in a helper


def in_main_process(function: Callable[..., T], *arguments: Any) -> T:
    """For a call that needs the other ranks, which a helper cannot reach. It runs there during a `Helper.call`."""
    if _server is None:
        return function(*arguments)
    with _server.asking:
        _server.send("question", (function, arguments))
        result, error = messages.load(_server.answers.get())
    if error:
        raise error
    return result  # type: ignore[no-any-return]


def serve(descriptor: int, parent: int, log_level: int) -> None:
    """The helper's main thread. It runs no call itself, so it notices at once when the parent has gone."""
    global _server
    _outlive_signals()
    connection, pool = socket.socket(fileno=descriptor), Pool(1)
    connection.set_inheritable(False)
    (poller := select.poll()).register(connection, select.POLLIN)
    _server = server = _Server(connection)
    logger.addHandler(server)
    logger.setLevel(log_level)
    logger.propagate = False
    try:
        while os.getppid() == parent:  # a fork of the parent may hold its end of the connection open
            if poller.poll(1000 * _HEARTBEAT_SECONDS):
                kind, parts = messages.receive(connection)
                if kind == "answer":
                    server.answers.put(parts)
                else:
                    pool.submit(server.run, kind == "call", parts)
            elif server.is_awaited:
                server.send("alive", (pool.activity, last_sign_of_life()))
    finally:
        os.killpg(os.getpid(), signal.SIGKILL)
